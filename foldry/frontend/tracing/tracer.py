"""The stand-in for an array while a function is traced.

Every operator and method hands over to NumPy's function of the same meaning, and NumPy hands that
back through its dispatch protocols, to whichever module here `implements` it.
"""

from __future__ import annotations

import builtins
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeAlias, TypeVar

import numpy as np

from foldry.compiler.ir import Node
from foldry.core.dtypes import DType
from foldry.core.errors import unsupported
from foldry.core.sizes import Shape
from foldry.frontend.tracing import recording

Parts: TypeAlias = tuple[Node, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

BRANCH = "branching on the values of a traced array"
TO_NUMBER = "turning a traced array into Python numbers"

IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}


def implements(*originals: Any) -> Callable[[Function], Function]:
    """Make the decorated function what these NumPy functions do when they are given a tracer."""

    def register(function: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(originals, function))
        return function

    return register


def _dispatch(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return IMPLEMENTATIONS[original](*args, **kwargs)
    except Exception:
        # A hidden size may be the cause, so user code that catches this must not shape the graph.
        recording.current().distrust_hidden_sizes()
        raise


def _method(original: Any) -> Callable[..., Tracer]:
    def method(self: Tracer, /, *args: Any, **kwargs: Any) -> Any:
        return _dispatch(original, self, *args, **kwargs)

    return method


def _unary(ufunc: np.ufunc) -> Callable[[Tracer], Tracer]:
    return lambda self: self._operate(ufunc, self)


def _binary(ufunc: np.ufunc) -> Callable[[Tracer, Any], Tracer]:
    return lambda self, other: self._operate(ufunc, self, other)


def _reflected(ufunc: np.ufunc) -> Callable[[Tracer, Any], Tracer]:
    return lambda self, other: self._operate(ufunc, other, self)


def _arithmetic(ufunc: np.ufunc) -> tuple[Callable[[Tracer, Any], Tracer], ...]:
    """An operator with its reflected and its in-place form."""

    def in_place(self: Tracer, other: Any) -> Tracer:
        if self.is_scalar:
            return self._operate(ufunc, self, other)
        _dispatch(np.ufunc.__call__, ufunc, self, other, out=(self,))
        return self

    return _binary(ufunc), _reflected(ufunc), in_place


def _needs_value(what: str, advice: str = "") -> Callable[..., NoReturn]:
    def method(self: Tracer, /, *args: Any, **kwargs: Any) -> NoReturn:
        self.recording.needs_constructors = True
        self.demand_value(self.recording.callee or what, "" if self.recording.callee else advice)

    return method


class Memory(NamedTuple):
    """The tracers that would share one buffer in NumPy."""

    writable: bool
    aliases: list[weakref.ref[Tracer]]


class Origin(NamedTuple):
    """How a view that NumPy never copies follows its base, and how the base follows it."""

    read: Callable[[], Tracer]
    write: Callable[[Tracer], None] | None


class Ragged:
    """An operand whose size depends on the data. It handles its own operations with tracers."""

    refusal: Exception  # for returning it: names the line that made it


class Tracer:
    """A NumPy type, and nodes: two for a complex array, and of float32 for 16-bit floats."""

    __slots__ = ("__weakref__", "dtype", "memory", "origin", "parts", "recording")
    __array_priority__ = 1000
    device = "cpu"  # what NumPy's `device=` takes. Kernels run where the arrays really are.

    weak_type: type | None = None  # int or float, in a stand-in for a Python number

    def __init__(self, dtype: DType, parts: Parts) -> None:
        self.dtype, self.parts = dtype, parts
        self.memory: Memory | None = None
        self.origin: Origin | None = None
        self.recording = recording.current()
        self.recording.tracers.append(weakref.ref(self))
        if len(self.recording.tracers) > recording.MAX_NODES:
            raise recording.too_large()

    @property
    def dims(self) -> Shape:
        """The shape as the compiler sees it. Unlike `shape`, this reveals nothing to the user."""
        return self.parts[0].shape

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def is_scalar(self) -> bool:
        """Whether NumPy would have an immutable scalar here, and not an array."""
        return self.memory is None and not self.dims

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets `isinstance(w, np.ndarray)` take the branch that it takes without tracing."""
        return self.dtype.type if self.is_scalar else np.ndarray

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def demand_value(self, what: str, advice: str = "") -> NoReturn:
        self.recording.demand_value(self.parts, what, advice)

    def check_fits(self, dtype: DType) -> None:
        """See to it that a Python int overflows `dtype` with an error, as in NumPy."""
        self.demand_value(f"mixing this Python int with an array of {dtype}")

    def _operate(self, ufunc: np.ufunc, *operands: Any) -> Tracer:
        result: Tracer = self.__array_ufunc__(ufunc, "__call__", *operands)
        return result

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(x, Ragged) for x in inputs):
            return NotImplemented
        if getattr(np.ufunc, method) not in IMPLEMENTATIONS:
            raise unsupported(f"{'numpy.' * hasattr(np, ufunc.__name__)}{ufunc.__name__}.{method}")
        return _dispatch(getattr(np.ufunc, method), ufunc, *inputs, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function not in IMPLEMENTATIONS:
            self.demand_value(f"{function.__module__}.{function.__name__}")
        return _dispatch(function, *args, **kwargs)

    def __array_namespace__(self, *, api_version: str | None = None) -> Any:
        return np.empty(0).__array_namespace__(api_version=api_version)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        if name == "parts":  # taken away by a write to an alias
            if self.origin:
                self.parts = self.origin.read().parts
                return self.parts
            raise unsupported(
                "using an array after another view of its memory was changed in place",
                "write `a = a + b` for `a += b`",
            )
        if not name.startswith("_") and hasattr(np.ndarray, name):
            self.demand_value(f"ndarray.{name}")
        raise AttributeError(f"a traced array has no attribute {name!r}")

    def __repr__(self) -> str:
        self.recording.distrust_hidden_sizes()
        self.recording.hand_over("formatting an array")
        return f"Tracer({self.dtype.name}{list(self.dims)})"

    def __len__(self) -> int:
        if not self.dims:
            raise TypeError("len() of unsized object")
        return operator.index(np.size(self, 0))

    def __iter__(self) -> Iterator[Tracer]:
        if not self.dims:
            raise TypeError("iteration over a 0-d array")
        return (self[row] for row in range(len(self)))

    def __copy__(self) -> Tracer:
        return self.copy()

    def __deepcopy__(self, memo: Any) -> Tracer:
        return self.copy()

    def reshape(self, *shape: Any, **kwargs: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, **kwargs)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self, order: Any = "C") -> Tracer:
        return self.ravel(order).copy()

    def conjugate(self) -> Tracer:
        """Unlike the function, NumPy's method gives a real array itself."""
        return self._operate(np.conjugate, self) if self.dtype.kind == "c" else self

    __bool__ = _needs_value(BRANCH, "use numpy.where")
    __int__ = __index__ = __float__ = __complex__ = tolist = _needs_value(
        TO_NUMBER, "return it, and convert the result"
    )
    __array__ = _needs_value("turning a traced array into a NumPy array")

    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __pow__, __rpow__, __ipow__ = _arithmetic(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __divmod__, __rdivmod__ = _binary(np.divmod), _reflected(np.divmod)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __eq__, __ne__ = _binary(np.equal), _binary(np.not_equal)  # type: ignore[assignment]
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)
    conj = conjugate
    __getitem__, __setitem__ = _method(operator.getitem), _method(operator.setitem)

    shape, size = property(_method(np.shape)), property(_method(np.size))
    real, imag = property(_method(np.real)), property(_method(np.imag))
    T, mT = property(_method(np.transpose)), property(_method(np.matrix_transpose))

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, argmax, argmin = map(_method, (np.max, np.min, np.argmax, np.argmin))
    all, any, dot, clip, round = map(_method, (np.all, np.any, np.dot, np.clip, np.round))
    astype, copy, take = map(_method, (np.astype, np.copy, np.take))
    ravel, squeeze, swapaxes = map(_method, (np.ravel, np.squeeze, np.swapaxes))
    repeat, diagonal, trace = map(_method, (np.repeat, np.diagonal, np.trace))
    item, __round__ = _method(np.ndarray.item), _method(builtins.round)

    def fill(self, value: Any) -> None:
        if np.ndim(value):
            raise ValueError("setting an array element with a sequence.")
        self[...] = value
