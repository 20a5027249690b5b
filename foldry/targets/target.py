"""What the pipeline, the tuner and `Module.save` ask of a target."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from foldry.compiler.graph import Graph
from foldry.compiler.kernel import Kernel
from foldry.runtime.geometry import Geometry
from foldry.runtime.module import Device
from foldry.runtime.plan import Plan
from foldry.runtime.program import Program
from foldry.runtime.variant import Binary, Facts
from foldry.sizes import Size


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

    def facts(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Facts:
        """What to compile in about these loops."""

    def build(self, name: str, kernel: Kernel, facts: Facts, schedule: Any) -> Binary: ...

    def source(self, name: str, kernel: Kernel, facts: Facts, schedule: Any) -> str: ...

    def needs(self, kernel: Kernel, facts: Facts, schedule: Any) -> Iterable[Size]:
        """What the code relies on besides the facts, as sizes that must not be negative.

        They are written in the names of `variant.loop_words` and `variant.alignment_name`.
        """

    def general(self, kernel: Kernel, facts: Facts) -> Any:
        """A schedule that needs nothing, for `general_facts`. Reduced loops may be empty."""

    def neighbours(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Iterable[Any]:
        """Schedules a step from this one, the most promising first. They need not be valid."""

    def timer(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[[], float]:
        """Each call of the result measures (or estimates) the seconds of one run of the plan."""

    def machine(self) -> str:
        """Names the hardware that `timer` speaks for."""

    def bandwidth(self, nbytes: int) -> float:
        """The most bytes a second that memory delivers, to a kernel that moves this many."""
