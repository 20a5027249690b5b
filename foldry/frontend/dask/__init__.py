"""Calls on Dask arrays: a traced graph becomes one fused task a chunk, and Dask does the rest."""

import math
from collections.abc import Callable
from typing import Any

import dask.array as da

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.core import trees
from foldry.frontend.api.trace import trace
from foldry.frontend.dask.planning import Planner
from foldry.frontend.dask.unknown import Unsized
from foldry.runtime import arrays
from foldry.runtime.dispatch import fixed_leaves


def lazy_call(
    fn: Callable[..., Any], target: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """What `fn` returns, with a Dask array for each array. Computes nothing."""
    leaves, structure = trees.flatten((args, kwargs), arrays.is_leaf)
    leaves = list(map(adopted, leaves))
    args, kwargs = trees.unflatten(structure, iter(leaves))
    traced = trace(fn, *args, **kwargs)
    fixed = fixed_leaves(traced.interface.arguments, structure, leaves) or ()
    inputs = [x for number, x in enumerate(leaves) if number not in fixed]
    inputs += map(adopted, traced.captured)

    def with_number(node: Node) -> Node:
        return graph.literal(inputs[node.number], node.dtype) if node.op is Op.SCALAR else node

    roots = ir.rewrite(traced.roots, with_number)
    results = Planner(inputs, target).outputs([output.spec for output in traced.outputs], roots)
    return trees.unflatten(traced.interface.results, iter(results))


def adopted(x: Any) -> Any:
    if not arrays.is_lazy(x):
        # Dask keeps it until `compute`, by when a tensor may have been resized.
        return arrays.adopt(x).copy() if arrays.is_tensor(x) and x.is_cpu else arrays.adopt(x)
    array = da.asanyarray(x)
    return Unsized(array) if any(map(math.isnan, array.shape)) else array
