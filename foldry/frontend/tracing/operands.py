"""Whatever an operation is given, as tracers and as nodes of the type that it computes in."""

from typing import Any, TypeAlias

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.core import dtypes
from foldry.core.dtypes import BOOL, FLOAT32, FLOAT64, HALVES, INT64, DType
from foldry.core.errors import UnsupportedError, unsupported
from foldry.core.sizes import Shape
from foldry.core.spec import Spec
from foldry.frontend.tracing import recording
from foldry.frontend.tracing.tracer import Memory, Parts, Ragged, Tracer
from foldry.runtime.arrays import is_array

# Python's numbers stay as they are until the other operands have settled their type (NEP 50).
Operand: TypeAlias = Tracer | int | float | complex
PYTHON_NUMBERS = (int, float, complex)

UNSET: Any = np._NoValue  # the default in NumPy's own signatures

_WORKING = {
    dtype: FLOAT32 if dtype in HALVES else dtypes.component(dtype) for dtype in dtypes.SUPPORTED
}


class Times(Tracer):
    """A datetime64 or timedelta64 array, as int64 `ticks` of its unit.

    Asking for its `parts` is refused, so no operation can take the ticks for plain integers.
    """

    __slots__ = ("ticks",)

    def __init__(self, dtype: DType, ticks: Tracer) -> None:
        super().__init__(dtype, ())
        self.ticks = ticks
        del self.parts

    @property
    def dims(self) -> Shape:
        return self.ticks.dims

    def __getattr__(self, name: str) -> Any:
        if name == "parts":
            raise time_refusal(self.dtype)
        return super().__getattr__(name)


def time_refusal(dtype: DType) -> UnsupportedError:
    return unsupported(
        f"this use of {dtype}", "only extremes, their indices, sums and means of times are traced"
    )


def supported(dtype: Any) -> DType:
    """The type of number that `dtype` names, or an UnsupportedError."""
    if isinstance(dtype, np.dtype) and dtype in _WORKING:
        return dtype
    known = Spec((), dtype).dtype
    if dtypes.is_time(known):
        raise time_refusal(known)
    return known


def working(dtype: DType) -> DType:
    """The type of the nodes that hold a tracer of `dtype`."""
    return _WORKING[supported(dtype)]


def is_inexact(dtype: DType) -> bool:
    return working(dtype).kind == "f"


def operand(x: Any) -> Operand:
    return x if type(x) in PYTHON_NUMBERS else lift(x)


def lift(x: Any) -> Tracer:
    """`numpy.asarray`, for tracers."""
    if isinstance(x, Tracer):
        if x.recording is not recording.ACTIVE.get():
            raise recording.escaped()
        return x
    if isinstance(x, Ragged):
        raise ragged()
    if isinstance(x, (np.generic, *PYTHON_NUMBERS)):
        dtype = supported(np.asarray(x).dtype)
        return Tracer(dtype, _literal(x, dtype))
    if isinstance(x, np.ma.MaskedArray | np.matrix):
        raise unsupported(f"capturing a {type(x).__name__}", "use a plain array")
    if is_array(x):
        return from_input(recording.current().capture(x))
    if holds_tracer(x):
        return lift(np.stack([lift(item) for item in x]))
    return lift(np.asarray(x))


def lift_out_of_reach(array: Any) -> Tracer:
    """The tracer for an array that the function will not be given, and so cannot change."""
    return from_input(recording.current().capture(array, may_change=False))


def ragged() -> UnsupportedError:
    return unsupported(
        "this use of indexing with a boolean mask",
        "the size would depend on the data; reduce `x[mask]`, or use numpy.where or where=",
    )


def holds_tracer(x: Any) -> bool:
    return any(map(holds_tracer, x)) if isinstance(x, list | tuple) else isinstance(x, Tracer)


def from_input(nodes: Parts) -> Tracer:
    """The tracer for an array that belongs to the caller."""
    dtype = nodes[0].dtype if len(nodes) == 1 else np.promote_types(nodes[0].dtype, np.complex64)
    result = Tracer(dtype, tuple(ir.cast(node, working(dtype)) for node in nodes))
    if dtypes.is_time(given := recording.current().inputs[nodes[0].number].spec.dtype):
        result = Times(given, result)
    result.memory = Memory(writable=False, aliases=[])
    return result


def type_of(x: Operand) -> Any:
    """What `ufunc.resolve_dtypes` takes: a dtype, or the Python type of a weakly typed number."""
    return (x.weak_type or x.dtype) if isinstance(x, Tracer) else type(x)


def dims_of(x: Operand) -> Shape:
    return x.dims if isinstance(x, Tracer) else ()


def common_type(*operands: Operand) -> DType:
    types = map(type_of, operands)
    return supported(np.result_type(*(t() if isinstance(t, type) else t for t in types)))


def convert(x: Operand, dtype: DType) -> Parts:
    """The nodes of `x` as `dtype`. Does not round to 16-bit floats."""
    if not isinstance(x, Tracer):
        return _literal(x, dtype)
    if x.dtype == dtype:
        return x.parts
    if x.weak_type is int and dtype.kind in "iu" and dtype != INT64:
        x.check_fits(dtype)
    if not is_inexact(dtype):
        x = rounded(x)
    if dtype == BOOL:
        return (truth(*x.parts),)
    parts = tuple(ir.cast(part, working(dtype)) for part in x.parts)
    if dtype.kind != "c":
        return parts[:1]
    return parts if len(parts) == 2 else (parts[0], filled(0, parts[0].dtype, x.dims))


def rounded(x: Tracer) -> Tracer:
    """What a comparison, a test or a rounding must see: a 16-bit float as an array holds it."""
    return cast(x, x.dtype) if x.dtype in HALVES else x


def as_operand(x: Operand, dtype: DType) -> Parts:
    """`convert`, except that a Python number is first rounded to a 16-bit float, as in NumPy."""
    return cast(x, dtype).parts if isinstance(type_of(x), type) else convert(x, dtype)


def promote(x: Operand, dtype: DType) -> Tracer:
    """A new tracer for `x` as `dtype`. Does not round to 16-bit floats."""
    return Tracer(dtype, convert(x, dtype))


def cast(x: Operand, dtype: DType) -> Tracer:
    """A cast that the user asked for, which does round."""
    if dtype in HALVES and not isinstance(x, Tracer):
        with np.errstate(over="ignore"):
            return promote(float(np.array(float(x.real), dtype)), dtype)
    if dtype in HALVES:
        return Tracer(dtype, (ir.cast(stored(x, dtype)[0], FLOAT32),))
    return promote(x, dtype)


def as_element_of(value: Any, dtype: DType) -> Tracer:
    """A value to be written to an array. Python's numbers must fit, in a list too."""
    if isinstance(value, list | tuple) and not holds_tracer(value):
        value = np.array(value, dtype)
    x = operand(value)
    return x if isinstance(x, Tracer) and not x.weak_type else cast(x, dtype)


def stored(x: Operand, dtype: DType) -> Parts:
    """The nodes of `x` as an array of `dtype` holds them."""
    if isinstance(x, Times) and x.dtype == dtype:
        return x.ticks.parts
    if dtype not in HALVES:
        return convert(x, dtype)
    # Going through float32 would round a float64 twice.
    is_double = not isinstance(x, Tracer) or working(x.dtype) == FLOAT64
    (node,) = convert(x, FLOAT64 if is_double else FLOAT32)
    was_widened = node.op is Op.CAST and node.args[0].dtype == dtype
    return (node.args[0] if was_widened else ir.cast(node, dtype),)


def _literal(value: Any, dtype: DType) -> Parts:
    parts = (value.real, value.imag) if dtype.kind == "c" else (value,)
    return tuple(graph.literal(part, working(dtype)) for part in parts)


def filled(value: float, dtype: DType, shape: Shape) -> Node:
    return graph.broadcast_to(ir.const(value, dtype), shape)


def truth(real: Node, imag: Node | None = None) -> Node:
    """Whether a number is not zero."""
    if imag is not None:
        return truth(real) | truth(imag)
    return real if real.dtype == BOOL else ~ir.equal(real, 0)


def check_broadcasts(shape: Shape, target: Shape) -> None:
    if ir.broadcast_shapes(shape, target) != target:
        raise ValueError(f"could not broadcast an array from shape {shape} into shape {target}")


def check_casting(source: DType, target: DType, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise TypeError(
            f"Cannot cast array data from {source!r} to {target!r} "
            f"according to the rule {casting!r}"
        )


def mask_of(where: Any, shape: Shape) -> Node | None:
    """The node for a `where=` argument, or None if it keeps every element."""
    if where is True or where is UNSET:
        return None
    mask = lift(where)
    if isinstance(where, Tracer | np.ndarray):
        check_casting(mask.dtype, BOOL, "safe")
    check_broadcasts(mask.dims, shape)
    return truth(*mask.parts)


def widened(x: Tracer) -> Tracer:
    """A 16-bit float as float32, for formulas whose own constants and tests must not round."""
    return promote(x, FLOAT32) if x.dtype in HALVES else x


def as_inexact(x: Tracer) -> Tracer:
    """Integers and bools as float64."""
    return promote(x, x.dtype if is_inexact(x.dtype) else FLOAT64)
