"""Spells a kernel's expressions in the operations and types that the vector cores have.

Afterwards every elementwise node is one instruction. A bool is a mask that lives only between
instructions; wherever it must be stored, repeated or folded, it is a float32 0 or 1.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from foldry import dtypes
from foldry.compiler import elementary, ir
from foldry.compiler.ir import Node
from foldry.compiler.reducers import State
from foldry.dtypes import BOOL, FLOAT16, FLOAT32, HALVES, INT8, INT32, INT64, UINT32, UINT64, DType
from foldry.runtime import variant
from foldry.runtime.ascend.device import HOST_FUNCTIONS
from foldry.runtime.ascend.instructions import CONVERSIONS, INSTRUCTIONS, NUMBERS
from foldry.runtime.ascend.program import HostStep

_TYPES = (BOOL, *NUMBERS, *HALVES, UINT32, UINT64)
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


def held_as(dtype: DType) -> DType:
    """HIVM's integers have no sign: the operations do."""
    return dtypes.integer("i", dtype.itemsize) if dtype.kind == "u" else dtype


def instruction_for(node: Node) -> str | None:
    types = tuple(held_as(x.dtype) for x in (*node.args, node))
    name = CONVERSIONS.get(types) if node.op == "cast" else node.op
    return name if name in INSTRUCTIONS and types in INSTRUCTIONS[name].types else None


def legalise(stored: Sequence[Node]) -> tuple[list[Node], list[HostStep]]:
    """The values to store, and the steps that compute their `given` nodes on the host."""
    hosted, steps = _hosted(stored)
    values = []
    for value in ir.rewrite(hosted, _legal):
        if value.dtype == BOOL:
            value = ir.cast(ir.cast(_carried(value), FLOAT16), INT8)
        values.append(value)
    return values, steps


def _hosted(roots: Sequence[Node]) -> tuple[tuple[Node, ...], list[HostStep]]:
    """What depends on scalar arguments alone is the host's work, so it may have any type."""
    nodes = ir.walk(roots)
    uniform: set[Node] = set()
    for node in nodes:
        if node.op in ("const", "param", *HOST_FUNCTIONS) and uniform.issuperset(node.args):
            uniform.add(node)
    wanted = [*roots, *(arg for node in nodes if node not in uniform for arg in node.args)]
    passed = {
        node: ir.cast(node, FLOAT32) if node.dtype in (BOOL, *HALVES) else node
        for node in wanted
        if node in uniform and node.op != "const"
    }
    signed = {node: ir.cast(value, held_as(value.dtype)) for node, value in passed.items()}
    names = {node: f"h{number}" for number, node in enumerate(ir.walk(signed.values()))}
    steps = []
    for node, name in names.items():
        args = tuple(names[arg] for arg in node.args)
        if node.op in ("const", "param"):
            args = (node.attr.hex() if node.op == "const" else variant.param_name(node.attr),)
        steps.append(HostStep(name, node.op, node.dtype, args))
    given = {
        node: ir.cast(Node("given", (), value.dtype, (), names[signed[node]]), node.dtype)
        for node, value in passed.items()
    }
    return ir.substitute(roots, given), steps


def _carried(node: Node) -> Node:
    return ir.select(node, ir.const(1, FLOAT32), 0) if node.dtype == BOOL else node


def _restored(node: Node, dtype: DType) -> Node:
    return node > 0 if dtype == BOOL else node


def _legal(node: Node) -> Node:
    """The node's operands are legal already."""
    if node.dtype not in _TYPES:
        raise Lacking(f"the vector cores have no {node.dtype.name} arithmetic")
    match node.op:
        case "const" if node.dtype in (BOOL, *HALVES):
            wide = ir.const(ir.value_of(node), FLOAT32)
            return wide > 0 if node.dtype == BOOL else ir.cast(wide, node.dtype)
        case "load" if node.dtype == BOOL:
            byte = Node("load", node.args, INT8, (), node.attr)
            return ~ir.equal(ir.cast(ir.cast(byte, FLOAT16), FLOAT32), 0)
        case "part" if node.dtype == BOOL:
            return Node("part", node.args, FLOAT32, (), node.attr) > 0
        case "reduce":
            fields = tuple(map(_carried, node.args))
            return Node("reduce", fields, fields[0].dtype, (), (_folding(node), node.attr[1]))
        case "const" | "given" | "variable" | "load" | "position" | "part":
            return node
    spelling = _legal_spelling(node.op, tuple(arg.dtype for arg in node.args), node.dtype)
    if spelling is None:
        return node
    variables, spelled = spelling
    return ir.substitute([spelled], dict(zip(variables, node.args, strict=True)))[0]


def _folding(fold: Node) -> Folding:
    reducer, types = fold.attr[0], [field.dtype for field in fold.args]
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
def _legal_spelling(op: str, sources: tuple[DType, ...], dtype: DType) -> tuple[State, Node] | None:
    args = tuple(map(ir.variable, range(len(sources)), sources))
    node = Node(op, args, dtype)
    if op == "bitcast" and held_as(sources[0]) == held_as(dtype):
        return None
    spelled = _unsigned(node, *args) if any(t.kind == "u" for t in sources) else None
    if op == "cast" and sources[0].kind == "f" and dtype.kind == "u":
        raise Lacking(f"the vector cores cannot convert floats to {dtype.name}")
    if spelled is None:
        if instruction_for(node):
            return None
        spelled = _cast(args[0], dtype) if op == "cast" else _simpler(node, *args)
    if spelled is None:
        raise Lacking(f"the vector cores have no {op} of {sources[0].name} to {dtype.name}")
    return args, ir.rewrite([spelled], _legal)[0]


def _unsigned(node: Node, x: Node, *rest: Node) -> Node | None:
    """The operations that take the top bit for a sign."""
    signed, bits = held_as(x.dtype), 8 * x.dtype.itemsize
    match node.op:
        case "lt" | "le":
            flipped = (ir.bitcast(y, signed) ^ int(np.iinfo(signed).min) for y in (x, *rest))
            return ir.apply(node.op, *flipped)
        case "max" | "min":
            return ir.select(x < rest[0], *((rest[0], x) if node.op == "max" else (x, rest[0])))
        case "shr":
            value, count = (ir.bitcast(y, signed) for y in (x, *rest))
            copies_of_sign = ((value & int(np.iinfo(signed).min)) >> count) << 1
            return ir.bitcast((value >> count) ^ copies_of_sign, x.dtype)
        case "abs":
            return x
        case "cast" if bits == 32 and node.dtype != BOOL:
            return ir.cast(ir.cast(ir.bitcast(x, signed), INT64) & (2**32 - 1), node.dtype)
        case "quot" | "rem" if bits == 32:
            return ir.cast(ir.apply(node.op, *(ir.cast(y, INT64) for y in (x, *rest))), x.dtype)
        case "cast" if node.dtype.kind in "biu":
            return ir.cast(ir.bitcast(x, signed), node.dtype)
        case "cast" | "quot" | "rem":
            raise Lacking(f"the vector cores have no {node.op} of uint64")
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
        return elementary.expand(op, *args)
    if op == "rare":
        return ir.select(*args)
    if x.dtype == BOOL and op == "select" and node.dtype == BOOL:
        return (x & rest[0]) | (~x & rest[1])
    if x.dtype == BOOL and op in ("lt", "le", "eq", "max", "min"):
        y = rest[0]
        return {"lt": ~x & y, "le": ~x | y, "eq": ~(x ^ y), "max": x | y, "min": x & y}[op]
    match op:
        case "lt":
            return ~ir.equal(ir.maximum(x, rest[0]), x)
        case "le":
            return ir.equal(ir.minimum(x, rest[0]), x)
        case "eq":  # no integer but 0 rounds to 0
            return ir.equal(ir.cast(ir.bitcast(x ^ rest[0], INT64), FLOAT32), 0)
        case "select":
            ones = ir.cast(ir.select(x, ir.const(-1, INT32), 0), INT64)
            return rest[1] ^ ((rest[0] ^ rest[1]) & ir.bitcast(ones, node.dtype))
        case "fma":
            return x * rest[0] + rest[1]
        case "neg":
            return x * -1 if x.dtype == FLOAT32 else 0 - x
        case "abs":
            return ir.maximum(x, -x)
        case "quot" | "rem":
            return ir.cast(ir.apply(op, *(ir.cast(y, INT64) for y in args)), x.dtype)
    return None
