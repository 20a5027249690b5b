"""Orders the work of a program so that each array is written before it is read."""

from collections.abc import Collection, Hashable, Mapping
from typing import TypeVar

T = TypeVar("T", bound=Hashable)


def generations(needs: Mapping[T, Collection[T]]) -> list[list[T]]:
    """The keys as topological generations: each needs only those of earlier generations."""
    if not any(needs.values()):
        return [list(needs)]
    import networkx  # It takes longer to import than a kernel takes to compile.

    dependencies = networkx.DiGraph()
    for item, needed in needs.items():
        dependencies.add_node(item)
        dependencies.add_edges_from((earlier, item) for earlier in needed)
    return list(networkx.topological_generations(dependencies))
