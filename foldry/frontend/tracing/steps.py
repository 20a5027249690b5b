"""What a NumPy call would give for operands of some kinds, found once by tracing it alone."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from foldry.compiler import ir
from foldry.compiler.fusion import assembling
from foldry.compiler.ir import Op, composites
from foldry.core import sizes
from foldry.core.dtypes import BOOL
from foldry.core.errors import UnsupportedError, raise_if_signalled
from foldry.frontend.numpy_ops.indexing import MOST_GATHERED
from foldry.frontend.numpy_ops.selection import Selection
from foldry.frontend.numpy_ops.stand_ins import traced_form
from foldry.frontend.tracing.aliasing import as_array
from foldry.frontend.tracing.capturing import GATHERING_PIECES, argument, check_layout
from foldry.frontend.tracing.layouts import Kind, memory_order
from foldry.frontend.tracing.recording import Recording, Retrace
from foldry.frontend.tracing.rewriting import OPERATIONS
from foldry.frontend.tracing.routing import name_of
from foldry.frontend.tracing.scalars import Number
from foldry.frontend.tracing.tracer import TO_NUMBER, Tracer

# A template is `HOLE`, `(None, value, ...)`, or `(tuple, *templates)` and likewise for a slice.
HOLE: Any = "operand"
_COMPUTING = ir.ELEMENTWISE | {Op.REDUCE, Op.GATHER, *composites.PIECEWISE}
_MOST_PASSES, _FUNCTION_PASSES = 4, 5  # that NumPy makes for a call, and that `exp` is worth
_ONE_PASS = {
    "sum", "prod", "mean", "average", "max", "min", "amax", "amin", "nanmax", "nanmin", "argmax",
    "argmin", "any", "all", "count_nonzero", "reduce", "where", "clip", "einsum", "vecdot",
}  # fmt: skip
_ROW_BYTES = 500  # what entering the inner loop is worth
_BLAS = {operator.matmul, np.matmul, np.dot, np.ndarray.dot, np.vdot, np.inner}


class Step:
    """A call with holes for its operands. Equal ones are one object."""

    def __init__(self, fn: Any, template: Any, written: int | None) -> None:
        self.fn, self.template, self.written = fn, template, written

    def __call__(self, operands: list[Any], *, is_traced: bool = False) -> Any:
        """A write goes to a copy, which is the result."""
        if self.written is not None:
            operands[self.written] = np.copy(operands[self.written])
        args, keywords = _filled(self.template, iter(operands))
        kwargs = dict(keywords)
        result = (traced_form(self.fn, args, kwargs) if is_traced else self.fn)(*args, **kwargs)
        return result if self.written is None else operands[self.written]


_step = functools.lru_cache(maxsize=4096)(Step)


class Outcome(NamedTuple):
    """Without a step, the call is NumPy's to make."""

    step: Step | None = None
    kind: Any = None
    cause: str = ""  # why it is NumPy's, or why its value is needed at once
    only_reads: bool = False
    viewed: int | None = None  # the operand whose memory the result may share
    is_operand: bool = False  # whether the call returns the viewed or written array itself
    keeps_mask: bool = False
    reduces: bool = False
    size: int = 0  # of the largest array that it computes or reduces
    traffic: int = 0  # NumPy's work, as bytes of simple passes; none where BLAS is at the limit


@functools.lru_cache(maxsize=4096)
def outcome_of(fn: Any, template: Any, *kinds: Any) -> Outcome:
    """Each kind is that of an array, or the type of a number."""
    try:
        with Recording(is_exact=True) as recording:
            masks: dict[Kind, Tracer] = {}
            operands = [_sample(recording, kind, masks) for kind in kinds]
            before = [x.parts if isinstance(x, Tracer) else None for x in operands]
            result = Step(fn, template, None)(operands, is_traced=True)
            changed = [n for n, old in enumerate(before) if old and operands[n].parts is not old]
            x = operands[changed[0]] if changed else result
            if len(changed) > 1 or not (result is x or result is None):
                return Outcome(cause=name_of(fn))
            if not isinstance(x, Tracer | Selection):
                return Outcome(only_reads=result is not None)
            outcome = _described(_step(fn, template, next(iter(changed), None)), x, operands)
            keeps_mask = isinstance(x, Selection) and any(x.mask is y for y in masks.values())
            is_operand = any(result is y for y in operands)
            return outcome._replace(is_operand=is_operand, keeps_mask=keeps_mask)
    except UnsupportedError as error:
        return Outcome(cause=error.cause)
    except (Exception, Retrace) as error:  # NumPy will say what is wrong
        raise_if_signalled(error)
        return Outcome(cause=name_of(fn))


def _filled(template: Any, operands: Iterator[Any]) -> Any:
    if template is HOLE or template[0] is None:
        return next(operands) if template is HOLE else template[1]
    items = [_filled(item, operands) for item in template[1:]]
    return tuple(items) if template[0] is tuple else slice(*items)


def _sample(recording: Recording, kind: Any, masks: dict[Kind, Tracer]) -> Any:
    if isinstance(kind, type):
        return argument(recording, "", kind(1))
    x = argument(recording, "", kind := Kind(*kind))
    if not kind.mask_rank:
        return x.copy() if kind.is_scalar else as_array(x.copy())  # a copy can be written to
    mask = Kind(kind.shape[: kind.mask_rank], BOOL)
    return Selection(x, masks.setdefault(mask, argument(recording, "", mask)))


def _described(step: Step, result: Any, operands: list[Any]) -> Outcome:
    x, rank = (result.values, result.mask.ndim) if type(result) is Selection else (result, 0)
    check_layout(x)
    for cause, _, _ in x.recording.handovers:
        if cause != TO_NUMBER:  # for which the graph raises, and NumPy then takes over
            return Outcome(cause=cause, only_reads=step.written is None)
    nodes = ir.walk(x.parts)
    if cause := _why_numpy_copies(x, nodes):
        return Outcome(cause=cause, only_reads=step.written is None)
    work = [n.args[0] if n.op is Op.REDUCE else n for n in nodes if n.op in _COMPUTING]
    viewed = next((n for n, y in enumerate(operands) if y is result or _shares_memory(x, y)), None)
    work = work or [x.parts[0]]  # a copy
    is_blas = step.fn in _BLAS and x.dtype.char in "fdFD"
    is_free = is_blas or step.fn is len or (viewed is not None and step.written is None)
    cause = f"{name_of(step.fn)}, which may raise" if any(n.op is Op.CHECK for n in nodes) else ""
    return Outcome(
        step,
        Kind(x.dims, x.dtype, memory_order(x.parts[0], x.recording.orders), x.is_scalar, rank),
        TO_NUMBER if isinstance(x, Number) else cause,
        only_reads=step.written is None,
        viewed=viewed if step.written is None else None,
        reduces=any(node.op is Op.REDUCE for node in nodes),
        size=max(map(_count, work)),
        traffic=0 if is_free else _numpys_traffic(step.fn, work, x, operands),
    )


def _why_numpy_copies(x: Tracer, nodes: list[ir.Node]) -> str:
    """One step cannot see what will read its pieces, so it assumes the worst."""
    for node in filter(composites.is_composite, nodes):
        is_large = _count(node) > MOST_GATHERED
        if node.op is Op.UPDATE and is_large and not composites.is_uniform(node.args[1]):
            return "assigning to part of a large array"  # NumPy does not copy the rest of it.
        if is_large:
            gathered = assembling.gathered_elements(x.parts, are_results=False)
            return GATHERING_PIECES if sizes.evaluate(gathered, {}) > MOST_GATHERED else ""
    return ""


def _count(node: ir.Node) -> int:
    return math.prod(node.shape)  # type: ignore[arg-type]


def _numpys_traffic(fn: Any, work: list[ir.Node], result: Tracer, operands: list[Any]) -> int:
    is_one_pass = (
        type(fn) is np.ufunc or id(fn) in OPERATIONS or getattr(fn, "__name__", "") in _ONE_PASS
    )
    passes = sum(sorted(map(_traffic, work))[-1 if is_one_pass else -_MOST_PASSES :])
    # A broadcast, or a reduction along an axis, enters NumPy's inner loop once for each row.
    shapes = {y.dims for y in (result, *operands) if type(y) is Tracer and y.dims}
    widest = max(work, key=_count)
    row: Any = next((size for size in reversed(widest.shape) if size != 1), 1)
    return passes + (len(shapes) > 1) * _count(widest) // max(row, 1) * _ROW_BYTES


def _traffic(node: ir.Node) -> int:
    itemsize = max(each.dtype.itemsize for each in (node, *node.args))
    return _count(node) * itemsize * (_FUNCTION_PASSES if node.op in ir.FUNCTIONS else 1)


def _shares_memory(x: Tracer, y: Any) -> bool:
    return bool(
        type(y) is Tracer and x.memory and y.memory and x.memory.aliases is y.memory.aliases
    )
