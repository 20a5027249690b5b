"""A kernel with its loops: what the scheduling passes rewrite and the emitters read."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from foldry.abi import variant
from foldry.abi.variant import Specialisation
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Kernel, Place, Store
from foldry.core.dtypes import DType
from foldry.core.sizes import Size, symbol

GONE = -1  # the role of a loop that was unrolled, or that this pass has no use for

# The operations whose attribute is a Place. Residency adds the last two.
PLACED = (Op.LOAD, Op.POSITION, Op.KEEP, Op.RECALL)


class Loop(NamedTuple):
    role: int
    extent: Size


class Operand(NamedTuple):
    dtype: DType
    address: Size  # of its first element; for a position, its first value
    strides: tuple[Size, ...]  # along each loop, in elements
    gathered: tuple[Size, ...] = ()  # along each index read from data


class Window(NamedTuple):
    """Limits `loop` to the `size` steps that the counter of the loop `chunks` selects."""

    loop: int
    chunks: int
    size: Size
    settled: Place | None = None  # holds a chunk that has found the answer, so later ones can stop


@dataclass(frozen=True)
class Nest:
    loops: tuple[Loop, ...]
    operands: tuple[Operand, ...]
    stores: tuple[Store, ...]
    compact: bool  # every index fits in 32 bits
    window: Window | None = None
    unsplit: tuple[Loop, ...] = ()  # in a pass that merges chunks, the loops over the whole rows

    @property
    def values(self) -> list[Node]:
        return [store.value for store in self.stores]

    @property
    def used_operands(self) -> dict[int, Operand]:
        places = [node.place for node in ir.walk(self.values) if node.op in PLACED]
        places += [store.place for store in self.stores]
        places += [self.window.settled] if self.window and self.window.settled else []
        return {place.operand: self.operands[place.operand] for place in places}

    def of(self, role: int) -> list[int]:
        """The loops of that role, from the outermost in."""
        return [number for number, loop in enumerate(self.loops) if loop.role == role]

    def with_values(self, values: Iterable[Node]) -> "Nest":
        stores = (s._replace(value=v) for s, v in zip(self.stores, values, strict=True))
        return dataclasses.replace(self, stores=tuple(stores))

    def rewritten(self, rule: Callable[[Node], Node]) -> "Nest":
        return self.with_values(ir.rewrite(self.values, rule))

    def moves(self, operand: int) -> frozenset[int]:
        strides = self.operands[operand].strides
        return frozenset(
            n for n, loop in enumerate(self.loops) if strides[n] != 0 and loop.role != GONE
        )

    def free(self, root: Node) -> frozenset[int]:
        """The loops along which the value changes."""
        known = self._free
        if root not in known:
            for node in ir.walk([root], known.__contains__):
                if node not in known:
                    loops = frozenset[int]().union(*(known[arg] for arg in node.args))
                    if node.op in PLACED:
                        loops |= self.moves(node.place.operand)
                    elif node.op in ir.FOLDS:
                        folded = self.of(node.role)
                        if self.window and self.window.loop in folded:
                            loops |= {self.window.chunks}
                        loops = loops.difference(folded)
                    known[node] = loops
        return known[root]

    @functools.cached_property
    def _free(self) -> dict[Node, frozenset[int]]:
        return {}

    def moved(self, place: Place, loop: int, steps: Size) -> Place:
        stride = self.operands[place.operand].strides[loop]
        return Place(place.operand, place.offset + stride * steps)

    def shifted(self, roots: Sequence[Node], loop: int, steps: Size) -> tuple[Node, ...]:
        """The same expressions, `steps` further along a loop."""
        if steps == 0:
            return tuple(roots)
        done: dict[Node, Node] = {}
        for node in ir.walk(roots, lambda node: loop not in self.free(node)):
            done[node] = node
            if loop in self.free(node):
                attr = self.moved(node.place, loop, steps) if node.op in PLACED else node.attr
                done[node] = Node(node.op, tuple(done[a] for a in node.args), node.dtype, (), attr)
        return tuple(done[root] for root in roots)

    def shifted_stores(self, stores: Iterable[Store], loop: int, steps: Size) -> list[Store]:
        return [
            Store(self.moved(place, loop, steps), self.shifted([value], loop, steps)[0], inside)
            for place, value, inside in stores
        ]


def specialise(kernel: Kernel, specialisation: Specialisation) -> Nest:
    """Give the kernel its loops: numbers where they are compiled in, and names for the rest."""

    def known(value: int | None, name: str) -> Size:
        return symbol(name) if value is None else value

    loops = tuple(
        Loop(loop.role, known(loop.extent, variant.extent_name(number)))
        for number, loop in enumerate(specialisation.loops)
    )
    operands = tuple(
        Operand(
            dtype,
            symbol(variant.address_name(operand)),
            tuple(
                known(loop.strides[operand], variant.stride_name(number, operand))
                for number, loop in enumerate(specialisation.loops)
            ),
            tuple(
                symbol(variant.stride_name(-1 - n, operand)) for n in range(specialisation.gathered)
            ),
        )
        for operand, dtype in enumerate(kernel.operands)
    )
    return Nest(loops, operands, kernel.stores, specialisation.compact)
