"""What the pipeline, the tuner and `Module.save` ask of a target."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from foldry.abi.geometry import Geometry
from foldry.abi.program import Program
from foldry.abi.variant import Binary, Specialisation
from foldry.compiler.ir.graph import Graph
from foldry.compiler.ir.kernel import Kernel
from foldry.compiler.ir.tree import Tree
from foldry.core.sizes import Size
from foldry.runtime.module import Device
from foldry.runtime.plan import Plan
from foldry.schedules.fitting import Fitted
from foldry.schedules.schedule import Schedule


class Target(Protocol):
    """A frozen value, whose repr is part of the key of the code made for it."""

    def __hash__(self) -> int: ...

    @property
    def device(self) -> Device: ...

    @property
    def preset(self) -> type:
        """A frozen dataclass of numbers, strings and tuples of them, each with a default."""

    def adapted(self, graph: Graph) -> Graph:
        """The graph to fuse: the same results, decomposed as this target can best compute them."""

    def default(self, kernel: Kernel, geometry: Geometry) -> Any:
        """What the target's rule chooses."""

    def fit(self, kernel: Kernel, geometry: Geometry, wanted: Any) -> Fitted[Any]:
        """The nearest to a `Schedule` or a preset that is right for these loops."""

    def steps(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Schedule:
        """What a preset stands for."""

    def specialisation(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Specialisation:
        """What to compile in about these loops."""

    def trees(self, kernel: Kernel, assumed: Specialisation, schedule: Any) -> list[Tree]:
        """The scheduled loops of each pass, for people to read."""

    def build(
        self, name: str, kernel: Kernel, assumed: Specialisation, schedule: Any
    ) -> Binary: ...

    def source(self, name: str, kernel: Kernel, assumed: Specialisation, schedule: Any) -> str: ...

    def needs(self, kernel: Kernel, assumed: Specialisation, schedule: Any) -> Iterable[Size]:
        """What else the code relies on, as sizes that must not be negative.

        They are written in the names of `variant.loop_words` and `variant.alignment_name`.
        """

    def general(self, kernel: Kernel, assumed: Specialisation) -> Any:
        """A schedule that is right for any sizes. Reduced loops may be empty."""

    def tunable(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Any:
        """It is fitted, and is equal to any other that gives the same loops."""

    def neighbours(self, kernel: Kernel, geometry: Geometry, schedule: Any) -> Iterable[Any]:
        """Schedules a step from this one, the most promising first. They need not be legal."""

    def timer(self, program: Program, plan: Plan, examples: Sequence[Any]) -> Callable[[], float]:
        """Each call of the result measures (or estimates) the seconds of one run of the plan."""

    def machine(self) -> str:
        """Names the hardware that `timer` speaks for."""

    def bandwidth(self, nbytes: int) -> float:
        """The most bytes a second that memory delivers, to a kernel that moves this many."""
