"""Functions that are put together from slices, gathers and choices."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from foldry.dtypes import BOOL, INT64
from foldry.frontend.conveniences import where
from foldry.frontend.indexing import counter
from foldry.frontend.operands import cast, common_type, lift, operand
from foldry.frontend.scalars import shown
from foldry.frontend.tracer import Tracer, implements
from foldry.frontend.views import broadcast_to, expand_dims, ravel, required, reshape
from foldry.runtime.program import Failure

_UNEVEN = Failure("ValueError", "array split does not result in an equal division")


@implements(np.split)
def _split(ary: Any, indices_or_sections: Any, axis: Any = 0) -> list[Tracer]:
    x = lift(ary)
    axis = normalize_axis_index(axis, x.ndim)
    if isinstance(indices_or_sections, int | np.integer):
        count, size = operator.index(indices_or_sections), x.dims[axis]
        if count < 0:
            raise ValueError("number sections must be larger than 0.")
        length = size // count
        x = required(x, length * count - size, _UNEVEN)
        cuts = [length * number for number in range(count + 1)]
    else:
        cuts = [None, *indices_or_sections, None]
    before = (slice(None),) * axis
    return [x[(*before, slice(*span))] for span in itertools.pairwise(cuts)]


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: Any = None) -> Tracer:
    x = ravel(a) if axis is None else lift(a)
    axis = normalize_axis_index(0 if axis is None else axis, x.ndim)
    before, size, after = x.dims[:axis], x.dims[axis], x.dims[axis + 1 :]
    if np.ndim(repeats):
        return x.take(np.repeat(np.arange(shown(size)), np.asarray(repeats)), axis)
    count = operator.index(repeats)
    copies = broadcast_to(expand_dims(x, axis + 1), (*before, size, count, *after))
    return reshape(copies, (*before, size * count, *after), copy=True)


def _diagonals(m: Any) -> tuple[Tracer, Tracer]:
    """The matrices, and how far above the main diagonal each of their elements is."""
    x = lift(m)
    x = broadcast_to(x, x.dims * 2) if x.ndim == 1 else x
    if not x.ndim:
        raise TypeError("a triangle needs an array with at least one axis")
    rows, columns = (Tracer(INT64, (counter(x.dims[-2:], axis),)) for axis in (0, 1))
    return x, columns - rows


@implements(np.tril)
def _tril(m: Any, k: Any = 0) -> Tracer:
    x, above = _diagonals(m)
    return where(above <= k, x, cast(0, x.dtype))


@implements(np.triu)
def _triu(m: Any, k: Any = 0) -> Tracer:
    x, above = _diagonals(m)
    return where(above >= k, x, cast(0, x.dtype))


@implements(np.select)
def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Tracer:
    if len(condlist) != len(choicelist):
        raise ValueError("list of cases must be same length as list of conditions")
    conditions, choices = list(map(lift, condlist)), list(map(operand, choicelist))
    if any(condition.dtype != BOOL for condition in conditions):
        raise TypeError("invalid entry in condlist: should be boolean ndarray")
    dtype = common_type(*choices, operand(default))
    result = cast(operand(default), dtype)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = where(condition, cast(choice, dtype), result)
    return result
