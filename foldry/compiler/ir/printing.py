"""Shows a graph to a reader. Unlike `ir.listing`, this text is the key of nothing."""

from collections.abc import Iterable, Sequence
from typing import Any

from foldry.abi.program import Input
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.graph import Graph, Source
from foldry.compiler.ir.regions import Span
from foldry.core import sizes
from foldry.core.spec import Spec


def text(graph: Graph) -> str:
    """The graph as a function with one operation a line. Inputs and numbers stand in place."""
    inputs = graph.interface.inputs
    lines = [f"{graph.interface.name}({_joined(f'{name}: {spec}' for name, spec, _ in inputs)}):"]
    names: dict[Node, str] = {}
    for node in ir.walk(graph.roots):
        if leaf := _leaf(node, inputs):
            names[node] = leaf
            continue
        names[node] = f"%{len(lines) - 1}"
        words = [*(names[arg] for arg in node.args), *_attributes(node)]
        lines.append(
            f"  {names[node]}: {Spec(node.shape, node.dtype)} = {node.op}({_joined(words)})"
        )
    results = ([names[part] for part in parts] for _, parts in graph.outputs)
    shown = (parts[0] if len(parts) == 1 else f"complex({_joined(parts)})" for parts in results)
    return "\n".join([*lines, f"  return {_joined(shown)}"])


def _joined(items: Iterable[Any]) -> str:
    return ", ".join(map(str, items))


def _leaf(node: Node, inputs: Sequence[Input]) -> str | None:
    match node.op:
        case Op.INPUT if inputs[node.number].spec.dtype.kind == "c":
            return f"{inputs[node.number].name}.{('real', 'imag')[node.component]}"
        case Op.INPUT | Op.SCALAR:
            return inputs[node.number].name
        case Op.CONST | Op.LITERAL:
            return str(ir.value_of(node))
        case Op.SIZE:
            return str(node.size)
    return None


def _attributes(node: Node) -> list[str]:
    match node.op:
        case Op.REDUCE:
            return [f"reducer={node.reducer.name}", f"axes={list(node.axes)}"]
        case Op.POSITION:
            return [f"axes={list(node.axes)}"]
        case Op.PART:
            return [f"field={node.field}"]
        case Op.VIEW:
            return [f"at=[{_joined(map(_index, node.sources))}]"]
        case Op.CONCATENATE:
            return [f"axis={node.axis}"]
        case Op.UPDATE:
            return [f"at=[{_joined(map(_slice, node.region))}]"]
        case Op.REQUIRE:
            return [f"{node.margin} >= 0", f"raises={node.failure.kind}"]
        case Op.CHECK:
            return [f"raises={node.failure.kind}"]
    return [] if node.attr is None else [repr(node.attr)]


def _slice(span: Span) -> str:
    return f"{span.start}:{span.stop}" + f":{span.step}" * (span.step != 1)


def _index(source: Source) -> str:
    """An index is a formula of i0, i1 and so on, which are the indices of the result."""
    axis, start, step = source
    return str(start if axis is None else start + step * sizes.symbol(f"i{axis}"))
