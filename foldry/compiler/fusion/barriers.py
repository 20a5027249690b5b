"""Finds the arrays that must be materialised so that inlining stays linear in the graph's size."""

from collections import defaultdict
from collections.abc import Sequence

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op

# Past these, computing an array again costs more than one more pass over memory.
MOST_STAGES = 8
MOST_READERS = 8


def find(nodes: Sequence[Node]) -> dict[Node, str]:
    """Each such array with the reason for it. The nodes come with their operands first."""
    barriers = dict.fromkeys(
        _staged(nodes), "a long chain of stages would compute it again in each"
    )
    if assembled := [node for node in nodes if node.op is Op.ASSEMBLE]:
        barriers |= dict.fromkeys(assembled, "it is written piece by piece")
        barriers |= dict.fromkeys(_shared(nodes), "each later piece would compute it again")
    return barriers


def _staged(nodes: Sequence[Node]) -> list[Node]:
    """The arrays that reductions keep updating."""
    users = ir.users(nodes)
    found = []
    updates: dict[Node, int] = {}
    reduced: dict[Node, bool] = {}
    for node in nodes:
        reduced[node] = node.op is Op.REDUCE or any(reduced[arg] for arg in node.args)
        updates[node] = 0
        if node.op in ir.ELEMENTWISE:
            before = max((updates[a] for a in node.args if a.shape == node.shape), default=0)
            updates[node] = before + any(reduced[a] and a.shape != node.shape for a in node.args)
            if updates[node] >= MOST_STAGES and len(set(users[node])) > 1:
                found.append(node)
                updates[node] = 0
    return found


def _shared(nodes: Sequence[Node]) -> list[Node]:
    """The long computations that many pieces read, as the states of a recurrence are."""
    heights: dict[Node, int] = {}
    for node in nodes:
        below = max((heights[arg] for arg in node.args), default=0)
        heights[node] = 0 if node.op is Op.ASSEMBLE else below + (node.op in ir.ELEMENTWISE)
    found = []
    readers: defaultdict[Node, set[Node]] = defaultdict(set)
    for node in reversed(nodes):
        own = readers.pop(node, set())
        if len(own) > MOST_READERS and node.op in ir.ELEMENTWISE and heights[node] > MOST_READERS:
            found.append(node)
            own = {node}
        for arg in node.args:
            if node.op is Op.ASSEMBLE:
                readers[arg].add(arg)
            elif len(readers[arg]) <= MOST_READERS and not _is_slice(node):
                readers[arg] |= own
    return found


def _is_slice(node: Node) -> bool:
    """Readers of slices mostly compute different elements, and so repeat nothing."""
    if node.op is not Op.VIEW:
        return False
    read = tuple(1 if axis is None else node.shape[axis] for axis, _, _ in node.sources)
    return read != node.args[0].shape
