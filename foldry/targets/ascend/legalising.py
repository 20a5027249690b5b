"""Decomposes a kernel's expressions into the operations and types that the vector cores have.

Afterwards every elementwise node is one instruction. A bool is a mask that lives only between
instructions; wherever it must be stored, repeated or folded, it is a float32 0 or 1. A shorter
integer is an int32 of the same value, from its load to its store.
"""

import functools
import typing
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foldry.abi import variant
from foldry.abi.tile_program import HostStep
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.reducers import State
from foldry.core import dtypes
from foldry.core.dtypes import (
    BOOL,
    FLOAT16,
    FLOAT32,
    HALVES,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    DType,
)
from foldry.runtime.ascend.device import HOST_FUNCTIONS
from foldry.runtime.ascend.instructions import CONVERSIONS, INSTRUCTIONS, NUMBERS
from foldry.targets.ascend import functions

_SHORTS = (INT8, UINT8, INT16, UINT16)
_TYPES = (BOOL, *NUMBERS, *HALVES, *_SHORTS, UINT32, UINT64)
_STAY_IN_RANGE = (Op.MAX, Op.MIN, Op.AND, Op.OR, Op.XOR, Op.SHR, Op.REM, Op.SELECT, Op.RARE)
_PASSED_AS = dict.fromkeys((BOOL, *HALVES), FLOAT32) | dict.fromkeys(_SHORTS, INT32)
KEEP = ir.variable("keep", BOOL)


class Lacking(Exception):
    """The vector cores cannot run this kernel. The message says why."""


class Folding(NamedTuple):
    """Takes a reducer's place: its identity, and its `combine` of the states `a` and `b`."""

    empty: State
    a: State
    b: State
    combined: State
    masked: State  # `a` where KEEP holds, and the identity elsewhere
    rounds: bool


def folding_of(fold: Node) -> Folding:
    """What a legalised fold has in place of its reducer."""
    return typing.cast(Folding, fold.reducer)


def held_as(dtype: DType) -> DType:
    """HIVM's integers have no sign: the operations do."""
    return dtypes.integer("i", dtype.itemsize) if dtype.kind == "u" else dtype


def instruction_for(node: Node) -> str | None:
    types = tuple(held_as(x.dtype) for x in (*node.args, node))
    name = CONVERSIONS.get(types) if node.op is Op.CAST else node.op.value
    return name if name in INSTRUCTIONS and types in INSTRUCTIONS[name].types else None


def legalise(stored: Sequence[Node]) -> tuple[list[Node], list[HostStep]]:
    """The values to store, and the steps that compute their `given` nodes on the host."""
    hosted, steps = _hosted(stored)
    return [_stored(value) for value in ir.rewrite(hosted, _legal)], steps


def _stored(value: Node) -> Node:
    if value.dtype not in (BOOL, *_SHORTS):
        return value
    wide = _carried(value)
    if value.dtype.kind == "u":
        wide = _wrapped(wide, held_as(value.dtype))
    if value.dtype.itemsize == 2:
        return ir.cast(wide, INT16)
    return ir.cast(ir.cast(ir.cast(wide, FLOAT32), FLOAT16), INT8)


def _loaded(load: Node, indices: State) -> Node:
    """A bool or a short integer, read with a sign, as a float32."""
    raw = Node(Op.LOAD, indices, dtypes.integer("i", load.dtype.itemsize), (), load.place)
    return ir.cast(ir.cast(raw, FLOAT16) if raw.dtype == INT8 else raw, FLOAT32)


def _hosted(roots: Sequence[Node]) -> tuple[tuple[Node, ...], list[HostStep]]:
    """What depends on scalar arguments alone is the host's work, so it may have any type."""
    nodes = ir.walk(roots)
    uniform: set[Node] = set()
    for node in nodes:
        if node.op in (Op.CONST, Op.PARAM, *HOST_FUNCTIONS) and uniform.issuperset(node.args):
            uniform.add(node)
    wanted = [*roots, *(arg for node in nodes if node not in uniform for arg in node.args)]
    passed = {
        node: ir.cast(node, _PASSED_AS.get(node.dtype, node.dtype))
        for node in wanted
        if node in uniform and node.op is not Op.CONST
    }
    signed = {node: ir.cast(value, held_as(value.dtype)) for node, value in passed.items()}
    names = {node: f"h{number}" for number, node in enumerate(ir.walk(signed.values()))}
    steps = []
    for node, name in names.items():
        args = tuple(names[arg] for arg in node.args)
        if node.op in (Op.CONST, Op.PARAM):
            args = (node.bits.hex() if node.op is Op.CONST else variant.param_name(node.number),)
        steps.append(HostStep(name, node.op.value, node.dtype, args))
    given = {
        node: ir.cast(Node(Op.GIVEN, (), value.dtype, (), names[signed[node]]), node.dtype)
        for node, value in passed.items()
    }
    return ir.substitute(roots, given), steps


def _carried(node: Node) -> Node:
    if node.dtype in _SHORTS:
        return node.args[0]
    return ir.select(node, ir.const(1, FLOAT32), 0) if node.dtype == BOOL else node


def _restored(node: Node, dtype: DType) -> Node:
    if dtype in _SHORTS:  # a mark for the node's users, which all take it off
        return Node(Op.SHORT, (node,), dtype)
    return node > 0 if dtype == BOOL else node


def _wrapped(x: Node, short: DType) -> Node:
    spare = 32 - 8 * short.itemsize
    return x << spare >> spare if short.kind == "i" else x & int(np.iinfo(short).max)


def _in_32_bits(node: Node) -> Node:
    """An operation that takes or gives a short integer."""
    args = tuple(_carried(arg) if arg.dtype in _SHORTS else arg for arg in node.args)
    dtype = INT32 if node.dtype in _SHORTS else node.dtype
    match node.op:
        case Op.SHORT:
            return node
        case Op.CONST:
            return _restored(ir.const(ir.value_of(node), INT32), node.dtype)
        case Op.PART:
            return _restored(Node(Op.PART, node.args, INT32, (), node.field), node.dtype)
        case Op.LOAD:
            wide = ir.cast(_loaded(node, args), INT32)
            if node.dtype.kind == "i":
                return _restored(wide, node.dtype)
        case Op.BITCAST if FLOAT32 in map(_PASSED_AS.get, (node.dtype, args[0].dtype)):
            raise Lacking("the vector cores cannot take the bits of a 16-bit float")
        case Op.CAST | Op.BITCAST:
            wide = args[0] if args[0].dtype == dtype else _legal(ir.cast(args[0], dtype))
        case _:
            wide = _legal(Node(node.op, args, dtype))
    if node.dtype not in _SHORTS:
        return wide
    return _restored(wide if node.op in _STAY_IN_RANGE else _wrapped(wide, node.dtype), node.dtype)


def _legal(node: Node) -> Node:
    """The node's operands are legal already."""
    if node.dtype not in _TYPES:
        raise Lacking(f"the vector cores have no {node.dtype.name} arithmetic")
    operands = () if node.op is Op.PART else node.args
    if node.op is not Op.REDUCE and any(x.dtype in _SHORTS for x in (node, *operands)):
        return _in_32_bits(node)
    match node.op:
        case Op.CONST if node.dtype in (BOOL, *HALVES):
            wide = ir.const(ir.value_of(node), FLOAT32)
            return wide > 0 if node.dtype == BOOL else ir.cast(wide, node.dtype)
        case Op.LOAD if node.dtype == BOOL:
            return ~ir.equal(_loaded(node, node.args), 0)
        case Op.PART if node.dtype == BOOL:
            return Node(Op.PART, node.args, FLOAT32, (), node.field) > 0
        case Op.REDUCE:
            fields = tuple(map(_carried, node.args))
            return Node(Op.REDUCE, fields, fields[0].dtype, (), (_folding(node), node.role))
        case Op.CONST | Op.GIVEN | Op.VARIABLE | Op.LOAD | Op.POSITION | Op.PART:
            return node
    decomposition = _decomposition(node.op, tuple(arg.dtype for arg in node.args), node.dtype)
    if decomposition is None:
        return node
    variables, decomposed = decomposition
    return ir.substitute([decomposed], dict(zip(variables, node.args, strict=True)))[0]


def _folding(fold: Node) -> Folding:
    reducer, types = fold.reducer, [field.dtype for field in fold.args]
    a, b = (
        tuple(ir.variable((side, n), _carried(x).dtype) for n, x in enumerate(fold.args))
        for side in "ab"
    )
    combined = reducer.combine(tuple(map(_restored, a, types)), tuple(map(_restored, b, types)))
    empty = tuple(
        ir.const(ir.value_of(nothing), held.dtype)
        for nothing, held in zip(reducer.empty(types), a, strict=True)
    )
    rounds = not reducer.selects and FLOAT32 in types
    masked = ir.rewrite([ir.select(KEEP, *pair) for pair in zip(a, empty, strict=True)], _legal)
    return Folding(empty, a, b, tuple(map(_carried, ir.rewrite(combined, _legal))), masked, rounds)


@functools.cache
def _decomposition(op: Op, sources: tuple[DType, ...], dtype: DType) -> tuple[State, Node] | None:
    args = tuple(map(ir.variable, range(len(sources)), sources))
    node = Node(op, args, dtype)
    if op is Op.BITCAST and held_as(sources[0]) == held_as(dtype):
        return None
    decomposed = _unsigned(node, *args) if any(t.kind == "u" for t in sources) else None
    if op is Op.CAST and sources[0].kind == "f" and dtype.kind == "u":
        x = ir.cast(args[0], FLOAT32)
        signed = ir.select(x < 2.0**63, x, x - 2.0**64) if dtype == UINT64 else x
        decomposed = ir.cast(ir.cast(signed, INT64), dtype)
    if decomposed is None:
        if instruction_for(node):
            return None
        decomposed = _cast(args[0], dtype) if op is Op.CAST else _simpler(node, *args)
    if decomposed is None:
        raise Lacking(f"the vector cores have no {op} of {sources[0].name} to {dtype.name}")
    return args, ir.rewrite([decomposed], _legal)[0]


def _unsigned(node: Node, x: Node, *rest: Node) -> Node | None:
    """The operations that take the top bit for a sign."""
    signed, bits = held_as(x.dtype), 8 * x.dtype.itemsize
    match node.op:
        case Op.LT | Op.LE:
            flipped = (ir.bitcast(y, signed) ^ int(np.iinfo(signed).min) for y in (x, *rest))
            return ir.apply(node.op, *flipped)
        case Op.MAX | Op.MIN:
            return ir.select(x < rest[0], *((rest[0], x) if node.op is Op.MAX else (x, rest[0])))
        case Op.SHR:
            value, count = (ir.bitcast(y, signed) for y in (x, *rest))
            copies_of_sign = ((value & int(np.iinfo(signed).min)) >> count) << 1
            return ir.bitcast((value >> count) ^ copies_of_sign, x.dtype)
        case Op.ABS:
            return x
        case Op.CAST if bits == 32 and node.dtype != BOOL:
            return ir.cast(ir.cast(ir.bitcast(x, signed), INT64) & (2**32 - 1), node.dtype)
        case Op.QUOT | Op.REM if bits == 32:
            return ir.cast(ir.apply(node.op, *(ir.cast(y, INT64) for y in (x, *rest))), x.dtype)
        case Op.CAST if node.dtype.kind in "biu":
            return ir.cast(ir.bitcast(x, signed), node.dtype)
        case Op.CAST:  # the lowest bit is kept, since it can break a tie
            halved = ir.cast(ir.bitcast((x >> 1) | (x & 1), signed), FLOAT32)
            whole = ir.cast(ir.bitcast(x, signed), FLOAT32)
            return ir.cast(ir.select(whole < 0, halved + halved, whole), node.dtype)
        case Op.QUOT:  # twice the quotient of the half is at most 1 short
            half, divisor = (ir.bitcast(y, signed) for y in (x >> 1, *rest))
            even = ir.select(divisor < 0, 0, ir.apply(Op.QUOT, half, divisor) << 1)
            guess = ir.bitcast(even, x.dtype)
            return guess + ir.cast(x - guess * rest[0] >= rest[0], x.dtype)
        case Op.REM:
            return x - ir.apply(Op.QUOT, x, *rest) * rest[0]
    return None


def _cast(x: Node, dtype: DType) -> Node | None:
    if x.dtype in HALVES or dtype in HALVES:
        return ir.cast(ir.cast(x, FLOAT32), dtype)
    if dtype == BOOL:
        return ~ir.equal(x, 0)
    if x.dtype == BOOL:
        return ir.select(x, ir.const(1, dtype), 0)
    return ir.bitcast(x, dtype) if held_as(x.dtype) == held_as(dtype) else None


def _simpler(node: Node, x: Node, *rest: Node) -> Node | None:
    op, args = node.op, (x, *rest)
    if op in ir.FUNCTIONS:
        return functions.expand(op, *args)
    if op is Op.RARE:
        return ir.select(*args)
    if x.dtype == BOOL and op is Op.SELECT and node.dtype == BOOL:
        return (x & rest[0]) | (~x & rest[1])
    if x.dtype == BOOL and op in (Op.LT, Op.LE, Op.EQ, Op.MAX, Op.MIN):
        y = rest[0]
        return {Op.LT: ~x & y, Op.LE: ~x | y, Op.EQ: ~(x ^ y), Op.MAX: x | y, Op.MIN: x & y}[op]
    match op:
        case Op.LT:
            return ~ir.equal(ir.maximum(x, rest[0]), x)
        case Op.LE:
            return ir.equal(ir.minimum(x, rest[0]), x)
        case Op.EQ:  # no integer but 0 rounds to 0
            return ir.equal(ir.cast(ir.bitcast(x ^ rest[0], INT64), FLOAT32), 0)
        case Op.SELECT:
            ones = ir.cast(ir.select(x, ir.const(-1, INT32), 0), INT64)
            return rest[1] ^ ((rest[0] ^ rest[1]) & ir.bitcast(ones, node.dtype))
        case Op.FMA:
            return x * rest[0] + rest[1]
        case Op.NEG:
            return x * -1 if x.dtype == FLOAT32 else 0 - x
        case Op.ABS:
            return ir.maximum(x, -x)
        case Op.QUOT | Op.REM:
            return ir.cast(ir.apply(op, *(ir.cast(y, INT64) for y in args)), x.dtype)
    return None
