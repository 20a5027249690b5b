"""Works out a program's launches for arrays of given shapes and strides, on any target."""

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from foldry.abi import indexing, variant
from foldry.abi.geometry import Geometry, loop_form
from foldry.abi.program import Access, Argument, Program, Role, Scalar, Step
from foldry.abi.variant import Binary
from foldry.core import sizes
from foldry.core.dtypes import UINT8, DType
from foldry.runtime import liveness
from foldry.runtime.native.calls import Word

_ALIGNMENT = 256
_LENT_FROM = 2**21  # bytes of a result in which temporaries may wait; less is not worth saving


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: DType
    alignment: int = _ALIGNMENT  # a power of two that divides the address, where a target cares


class Variants(Protocol):
    """The compiled forms of one kernel."""

    def select(self, geometry: Geometry) -> tuple[Binary, object]:
        """The code for these loops, and the schedule it was made with."""


class Launch(NamedTuple):
    """One kernel's passes. The arguments of `words` count the inputs, then the allocations."""

    binary: Binary
    schedule: object
    words: dict[str, Word]
    tasks: list[int]  # of each pass
    weights: list[int]
    traffic: int  # bytes, if every operand moves once


@dataclass(frozen=True)
class Plan:
    allocations: list[Layout]  # the outputs, the flags, and last the workspace if there is one
    launches: list[Launch]


def make_plan(
    program: Program,
    kernels: Sequence[Variants],
    inputs: Sequence[Layout],
    outputs: Sequence[Layout] = (),
    *,
    checked: bool = True,
) -> Plan:
    """With `outputs`, the results go into arrays of those layouts. Never run an unchecked plan."""
    named = bind_sizes(program, inputs)
    for margin, failure in program.requirements if checked else ():
        if sizes.evaluate(margin, named) < 0:
            raise failure.exception()
    return _Planner(program, named, inputs, outputs).run(kernels)


def bind_sizes(program: Program, inputs: Sequence[Layout]) -> dict[str, int]:
    """The value of each named size. Raises if the inputs are not what the program was made for."""
    named: dict[str, int] = {}
    for (name, spec, _), given in zip(program.interface.inputs, inputs, strict=True):
        if given.dtype != spec.dtype:
            raise TypeError(f"{name} must have type {spec.dtype}, not {given.dtype}")
        fits = len(given.shape) == len(spec.shape) and all(
            actual == (size if isinstance(size, int) else named.setdefault(str(size), actual))
            for size, actual in zip(spec.shape, given.shape, strict=True)
        )
        if not fits:
            known = [f"{n} = {named[str(n)]}" for n in dict.fromkeys(spec.shape) if str(n) in named]
            where = f" with {', '.join(known)}" if known else ""
            raise ValueError(f"{name} must have shape {spec.shape}{where}, not {given.shape}")
    return named


def _padded(nbytes: int) -> int:
    return -(-max(nbytes, 1) // _ALIGNMENT) * _ALIGNMENT


class _Planner:
    def __init__(
        self,
        program: Program,
        named: dict[str, int],
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
    ) -> None:
        self.program, self.named = program, named
        self.layouts = dict(enumerate([*inputs, *outputs]))
        self.specs = program.buffers
        self.results = range(len(inputs), len(self.specs) - len(program.temporaries))
        for spec, given in zip(program.outputs, outputs, strict=False):
            if given.dtype != spec.dtype:
                raise TypeError(f"out must have type {spec.dtype}, not {given.dtype}")
            if given.shape != (shape := tuple(map(self._size, spec.shape))):
                raise ValueError(f"out must have shape {shape}, not {given.shape}")
        self.starts = {buffer: Word(0, buffer) for buffer in range(self.results.stop)}
        # The caller's own outputs may be strided, and should never hold anything but results.
        self.shared = self._place_temporaries(lenders=() if outputs else self.results)
        self.workspace = self.shared

    def run(self, kernels: Sequence[Variants]) -> Plan:
        launches = list(map(self._launch, self.program.steps, kernels))
        allocations = [self.layouts[buffer] for buffer in self.results]
        if self.workspace:
            allocations.append(Layout((self.workspace,), (1,), UINT8))
        return Plan(allocations, [launch for launch in launches if launch is not None])

    def _size(self, size: sizes.Size) -> int:
        return size if isinstance(size, int) else int(sizes.evaluate(size, self.named))

    def _bytes(self, buffer: int) -> int:
        spec = self.specs[buffer]
        return math.prod(map(self._size, spec.shape)) * spec.dtype.itemsize

    def _place_temporaries(self, lenders: Sequence[int]) -> int:
        """Gives each its start, and returns the bytes of the workspace that they take."""
        if not self.program.temporaries:
            return 0
        temporaries = {n: self._bytes(n) for n in range(self.results.stop, len(self.specs))}
        results = {n: nbytes for n in lenders if (nbytes := self._bytes(n)) >= _LENT_FROM}
        end = 0
        for owner, members in liveness.assign_slots(self.program, temporaries, results).items():
            if owner in temporaries:
                self.starts[owner] = Word(end, self.results.stop)
                end += _padded(temporaries[owner])
            self.starts.update(dict.fromkeys(members, self.starts[owner]))
        return end

    def _reserve(self, nbytes: int) -> Word:
        """Kernels run one after another, so they share the room after the temporaries."""
        self.workspace = max(self.workspace, self.shared + _padded(nbytes))
        return Word(self.shared, self.results.stop)

    def _launch(self, step: Step, kernel: Variants) -> Launch | None:
        itemsizes = indexing.item_sizes(step)
        form = loop_form(self._loops(step), itemsizes)
        if form.count(Role.KEPT) == 0:
            return None
        starts, alignments = zip(*map(self._start, step.accesses, form.offsets), strict=True)
        geometry = Geometry(form.loops, form.offsets, form.gathered, alignments, form.axes)
        binary, schedule = kernel.select(geometry)

        numbers = variant.loop_words(geometry)
        for name, size in binary.derived:
            numbers[name] = sizes.evaluate(size, numbers)
        words = {name: Word(value) for name, value in numbers.items()}
        for number, start in enumerate(starts):
            words[variant.address_name(number)] = start
        for number, scalar in enumerate(step.scalars):
            words[variant.param_name(number)] = self._scalar(scalar)
        if binary.workspace != 0:
            words[variant.WORKSPACE] = self._reserve(sizes.evaluate(binary.workspace, numbers))
        tasks = [sizes.evaluate(each.tasks, numbers) for each in binary.passes]
        weights = [sizes.evaluate(each.weight, numbers) for each in binary.passes]
        traffic = sum([geometry.footprint(n) * size for n, size in enumerate(itemsizes)])
        return Launch(binary, schedule, words, tasks, weights, traffic)

    def _loops(self, step: Step) -> Geometry:
        """A loop for each axis. Lays out the arrays that the step is the first to write."""
        extents = [self._size(axis.extent) for axis in step.axes]
        walks = {n: self._walk(a, step) for n, a in enumerate(step.accesses) if not a.written}
        reads = [walk[1] for n, walk in walks.items() if step.accesses[n].buffer is not None]
        for number, access in enumerate(step.accesses):
            if access.written:
                if access.buffer not in self.layouts:
                    self._lay_out(access, extents, reads)
                walks[number] = self._walk(access, step)
        return indexing.axis_loops(step, extents, [walks[n] for n in range(len(walks))])

    def _start(self, access: Access, offset: int) -> tuple[Word, int]:
        """The address of the operand's first element, and its alignment."""
        if access.buffer is None:
            return Word(offset), _ALIGNMENT
        base, argument = self.starts[access.buffer]
        place = base + offset * access.dtype.itemsize
        return Word(place, argument), math.gcd(place, self.layouts[access.buffer].alignment)

    def _walk(self, access: Access, step: Step) -> indexing.Walk:
        units = [1]
        if access.buffer is not None:
            shape, steps, _, _ = self.layouts[access.buffer]
            # An empty array may have strides of 0, which would let its loads leave the empty loop.
            units = [step // access.dtype.itemsize or int(0 in shape) for step in steps]
        return indexing.walk(step, access, units, self._size)

    def _lay_out(self, access: Access, extents: list[int], reads: list[list[int]]) -> None:
        """Order a new array's axes as those of the largest input are, which is NumPy's rule too."""
        assert access.buffer is not None
        spec = self.specs[access.buffer]
        shape = tuple(map(self._size, spec.shape))
        order = list(range(len(shape)))
        if len(shape) > 1 and reads:
            main = max(reads, key=lambda steps: math.prod(itertools.compress(extents, steps)))
            long = [axis for axis in order if shape[axis] > 1 and access.indices[axis].steps]
            pace = {axis: abs(main[access.indices[axis].steps[-1][0]]) for axis in long}
            if all(pace.values()):
                moved = iter(sorted(long, key=lambda axis: -pace[axis]))
                order = [next(moved) if axis in pace else axis for axis in order]
        inward = (max(shape[axis], 1) for axis in reversed(order))
        steps = itertools.accumulate(inward, operator.mul, initial=spec.dtype.itemsize)
        strides: Mapping[int, int] = dict(zip(reversed(order), steps, strict=False))
        self.layouts[access.buffer] = Layout(
            shape, tuple(strides[a] for a in sorted(order)), spec.dtype
        )

    def _scalar(self, scalar: Scalar) -> Word:
        if isinstance(scalar, Argument):
            return Word(0, scalar.number)
        if isinstance(scalar, bytes):
            return Word(int.from_bytes(scalar, "little", signed=True))
        return Word(self._size(scalar))
