"""A fused kernel, free of sizes and strides: all of it is part of the key of the compiled code."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.core.dtypes import DType
from foldry.core.sizes import Size


class Place(NamedTuple):
    """The element of an operand that the loops have reached, or one `offset` elements from it."""

    operand: int
    offset: Size = 0


class Store(NamedTuple):
    place: Place
    value: Node
    per_element: bool  # It is stored inside the reduced loops, not once after them.


@dataclass(frozen=True)
class Kernel:
    operands: tuple[DType, ...]
    params: tuple[DType, ...]
    stores: tuple[Store, ...]
    has_complex: bool = False  # Some operand is one part of a complex array.

    @functools.cached_property
    def values(self) -> list[Node]:
        return [store.value for store in self.stores]

    @functools.cached_property
    def text(self) -> str:
        places = [(store.place.operand, store.per_element) for store in self.stores]
        return f"{ir.listing(self.values)} to {places}"


def is_stage_result(node: Node) -> bool:
    return node.op is Op.PART and node.args[0].role == Role.REDUCED


def stages(roots: Iterable[Node]) -> list[list[Node]]:
    """The folds over the reduced loops, as passes: each needs only those before it."""
    passes: list[list[Node]] = []
    behind: dict[Node, int] = {}
    for node in ir.walk(roots):
        behind[node] = max((behind[arg] for arg in node.args), default=0)
        if node.op is Op.REDUCE and node.role == Role.REDUCED:
            if behind[node] == len(passes):
                passes.append([])
            passes[behind[node]].append(node)
            behind[node] += 1
    return passes
