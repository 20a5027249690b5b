"""Tracers that stand for numbers: scalar arguments, and sizes that were given by name."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.core import sizes
from foldry.core.dtypes import FLOAT64, INT64, DType
from foldry.core.errors import unsupported
from foldry.core.sizes import Shape, Size, is_natural
from foldry.frontend.tracing import recording
from foldry.frontend.tracing.operands import PYTHON_NUMBERS, promote, type_of, working
from foldry.frontend.tracing.tracer import Tracer

# Python's floats and NumPy's agree on these, wherever Python's give a float at all.
_FLOAT_OPERATORS: dict[np.ufunc, Callable[..., Any]] = {
    np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul, np.abs: abs,
    np.divide: operator.truediv, np.power: operator.pow, np.negative: operator.neg,
}  # fmt: skip
_INT_OPERATORS = {np.add, np.subtract, np.multiply, np.negative, np.abs}
_LARGEST_INT = 2.0**62  # short enough of int64's limit that a rounded estimate can tell
_OVERFLOW = Failure("OverflowError", "a Python int computed from an array has reached 2**62")

_SIZE_OPERATORS: dict[np.ufunc, Callable[..., Size]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.negative: operator.neg,
    np.floor_divide: operator.floordiv,
    np.remainder: lambda a, b: a - a // b * b,
}


class Number(Tracer):
    """A Python or NumPy scalar. What only its value can answer is traced again with the value."""

    __slots__ = ("in_python", "kind", "weak_type")

    def __init__(self, kind: type, node: Node) -> None:
        super().__init__(node.dtype, (ir.cast(node, working(node.dtype)),))
        self.kind = kind
        # Computes it from a call's inputs, if they are all that it depends on.
        self.in_python: Callable[[Sequence[Any]], Any] | None = None
        self.weak_type = kind if kind in PYTHON_NUMBERS else None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets `isinstance(eps, float)` take the branch that it takes without tracing."""
        return self.kind

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Tracer:
        if any(isinstance(x, list | tuple | str) for x in operands):
            self.demand_value("repeating a sequence by this number")
        types = [int if type(x) is bool else type_of(x) for x in operands]
        if not all(any(t is python for python in PYTHON_NUMBERS) for t in types):
            return super()._operate(ufunc, *operands)
        return self._python_arithmetic(ufunc, operands)

    def _python_arithmetic(self, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Tracer:
        """Between Python numbers the result is one too, and so is weakly typed."""
        is_whole = ufunc in _INT_OPERATORS and all(isinstance(x, int) for x in operands)
        if is_whole and any(map(depends_on_data, operands)):
            return self._whole_arithmetic(ufunc, operands)
        is_float = ufunc is np.divide or any(type_of(x) is float for x in operands)
        if ufunc not in _FLOAT_OPERATORS or not is_float or complex in map(type, operands):
            self.demand_value(f"numpy.{ufunc.__name__} of this Python number")
        result = Number(float, *super()._operate(ufunc, *operands).parts)
        if self.recording.is_exact:
            self._rehearse(result, _FLOAT_OPERATORS[ufunc], operands)
        return result

    def _rehearse(self, result: "Number", operation: Any, operands: tuple[Any, ...]) -> None:
        """Python raises where a kernel gives an infinity, so each call tries those steps first."""
        if operation is operator.pow and not isinstance(operands[1], int):  # it may be complex
            self.demand_value("this power of a Python number")
        getters = [x.in_python if isinstance(x, Number) else lambda _, x=x: x for x in operands]
        if known := [getter for getter in getters if getter is not None] * all(getters):
            result.in_python = lambda inputs: operation(*[get(inputs) for get in known])
        divides = operation is operator.truediv
        if operation is operator.pow or (
            divides and (isinstance(operands[1], Number) or not operands[1])
        ):
            if result.in_python:
                self.recording.rehearsals.append(result.in_python)
            else:
                self.recording.hand_over("Python's arithmetic on a number from an array")

    def _whole_arithmetic(self, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Tracer:
        """Python's ints do not wrap, so a result that an int64 may not hold is an error."""
        self.recording.hand_over("Python's arithmetic on a number from an array")
        (result,) = super()._operate(ufunc, *operands).parts
        estimate = super()._operate(ufunc, *(promote(x, FLOAT64) for x in operands))
        (too_large,) = (abs(estimate) >= _LARGEST_INT).parts
        return Number(int, graph.check(result, too_large, _OVERFLOW))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(self.kind, name):
            self.demand_value(f"{self.kind.__name__}.{name}")
        return super().__getattr__(name)

    def _needs_value(self, *args: Any) -> NoReturn:
        self.demand_value("reading the value of this number")

    __hash__ = __repr__ = __format__ = __trunc__ = __round__ = item = _needs_value


class Extent(Number):
    """A size that was given by name, as an element of `x.shape`."""

    __slots__ = ("formula",)

    def __init__(self, formula: Size) -> None:
        super().__init__(int, graph.size_value(formula))
        self.formula = formula

    def demand_value(self, what: str, advice: str = "") -> NoReturn:
        raise unsupported(
            f"comparing the named size {self.formula}, or turning it into a Python number",
            "give the Spec a number for that size",
        )

    def check_fits(self, dtype: DType) -> None:
        failure = Failure("OverflowError", f"the size {self.formula} is out of bounds for {dtype}")
        for margin in (self.formula - np.iinfo(dtype).min, np.iinfo(dtype).max - self.formula):
            self.parts = (self.recording.require(self.parts[0], margin, failure),)

    def _python_arithmetic(self, ufunc: np.ufunc, operands: tuple[Any, ...]) -> Any:
        if ufunc is np.power and type(operands[1]) is int:
            if operands[1] >= 0:
                return shown(sizes.product([self.formula] * operands[1]))
            operands = (self, float(operands[1]))
        are_sizes = all(isinstance(x, int) and not depends_on_data(x) for x in operands)
        if ufunc in (np.divide, np.power) or not are_sizes:
            return super()._python_arithmetic(ufunc, operands)
        formulas = as_shape(operands)
        if ufunc in (np.equal, np.not_equal) and formulas[0] == formulas[1]:
            return ufunc is np.equal
        divides = ufunc in (np.floor_divide, np.remainder)
        if ufunc not in _SIZE_OPERATORS or (divides and not is_natural(formulas[1])):
            self.demand_value(ufunc.__name__)
        return shown(_SIZE_OPERATORS[ufunc](*formulas))

    def __repr__(self) -> str:  # type: ignore[override]
        return str(self.formula)


def shown(size: Size) -> Any:
    """A size as user code sees it."""
    recording.current().reveal(size)
    return size if isinstance(size, int) else Extent(size)


def as_size(size: Any) -> Size:
    """A size that user code gave."""
    if isinstance(size, Extent):
        return size.formula
    return size if isinstance(size, sizes.Symbolic) else operator.index(size)


def as_shape(shape: Any) -> Shape:
    is_sequence = isinstance(shape, tuple | list | range) or np.ndim(shape) > 0
    return tuple(map(as_size, shape if is_sequence else [shape]))


def depends_on_data(x: Any) -> bool:
    """As the result of an argmax does. Any other number can be had by tracing again."""
    return isinstance(x, Tracer) and any(node.op is Op.INPUT for node in ir.walk(x.parts))


def is_by_value(x: Any) -> bool:
    """Whether a launch can pass this number as it is."""
    return not isinstance(x, int) or np.iinfo(INT64).min <= x <= np.iinfo(INT64).max
