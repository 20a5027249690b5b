"""Reductions that users define."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Op, graph, reference
from foldry.compiler.ir.reducers import Recorded
from foldry.core import dtypes, trees
from foldry.core.dtypes import FLOAT64, INT64, DType
from foldry.core.errors import unsupported
from foldry.frontend.api.jit import jit
from foldry.frontend.api.trace import trace
from foldry.frontend.numpy_ops.folding import Fold, ask_numpy
from foldry.frontend.numpy_ops.views import broadcast_to
from foldry.frontend.tracing.operands import (
    Operand,
    common_type,
    convert,
    is_inexact,
    lift,
    operand,
    promote,
    supported,
    type_of,
    working,
)
from foldry.frontend.tracing.recording import is_tracing
from foldry.frontend.tracing.tracer import Parts, Tracer

State: TypeAlias = tuple[Any, ...]

_ALLOWED_IN_COMBINE = ir.ELEMENTWISE | {Op.VARIABLE, Op.CONST, Op.LITERAL}


class Reducer(ABC):
    """A reduction whose state is a tuple of numbers, written in elementwise NumPy.

    For example:

        class TwoLargest(foldry.Reducer):
            def identity(self):
                return -np.inf, -np.inf

            def lift(self, x, index):
                return x, -np.inf

            def combine(self, a, b):
                runner_up = np.maximum(np.minimum(a[0], b[0]), np.maximum(a[1], b[1]))
                return np.maximum(a[0], b[0]), runner_up

        first, second = TwoLargest()(x, axis=1)

    From `lift`, an infinity takes the input's type, another Python float its floating type, and a
    Python int is an int64. A field is widened if `combine` returns a wider type for it.
    """

    @abstractmethod
    def identity(self) -> State:
        """The state of no elements. In an integer field, an infinity stands for the bound."""

    @abstractmethod
    def lift(self, x: Any, index: Any) -> State:
        """The state of one element, whose place among the reduced ones is `index`."""

    @abstractmethod
    def combine(self, a: State, b: State) -> State:
        """The state of two groups of elements together. Must be associative and commutative."""

    def finish(self, state: State, count: Any) -> Any:
        """The result, or a tuple of results. `count` has the state's floating type, if any."""
        return state[0] if len(state) == 1 else state

    def __call__(self, x: Any, axis: Any = None, keepdims: bool = False, where: Any = True) -> Any:
        """Reduce an array, or a tuple of arrays that broadcast together, over the given axes."""
        if is_tracing():
            return self.reduce(x, axis, keepdims, where)
        x, where = (np.asarray(y) if isinstance(y, list) else y for y in (x, where))
        return self._compiled(x, axis, keepdims, where)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        return jit(self.reduce, strict=True)

    def reduce(self, x: Any, axis: Any = None, keepdims: bool = False, where: Any = True) -> Any:
        """What a call does, on tracers."""
        arrays = [lift(y) for y in (x if isinstance(x, tuple) else (x,))]
        shape = ir.broadcast_shapes(*(y.dims for y in arrays))
        arrays = [broadcast_to(y, shape) for y in arrays]
        ask_numpy(np.sum, arrays[0], axis=axis)
        fold = Fold(arrays[0], axis, keepdims, where)
        index = Tracer(INT64, (graph.position(shape, sorted(fold.axes)),))
        lifted = self.lift(tuple(arrays) if isinstance(x, tuple) else arrays[0], index)
        form = _StateForm(self, lifted, common_type(*arrays))
        state = form.unpack(fold.states(form.recorded, form.pack(lifted)))
        count = promote(Tracer(INT64, (fold.count(),)), form.count_type)
        results, structure = trees.flatten(self.finish(state, count), _is_not_container)
        return trees.unflatten(
            structure, (fold.result(y.dtype, y.parts) for y in map(lift, results))
        )


def _is_not_container(x: Any) -> bool:
    return not isinstance(x, tuple | list | dict)


class _StateForm:
    """The types of a reducer's state, and its `combine` recorded for those types."""

    def __init__(self, reducer: Reducer, lifted: State, input_type: DType) -> None:
        self.identity = reducer.identity()
        if not isinstance(self.identity, tuple) or not self.identity:
            raise TypeError("identity must return a tuple with a number for each field")
        self.types = [_field_type(x, input_type) for x in self._fields(lifted, "lift")]
        while True:  # types only widen, so this ends
            merged = self._fields(reducer.combine(*map(self._variables, "ab")), "combine")
            widened = list(map(common_type, self._variables("a"), merged))
            if widened == self.types:
                break
            self.types = widened
        combined = self.pack(tuple(merged))
        if any(node.op not in _ALLOWED_IN_COMBINE for node in ir.walk(combined)):
            raise unsupported(
                f"arrays and traced arguments in {type(reducer).__name__}.combine",
                "it may use only its two states and plain numbers",
            )
        self.recorded = Recorded(self._nothing(), combined)
        floats = (dtypes.component(dtype) for dtype in self.types if is_inexact(dtype))
        self.count_type = next(floats, INT64)

    def _fields(self, state: Any, method: str) -> list[Operand]:
        if not isinstance(state, tuple) or len(state) != len(self.identity):
            raise TypeError(f"{method} must return a tuple of {len(self.identity)}, like identity")
        return [operand(field) for field in state]

    def pack(self, state: State) -> Parts:
        pairs = zip(map(operand, state), self.types, strict=True)
        return tuple(part for x, dtype in pairs for part in convert(_bounded(x, dtype), dtype))

    def unpack(self, nodes: Sequence[ir.Node]) -> State:
        rest = iter(nodes)
        fields = [Tracer(t, tuple(next(rest) for _ in range(_width(t)))) for t in self.types]
        return getattr(self.identity, "_make", tuple)(fields)  # _make: a named tuple

    def _variables(self, side: str) -> State:
        types = [working(dtype) for dtype in self.types for _ in range(_width(dtype))]
        return self.unpack([ir.variable((side, i), dtype) for i, dtype in enumerate(types)])

    def _nothing(self) -> Parts:
        values = reference.evaluate(self.pack(self.identity), {})
        return tuple(ir.const(value, value.dtype) for value in values)


def _width(dtype: DType) -> int:
    return 2 if dtype.kind == "c" else 1


def _field_type(x: Operand, input_type: DType) -> DType:
    if type_of(x) is not float:
        return supported(type_of(x))
    return dtypes.component(input_type) if is_inexact(input_type) or _is_infinity(x) else FLOAT64


def _is_infinity(x: Operand) -> bool:
    return type(x) is float and math.isinf(x)


def _bounded(x: Operand, dtype: DType) -> Operand:
    if _is_infinity(x) and not is_inexact(dtype):
        return dtypes.bounds(dtype)[bool(x == math.inf)]
    return x


_GROUP = 4  # elements in a sample state: enough for the higher moments to be defined


def check_laws(
    reducer: Reducer, samples: Any = None, *, rtol: float = 1e-5, atol: float = 1e-8
) -> None:
    """Raise AssertionError unless `combine` has an identity, and is commutative and associative.

    Groups of elements are drawn from `samples`, which is an array, or a tuple of arrays for a
    reducer that takes a tuple; by default from float64 numbers with many ties. Results are compared
    after `finish`, since one result may have several states.
    """
    rng = np.random.default_rng(0)
    samples = rng.standard_normal(16) if samples is None else samples
    arrays = np.broadcast_arrays(*(samples if isinstance(samples, tuple) else (samples,)))
    picks = rng.integers(arrays[0].size, size=(3 * _GROUP, 256))
    drawn = [array.ravel()[picks] for array in arrays]
    sides = functools.partial(_sides_of_laws, reducer, isinstance(samples, tuple))
    traced = trace(sides, *drawn)
    laws = trees.unflatten(traced.interface.results, iter(reference.run(traced, drawn)))
    for law, (left, right) in laws.items():
        for one, other in zip(left, right, strict=True):
            message = f"{type(reducer).__name__} breaks the law {law}"
            np.testing.assert_allclose(one, other, rtol, atol, err_msg=message)


def _sides_of_laws(reducer: Reducer, takes_tuple: bool, *drawn: Tracer) -> dict[str, Any]:
    """For each law, the results of two states that it says are alike."""
    rows = [tuple(x[row] for x in drawn) for row in range(3 * _GROUP)]
    lifted = [reducer.lift(x if takes_tuple else x[0], lift(i)) for i, x in enumerate(rows)]
    form = _StateForm(reducer, lifted[0], common_type(*drawn))

    def combine(a: Parts, b: Parts) -> Parts:
        return form.pack(reducer.combine(form.unpack(a), form.unpack(b)))

    def finish(state: Parts, groups: int) -> list[Any]:
        result = reducer.finish(form.unpack(state), promote(groups * _GROUP, form.count_type))
        return [lift(x) for x in trees.flatten(result, _is_not_container)[0]]

    a, b, c = (functools.reduce(combine, map(form.pack, lifted[i::3])) for i in range(3))
    empty = form.recorded.nothing
    laws = {
        "of identity, combine(identity, a) == a": (combine(empty, a), a, 1),
        "of identity, combine(a, identity) == a": (combine(a, empty), a, 1),
        "of identity, combine(identity, identity) == identity": (
            combine(combine(empty, empty), a),
            a,
            1,
        ),
        "of commutativity": (combine(a, b), combine(b, a), 2),
        "of associativity": (combine(combine(a, b), c), combine(a, combine(b, c)), 3),
    }
    return {law: (finish(x, groups), finish(y, groups)) for law, (x, y, groups) in laws.items()}
