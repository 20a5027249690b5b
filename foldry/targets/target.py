"""What the pipeline, the tuner and `Module.save` ask of a target."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from foldry.abi.geometry import Geometry
from foldry.abi.program import Program
from foldry.abi.variant import Binary, Specialisation
from foldry.compiler.ir.graph import Graph
from foldry.compiler.ir.kernel import Kernel
from foldry.core.sizes import Size
from foldry.runtime.module import Device
from foldry.runtime.plan import Plan


class Target(Protocol):
    """A frozen value, whose repr is part of the key of the code made for it."""

    def __hash__(self) -> int: ...

    @property
    def device(self) -> Device: ...

    @property
    def schedule_type(self) -> type:
        """A frozen dataclass of numbers, strings and tuples of them, each with a default."""

    def adapted(self, graph: Graph) -> Graph:
        """The graph to fuse: the same results, spelled as this target can best compute them."""

    def schedule(self, kernel: Kernel, geometry: Geometry, pinned: Any) -> Any:
        """The default schedule, or the nearest valid one to `pinned` if that is not None."""

    def specialisation(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Specialisation:
        """What to compile in about these loops."""

    def build(
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: Any
    ) -> Binary: ...

    def source(
        self, name: str, kernel: Kernel, specialisation: Specialisation, schedule: Any
    ) -> str: ...

    def needs(
        self, kernel: Kernel, specialisation: Specialisation, schedule: Any
    ) -> Iterable[Size]:
        """What the code relies on besides the specialisation, as sizes that must not be negative.

        They are written in the names of `variant.loop_words` and `variant.alignment_name`.
        """

    def general(self, kernel: Kernel, specialisation: Specialisation) -> Any:
        """A schedule that is right for any sizes. Reduced loops may be empty."""

    def neighbours(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Iterable[Any]:
        """Schedules a step from this one, the most promising first. They need not be valid."""

    def timer(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[[], float]:
        """Each call of the result measures (or estimates) the seconds of one run of the plan."""

    def machine(self) -> str:
        """Names the hardware that `timer` speaks for."""

    def bandwidth(self, nbytes: int) -> float:
        """The most bytes a second that memory delivers, to a kernel that moves this many."""
