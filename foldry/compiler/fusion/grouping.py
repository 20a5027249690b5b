"""Turns a graph into kernels: lowers each stored array, and merges those that share reads."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from foldry.abi.program import Access, Argument, Axis, Index, Program, Role, Scalar, Step
from foldry.compiler import ir
from foldry.compiler.fusion import assembling, barriers, indexing, ordering
from foldry.compiler.fusion.indexing import Counter, Indices
from foldry.compiler.fusion.lowering import Lowered, Materialised, Read, loops_of, lower, read_of
from foldry.compiler.ir import Node, Op, composites, regions
from foldry.compiler.ir.graph import Graph
from foldry.compiler.ir.kernel import Kernel, Place, Store
from foldry.compiler.ir.regions import Region
from foldry.compiler.ir.verifying import verify_graph, verify_kernel
from foldry.compiler.passes import fallbacks
from foldry.core import sizes
from foldry.core.dtypes import DType
from foldry.core.spec import Spec

# Past this, spills and compile time cost more than the saved pass over memory.
MOST_STORES = 16
# Sixteen pieces with longer rows are copied up to 1.7 times as fast in turn as side by side.
_LONGEST_INTERLEAVED_ROW = 256


class Fused(NamedTuple):
    kernel: Kernel
    notes: tuple[str, ...]  # They say why it reads temporaries.


class _Destination(NamedTuple):
    buffer: int
    part: int = 0


@dataclass(eq=False)
class _Job:
    """One array to store, or one piece of it."""

    destination: _Destination
    indices: Indices  # They say where in the destination an element goes.
    lowered: Lowered
    reads: list[Read]
    is_stream: bool  # It is a piece whose rows are long enough to be copied alone.


def fuse(graph: Graph) -> tuple[Program, list[Fused]]:
    verify_graph(graph)
    nodes = ir.walk(graph.roots)
    checks = list(dict.fromkeys((n.args[1], n.failure) for n in nodes if n.op is Op.CHECK))
    stored = [*(output.parts for output in graph.outputs), *((flag,) for flag, _ in checks)]
    requirements = dict.fromkeys((n.margin, n.failure) for n in nodes if n.op is Op.REQUIRE)
    roots = tuple(node for parts in stored for node in parts)
    if any(map(composites.is_composite, nodes)):
        nodes = ir.walk(roots := assembling.assembled(roots))
    first = len(graph.interface.inputs)
    destinations = (
        _Destination(buffer, part)
        for buffer, parts in enumerate(stored, first)
        for part in range(len(parts))
    )
    pending = list(zip(map(Materialised, roots), destinations, strict=True))
    homes = dict(pending)
    lowering = functools.partial(lower, depths=_depths(nodes), barriers=barriers.find(nodes))
    temporaries: list[Spec] = []
    jobs: dict[_Destination, list[list[_Job]]] = {}
    for array, destination in pending:  # The list grows as lowering materialises arrays.
        jobs[destination] = _jobs(array, destination, lowering)
        for source, _ in (
            read for layer in jobs[destination] for job in layer for read in job.reads
        ):
            if isinstance(source, Materialised) and source not in homes:
                homes[source] = _Destination(first + len(stored) + len(temporaries))
                shape = (sizes.product(source.node.shape),) if source.flat else source.node.shape
                temporaries.append(Spec(shape, source.node.dtype))
                pending.append((source, homes[source]))

    specs = [x.spec for x in graph.interface.inputs] + [x.spec for x in graph.outputs]
    paired = {buffer for buffer, spec in enumerate(specs) if spec.dtype.kind == "c"}
    built = [_Builder(group, homes).build(paired) for group in _sibling_groups(_needs(jobs, homes))]
    for kernel in {fused.kernel for _, fused in built}:
        verify_kernel(kernel)
    program = Program(
        graph.interface,
        outputs=tuple(output.spec for output in graph.outputs),
        flags=tuple(failure for _, failure in checks),
        temporaries=tuple(temporaries),
        requirements=tuple(requirements),
        steps=tuple(step for step, _ in built),
    )
    return program, [fused for _, fused in built]


def _depths(nodes: Sequence[Node]) -> dict[Node, int]:
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = max((depths[arg] for arg in node.args), default=0) + (node.op is Op.REDUCE)
    return depths


def _jobs(
    array: Materialised, destination: _Destination, lowering: Callable[[Node], Lowered]
) -> list[list[_Job]]:
    """The jobs that store the array, in layers that must run in turn since their writes overlap."""

    def job(root: Node, region: Region | None = None) -> _Job:
        lowered = lowering(root)
        reads = [read_of(node) for node in ir.walk([lowered.value]) if node.op is Op.LOAD]
        indices = lowered.indices
        if region is not None:
            indices = indexing.through_view(indices, regions.sources(region))
        if array.flat:
            indices = (indexing.ravel(indices, array.node.shape),)
        return _Job(destination, indices, lowered, reads, bool(region and _is_stream(region)))

    if array.node.op is not Op.ASSEMBLE:
        return [[job(array.node)]]
    values, places = array.node.args, array.node.regions
    return [[job(values[n], places[n]) for n in layer] for layer in regions.layers(places)]


def _is_stream(region: Region) -> bool:
    """Many such pieces in one kernel would compete for the same sets of the cache."""
    row = region[-1].length
    return not isinstance(row, int) or row > _LONGEST_INTERLEAVED_ROW


def _needs(
    jobs: dict[_Destination, list[list[_Job]]], homes: dict[Materialised, _Destination]
) -> dict[Hashable, list[Hashable]]:
    """What each job waits for. A layer of several is an item too, which keeps the edges linear."""
    needs: dict[Hashable, list[Hashable]] = {}
    ends: dict[_Job, Hashable] = {}

    def after(layer: list[_Job]) -> Hashable:
        if len(layer) > 1 and layer[0] not in ends:
            needs[ends.setdefault(layer[0], object())] = [*layer]
        return ends.get(layer[0], layer[0])

    for layers in jobs.values():
        for number, layer in enumerate(layers):
            for job in layer:
                read = (jobs[homes[x]][-1] for x, _ in job.reads if isinstance(x, Materialised))
                needs[job] = list(map(after, [*read, *layers[max(number - 1, 0) : number]]))
    return needs


def _sibling_groups(needs: dict[Hashable, list[Hashable]]) -> list[list[_Job]]:
    """The groups come in an order that can run.

    Only jobs that are ready together merge, so no cycle can form.
    """
    groups: list[list[_Job]] = []
    for generation in ordering.generations(needs):
        ready = [item for item in generation if isinstance(item, _Job)]
        _align_maps(ready)
        readers: dict[Any, list[_Job]] = {}
        for job in ready:
            keys = _sharing_keys(job)
            shared = (readers[key] for key in keys if key in readers)
            group = next((group for group in shared if len(group) < MOST_STORES), [])
            if not group:
                groups.append(group)
            group.append(job)
            readers.update(dict.fromkeys(keys, group))
    return groups


def _align_maps(jobs: Sequence[_Job]) -> None:
    """Let `x + y` share the last pass of `rms_norm(x + y)`, by dividing its loops the same way."""
    hosts = {
        (frozenset(job.lowered.kept + job.lowered.reduced), read): job.lowered
        for job in jobs
        if job.lowered.per_element
        for read in job.reads
    }
    for job in jobs:
        lowered, loops = job.lowered, frozenset(job.lowered.kept)
        host = next((hosts[loops, read] for read in job.reads if (loops, read) in hosts), None)
        if host and not any(node.op is Op.REDUCE for node in ir.walk([lowered.value])):
            lowered.kept, lowered.reduced = host.kept, host.reduced


def _sharing_keys(job: _Job) -> list[Any]:
    """Two jobs share a key if they have the same loops and walk one array the same way."""
    kept, reduced = job.lowered.kept, job.lowered.reduced
    frame = tuple(tuple(loop.extent for loop in loops) for loops in (kept, reduced))
    numbers: dict[Any, int] = {loop: n for n, loop in enumerate(kept + reduced)}
    keys = []
    for source, indices in job.reads:
        # Both parts of a complex input count as one array.
        array = source[0] if type(source) is tuple else source
        walk = (tuple(numbers.get(c) for c, _ in index.steps) for index in indices)
        offsets = [index.offset for index in indices] if job.is_stream else []
        keys.append((frame, array, *walk, *offsets))
    return keys


class _Builder:
    """Numbers the loops, operands and scalars of a group, which takes its sizes out of it."""

    def __init__(self, group: list[_Job], homes: dict[Materialised, _Destination]) -> None:
        self.group, self.homes = group, homes
        kept, reduced = group[0].lowered.kept, group[0].lowered.reduced
        self.axes = [Axis(loop.extent, Role.KEPT) for loop in kept]
        self.axes += [Axis(loop.extent, Role.REDUCED) for loop in reduced]
        self.numbers: dict[Counter, int] = {}
        self.accesses: dict[Access, int] = {}
        self.scalars: dict[Node, int] = {}

    def build(self, complex_buffers: set[int]) -> tuple[Step, Fused]:
        stores = tuple(map(self._store, self.group))
        gathered = max(-min(c, 0) for a in self.accesses for c in (0, *_counters(a)))
        step = Step(
            tuple(self.axes), tuple(self.accesses), tuple(map(_scalar, self.scalars)), gathered
        )
        kernel = Kernel(
            tuple(access.dtype for access in self.accesses),
            tuple(node.dtype for node in self.scalars),
            stores,
            any(access.buffer in complex_buffers for access in self.accesses),
        )
        notes = dict.fromkeys(
            f"{Spec(source.node.shape, source.node.dtype)} is materialised: "
            f"{job.lowered.reasons[source]}"
            for job in self.group
            for source, _ in job.reads
            if isinstance(source, Materialised)
        )
        return step, Fused(kernel, tuple(notes))

    def _store(self, job: _Job) -> Store:
        lowered = job.lowered
        self.numbers.update((loop, n) for n, loop in enumerate(lowered.kept + lowered.reduced))
        for node in ir.walk([lowered.value]):
            if node.op is Op.REDUCE and loops_of(node)[0] not in self.numbers:
                role = max(Role.REDUCED, *(axis.role for axis in self.axes)) + 1
                for loop in loops_of(node):
                    self.numbers[loop] = len(self.axes)
                    self.axes.append(Axis(loop.extent, role))
        (value,) = ir.rewrite(ir.rewrite([lowered.value], self._numbered), fallbacks.deferred)
        place = self._place(job.destination, value.dtype, job.indices, written=True)
        return Store(place, value, lowered.per_element)

    def _numbered(self, node: Node) -> Node:
        attr: Any
        match node.op:
            case Op.LOAD | Op.POSITION:
                source, indices = read_of(node)
                home = self.homes[source] if isinstance(source, Materialised) else source
                attr = self._place(home, node.dtype, indices, written=False)
            case Op.REDUCE:
                attr = (node.reducer, int(self.axes[self.numbers[loops_of(node)[0]]].role))
            case Op.LITERAL | Op.SIZE | Op.SCALAR:
                number = self.scalars.setdefault(node, len(self.scalars))
                return Node(Op.PARAM, (), node.dtype, (), number)
            case _:
                return node
        return Node(node.op, node.args, node.dtype, (), attr)

    def _place(
        self, home: tuple[int, int] | None, dtype: DType, indices: Indices, written: bool
    ) -> Place:
        gathered: dict[Node, int] = {}

        def number(counter: Counter | Node) -> int:
            if isinstance(counter, Counter):
                return self.numbers[counter]
            return gathered.setdefault(counter, -1 - len(gathered))

        numbered = tuple(
            Index(tuple((number(counter), step) for counter, step in steps), offset)
            for steps, offset in indices
        )
        buffer, part = home or (None, 0)
        access = Access(buffer, dtype, numbered, part, written)
        return Place(self.accesses.setdefault(access, len(self.accesses)))


def _counters(access: Access) -> list[int]:
    return [counter for index in access.indices for counter, _ in index.steps]


def _scalar(node: Node) -> Scalar:
    value: Scalar = Argument(node.number) if node.op is Op.SCALAR else node.attr
    return value
