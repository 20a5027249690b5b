"""What the targets whose emitters walk a loop tree share: everything that steps alone decide."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

from foldry.abi.geometry import Geometry
from foldry.abi.variant import Specialisation
from foldry.compiler.ir.kernel import Kernel
from foldry.compiler.ir.tree import Tree
from foldry.core.sizes import Size
from foldry.schedules import fitting, space
from foldry.schedules.fitting import Change, Fitted, Steps
from foldry.schedules.loops import Limits, Loops
from foldry.schedules.passes import Passes
from foldry.schedules.schedule import Schedule


class TreeTarget(ABC):
    @property
    @abstractmethod
    def limits(self) -> Limits: ...

    @property
    @abstractmethod
    def for_any_loops(self) -> Steps: ...

    @abstractmethod
    def candidates(self, kernel: Kernel, geometry: Geometry) -> Iterator[Steps]:
        """The rule's choice, and then what it would make of other layouts."""

    @abstractmethod
    def passes(self, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> Passes: ...

    def default(self, kernel: Kernel, geometry: Geometry) -> Any:
        return (
            self.for_any_loops if _is_empty(geometry) else next(self.candidates(kernel, geometry))
        )

    def fit(self, kernel: Kernel, geometry: Geometry, wanted: Steps) -> Fitted[Any]:
        if _is_empty(geometry):
            change = Change("the schedule", "naive loops", "a loop is empty", is_illegal=False)
            return Fitted(self.for_any_loops, (change,))
        return fitting.fit(wanted, kernel, geometry, self.limits)

    def general(self, kernel: Kernel, assumed: Specialisation) -> Any:
        return self.for_any_loops

    def loops(self, kernel: Kernel, geometry: Geometry, schedule: Steps) -> Loops:
        return fitting.loops_for(schedule, kernel, geometry, self.limits)

    def compiled_loops(self, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> Loops:
        return fitting.compiled_loops(schedule, kernel, assumed, self.limits)

    def needs(self, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> Iterable[Size]:
        return fitting.needs(self.compiled_loops(kernel, assumed, schedule), assumed)

    def trees(self, kernel: Kernel, assumed: Specialisation, schedule: Steps) -> list[Tree]:
        return [each.readable_tree() for each in self.passes(kernel, assumed, schedule).passes]

    def steps(self, kernel: Kernel, geometry: Geometry, schedule: Steps) -> Schedule:
        return space.canonical(self.loops(kernel, geometry, schedule))

    def tunable(self, kernel: Kernel, geometry: Geometry, schedule: Steps) -> Any:
        return self.steps(kernel, geometry, self.fit(kernel, geometry, schedule).schedule)

    def neighbours(self, kernel: Kernel, geometry: Geometry, schedule: Steps) -> Iterator[Any]:
        if not _is_empty(geometry):
            yield from self.candidates(kernel, geometry)
            yield from space.neighbours(self.loops(kernel, geometry, schedule))


def _is_empty(geometry: Geometry) -> bool:
    return any(loop.extent == 0 for loop in geometry.loops)
