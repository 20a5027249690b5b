"""Turns a region into a function from tensors to tensors, if that will be quicker than torch."""

from collections.abc import Callable, Sequence
from typing import Any

from foldry.abi.program import Program
from foldry.compiler import ir
from foldry.compiler.ir.graph import Graph
from foldry.core import sizes
from foldry.core.errors import UnsupportedError
from foldry.frontend.api.trace import trace
from foldry.frontend.numpy_ops.views import permuted
from foldry.frontend.torch import calling, layouts, operators, values
from foldry.frontend.torch.regions import Region
from foldry.frontend.tracing.fusing import shared_module
from foldry.targets.names import resolve

# Fixed costs, as the bytes that could be moved in the same time: about 40,000 a microsecond.
OPERATOR_BYTES = 80_000  # to call one of torch's operators
REGION_BYTES = 250_000  # to call a region
TENSOR_BYTES = 30_000  # to pass one tensor into or out of it


def fused(region: Region) -> Callable[..., Any] | str:
    """The function, or the reason to leave the region to torch."""
    found = (layouts.layout_of(values.example(node)) for node in region.outputs)
    expected = [layout for layout in found if layout is not None]
    if not expected or len(expected) != len(region.outputs):
        return "a result is unused, or has gaps in its memory"
    try:
        graph = _traced(region, [layout.order for layout in expected])
    except (UnsupportedError, ValueError, OverflowError) as error:
        return str(error)
    module = shared_module(graph, resolve("cpu"))  # a model's layers have equal regions
    ours, theirs = _cost(region, module.program), _cost_in_torch(region)
    if ours > theirs:
        return f"fused it would cost {ours:,} bytes of traffic, against {theirs:,}"
    numbers = [values.NUMBERS.get(type(values.example(node))) for node in region.inputs]
    return calling.region_function(module, numbers, expected)


def _traced(region: Region, orders: Sequence[Any]) -> Graph:
    def torch_region(*inputs: Any) -> Any:
        known = dict(zip(region.inputs, inputs, strict=True))
        for node in region.nodes:
            known[node] = operators.apply(node, known)
        return [permuted(known[x], order) for x, order in zip(region.outputs, orders, strict=True)]

    specs = [
        values.NUMBERS[type(x)](0) if type(x) in values.NUMBERS else values.spec_of(x)
        for x in map(values.example, region.inputs)
    ]
    graph = trace(torch_region, *specs)
    inputs = graph.interface.inputs
    given = {size for _, spec, _ in inputs for size in spec.shape}
    needed = {size for node in ir.walk(graph.roots) for size in node.shape}
    if len(inputs) != len(specs) or not all(isinstance(size, int) for size in needed - given):
        raise UnsupportedError("it needs a size or a number that changes from call to call")
    return graph


def _cost(region: Region, program: Program) -> int:
    """Each kernel moves each array that it touches once."""
    examples = [values.example(node) for node in (*region.inputs, *region.outputs)]
    nbytes = [0 if type(x) in values.NUMBERS else values.typical_bytes(x) for x in examples]
    named = {
        str(name): values.typical(size)
        for node in region.inputs
        for x in values.tensors(node)
        for name, size in zip(values.spec_of(x).shape, x.shape, strict=True)
    }
    nbytes += [1] * len(program.flags)
    for spec in program.temporaries:
        nbytes.append(sizes.evaluate(sizes.product(spec.shape), named) * spec.dtype.itemsize)
    touched = ({access.buffer for access in step.accesses} for step in program.steps)
    traffic = sum(nbytes[n] for buffers in touched for n in buffers if n is not None)
    return traffic + REGION_BYTES + TENSOR_BYTES * len(examples)


def _cost_in_torch(region: Region) -> int:
    cost = 0
    for node in region.nodes:
        if passes := operators.passes_in_torch(node):
            read = [x for operand in operators.operands_of(node) for x in values.tensors(operand)]
            moved = [*read * passes, *values.tensors(node)]
            cost += OPERATOR_BYTES + sum(map(values.typical_bytes, moved))
    return cost
