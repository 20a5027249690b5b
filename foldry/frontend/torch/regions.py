"""Finds the parts of an FX graph that could each be one call, and puts calls in their place."""

import graphlib
import heapq
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import fx

from foldry.frontend.torch import operators


class Region(NamedTuple):
    nodes: tuple[fx.Node, ...]  # in the graph's order

    @property
    def inputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        operands = (x for node in self.nodes for x in operators.operands_of(node))
        return list(dict.fromkeys(x for x in operands if x not in inside))

    @property
    def outputs(self) -> list[fx.Node]:
        inside = set(self.nodes)
        return [node for node in self.nodes if not inside.issuperset(node.users)]


def find(graph: fx.Graph) -> list[Region]:
    """Connected sets of supported nodes with a reduction, which no path leaves and re-enters."""
    needs = _needs(graph)
    supported = set(filter(operators.is_supported, graph.nodes))
    while True:
        regions = list(_connected(_levels(needs, supported)))
        # A view that others see has to share its operand's memory, so torch must make it.
        shown = {node for region in regions for node in region.outputs if operators.is_view(node)}
        if not shown:
            return [region for region in regions if any(map(operators.is_reduction, region.nodes))]
        supported -= shown


def _needs(graph: fx.Graph) -> dict[fx.Node, list[fx.Node]]:
    """What must run before each node. Random numbers are drawn in the order of eager mode."""
    needs = {}
    last_impure: list[fx.Node] = []
    for node in graph.nodes:
        needs[node] = node.all_input_nodes
        if node.op == "call_function" and node.is_impure():
            needs[node], last_impure = [*needs[node], *last_impure], [node]
    return needs


def _levels(needs: dict[fx.Node, list[fx.Node]], supported: set[fx.Node]) -> dict[fx.Node, int]:
    """For the supported nodes: a number that rises along any path through an unsupported one."""
    levels: dict[fx.Node, int] = {}
    for node, before in needs.items():
        levels[node] = max((levels[x] + (x not in supported) for x in before), default=0)
    for node in reversed(needs):  # what only feeds later regions waits for the first of them
        is_split = any(x.target is operator.getitem for x in (node, *node.users))
        if is_split or not node.users or not supported.issuperset([node, *node.users]):
            continue
        latest = min(levels[user] for user in node.users)
        if operators.is_reduction(node):  # but it must not be what keeps a large operand alive
            latest = min(latest, max(levels[reader] for reader in node.args[0].users))
        levels[node] = latest
    return {node: level for node, level in levels.items() if node in supported}


def _connected(levels: dict[fx.Node, int]) -> Iterator[Region]:
    unseen = dict(levels)
    for start, level in levels.items():
        if unseen.pop(start, None) is None:
            continue
        members = [start]
        for node in members:  # grows
            for neighbour in (*node.all_input_nodes, *node.users):
                if unseen.get(neighbour) == level:
                    del unseen[neighbour]
                    members.append(neighbour)
        yield Region(tuple(sorted(members)))


def replace(graph: fx.Graph, calls: Mapping[Region, Callable[..., Any]]) -> fx.Graph:
    """A new graph, in which each call maps its region's inputs to a sequence of its outputs."""
    leaders = {node: region.nodes[0] for region in calls for node in region.nodes}
    led = {region.nodes[0]: region for region in calls}
    sorter: graphlib.TopologicalSorter[fx.Node] = graphlib.TopologicalSorter()
    for node, before in _needs(graph).items():
        leader = leaders.get(node, node)
        sorter.add(leader, *({leaders.get(x, x) for x in before} - {leader}))
    sorter.prepare()

    result = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    ready: list[fx.Node] = []  # a heap: keeping to the old order frees tensors as early as it did
    while sorter.is_active():
        for node in sorter.get_ready():
            heapq.heappush(ready, node)
        node = heapq.heappop(ready)
        if (region := led.get(node)) is None:
            copies[node] = result.node_copy(node, copies.__getitem__)
        else:
            call = result.call_function(calls[region], tuple(copies[x] for x in region.inputs))
            for number, output in enumerate(region.outputs):
                copies[output] = result.call_function(operator.getitem, (call, number))
        sorter.done(node)
    return result
