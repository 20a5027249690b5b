"""Finds the parts of an FX graph that could each be one call, and puts calls in their place."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import networkx as nx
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
    dependencies = _dependencies(graph)
    supported = set(filter(operators.is_supported, graph.nodes))
    while True:
        regions = list(_connected(dependencies, _levels(dependencies, supported)))
        # A view that others see has to share its operand's memory, so torch must make it.
        shown = {node for region in regions for node in region.outputs if operators.is_view(node)}
        if not shown:
            return [region for region in regions if any(map(operators.is_reduction, region.nodes))]
        # Torch must then make the views beneath it too. Taking them now saves a round for each.
        for node in reversed(graph.nodes):
            if operators.is_view(node) and not shown.isdisjoint(node.users):
                shown.add(node)
        supported -= shown


def _dependencies(graph: fx.Graph) -> nx.DiGraph:
    """An edge leads to each node from what must run before it. The nodes keep the graph's order."""
    dependencies = nx.DiGraph()
    dependencies.add_nodes_from(graph.nodes)
    dependencies.add_edges_from((x, node) for node in graph.nodes for x in node.all_input_nodes)
    # Random numbers must be drawn in the order of eager mode.
    nx.add_path(dependencies, (x for x in graph.nodes if x.op == "call_function" and x.is_impure()))
    return dependencies


def _levels(dependencies: nx.DiGraph, supported: set[fx.Node]) -> dict[fx.Node, int]:
    """For the supported nodes: a number that rises along any path through an unsupported one."""
    levels: dict[fx.Node, int] = {}
    for node in dependencies:
        before = dependencies.predecessors(node)
        levels[node] = max((levels[x] + (x not in supported) for x in before), default=0)
    for node in reversed(levels):  # what only feeds later regions waits for the first of them
        is_split = any(x.target is operator.getitem for x in (node, *node.users))
        if is_split or not node.users or not supported.issuperset([node, *node.users]):
            continue
        latest = min(levels[user] for user in node.users)
        # A reduction that waits must not be what keeps a large operand alive.
        if latest > levels[node] and operators.is_reduction(node):
            latest = min(latest, max(levels[reader] for reader in node.args[0].users))
        levels[node] = latest
    return {node: level for node, level in levels.items() if node in supported}


def _connected(dependencies: nx.DiGraph, levels: dict[fx.Node, int]) -> Iterator[Region]:
    within_levels = nx.Graph()
    within_levels.add_nodes_from(levels)
    within_levels.add_edges_from(
        (a, b) for a, b in dependencies.edges(levels) if levels[a] == levels.get(b)
    )
    return (Region(tuple(sorted(nodes))) for nodes in nx.connected_components(within_levels))


def replace(graph: fx.Graph, calls: Mapping[Region, Callable[..., Any]]) -> fx.Graph:
    """A new graph, in which each call maps its region's inputs to a sequence of its outputs."""
    leaders = {node: region.nodes[0] for region in calls for node in region.nodes}
    led = {region.nodes[0]: region for region in calls}
    # Each region shrinks to its first node. nx.quotient_graph would take quadratic time for this.
    contracted = nx.relabel_nodes(_dependencies(graph), leaders)
    contracted.remove_edges_from(list(nx.selfloop_edges(contracted)))

    result = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    # Nodes compare by their place, and keeping to the old order frees tensors as early as it did.
    for node in nx.lexicographical_topological_sort(contracted):
        if (region := led.get(node)) is None:
            copies[node] = result.node_copy(node, copies.__getitem__)
        else:
            call = result.call_function(calls[region], tuple(copies[x] for x in region.inputs))
            for number, output in enumerate(region.outputs):
                copies[output] = result.call_function(operator.getitem, (call, number))
    return result
