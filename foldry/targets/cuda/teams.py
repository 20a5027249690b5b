"""Merges the states of the threads that share a reduction, in one fixed order."""

from collections.abc import Sequence

from foldry.compiler.ir.reducers import Reducer, pairwise
from foldry.core.dtypes import INT32, UINT32, DType
from foldry.schedules.steps import WARP
from foldry.targets.cuda.scalars import ScalarEmitter
from foldry.targets.tir.code import Array, Int, Value, integer, read, write


class Team:
    """Its members are `pace` threads apart: 1 along a row, or a block's width down columns."""

    def __init__(
        self, emitter: ScalarEmitter, size: int, threads: int, along_rows: bool, thread: Value
    ) -> None:
        self.emitter, self.code, self.thread = emitter, emitter.code, thread
        self.size, self.threads = size, threads
        self.pace = 1 if along_rows else self.threads // self.size
        self.member = thread // self.pace % self.size
        self.number = thread // self.size if self.pace == 1 else thread % self.pace  # in its block
        self.shared: dict[tuple[int, DType], Array] = {}

    def merge(self, reducer: Reducer, state: Sequence[Value], for_all: bool) -> list[Value]:
        """For the first member, or with the same bits for all, however `combine` rounds."""
        distance, span = self.pace, self.pace * self.size
        while distance < min(span, WARP):
            other = self._shuffle("__shfl_xor_sync", state, distance)
            state = self.emitter.combine(reducer, state, other)
            distance *= 2
        if self.size == 1 or (span <= WARP and not for_all):
            return list(state)
        if span > WARP:
            return self._across_warps(reducer, state, groups=span // distance)
        return self._shuffle("__shfl_sync", state, self.thread - self.member * self.pace)

    def _shuffle(self, function: str, state: Sequence[Value], lane: Int) -> list[Value]:
        everyone, lane = integer(2**WARP - 1, UINT32), integer(lane, INT32)
        shuffled = []
        for field in state:
            dtype = INT32 if field.dtype.itemsize < 4 else field.dtype
            moved = self.code.call(function, dtype, everyone, field.cast(dtype), lane)
            shuffled.append(moved.cast(field.dtype))
        return shuffled

    def _across_warps(self, reducer: Reducer, state: Sequence[Value], groups: int) -> list[Value]:
        """Each group leaves its state in shared memory, `pace` slots after the one before."""
        code, per_group = self.code, self.size // groups
        if self.shared:
            self._barrier()  # until all have read the last fold's result
        keys = [(number, field.dtype) for number, field in enumerate(state)]
        for key in (key for key in keys if key not in self.shared):
            self.shared[key] = code.allocate(
                key[1], count=self.threads // per_group, scope="shared"
            )
        cells = [self.shared[key] for key in keys]
        first = self.number * groups if self.pace == 1 else self.number
        group, leads = self.member // per_group, self.member % per_group < 1
        own = code.named(first + group * self.pace)
        with code.when(leads):
            write(cells, own, state)
        self._barrier()
        while groups > (8 if len(state) == 1 else 1):  # a few plain values: cheaper than barriers
            groups //= 2
            with code.when(leads & (group < groups)):
                pair = read(cells, own), read(cells, own + groups * self.pace)
                write(cells, own, self.emitter.combine(reducer, *pair))
            self._barrier()
        rest = [read(cells, first + group * self.pace) for group in range(groups)]
        return pairwise(rest, lambda a, b: self.emitter.combine(reducer, a, b))

    def _barrier(self) -> None:
        self.code.barrier("__syncthreads")
