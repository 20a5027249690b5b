"""The operations of a run that wait for their values, and how a batch of them becomes kernels."""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from foldry.core.errors import ScheduleError, raise_if_signalled, users_line
from foldry.frontend.tracing.fusing import Fused, Pinned
from foldry.frontend.tracing.lazy import ARRAYS, Deferred

LARGE = 2**14  # elements. On fewer, NumPy is done before an operation could be recorded.
MOST_BATCHES = 48  # distinct ones in a run, since each may have to be compiled
# Roughly, in nanoseconds: to launch and wake threads, to plan new sizes, and to pass over a byte.
_LAUNCHING, _PLANNING, _SAVING = 40_000, 600_000, 0.015


class Pending(dict[Deferred, None]):
    """Those that code still holds, oldest first."""

    def __init__(self, pinned: Pinned) -> None:
        self.pinned, self.large = pinned, LARGE
        self.is_delicate = False  # whether any operation has been
        self.length = 0  # how many operations lie behind them
        self.gain = self.planning = 0.0
        self.batches: dict[Fused, str] = {}
        self.breaks: Counter[tuple[str, str]] | None = None  # only `explain` asks for the texts

    def note_break(self, cause: str) -> None:
        if self.breaks is not None and cause:
            self.breaks[cause, users_line()] += 1

    def compute(self, wanted: Iterable[Deferred], cause: str) -> None:
        if not (wanted := list(wanted)):
            return
        self.note_break(cause)
        # What code still holds is stored on the way, or each later batch would compute it again.
        held = [x for x in _cone(wanted, {}) if x in self]
        if stored := list(dict.fromkeys(_bases([*wanted, *held]))):
            self._launch(_cone(stored, {}), stored)
        for each in (*stored, *wanted):
            each.in_numpy()
        for each in [x for x in self if x.value is not None]:
            del self[each]
        self.length = len(_cone(self, {}))

    def reading(self, arrays: list[Any]) -> Iterator[Deferred]:
        """Those whose values a write to one of the arrays could change."""
        for deferred in self:
            operands = (x for each in _cone([deferred], {}) for x in each.operands)
            values = [x.value if type(x) is Deferred else x for x in operands]
            if any(np.may_share_memory(x, y) for x in values if type(x) in ARRAYS for y in arrays):
                yield deferred

    def _launch(self, places: dict[Deferred, int], stored: list[Deferred]) -> None:
        """Whatever this leaves without a value, NumPy computes."""
        leaves: dict[int, tuple[int, Any]] = {}
        program = [
            (x.outcome.step, *[_slot(y, places, leaves) for y in x.operands]) for x in places
        ]
        arguments = [x for _, x in leaves.values()]
        # A kernel writes as fast as NumPy and reads twice as fast, so one cheap map gains nothing.
        written = [math.prod(x.outcome.kind.shape) * x.outcome.kind.dtype.itemsize for x in stored]
        moved = sum(written) + sum([x.nbytes for x in arguments if type(x) in ARRAYS]) / 2
        traffic = sum([x.outcome.traffic for x in places])
        gain = _SAVING * (traffic - moved) - _LAUNCHING
        if gain < 0 and self.large and not any(x.is_delicate for x in places):
            return
        fused = _fused(tuple(program), tuple([places[x] for x in stored]), self.pinned)
        if fused not in self.batches and len(self.batches) >= MOST_BATCHES:
            return
        plans = fused.plans
        try:
            results = fused(*arguments)
        except ScheduleError:
            raise
        except Exception as error:  # if it is the user's, NumPy raises it in its own words
            raise_if_signalled(error)
            return
        for each, value in zip(stored, results if stored[1:] else [results], strict=True):
            each.value, each.operands = value, ()
        if fused not in self.batches:
            self.batches[fused] = "" if self.breaks is None else fused.explain(*arguments)
        self.planning += _PLANNING * (fused.plans - plans)
        self.gain += gain
        for each in places:
            each.gain[0] += gain


def _cone(roots: Iterable[Any], found: dict[Deferred, int]) -> dict[Deferred, int]:
    """The operations without values that the roots depend on, numbered with operands first."""
    for root in roots:
        if type(root) is Deferred and root.value is None and root not in found:
            found[root] = len(_cone(root.operands, found))
    return found


def _bases(wanted: Iterable[Any]) -> Iterator[Deferred]:
    """What kernels must give, for NumPy to derive the rest."""
    for x in wanted:
        if type(x) is Deferred and x.value is None:
            yield from _bases(x.operands) if x.is_derived else (x,)


def _slot(x: Any, places: dict[Deferred, int], leaves: dict[int, tuple[int, Any]]) -> int:
    """An operand's place among the operations, or from -1 down, among the arguments."""
    if type(x) is Deferred:
        if x.value is None:
            return places[x]
        x = x.value
    if type(x) in ARRAYS:
        return leaves.setdefault(id(x), (~len(leaves), x))[0]
    is_by_value = isinstance(x, float | np.floating | np.integer)
    return leaves.setdefault(~len(leaves), (~len(leaves), x if is_by_value else np.asarray(x)))[0]


@functools.lru_cache(maxsize=1024)
def _fused(program: tuple[Any, ...], results: tuple[int, ...], pinned: Pinned) -> Fused:
    def batch(*x: Any) -> Any:
        values: list[Any] = []
        for step, *slots in program:
            values.append(step([values[n] if n >= 0 else x[~n] for n in slots], is_traced=True))
        return values[results[0]] if len(results) == 1 else [values[n] for n in results]

    fused = Fused(batch, pinned)
    fused.is_exact = True
    return fused
