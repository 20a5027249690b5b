"""How chunk boundaries pass from a graph's inputs to its other nodes, and where they cannot."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.graph import Source
from foldry.core.errors import UnsupportedError, unsupported
from foldry.core.sizes import Shape

# For each axis, the indices at which a chunk other than the first begins. Where those are not
# known, the numbers of all the chunks stand in for them.
Cuts: TypeAlias = tuple[frozenset[int], ...]
# For each axis of an operand, the axis of its user that it runs along, if any.
Links: TypeAlias = tuple[int | None, ...]


def cuts_of(chunks: Sequence[Sequence[Any]]) -> Cuts:
    return tuple(
        frozenset(range(len(sizes)))
        if math.isnan(sum(sizes))
        else frozenset(itertools.accumulate(sizes)) - {0, sum(sizes)}
        for sizes in chunks
    )


def chunks_of(cuts: Cuts, shape: Shape) -> tuple[tuple[float, ...], ...]:
    return tuple(
        tuple(end - start for start, end in itertools.pairwise([0, *sorted(starts), size]))
        if isinstance(size, int)
        else (math.nan,) * len(starts)
        for starts, size in zip(cuts, shape, strict=True)
    )


def known(shape: Shape) -> tuple[int, ...]:
    """The shape of a whole Dask array, for a step that needs all of its sizes."""
    numbers = tuple(size for size in shape if isinstance(size, int))
    if len(numbers) != len(shape):
        raise needs_sizes()
    return numbers


def needs_sizes() -> UnsupportedError:
    return unsupported(
        "slicing, reshaping or indexing across Dask chunks of unknown size",
        "call compute_chunk_sizes() first",
    )


def common(cuts: Iterable[Cuts]) -> Cuts:
    """The coarsest chunks that each lie within one chunk of every given array."""
    return tuple(frozenset().union(*starts) for starts in zip(*cuts, strict=True))


def links(node: Node) -> list[Links]:
    """For each operand. Along a linked axis, a chunk of the node needs just that chunk of it."""
    match node.op:
        case Op.VIEW:
            return [tuple(_through_view(node, axis) for axis in range(len(node.sources)))]
        case Op.RESHAPE:
            return [_through_reshape(node.args[0].shape, node.shape)]
        case Op.GATHER:
            source, *indices = node.args
            counted = map(_counted_axis, itertools.repeat(node), indices, source.shape)
            return [tuple(counted), *(_through_broadcast(node, index) for index in indices)]
        case Op.REDUCE:
            kept = tuple(None if axis in node.axes else axis for axis in range(len(node.shape)))
            return [kept] * len(node.args)
    return [_through_broadcast(node, operand) for operand in node.args]


def _through_broadcast(node: Node, operand: Node) -> Links:
    axes = enumerate(operand.shape, len(node.shape) - len(operand.shape))
    return tuple(None if size == 1 else axis for axis, size in axes)


def _through_view(view: Node, axis: int) -> int | None:
    source = view.sources[axis]
    whole = source.axis is not None and view.shape[source.axis] == view.args[0].shape[axis]
    return source.axis if whole and source == Source(source.axis) else None


def _through_reshape(old: Shape, new: Shape) -> Links:
    """The axes at either end that it leaves alone."""
    rank = min(len(old), len(new))
    first = next((n for n in range(rank) if old[n] != new[n]), rank)
    last = next((n for n in range(rank - first) if old[-1 - n] != new[-1 - n]), rank - first)
    return (*range(first), *[None] * (len(old) - first - last), *range(len(new) - last, len(new)))


def _counted_axis(gather: Node, index: Node, size: object) -> int | None:
    """The axis of the result, if the index merely counts along the whole of one."""
    if index.op is not Op.POSITION or len(index.axes) != 1 or index.shape[index.axes[0]] != size:
        return None
    return _through_broadcast(gather, index)[index.axes[0]]


def inherited(node: Node, operands: Sequence[Cuts]) -> Cuts | None:
    """The node's cuts; None if one chunk of it would need several chunks of an operand."""
    cuts: list[frozenset[int]] = [frozenset()] * len(node.shape)
    for axes, operand in zip(links(node), operands, strict=True):
        for axis, starts in zip(axes, operand, strict=True):
            if axis is not None:
                cuts[axis] |= starts
            elif starts:
                return None
    return tuple(cuts)


def rearranged_axes(node: Node) -> set[int]:
    """The axes that a slice or a reshape makes, and that cannot be made a chunk at a time."""
    if node.op is Op.VIEW:
        return {axis for axis, _, _ in node.sources if axis is not None}.difference(links(node)[0])
    if node.op is Op.RESHAPE:
        return set(range(len(node.shape))).difference(links(node)[0])
    return set()
