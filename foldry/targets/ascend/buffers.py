"""Places a tile program's buffers in the Unified Buffer, sharing those whose lives do not meet."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from foldry.abi.tile_program import Alloc, Buffer, Grid, Let, Op, Span, Statement, When
from foldry.runtime.ascend.instructions import INSTRUCTIONS
from foldry.runtime.ascend.products import BLOCK_BYTES

# The vendor's compiler places the buffers anew, less tightly and with a few of its own. This share
# is added to all that comes and goes, and its pipeline judges the outcome in the tests.
_HEADROOM = 0.4


@dataclass
class _Life:
    first: int
    last: int
    nbytes: int
    address: int = 0


def place(buffers: Sequence[Buffer], body: Sequence[Statement]) -> tuple[tuple[Buffer, ...], int]:
    """The buffers with their addresses, and the most bytes in use."""
    survey = _Survey(buffers)
    survey.block(body)
    for number, buffer in enumerate(survey.buffers):
        survey.lives[number].nbytes = buffer.nbytes
    placed: list[_Life] = []
    for life in sorted([*survey.lives.values(), *survey.borrowed], key=lambda x: -x.nbytes):
        life.nbytes = math.ceil(life.nbytes / BLOCK_BYTES) * BLOCK_BYTES
        meeting = (x for x in placed if x.first <= life.last and life.first <= x.last)
        for other in sorted(meeting, key=lambda x: x.address):
            if other.address < life.address + life.nbytes:
                life.address = max(life.address, other.address + other.nbytes)
        placed.append(life)
    addressed = (b._replace(address=survey.lives[n].address) for n, b in enumerate(survey.buffers))
    peak = max(x.address + x.nbytes for x in placed)
    fixed = sum(buffers[x.buffer].nbytes for x in body if isinstance(x, Alloc))
    return tuple(addressed), peak + math.ceil((peak - fixed) * _HEADROOM)


class _Survey:
    def __init__(self, buffers: Sequence[Buffer]) -> None:
        self.buffers = list(buffers)
        self.lives: dict[int, _Life] = {}
        self.borrowed: list[_Life] = []
        self.now = 0

    def block(self, body: Sequence[Statement], is_loop: bool = False) -> None:
        start = self.now
        for statement in body:
            self.now += 1
            if isinstance(statement, Alloc):
                self.lives[statement.buffer] = _Life(self.now, self.now, 0)
            elif isinstance(statement, Op):
                self._use(statement)
            elif not isinstance(statement, Let):
                self.block(statement.body, is_loop=not isinstance(statement, When))
        if is_loop:
            own = {statement.buffer for statement in body if isinstance(statement, Alloc)}
            for number, life in self.lives.items():
                # The next trip's transfer runs during this one, so both copies are always in use.
                if number in own and self.buffers[number].copies > 1:
                    life.first, life.last = start + 1, self.now
                elif life.first <= start < life.last:
                    life.last = self.now

    def _use(self, op: Op) -> None:
        instruction = INSTRUCTIONS[op.instruction]
        used = [x.buffer for x in (*op.ins, op.out) if isinstance(x, Span | Grid)]
        for number in used:
            self.lives[number].last = self.now
            if instruction.unit == "transfer":
                self.buffers[number] = self.buffers[number]._replace(copies=2)
        if instruction.scratch:
            first, last = self.buffers[used[0]], self.buffers[used[-1]]
            elements = min(first.capacity, last.capacity * 32)  # not all of a stack or a cache
            nbytes = math.ceil(elements * first.dtype.itemsize * instruction.scratch)
            self.borrowed.append(_Life(self.now, self.now, nbytes))
