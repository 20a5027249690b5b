"""What runs on Dask's workers. Graphs travel, and each machine compiles them for itself."""

import functools
import io
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from foldry import pipeline
from foldry.abi.program import Input, Interface
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.compiler.ir.graph import Graph, Output
from foldry.compiler.ir.reducers import pairwise
from foldry.compiler.passes.accumulation import total_types
from foldry.core import trees
from foldry.core.dtypes import DType
from foldry.core.spec import Spec
from foldry.frontend.dask.one_read import elementwise_over
from foldry.runtime.module import Module
from foldry.targets.names import resolve


class _NodePickler(pickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, Node):  # built anew, so that it is interned where it arrives
            return Node, (x.op, x.args, x.dtype, x.shape, x.attr)
        return NotImplemented


@dataclass(frozen=True)
class ChunkKernel:
    """A function from one chunk of each input to a tuple of chunks."""

    pickled: bytes
    target: str

    @classmethod
    def of(cls, inputs: Sequence[Spec], outputs: Sequence[Output], target: str) -> "ChunkKernel":
        _, arguments = trees.flatten((tuple(inputs), {}), lambda x: isinstance(x, Spec))
        _, results = trees.flatten(tuple(outputs), lambda x: isinstance(x, Output))
        named = tuple(Input(f"chunk {number}", spec) for number, spec in enumerate(inputs))
        program = Graph(Interface("dask_chunk", named, arguments, results), tuple(outputs))
        file = io.BytesIO()
        # With operands ahead of their users, pickle does not recurse as deep as the graph is.
        _NodePickler(file).dump((ir.walk(program.roots), program))
        return cls(file.getvalue(), target)

    def __call__(self, *chunks: Any) -> Any:
        module = _module(self)
        pairs = zip(_unnested(list(chunks)), module.passed_inputs, strict=True)
        return module(*(_as_declared(chunk, each.spec.dtype) for chunk, each in pairs))


def _as_declared(chunk: Any, dtype: DType) -> Any:
    """Dask does not hold a chunk to its array's type, for which the kernel was traced."""
    array = np.asanyarray(chunk)
    if array.dtype == dtype:
        return array
    if dtype.kind in "fc" and np.can_cast(array.dtype, dtype, "same_kind"):
        return array.astype(dtype)
    with np.errstate(invalid="ignore"):
        converted = (array if dtype.kind == "c" else array.real).astype(dtype)
    if not np.array_equal(converted, array, equal_nan=True):
        raise TypeError(
            f"a Dask array of type {dtype} has a chunk of {array.dtype} with values that {dtype} "
            "cannot hold: declare the right dtype where the array is made"
        )
    return converted


@functools.lru_cache(maxsize=256)
def _module(kernel: ChunkKernel) -> Module:
    _, program = pickle.loads(kernel.pickled)
    return pipeline.lazy_module(program, resolve(kernel.target))


def _unnested(chunks: Any) -> Iterator[Any]:
    """Dask gives a list of chunks for each axis that a task's result does not have."""
    if isinstance(chunks, list):
        for item in chunks:
            yield from _unnested(item)
    else:
        yield chunks


def carried_state(fold: Node) -> tuple[Node, ...]:
    """A fold's result in the types that it has between chunks, where float32 would drift."""
    return tuple(map(ir.cast, graph.parts(fold), total_types(fold)))


def merger(folds: Sequence[Node], target: str) -> ChunkKernel:
    """Combines two chunks' states: the fields of each of the folds, one after another."""
    shape = tuple(1 if size == 1 else f"n{axis}" for axis, size in enumerate(folds[0].shape))
    specs = [Spec(shape, dtype) for fold in folds for dtype in total_types(fold)]
    # Reducers are written for single elements, so the arrays take their places afterwards.
    a, b = (
        iter([ir.variable(number, spec.dtype) for number, spec in enumerate(specs, first)])
        for first in (0, len(specs))
    )
    elements = [
        field
        for fold in folds
        for field in fold.reducer.combine(*(tuple(next(x) for _ in fold.args) for x in (a, b)))
    ]

    def over_arrays(node: Node) -> Node:
        if node.op is Op.VARIABLE:
            return graph.array_input(node.name, specs[node.name % len(specs)])[0]
        return elementwise_over(node, node.args)

    merged = ir.rewrite(elements, over_arrays)
    outputs = [
        Output(spec, (graph.broadcast_to(field, spec.shape),))
        for spec, field in zip(specs, merged, strict=True)
    ]
    return ChunkKernel.of(specs * 2, outputs, target)


def merge(combine: ChunkKernel, states: Any, axis: Any, keepdims: bool) -> Any:
    return pairwise(list(_unnested(states)), lambda a, b: combine(*a, *b))


def unchanged(states: Any, axis: Any, keepdims: bool) -> Any:
    return states


def origin_chunk(block_info: Any) -> Any:
    """As long as its chunk, and filled with the index at which that begins. Takes no memory."""
    ((start, end),) = block_info[None]["array-location"]
    return np.broadcast_to(np.int64(start), (end - start,))


def ruler(*chunks: Any, axes: Sequence[int]) -> Any:
    """Zeros, as many as each of the chunks is long on its axis. Takes no memory."""
    lengths = {x.shape[axis] for x, axis in zip(_unnested(list(chunks)), axes, strict=True)}
    if len(lengths) > 1:
        raise ValueError(
            "Dask arrays of unknown size were paired, and their chunks turn out to differ: "
            "call compute_chunk_sizes() first"
        )
    return np.broadcast_to(np.int64(0), tuple(lengths))


def length(chunk: Any) -> Any:
    return np.array([len(chunk)], np.int64)
