"""Turns one array of a graph into an expression for one of its elements, inlining what pays.

The deepest reduction that fits divides the loops into kept and reduced ones. Each other reduction
then becomes a stage over the same reduced loops or a nested loop, or is materialised by an earlier
kernel. `e / e.sum(1, keepdims=True)` with `e = exp(x - x.max(1, keepdims=True))` becomes:

    for i in rows:                                 # kept
        top = max(x[i, j] for j in columns)        # stage 1
        total = sum(exp(x[i, j] - top) for j in columns)
        for j in columns: out[i, j] = exp(x[i, j] - top) / total
"""

from collections import defaultdict
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from foldry.abi.geometry import SHORT
from foldry.compiler import ir
from foldry.compiler.fusion import indexing
from foldry.compiler.fusion.indexing import Affine, Counter, Indices, SplitNeeded
from foldry.compiler.ir import Node, Op, graph
from foldry.core import sizes
from foldry.core.dtypes import FLOAT32, HALVES, DType
from foldry.core.sizes import Size

# More independent reductions than this under one result (a norm over many gradients) go to
# kernels of their own, which then share their code.
MOST_SIBLINGS = 8
# Each step of a stencil multiplies the places at which the steps before it are computed.
MOST_COPIES = 32

Element: TypeAlias = tuple[Node, Indices]
_Lowering: TypeAlias = Generator[Element, Node, Node]


class Materialised(NamedTuple):
    """An array that is stored and not inlined. A flat one is stored in C order, as one axis."""

    node: Node
    flat: bool = False


class Read(NamedTuple):
    """The attribute of a load, until fusion numbers the operands."""

    # An input is given as its number and component. A position has no source.
    source: tuple[int, int] | Materialised | None
    indices: Indices


def read_of(node: Node) -> Read:
    """What a lowered `load` or `position` reads."""
    read: Read = node.attr
    return read


def loops_of(fold: Node) -> tuple[Counter, ...]:
    """The loops that a lowered `reduce` runs over."""
    loops: tuple[Counter, ...] = fold.attr[1]
    return loops


@dataclass
class Lowered:
    value: Node
    indices: Indices  # They say which element `value` is.
    kept: list[Counter]
    reduced: list[Counter]
    reasons: dict[Materialised, str]

    @property
    def per_element(self) -> bool:
        """Whether it is stored inside the reduced loops, not once after them."""
        return not indexing.counters(self.indices).isdisjoint(self.reduced)


def lower(root: Node, depths: Mapping[Node, int], barriers: dict[Node, str]) -> Lowered:
    """`depths` counts the reductions behind each node; `barriers` says why each is materialised.

    This adds the barriers that it finds.
    """
    splits: dict[Counter, Size] = {}
    while True:
        try:
            return _Lowerer(root, depths, barriers, splits).run()
        except SplitNeeded as needed:
            splits[needed.counter] = needed.inner
        except _TooManyCopies as error:
            barriers[error.args[0]] = "overlapping views would compute each element many times"


class _TooManyCopies(Exception):
    pass


class _Lowerer:
    def __init__(
        self,
        root: Node,
        depths: Mapping[Node, int],
        barriers: Mapping[Node, str],
        splits: dict[Counter, Size],
    ) -> None:
        self.root, self.depths, self.barriers, self.splits = root, depths, barriers, splits
        self.kept: list[Counter] = []
        self.reduced: list[Counter] = []
        self.reasons: dict[Materialised, str] = {}
        self.surveyed: list[Element] | None = None

    def run(self) -> Lowered:
        per_axis = [self._loops(Counter(0, (0, i), n)) for i, n in enumerate(self.root.shape)]
        indices = tuple(map(indexing.dense, per_axis))
        self.kept = [loop for loops in per_axis for loop in loops]
        if self.depths[self.root]:
            reductions: list[Element] = []
            self.surveyed = reductions
            self._element(self.root, indices)
            self.surveyed = None
            self._choose_frame(reductions)
        value = self._element(self.root, indices)
        return Lowered(value, indices, self.kept, self.reduced, self.reasons)

    def _loops(self, counter: Counter) -> list[Counter]:
        if counter not in self.splits:
            return [] if counter.extent == 1 else [counter]
        inner = self.splits[counter]
        return [
            loop
            for half, extent in enumerate((counter.extent // inner, inner))
            for loop in self._loops(counter._replace(name=(*counter.name, half), extent=extent))
        ]

    def _fresh_loops(self, reduction: Node, depth: int) -> list[Counter]:
        extents = _reduced_sizes(reduction)
        fresh = (Counter(depth, (1, i), n, extents) for i, n in enumerate(extents))
        return [loop for counter in fresh for loop in self._loops(counter)]

    def _choose_frame(self, reductions: list[Element]) -> None:
        distinct = {node for node, _ in reductions if not node.reducer.careful}
        deepest = max((self.depths[node] for node in distinct), default=0)
        if sum(self.depths[node] == deepest for node in distinct) > MOST_SIBLINGS:
            return
        for node, indices in sorted(reductions, key=lambda element: -self.depths[element[0]]):
            used = indexing.counters(indices)
            if not used <= set(self.kept):
                continue
            rest = [loop for loop in self.kept if loop not in used]
            if not rest or _spread(rest, node) is not None:
                self.kept = [loop for loop in self.kept if loop in used]
                self.reduced = rest or self._fresh_loops(node, 0)
                return

    def _element(self, node: Node, indices: Indices) -> Node:
        """Drives `_lower` with a stack of its own, since graphs can be deeper than Python's."""
        done: dict[Element, Node] = {}
        copies: defaultdict[Node, int] = defaultdict(int)
        stack = [((node, indices), self._lower(node, indices))]
        answer: Node | None = None
        while stack:
            element, lowering = stack[-1]
            try:
                wanted = next(lowering) if answer is None else lowering.send(answer)
            except StopIteration as finished:
                answer = done[element] = finished.value
                stack.pop()
                continue
            answer = done.get(wanted)
            if answer is None:
                if self._is_a_copy(*wanted):
                    copies[wanted[0]] += 1
                    if copies[wanted[0]] > MOST_COPIES:
                        raise _TooManyCopies(wanted[0])
                stack.append((wanted, self._lower(*wanted)))
        return done[node, indices]

    def _is_a_copy(self, node: Node, indices: Indices) -> bool:
        """Whether this would compute the whole of an array, and not just a row or a column."""
        computed = node.op in ir.ELEMENTWISE and node not in self.barriers
        return computed and all(i.steps for i, n in zip(indices, node.shape, strict=True) if n != 1)

    def _lower(self, node: Node, indices: Indices) -> _Lowering:
        """Yields the elements it is made of, and is sent their expressions."""
        if 0 in node.shape:
            return ir.const(0, node.dtype)
        if node is not self.root and (reason := self._worth_materialising(node, indices)):
            return self._materialise(Materialised(node), indices, reason)
        if node.op in ir.ELEMENTWISE:
            return (yield from self._elementwise(node, indices))
        match node.op:
            case Op.CONST | Op.LITERAL | Op.SCALAR | Op.SIZE:
                return node
            case Op.INPUT:
                return _read(node, (node.number, node.component), indices)
            case Op.POSITION:
                spanned = [indices[axis] for axis in node.axes]
                flat = indexing.ravel(spanned, [node.shape[axis] for axis in node.axes])
                return _read(node, None, (flat,))
            case Op.REQUIRE | Op.CHECK:
                return (yield node.args[0], indices)
            case Op.VIEW:
                return (yield node.args[0], indexing.through_view(indices, node.sources))
            case Op.RESHAPE:
                (source,) = node.args
                if (inner := indexing.through_reshape(indices, node.shape, source.shape)) is None:
                    flat = indexing.ravel(indices, node.shape)
                    return self._materialise(
                        Materialised(source, flat=True), (flat,), "no strides can reshape it"
                    )
                return (yield source, inner)
            case Op.GATHER:
                picked = []
                for index in node.args[1:]:
                    value = yield index, indexing.through_broadcast(indices, index.shape)
                    plain = value.op is Op.POSITION
                    picked.append(read_of(value).indices[0] if plain else Affine(((value, 1),)))
                return (yield node.args[0], tuple(picked))
        return (yield from self._reduction(node, indices))

    def _elementwise(self, node: Node, indices: Indices) -> _Lowering:
        args = []
        for arg in node.args:
            args.append((yield arg, indexing.through_broadcast(indices, arg.shape)))
        if node.op is Op.CAST and _is_widened(args[0], node.dtype):
            return args[0].args[0]  # A view hid from the front end that nothing needs rounding.
        if node.op is Op.FALLBACK and node is not self.root and (array := _materialised_part(args)):
            return self._materialise(Materialised(node), indices, self.reasons[array])
        return Node(node.op, tuple(args), node.dtype, (), node.attr)

    def _worth_materialising(self, node: Node, indices: Indices) -> str | None:
        if node in self.barriers:
            return self.barriers[node]
        if node.op in ir.FUNCTIONS and self.surveyed is None:
            used = indexing.counters(indices)
            if used and all(isinstance(c, Counter) for c in used) and not used >= set(self.kept):
                return f"a broadcast would repeat its {node.op}"
        return None

    def _reduction(self, part: Node, indices: Indices) -> _Lowering:
        (reduction,) = part.args
        number, reducer = part.field, reduction.reducer
        extents = _reduced_sizes(reduction)
        if not extents:
            return (yield reduction.args[number], indices)
        if 0 in extents:
            empty: Sequence[Node] = reducer.empty([field.dtype for field in reduction.args])
            return empty[number]
        if self.surveyed is not None:
            self.surveyed.append((reduction, indices))
            return ir.const(0, part.dtype)

        used = indexing.counters(indices)
        depth = 1 + max((c.depth for c in used if isinstance(c, Counter)), default=0)
        if used == set(self.kept):
            loops = self.reduced
        elif used >= {*self.kept, *self.reduced} and all(isinstance(c, Counter) for c in used):
            loops = self._fresh_loops(reduction, depth)
        else:
            return self._materialise(
                Materialised(part), indices, "fused, it would be repeated along other axes"
            )
        if (spread := _spread(loops, reduction)) is None:
            return self._materialise(
                Materialised(part), indices, "it reduces other axes than its consumer does"
            )

        inner = tuple(spread.get(axis, index) for axis, index in enumerate(indices))
        fields = []
        for field in reduction.args:
            fields.append((yield field, inner))
        if loops is not self.reduced and not _worth_nesting(fields, extents, used):
            return self._materialise(
                Materialised(part), indices, "it is smaller than its input and runs faster alone"
            )
        folded = Node(Op.REDUCE, tuple(fields), reduction.dtype, (), (reducer, tuple(loops)))
        return graph.parts(folded)[number]

    def _materialise(self, array: Materialised, indices: Indices, reason: str) -> Node:
        self.reasons.setdefault(array, reason)
        return _read(array.node, array, indices)


def _read(node: Node, source: tuple[int, int] | Materialised | None, indices: Indices) -> Node:
    gathered = dict.fromkeys(c for index in indices for c, _ in index.steps if isinstance(c, Node))
    op = Op.POSITION if source is None else Op.LOAD
    return Node(op, tuple(gathered), node.dtype, (), Read(source, indices))


def _is_widened(node: Node, half: DType) -> bool:
    is_cast = node.op is Op.CAST and node.dtype == FLOAT32
    return is_cast and half in HALVES and node.args[0].dtype == half


def _materialised_part(roots: Sequence[Node]) -> Materialised | None:
    """A reduction that these read from a temporary. A fallback must stay with its reductions."""
    nodes = ir.walk(roots, lambda node: node.op is Op.PART)
    sources = (read_of(node).source for node in nodes if node.op is Op.LOAD)
    return next((x for x in sources if isinstance(x, Materialised) and x.node.op is Op.PART), None)


def _reduced_sizes(reduction: Node) -> tuple[Size, ...]:
    shape = reduction.args[0].shape
    return tuple(shape[axis] for axis in reduction.axes if shape[axis] != 1)


def _spread(loops: Sequence[Counter], reduction: Node) -> dict[int, Affine] | None:
    """The index along each reduced axis, if these loops can run through exactly those axes."""
    extents = _reduced_sizes(reduction)
    if sizes.product(loop.extent for loop in loops) != sizes.product(extents):
        return None
    indices = indexing.unravel(indexing.dense(loops), extents)
    axes = [axis for axis in reduction.axes if reduction.args[0].shape[axis] != 1]
    return None if indices is None else dict(zip(axes, indices, strict=True))


def _worth_nesting(fields: list[Node], extents: Sequence[Size], used: set[Counter | Node]) -> bool:
    """Nest a short reduction, and one over a broadcast, whose result would outgrow its inputs."""
    body = ir.walk(fields)
    if not any(n.op is Op.LOAD and used <= indexing.counters(read_of(n).indices) for n in body):
        return True
    count = sizes.product(extents)
    nests_another = any(n.op is Op.REDUCE and loops_of(n)[0].depth for n in body)
    return isinstance(count, int) and count <= SHORT and not nests_another
