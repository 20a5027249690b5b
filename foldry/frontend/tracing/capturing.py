"""From one run of a function on tracers to its graph."""

import inspect
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from foldry.abi.program import Interface
from foldry.compiler import ir
from foldry.compiler.fusion import assembling
from foldry.compiler.ir import Node, Op, composites, graph
from foldry.compiler.ir.graph import Graph, Output
from foldry.core import trees
from foldry.core.errors import unsupported
from foldry.core.spec import Spec
from foldry.core.trees import Branch, Fixed, Structure
from foldry.frontend.numpy_ops import library  # noqa: F401  (it registers what tracers can do)
from foldry.frontend.numpy_ops.indexing import MOST_GATHERED
from foldry.frontend.tracing.layouts import memory_order
from foldry.frontend.tracing.operands import from_input, lift, stored
from foldry.frontend.tracing.recording import MAX_NODES, Recording, Retrace, too_large
from foldry.frontend.tracing.scalars import Number, is_by_value
from foldry.frontend.tracing.tracer import Ragged, Tracer
from foldry.runtime import arrays

# What a function may return besides arrays: values that cannot hold a tracer, or change.
_CONSTANTS = (type(None), int, float, complex, str, bytes, np.dtype, type)
# A run may reveal only one more number whose value it needs. After this many, it is given them all.
PATIENT_RUNS = 8
GATHERING_PIECES = "reading a large array that is joined from pieces, or has parts assigned"


class Captured(NamedTuple):
    graph: Graph
    recording: Recording
    # For each output, what makes of a kernel's result the kind of value that Python has.
    conversions: tuple[Callable[[Any], Any] | None, ...]


def capture(
    fn: Callable[..., Any],
    run: Callable[..., Any],
    structure: Structure,
    leaves: list[Any],
    **mode: bool,
) -> Captured:
    """The graph of `fn`, which `run` runs. It does so again if it needs the value of a number."""
    names = list(_leaf_names(fn, structure))
    fixed = {number for number, leaf in enumerate(leaves) if not is_by_value(leaf)}
    for attempt in itertools.count(1):
        free = [number for number in range(len(leaves)) if number not in fixed]
        marks = (Fixed(leaf) if number in fixed else None for number, leaf in enumerate(leaves))
        arguments, recording = trees.with_leaves(structure, marks), Recording(**mode)
        try:
            with recording:
                tracers = [argument(recording, names[number], leaves[number]) for number in free]
                args, kwargs = trees.unflatten(arguments, iter(tracers))
                result = run(*args, **kwargs)
                if not recording.needs_values and not recording.needs_sizes:
                    return _finished(recording, _name(fn), arguments, result)
        except (Retrace, Exception):
            if not recording.needs_values and not recording.needs_sizes:
                raise
        if recording.needs_sizes:
            break
        if recording.needs_values and not recording.needed_inputs:
            raise recording.needs_values
        fixed.update(free[number] for number in recording.needed_inputs)
        if attempt >= PATIENT_RUNS:
            fixed.update(number for number in free if arrays.is_number(leaves[number]))
    raise unsupported("looking at a hidden size")


def argument(recording: Recording, name: str, example: Any) -> Tracer:
    if isinstance(example, Tracer):
        example = Spec(example.dims, example.dtype)
    if not isinstance(example, int | float | np.generic):
        return from_input(recording.array(name, example))
    number = Number(type(example), recording.number(name, example))
    number.in_python = operator.itemgetter(len(recording.inputs) - 1)
    return number


def check_layout(x: Tracer) -> None:
    """A kernel lays out a result as its inputs are, whatever order the code has asked for."""
    asked = x.recording.asked_orders
    if (
        asked
        and x.ndim > 1
        and ("F" in asked or memory_order(x.parts[0], x.recording.orders) != ())
    ):
        x.recording.hand_over("a result in another order than its operands'")


def conversion(x: Tracer) -> Callable[[Any], Any] | None:
    if isinstance(x, Number):
        return x.kind
    return None if x.dims or x.is_scalar else np.asarray


def _finished(recording: Recording, name: str, arguments: Structure, result: Any) -> Captured:
    returned, results = trees.flatten(result, _is_result)
    tracers = list(map(lift, returned))
    for x in tracers:
        check_layout(x)
    outputs = tuple(Output(Spec(x.dims, x.dtype), stored(x, x.dtype)) for x in tracers)
    interface = Interface(name, tuple(recording.inputs), arguments, results)
    traced = Graph(interface, outputs, tuple(recording.captured))
    if len(nodes := ir.walk(traced.roots)) > MAX_NODES:
        raise too_large()
    if not recording.checks.issubset(nodes):
        recording.hand_over("an operation that may raise, whose values are not used")
    if any(map(composites.is_composite, nodes)):
        gathered = assembling.gathered_elements(traced.roots, are_results=True)
        recording.hand_over(GATHERING_PIECES, gathered - MOST_GATHERED)
    traced = _with_constants(traced, {n: recording.numbers[n] for n in recording.needed_inputs})
    return Captured(traced, recording, tuple(map(conversion, tracers)))


def _with_constants(traced: Graph, numbers: dict[int, Any]) -> Graph:
    """The graph without those inputs, whose values the run was given as it went."""
    if not numbers:
        return traced
    name, inputs, arguments, results = vars(traced.interface).values()
    kept = {old: new for new, old in enumerate(n for n in range(len(inputs)) if n not in numbers)}

    def renumbered(node: Node) -> Node:
        if node.op is Op.SCALAR and node.number in numbers:
            return graph.literal(numbers[node.number], node.dtype)
        if node.op in (Op.SCALAR, Op.INPUT):
            attr = (
                kept[node.number] if node.op is Op.SCALAR else (kept[node.number], node.component)
            )
            return Node(node.op, (), node.dtype, node.shape, attr)
        return node

    marks = (Fixed(numbers[n]) if n in numbers else None for n in itertools.count())
    arguments = trees.with_leaves(arguments, marks)
    interface = Interface(name, tuple(inputs[n] for n in kept), arguments, results)
    outputs = tuple(x._replace(parts=ir.rewrite(x.parts, renumbered)) for x in traced.outputs)
    return Graph(interface, outputs, traced.captured)


def _name(fn: Callable[..., Any]) -> str:
    return getattr(inspect.unwrap(fn), "__name__", type(fn).__name__)


def _is_result(x: Any) -> bool:
    if isinstance(x, Ragged):
        raise x.refusal
    if isinstance(x, Tracer) or arrays.is_array(x):
        return True
    if not isinstance(x, (tuple, list, dict, *_CONSTANTS)):
        raise unsupported(f"returning a {type(x).__name__}", "use tuples, lists and dicts")
    return False


def _leaf_names(fn: Callable[..., Any], arguments: Structure) -> Iterator[str]:
    """Such as `x` and `layers[0]['bias']`."""
    assert isinstance(arguments, Branch)
    args, kwargs = arguments.children
    assert isinstance(args, Branch) and isinstance(kwargs, Branch)
    positional = zip(_positional_names(fn), args.children, strict=False)
    for name, structure in (*positional, *zip(kwargs.keys, kwargs.children, strict=True)):
        yield from _paths(name, structure)


def _positional_names(fn: Callable[..., Any]) -> Iterator[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # written in C
        parameters = []
    yield from (p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    yield from (f"{rest}[{number}]" for number in itertools.count())


def _paths(name: str, structure: Structure) -> Iterator[str]:
    if structure is None:
        yield name
    elif isinstance(structure, Branch):
        keys = structure.keys or range(len(structure.children))
        for key, child in zip(keys, structure.children, strict=True):
            yield from _paths(f"{name}[{key!r}]", child)
