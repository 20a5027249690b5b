"""`Schedule`: steps in order, as users, presets and the tuner all give them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from foldry.schedules import steps
from foldry.schedules.steps import CACHE_BYTES, Step

_STEPS: dict[str, type[Step]] = {
    kind.method: kind for kind in Step.__subclasses__() if kind is not steps.Illegal
}


@dataclass(frozen=True, repr=False)
class Schedule:
    """How to run a kernel, as steps from naive loops. Each method gives a longer schedule.

    Kept loops are called `i`, `i1` and so on from the innermost out, reduced ones `r`, `r1`, and
    those of nested reductions `n`, `n1`. `kernel.loops` shows them.

        Schedule().vectorize("r", 16).unroll("r", 4).parallel("i")
    """

    steps: tuple[Step, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "steps", tuple(self.steps))
        if not all(isinstance(step, Step) for step in self.steps):
            raise TypeError(f"a schedule is made of the steps of others, not of {self.steps!r}")

    def split(self, loop: str, factor: int, name: str) -> Schedule:
        """Take `factor` steps of `loop` at a time, with a new loop `name` just inside it."""
        return self.then(steps.Split(loop, factor, name))

    def reorder(self, *loops: str) -> Schedule:
        """Put these loops in this order, outermost first, in the places that they now have."""
        return self.then(steps.Reorder(loops))

    def vectorize(self, loop: str, lanes: int | None = None) -> Schedule:
        """Take `lanes` steps of `loop` as one vector, or all the steps of a split's inner loop.

        On Ascend a tile spans the loop, and `lanes` is the capacity of that whole tile.
        """
        return self.then(steps.Vectorize(loop, lanes))

    def unroll(self, loop: str, factor: int | None = None, *, streams: bool = False) -> Schedule:
        """Write out `factor` steps of `loop`, or all. `streams` lie far apart in the row."""
        return self.then(steps.Unroll(loop, factor, streams))

    def parallel(
        self, loop: str, *, tasks: int | None = None, grain: int = 1, threads: int | None = None
    ) -> Schedule:
        """Share out a kept loop with those outside it, or a reduced one among tasks or threads."""
        return self.then(steps.Parallel(loop, tasks, grain, threads))

    def cache(
        self, *, nbytes: int = CACHE_BYTES, of: str = "rows", blocked: bool = False
    ) -> Schedule:
        """Keep a row's values for its later stages, instead of computing them again.

        Ascend also has caches `of` "broadcasts" and of the operands of "nested" reductions. With
        `blocked`, each pass reorders its kept loops so that it meets a broadcast again sooner.
        """
        return self.then(steps.Cache(nbytes, of, blocked))

    def one_pass(self) -> Schedule:
        """Merge dependent stages, such as a maximum and the sum of exponentials after it."""
        return self.then(steps.OnePass())

    def search(self) -> Schedule:
        """Find an arg-reduction's tile before its element, and stop a fold of bools early."""
        return self.then(steps.Search())

    def prefetch(self) -> Schedule:
        """Ask memory for the next rows ahead of their use."""
        return self.then(steps.Prefetch())

    def non_temporal(self) -> Schedule:
        """Write the rows of the result past the cache."""
        return self.then(steps.NonTemporal())

    def then(self, *more: Step) -> Schedule:
        return Schedule((*self.steps, *more))

    def __repr__(self) -> str:
        return ".".join(["Schedule()", *map(repr, self.steps)])

    def expand(self, roles: Sequence[int], split: int | None) -> Iterator[tuple[int, Step]]:
        return enumerate(self.steps)

    def loop_to_split(self, geometry: Any) -> None:
        return None

    def weaker(self, place: int) -> tuple[Schedule, str, str]:
        old = self.steps[place]
        new = [each] if (each := old.weaker()) else []
        schedule = Schedule((*self.steps[:place], *new, *self.steps[place + 1 :]))
        return schedule, repr(old), repr(new[0]) if new else "nothing"


def encode(schedule: Schedule) -> list[dict[str, Any]]:
    """As a tuning record holds it."""
    return [{"step": step.method, **step.arguments} for step in schedule.steps]


def decode(data: list[dict[str, Any]]) -> Schedule:
    schedule = Schedule()
    for entry in data:
        fields: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in dict(entry).items()
        }
        schedule = schedule.then(_STEPS[fields.pop("step")](**fields))
    return schedule
