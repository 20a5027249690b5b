"""Calling a ufunc: NumPy picks the types, and the tables of arithmetic give the nodes."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.compiler.ir.reducers import OR
from foldry.core.dtypes import BOOL, HALVES, DType
from foldry.core.errors import unsupported
from foldry.frontend.numpy_ops import arithmetic, complex_arithmetic, special
from foldry.frontend.tracing import recording
from foldry.frontend.tracing.aliasing import assign, writable
from foldry.frontend.tracing.operands import (
    Operand,
    as_operand,
    cast,
    check_casting,
    dims_of,
    lift,
    mask_of,
    operand,
    rounded,
    supported,
    type_of,
)
from foldry.frontend.tracing.tracer import Parts, Tracer, implements

_COMPARISONS = {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal}
# These jump, so the rounding of a 16-bit operand can change the whole result.
_DISCONTINUOUS = _COMPARISONS | {
    np.isnan, np.isinf, np.isfinite, np.sign, np.heaviside,
    np.floor, np.ceil, np.trunc, np.rint, np.floor_divide, np.remainder, np.fmod, np.divmod,
}  # fmt: skip
_NEGATIVE_POWER = Failure("ValueError", "Integers to negative integer powers are not allowed.")
# Under its Array API switch, SciPy's public names are wrappers of the ufuncs in this module.
_MODULES = {"numpy": "numpy", "scipy.special": "scipy.special._ufuncs"}
_REAL_FORMS = {"numpy": arithmetic.REAL, "scipy.special": special.REAL}

# Ufuncs with core dimensions, such as matmul: the module that has them fills this in.
GENERALIZED: dict[str, Callable[..., Tracer]] = {}


def elementwise(ufunc: np.ufunc, *inputs: Any) -> Tracer:
    """`ufunc(*inputs)`, traced even if no input is a tracer."""
    result: Tracer = call(ufunc, *inputs)
    return result


@implements(np.ufunc.__call__)
def call(ufunc: np.ufunc, *inputs: Any, out: Any = None, where: Any = True, **options: Any) -> Any:
    if ufunc.signature and ufunc.__name__ in GENERALIZED:
        results = [GENERALIZED[ufunc.__name__](*inputs, **options)]
    else:
        results = _compute(ufunc, [operand(x) for x in inputs], **options)
    for number, target in enumerate(out or ()):
        if target is not None:
            casting = options.get("casting", "same_kind")
            check_casting(results[number].dtype, writable(target).dtype, casting)
            results[number] = assign(target, results[number], mask_of(where, target.dims))
    if out is None and where is not True:
        raise unsupported(f"numpy.{ufunc.__name__} with where= and no out=", "use numpy.where")
    return results[0] if len(results) == 1 else tuple(results)


@implements(np.ufunc.outer)
def _outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    a, b = lift(a), lift(b)
    return call(ufunc, a[(..., *[None] * b.ndim)], b, **options)


def _compute(
    ufunc: np.ufunc,
    operands: list[Operand],
    dtype: Any = None,
    casting: str = "same_kind",
    order: str = "K",
    subok: bool = True,
    signature: Any = None,
) -> list[Tracer]:
    if signature is not None:
        raise unsupported("a ufunc's signature=", "use dtype=")
    if ufunc in _COMPARISONS:
        operands = _comparable(*operands)
    types = loop_types(ufunc, tuple(map(type_of, operands)), dtype, casting)
    shape = ir.broadcast_shapes(*map(dims_of, operands))
    if ufunc in _DISCONTINUOUS:
        operands = [rounded(x) if isinstance(x, Tracer) else x for x in operands]
    if ufunc is np.power:
        values: Any = _power(operands[0], operands[1], types[0])
    else:
        values = _evaluate(ufunc, list(map(as_operand, operands, types)))
    results = []
    for value, result_type in zip(
        values if ufunc.nout > 1 else [values], types[ufunc.nin :], strict=True
    ):
        parts = (value,) if isinstance(value, Node) else value
        results.append(Tracer(result_type, tuple(graph.broadcast_to(x, shape) for x in parts)))
    return results


@functools.lru_cache(maxsize=4096)
def loop_types(
    ufunc: np.ufunc, types: tuple[Any, ...], dtype: Any = None, casting: Any = "same_kind"
) -> tuple[DType, ...]:
    """The types of the operands and then of the results, as NumPy's loop has them."""
    name, library = ufunc.__name__, _library(ufunc)
    if not library or (name not in _REAL_FORMS[library] and name not in GENERALIZED):
        raise unsupported(full_name(ufunc))
    if all(isinstance(t, type) for t in types):
        types = tuple(map(np.dtype, types))
    wanted = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    resolved = ufunc.resolve_dtypes(types + (None,) * ufunc.nout, signature=wanted, casting=casting)
    if name.startswith("logical_"):
        return (BOOL,) * len(resolved)
    return tuple(map(supported, resolved))


def full_name(ufunc: np.ufunc) -> str:
    """Such as `scipy.special.gammaln`. A ufunc does not know its own module."""
    library = _library(ufunc)
    return f"{library}.{ufunc.__name__}" if library else f"the ufunc {ufunc.__name__}"


def _library(ufunc: np.ufunc) -> str:
    for library, module in _MODULES.items():
        if getattr(sys.modules.get(module), ufunc.__name__, None) is ufunc:
            return library
    return ""


def _evaluate(ufunc: np.ufunc, operands: Sequence[Parts]) -> Any:
    if len(operands[0]) == 1:
        return _REAL_FORMS[_library(ufunc)][ufunc.__name__](*(node for (node,) in operands))
    if ufunc.__name__ not in complex_arithmetic.COMPLEX:
        raise unsupported(f"{full_name(ufunc)} of complex numbers")
    return complex_arithmetic.COMPLEX[ufunc.__name__](*operands)


def _comparable(a: Operand, b: Operand) -> list[Operand]:
    return [_comparable_with(a, b), _comparable_with(b, a)]


def _comparable_with(x: Operand, other: Operand) -> Operand:
    if not isinstance(other, Tracer) or (type_of(x) is not int and type_of(x) is not float):
        return x
    if other.dtype in HALVES:  # so that a 16-bit 0.1 equals 0.1
        return cast(x, other.dtype)
    if type(x) is int and other.dtype.kind in "iu":
        limits = np.iinfo(other.dtype)
        return x if limits.min <= x <= limits.max else math.inf if x > 0 else -math.inf
    return x


def _power(base: Operand, exponent: Operand, dtype: DType) -> Any:
    if isinstance(exponent, Tracer) and exponent.weak_type is int and dtype.kind in "iu":
        exponent.demand_value("this power of an integer")
    x, y = as_operand(base, dtype), as_operand(exponent, dtype)
    if len(x) == 2 and isinstance(exponent, int | float) and not isinstance(exponent, Tracer):
        return complex_arithmetic.constant_power(x, exponent) or _evaluate(np.power, [x, y])
    if len(x) == 1 and (known := _known_value(y[0])) is not None:
        if dtype.kind == "i" and known < 0:
            raise _NEGATIVE_POWER.exception()
        return arithmetic.constant_power(x[0], known) or _evaluate(np.power, [x, y])
    result = _evaluate(np.power, [x, y])
    return fail_if_any(result, y[0] < 0, _NEGATIVE_POWER) if dtype.kind == "i" else result


def _known_value(node: Node) -> Any:
    node = node.args[0] if node.op is Op.CAST else node
    return ir.value_of(node).item() if node.op is Op.LITERAL else None


def fail_if_any(x: Node, failed: Node, failure: Failure) -> Node:
    """`x`, in a graph that raises `failure` if any element of `failed` is true."""
    if failed.shape:
        (anywhere,) = graph.reduce(OR, [failed], range(len(failed.shape)))
        failed = graph.view(anywhere, (), [graph.Source(None)] * len(failed.shape))
    recording.current().checks.add(failed)
    return graph.check(x, failed, failure)
