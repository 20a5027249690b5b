"""Every instruction of the tile program: its HIVM text, its meaning and its constraints.

The printer fills in `text`; the simulator calls `meaning(*ins, out)` on NumPy views; both the
lowering and the simulator hold operands to `types` and `scalars`.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from foldry.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, INT64, DType

Signature = tuple[DType, ...]  # of the typed inputs, then of the output


class Instruction(NamedTuple):
    text: str
    meaning: Callable[..., Any]
    types: frozenset[Signature]
    scalars: tuple[int, ...] = ()  # the inputs that may be one number
    unit: Literal["vector", "transfer", "scalar"] = "vector"
    # What the vendor's library borrows meanwhile, in sizes of the first input's buffer.
    scratch: float = 0
    shrinks: bool = False  # its input is larger than its output, and sets its cost


FLOATS, INTEGERS = (FLOAT32,), (INT32, INT64)
NUMBERS = (*FLOATS, *INTEGERS)
_TWO_BYTES = (FLOAT16, BFLOAT16, INT16)
STORED = (*NUMBERS, *_TWO_BYTES, INT8)  # the short ones are only moved and converted


def _alike(types: Iterable[DType], inputs: int) -> frozenset[Signature]:
    return frozenset((dtype,) * (inputs + 1) for dtype in types)


def _hivm(name: str, attributes: str = "") -> str:
    return f"hivm.hir.{name} ins({{ins}}) outs({{outs}}) {attributes}".rstrip()


def _unary(name: str, meaning: Callable[..., Any], types: Iterable[DType]) -> Instruction:
    return Instruction(_hivm(name), meaning, _alike(types, 1))


def _binary(
    name: str, meaning: Callable[..., Any], types: Iterable[DType], scalar: bool = True
) -> Instruction:
    return Instruction(_hivm(name), _into(meaning), _alike(types, 2), (1,) if scalar else ())


def _into(ufunc: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b, out: ufunc(a, b, out=out)


def _comparison(mode: str, ufunc: np.ufunc, *types: DType) -> Instruction:
    signatures = frozenset((dtype, dtype, BOOL) for dtype in types)
    return Instruction(_hivm("vcmp", f"compare_mode = <{mode}>"), ufunc, signatures)


def _cast(mode: str, meaning: Callable[..., Any], *types: Signature) -> Instruction:
    return Instruction(_hivm("vcast", f"round_mode = <{mode}>"), meaning, frozenset(types))


def _reduction(name: str, ufunc: np.ufunc, axis: int) -> Instruction:
    """The output must hold the identity: the device overwrites it, the CPU rewrite adds to it."""

    def halve(x: Any, out: Any) -> None:
        x = x.T if axis else x
        while len(x) > 1:
            x = ufunc(x[: len(x) // 2], x[len(x) // 2 :])
        out[...] = x.T if axis else x

    text = _hivm(f"vreduce <{name}>", f"reduce_dims = [{axis}]")
    return Instruction(text, halve, _alike(NUMBERS, 1), scratch=1, shrinks=True)


def _every(period: int, first: int, types: Iterable[DType]) -> Instruction:
    text = _hivm("vdeinterleave", f"channel_num = {period} index_mode = <CHANNEL_{first}>")
    return Instruction(
        text, lambda x, out: _copy(x[first::period], out), _alike(types, 1), shrinks=True
    )


def _copy(x: Any, out: Any) -> None:
    out[...] = x


def _select(mask: Any, chosen: Any, otherwise: Any, out: Any) -> None:
    out[...] = np.where(mask, chosen, otherwise)


def _quotient(a: Any, b: Any, out: Any) -> None:
    np.floor_divide(a - np.fmod(a, b), b, out=out)


def _arange(offset: int, row_step: int, column_step: int, out: Any) -> None:
    rows, columns = map(np.arange, out.shape)
    out[...] = (offset + rows * row_step)[:, None] + columns * column_step


def _each_element(*lines: str) -> str:
    body = "".join(f"    {line}\n" for line in lines)
    return (
        "scf.for %row = {zero} to {rows} step {one} {{\n"
        "  scf.for %column = {zero} to {columns} step {one} {{\n" + body + "  }}\n}}"
    )


_ONE_GLOBAL = "memref<1x{element}, strided<[1], offset: ?>, #hivm.address_space<gm>>"
_ONE_LOCAL = "memref<1x{element}, #hivm.address_space<ub>>"

_FETCH = _each_element(
    "%element = memref.load {in0}[%row, %column] : {in0_type}",
    "memref.store %element, {out}[%row, %column] : {out_type}",
)
_GATHER = _each_element(
    "%picked = memref.load {in1}[%row, %column] : {in1_type}",
    "%at = arith.index_cast %picked : i64 to index",
    "%cell = memref.reinterpret_cast {in0} to offset: [%at], sizes: [1], strides: [1]"
    " : {in0_type} to " + _ONE_GLOBAL,
    "%element = memref.load %cell[{zero}] : " + _ONE_GLOBAL,
    "memref.store %element, {out}[%row, %column] : {out_type}",
)
# By DMA from an aligned cell: the scalar unit's cache would write back the neighbours too.
_SCATTER = _each_element(
    "%staged = memref.alloc() : " + _ONE_LOCAL,
    "%element = memref.load {in0}[%row, %column] : {in0_type}",
    "memref.store %element, %staged[{zero}] : " + _ONE_LOCAL,
    "%down = arith.muli %row, {row_stride} : index",
    "%along = arith.muli %column, {column_stride} : index",
    "%within = arith.addi %down, %along : index",
    "%at = arith.addi %within, {offset} : index",
    "%cell = memref.reinterpret_cast {pointer} to offset: [%at], sizes: [1], strides: [1]"
    " : {pointer_type} to " + _ONE_GLOBAL,
    f"hivm.hir.store ins(%staged : {_ONE_LOCAL}) outs(%cell : {_ONE_GLOBAL})",
)
_BITCAST = (
    "{fresh} = hivm.hir.bitcast {in0} : {in0_type} -> {in0_retyped}\n"
    "hivm.hir.copy ins({fresh} : {in0_retyped}) outs({outs})"
)
_MOVED = _alike(STORED, 1)

INSTRUCTIONS = {
    "load": Instruction(_hivm("load"), _copy, _MOVED, unit="transfer"),
    "store": Instruction(_hivm("store"), _copy, _MOVED, unit="transfer"),
    "fetch": Instruction(_FETCH, _copy, _MOVED, unit="scalar"),
    "scatter": Instruction(_SCATTER, _copy, _MOVED, unit="scalar"),
    "gather": Instruction(
        _GATHER,
        lambda read, offsets, out: _copy(read(offsets), out),
        frozenset((dtype, INT64, dtype) for dtype in STORED),
        unit="scalar",
    ),
    "copy": _unary("copy", _copy, STORED),
    "fill": Instruction(_hivm("vbrc"), _copy, _alike(NUMBERS, 1), scalars=(0,)),
    "repeat_rows": Instruction(_hivm("vbrc", "broadcast_dims = [0]"), _copy, _MOVED),
    "repeat_columns": Instruction(_hivm("vbrc", "broadcast_dims = [1]"), _copy, _MOVED, scratch=8),
    "arange": Instruction(
        "hivm.hir.varange offset[{in0}] strides[{in1}, {in2}] outs({outs})",
        _arange,
        _alike(INTEGERS, 0),
        scalars=(0, 1, 2),
    ),
    "evens": _every(2, 0, NUMBERS),
    "odds": _every(2, 1, NUMBERS),
    "firsts_of_8": _every(8, 0, (FLOAT32, INT32)),
    "firsts_of_16": _every(16, 0, _TWO_BYTES),
    "add": _binary("vadd", np.add, NUMBERS),
    "sub": _binary("vsub", np.subtract, NUMBERS),
    "mul": _binary("vmul", np.multiply, NUMBERS),
    "div": _binary("vdiv", np.divide, FLOATS, scalar=False),
    "max": _binary("vmax", np.maximum, NUMBERS),
    "min": _binary("vmin", np.minimum, NUMBERS),
    "quot": _binary("vdiv", _quotient, [INT64], scalar=False),
    "rem": _binary("vmod", np.fmod, [INT64], scalar=False),
    "shl": _binary("vshl", np.left_shift, INTEGERS),
    "shr": _binary("vshr", np.right_shift, INTEGERS),
    "and": _binary("vand", np.bitwise_and, (BOOL, *INTEGERS), scalar=False),
    "or": _binary("vor", np.bitwise_or, (BOOL, *INTEGERS), scalar=False),
    "xor": _binary("vxor", np.bitwise_xor, (BOOL, *INTEGERS), scalar=False)._replace(scratch=1),
    "not": _unary("vnot", np.invert, (BOOL, *INTEGERS)),
    "abs": _unary("vabs", np.absolute, FLOATS),
    "exp": _unary("vexp", np.exp, FLOATS),
    "log": _unary("vln", np.log, FLOATS),
    "sqrt": _unary("vsqrt", np.sqrt, FLOATS),
    "lt": _comparison("lt", np.less, FLOAT32),
    "le": _comparison("le", np.less_equal, FLOAT32),
    "eq": _comparison("eq", np.equal, FLOAT32, INT32),
    "select": Instruction(
        _hivm("vsel"),
        _select,
        frozenset((BOOL, dtype, dtype, dtype) for dtype in (FLOAT32, INT32)),
        scalars=(1, 2),
        scratch=1,
    ),
    "floor": _cast("floor", np.floor, (FLOAT32, FLOAT32)),
    "ceil": _cast("ceil", np.ceil, (FLOAT32, FLOAT32)),
    "trunc": _cast("trunc", np.trunc, (FLOAT32, FLOAT32)),
    "rint": _cast("rint", np.rint, (FLOAT32, FLOAT32)),
    "convert": _cast(
        "rint",
        _copy,
        *((FLOAT16, FLOAT32), (BFLOAT16, FLOAT32), (FLOAT32, FLOAT16), (FLOAT32, BFLOAT16)),
        *((INT32, FLOAT32), (INT64, FLOAT32), (INT32, INT64), (INT8, FLOAT16)),
        *((INT16, FLOAT32), (INT32, INT16)),
    ),
    "truncate": _cast("trunc", _copy, (FLOAT32, INT32), (FLOAT32, INT64), (FLOAT16, INT8)),
    "wrap": _cast("truncwithoverflow", _copy, (INT64, INT32))._replace(scratch=1),
    "bitcast": Instruction(
        _BITCAST,
        lambda x, out: _copy(x.view(out.dtype), out),
        frozenset([(FLOAT32, INT32), (INT32, FLOAT32)]),
    ),
    **{
        f"{op}_{direction}": _reduction(name, ufunc, axis)
        for op, name, ufunc in [
            ("add", "sum", np.add),
            ("max", "max", np.maximum),
            ("min", "min", np.minimum),
        ]
        for axis, direction in enumerate(["columns", "rows"])
    },
}

CONVERSIONS = {
    signature: name
    for name in ("convert", "truncate", "wrap")
    for signature in INSTRUCTIONS[name].types
}
