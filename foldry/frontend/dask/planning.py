"""Splits a graph into sweeps, at the nodes that need more than one chunk of an operand.

Each round turns the innermost of those nodes into Dask arrays, which the rest of the graph then
reads as inputs. Reductions that are ready together, and run over the same axes, share a sweep.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import dask.array as da
import dask.config
import dask.utils
import numpy as np

from foldry.compiler import ir
from foldry.compiler.fusion.assembling import MOST_PIECES
from foldry.compiler.ir import Node, Op, composites, graph
from foldry.compiler.ir.graph import Output, Source
from foldry.compiler.passes import fallbacks
from foldry.core.errors import unsupported
from foldry.core.sizes import Shape
from foldry.core.spec import Spec
from foldry.frontend.dask import chunking, tasks
from foldry.frontend.dask.chunking import Cuts
from foldry.frontend.dask.one_read import Frame, frame_of, in_one_read
from foldry.frontend.dask.sweep import Sweep, field
from foldry.frontend.dask.unknown import UnknownAxes, Unsized, with_late_checks


class Planner:
    def __init__(self, inputs: Sequence[Any], target: str) -> None:
        self._inputs = [x.array if isinstance(x, Unsized) else x for x in inputs]
        self._unknown, self._target = UnknownAxes(inputs), target
        self._cuts: dict[Node, Cuts] = {}

    def outputs(self, specs: Sequence[Spec], roots: Sequence[Node]) -> list[Any]:
        """A Dask array for each spec. `roots` has one node for each, or two if it is complex."""
        roots = composites.decomposed(with_late_checks(roots), keep=_is_for_dask)
        while ready := self._survey(roots):
            roots = _careful_across_chunks(roots, set(ready))
            ready = self._survey(roots)
            for frame in dict.fromkeys(frame_of(node) for node in ready if node.op is Op.REDUCE):
                roots = in_one_read(roots, frame)
            roots = ir.substitute(roots, self._crossed(self._survey(roots)))
        parts = iter(roots)
        return self._stored(
            [
                Output(spec, tuple(next(parts) for _ in range(1 + (spec.dtype.kind == "c"))))
                for spec in specs
            ]
        )

    def _survey(self, roots: Sequence[Node]) -> list[Node]:
        """Finds the cuts of as many nodes as it can, and returns those that stopped it."""
        ready = []
        for node in ir.walk(roots, self._cuts.__contains__):
            if node in self._cuts or not all(arg in self._cuts for arg in node.args):
                continue
            if node.op is Op.INPUT and isinstance(array := self._inputs[node.number], da.Array):
                self._cuts[node] = chunking.cuts_of(array.chunks)
            elif (
                node.op is Op.CONCATENATE
                or (cuts := chunking.inherited(node, [self._cuts[x] for x in node.args])) is None
            ):
                ready.append(node)
            else:
                self._cuts[node] = chunking.common([cuts, self._unknown.cuts(node.shape)])
        return ready

    def _crossed(self, nodes: Sequence[Node]) -> dict[Node, Node]:
        """Replacements for nodes that cross chunks."""
        replacements = {}
        siblings: defaultdict[Frame, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.op is Op.REDUCE:
                siblings[frame_of(node)].append(node)
                continue
            if 0 in node.shape:
                replacements[node] = graph.broadcast_to(ir.const(0, node.dtype), node.shape)
                continue
            if node.op is Op.CONCATENATE:
                joined = da.concatenate(
                    [da.asarray(self._array_of(x)) for x in node.args], node.axis
                )
                replacements[node] = self._input(joined, node.shape)
                continue
            source = self._array_of(node.args[0])
            if node.op is Op.RESHAPE:
                replacements[node] = self._input(_reshaped(source, node), node.shape)
            elif node.op is Op.VIEW:
                replacements[node] = self._sliced(node, source)
            else:
                replacements[node] = node.with_args([self._joined(node, source), *node.args[1:]])
        for folds in siblings.values():
            replacements |= self._reduced(folds)
        return replacements

    def _reduced(self, folds: list[Node]) -> dict[Node, Node]:
        shape, axes = frame_of(folds[0])
        fields = [x for fold in folds for x in fold.args]
        cuts = chunking.common(self._cuts[x] for x in fields)
        sweep = Sweep(shape, cuts, self._array_of, self._unknown)
        local = iter(sweep.chunk_of(fields))
        states: list[Node] = []
        for fold in folds:
            own = tuple(next(local) for _ in fold.args)
            kept = tuple(1 if axis in axes else size for axis, size in enumerate(own[0].shape))
            states += tasks.carried_state(Node(Op.REDUCE, own, fold.dtype, kept, fold.attr))
        merge = functools.partial(tasks.merge, tasks.merger(folds, self._target))
        merged = da.reduction(
            sweep.run([_output(x) for x in states], self._target),
            tasks.unchanged,
            merge,
            axis=tuple(axis for axis in axes if cuts[axis]),
            keepdims=True,
            dtype=object,
            name="foldry-states",
            concatenate=False,
            meta=np.empty((0,) * len(shape), object),
        )
        parts = [part for fold in folds for part in graph.parts(fold)]
        return {
            part: ir.cast(self._input(field(merged, number, state.dtype), part.shape), part.dtype)
            for number, (part, state) in enumerate(zip(parts, states, strict=True))
        }

    def _sliced(self, view: Node, source: Any) -> Node:
        """Dask slices, reading only the chunks it must; transposes and broadcasts stay fused."""
        shape = tuple(1 if axis is None else view.shape[axis] for axis, _, _ in view.sources)
        slices = [slice(None)] * len(shape)
        for axis, link in enumerate(chunking.links(view)[0]):
            if link is None:
                _, start, step = view.sources[axis]
                start, length, _ = chunking.known((start, shape[axis], view.args[0].shape[axis]))
                stop = start + length * step
                slices[axis] = slice(start, stop if stop >= 0 else None, step)
        sliced = self._input(source[tuple(slices)], shape)
        return graph.view(sliced, view.shape, [Source(axis) for axis, _, _ in view.sources])

    def _joined(self, gather: Node, source: Any) -> Node:
        """The source of a gather, with one chunk along each axis that the indices range over."""
        shape, links = chunking.known(gather.args[0].shape), chunking.links(gather)[0]
        joined = source.rechunk({axis: -1 for axis, link in enumerate(links) if link is None})
        limit = dask.utils.parse_bytes(dask.config.get("array.chunk-size"))
        if (nbytes := math.prod(joined.chunksize) * joined.itemsize) > limit:
            raise unsupported(
                "indexing or joining along a chunked axis of a large Dask array",
                f"it would take chunks of {dask.utils.format_bytes(nbytes)}. "
                "Do that step with Dask outside the function, or use numpy.take_along_axis "
                "along an axis that has one chunk",
            )
        return self._input(joined, shape)

    def _stored(self, outputs: Sequence[Output]) -> list[Any]:
        groups: defaultdict[Any, list[int]] = defaultdict(list)
        for number, (spec, parts) in enumerate(outputs):
            groups[spec.shape, chunking.common(self._cuts[part] for part in parts)].append(number)
        arrays = {}
        for (shape, cuts), numbers in groups.items():
            sweep = Sweep(shape, cuts, self._array_of, self._unknown)
            local = []
            for spec, parts in (outputs[number] for number in numbers):
                chunks = tuple(sweep.chunk_of(parts))
                local.append(Output(Spec(chunks[0].shape, spec.dtype), chunks))
            tuples = sweep.run(local, self._target)
            for place, number in enumerate(numbers):
                arrays[number] = field(tuples, place, local[place].spec.dtype)
        return [arrays[number] for number in range(len(outputs))]

    def _array_of(self, node: Node) -> Any:
        if node.op is not Op.INPUT:
            return self._stored([_output(node)])[0]
        array = self._inputs[node.number]
        return (array.real, array.imag)[node.component] if array.dtype.kind == "c" else array

    def _input(self, array: Any, shape: Shape) -> Node:
        self._inputs.append(array)
        return graph.array_input(len(self._inputs) - 1, Spec(shape, array.dtype))[0]


def _is_for_dask(node: Node) -> bool:
    """Dask joins many pieces as chunks, where a kernel would hold them all at once."""
    is_known = all(isinstance(size, int) for size in node.shape)
    return node.op is Op.CONCATENATE and len(node.args) > MOST_PIECES and is_known


def _careful_across_chunks(roots: Sequence[Node], crossing: set[Node]) -> Sequence[Node]:
    """A row that spans chunks cannot be redone, so its quick form would be extra work.

    A row within one chunk keeps both forms, and nearly always runs only the quick one.
    """

    def rule(node: Node) -> Node:
        crosses = node.op is Op.FALLBACK and not crossing.isdisjoint(fallbacks.careful_folds(node))
        return node.args[1] if crosses else node

    return ir.rewrite(roots, rule)


def _reshaped(array: Any, reshape: Node) -> Any:
    _, shape = map(chunking.known, (reshape.args[0].shape, reshape.shape))
    try:
        return array.reshape(shape)
    except NotImplementedError:  # Dask either merges axes or splits them, in one step
        return array.ravel().reshape(shape)


def _output(node: Node) -> Output:
    return Output(Spec(node.shape, node.dtype), (node,))
