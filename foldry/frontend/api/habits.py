"""How a function that is not closed is called: on lazy arrays, or plainly if that gains nothing."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable
from types import CodeType
from typing import Any

import numpy as np

from foldry.core import trees
from foldry.core.errors import at_home
from foldry.frontend.api.hosting import RunOnViews, on_views
from foldry.frontend.tracing.fusing import Pinned
from foldry.frontend.tracing.pending import LARGE
from foldry.frontend.tracing.running import Run
from foldry.runtime import arrays

_TOLERATED_LOSS = 30_000  # nanoseconds in a call; three times that, for the sake of accuracy
_MOST_LOSSES = 3  # calls in a row, if they lost only by meeting new sizes


class Habit:
    """What has been learnt of a function, for one kind of call."""

    def __init__(self, fn: Callable[..., Any], pinned: Pinned, has_tensors: bool) -> None:
        self._fn, self._pinned, self._has_tensors = fn, pinned, has_tensors
        self._useful: dict[int, CodeType] = {}
        self._calls = self._losses = 0
        self._has_launched = False

    def __call__(self, args: Any, kwargs: Any) -> Any:
        self._calls += 1
        # A function that has run no kernel gets another look now and then, as its data may change.
        is_survey = not self._has_launched and self._calls.bit_count() == 1
        is_plain = self._losses >= _MOST_LOSSES or not (self._has_launched or is_survey)
        if is_plain and not self._has_tensors:
            return self._fn(*args, **kwargs)
        run = self._new_run(is_survey)
        result, pending = self._run(run, args, kwargs), run.pending
        self._has_launched |= bool(pending.batches)
        tolerance = _TOLERATED_LOSS * (1 + 2 * pending.is_delicate)
        loss = run.cost - pending.gain - tolerance
        if run.is_spent or (loss > 0 and pending.batches and not is_survey):
            self._losses = _MOST_LOSSES
        elif self._has_launched:
            self._losses = self._losses + 1 if loss + pending.planning > 0 else 0
        return result

    def explain(self, args: Any, kwargs: Any) -> list[str]:
        """Runs the function, on copies of the arrays among its arguments."""
        leaves, structure = trees.flatten((args, kwargs), _is_data)
        copies = (x.clone() if arrays.is_tensor(x) else x.copy("K") for x in leaves)
        run, lines = self._new_run(is_survey=True), []
        run.pending.breaks = Counter()
        if leaves and all(math.prod(x.shape) < LARGE for x in leaves):
            run.pending.large = 0
            lines.append("NumPy may do all the work on arrays as small as these. On large ones:")
        self._run(run, *trees.unflatten(structure, copies))
        for (cause, place), count in run.pending.breaks.items():
            lines.append(f"break: {cause}{f' ({count} times)' * (count > 1)}{place}")
        if run.pending.large and run.pending.batches and run.cost > run.pending.gain:
            lines.append("These kernels gain little at this size, so later calls may do without.")
        return [*lines, *(run.pending.batches.values() or ["no kernels"])]

    def _new_run(self, is_survey: bool) -> Run:
        if self._has_tensors:
            return RunOnViews(self._pinned, self._useful, is_survey=True)
        return Run(self._pinned, self._useful, is_survey)

    def _run(self, run: Run, args: Any, kwargs: Any) -> Any:
        with at_home(self._fn):
            if self._has_tensors:
                return on_views(functools.partial(run.run, self._fn), args, kwargs)
            return run.run(self._fn, *args, **kwargs)


def outward_kind(x: Any, depth: int = 4) -> Any:
    """What a glance at a call's arguments shows, at a cost that does not grow with them."""
    kind = type(x)
    if kind is np.ndarray:
        return x.dtype, x.ndim, x.size.bit_length()
    if kind in (tuple, list, dict) and depth:
        items = itertools.islice(x.values() if kind is dict else x, 4 * depth - 3)
        return kind, len(x).bit_length(), *[outward_kind(item, depth - 1) for item in items]
    if kind is bool or (kind is str and len(x) < 16):
        return x
    return (kind, x.is_cpu, x.numel().bit_length()) if arrays.is_tensor(x) else kind


def _is_data(x: Any) -> bool:
    return isinstance(x, np.ndarray) or arrays.is_tensor(x)
