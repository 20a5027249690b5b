"""Running, at import, the nodes that compute shapes and axes."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foldry.compiler.ir import reference
from foldry.core import sizes
from foldry.core.dtypes import BOOL, INT32, INT64
from foldry.core.errors import unsupported
from foldry.core.sizes import Size, is_natural
from foldry.frontend.api.trace import trace
from foldry.frontend.onnx.values import Formulas, Known, Value, from_sizes, items_of, traced

LARGEST = 1 << 24  # elements of one tensor on the way to a shape or to axes
_BRIEF = 32

Run = Callable[[Sequence[Value | None]], list[Value]]


class _Undecided(Exception):
    """The answer depends on what the symbolic dimensions stand for."""


def _quotient(a: Size, b: Size) -> Size:
    if b == 0 or not is_natural(b):
        raise _Undecided
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b


def _remainder(a: Size, b: Size) -> Size:
    if not is_natural(a):
        raise _Undecided
    return a - _quotient(a, b) * b


def _less(a: Size, b: Size) -> bool:
    if not is_natural(b - a - 1) and not is_natural(a - b):
        raise _Undecided
    return not is_natural(a - b)


_ARITHMETIC: dict[str, Callable[..., Size]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": _remainder,
    "Neg": operator.neg,
    "Abs": lambda a: sizes.maximum(a, 0) + sizes.maximum(-a, 0),
    "Max": lambda *items: functools.reduce(sizes.maximum, items),
    "Min": lambda *items: functools.reduce(sizes.minimum, items),
}
_COMPARISONS: dict[str, Callable[..., bool]] = {
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "Equal": lambda a, b: a == b or not (_less(a, b) or _less(b, a)),
}
# The operators that only move elements, and the inputs whose elements they move.
_MOVERS = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), slice(1)),
    **dict.fromkeys(("Slice", "Split", "Gather", "Transpose", "Expand", "Tile"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, None),
}


def is_brief(name: str, inputs: Sequence[Known | None]) -> bool:
    """Whether the node works on a few formulas, which are cheaper to derive than to compute."""
    tensors = [x.items if isinstance(x, Formulas) else x for x in inputs if x is not None]
    return (
        any(isinstance(x, Formulas) for x in inputs)
        and all(x.size <= _BRIEF for x in tensors)
        and name not in ("Expand", "Tile")
    )


def evaluate(name: str, run: Run, inputs: Sequence[Known | None]) -> Sequence[Known] | None:
    """The outputs of the node that `run` traces, or None if they cannot be known yet."""
    if not any(isinstance(x, Formulas) for x in inputs):
        return _numbers(run, inputs)
    if name in _MOVERS:
        return _moved(run, inputs, range(len(inputs))[_MOVERS[name]])
    known = [x for x in inputs if x is not None]
    items, dtype = list(map(items_of, known)), known[0].dtype
    if name in ("Cast", "CastLike") and isinstance(known[0], Formulas):
        dtype = run(inputs)[0].dtype
        return [Formulas(items[0], dtype)] if dtype in (INT32, INT64) else None
    if name == "ReduceProd" and set(dims := traced(run(inputs)[0]).dims) <= {1}:
        product = np.array(sizes.product(items[0].flat), object)
        return [from_sizes(product.reshape((1,) * len(dims)), dtype)]
    if (function := _ARITHMETIC.get(name) or _COMPARISONS.get(name)) is None:
        return None
    try:
        result = np.frompyfunc(function, len(items), 1)(*items)
    except _Undecided:
        return None
    return [from_sizes(result, BOOL if name in _COMPARISONS else dtype)]


def _numbers(run: Run, inputs: Sequence[Known | None]) -> list[Any]:
    """By the same definition that kernels are made from, in the reference evaluator."""
    graph = trace(lambda: list(map(traced, run(inputs))))
    for output in graph.outputs:
        count = sizes.product(output.spec.shape)
        if not is_natural(LARGEST - count):
            raise unsupported(f"computing shapes or axes from a tensor of {count} elements")
    return reference.run(graph, [])


def _moved(run: Run, inputs: Sequence[Known | None], moved: range) -> list[Known] | None:
    """Numbers the elements, and sees where the node puts the numbers."""
    if any(isinstance(x, Formulas) for place, x in enumerate(inputs) if place not in moved):
        return None
    pool: list[Size] = []
    numbered = list(inputs)
    for place in moved:
        x = inputs[place]
        assert x is not None
        items, dtype = items_of(x), x.dtype
        numbered[place] = np.arange(items.size, dtype=dtype).reshape(items.shape) + len(pool)
        pool += items.flat
    return [from_sizes(np.array(pool, object)[found], dtype) for found in _numbers(run, numbered)]
