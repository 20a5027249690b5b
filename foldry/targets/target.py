"""What the pipeline asks of a target."""

from typing import Any, Protocol

from foldry.compiler.kernel import Kernel
from foldry.runtime.geometry import Geometry
from foldry.runtime.module import Device
from foldry.runtime.variant import Binary, Facts


class Target(Protocol):
    """A frozen value, whose repr is part of the key of the code made for it."""

    @property
    def device(self) -> Device: ...

    @property
    def schedule_type(self) -> type: ...

    def schedule(self, kernel: Kernel, geometry: Geometry, pinned: Any) -> Any:
        """The default schedule, or the nearest valid one to `pinned` if that is not None."""

    def facts(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Facts:
        """What to compile in about these loops."""

    def build(self, name: str, kernel: Kernel, facts: Facts, schedule: Any) -> Binary: ...

    def source(self, name: str, kernel: Kernel, facts: Facts, schedule: Any) -> str: ...
