"""What the simulator counted. These are estimates of cost, and none is a timing."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from foldry.abi.tile_program import Buffer, Op, TileProgram, signature
from foldry.runtime.ascend.instructions import INSTRUCTIONS
from foldry.runtime.ascend.products import BLOCK_BYTES, REPEAT_BYTES, Product

_BYTES_A_STEP = {"vector": REPEAT_BYTES, "transfer": BLOCK_BYTES, "scalar": 0}


class Charge(NamedTuple):
    """What an instruction adds to its core's work."""

    operand: int  # whose shape decides: 0 for the first input, or -1 for the output
    per_step: int  # elements
    by_row: bool  # DMA starts a new block with each row

    def work(self, rows: Any, columns: Any) -> Any:
        if self.by_row:
            return rows * -(-columns // self.per_step)
        return -(-rows * columns // self.per_step)


def charge(op: Op, buffers: Sequence[Buffer]) -> Charge:
    instruction = INSTRUCTIONS[op.instruction]
    widest = max(dtype.itemsize for dtype in signature(op, buffers))
    per_step = max(_BYTES_A_STEP[instruction.unit] // widest, 1)
    return Charge(0 if instruction.shrinks else -1, per_step, instruction.unit == "transfer")


@dataclass
class Counts:
    """Of one launch."""

    product: Product
    program: TileProgram = field(repr=False)
    arguments: dict[str, Any]  # by name; a pointer is (the call's array, bytes past its address)
    # Bytes, by the array's number: the call's inputs, its outputs and flags, then the workspace.
    loaded: Counter[int] = field(default_factory=Counter)
    stored: Counter[int] = field(default_factory=Counter)
    instructions: Counter[str] = field(default_factory=Counter)
    # For each core that ran: one a vector repeat, a block moved or a scalar element.
    work: list[int] = field(default_factory=list)

    @property
    def buffer_bytes(self) -> int:
        return self.program.buffer_bytes

    @property
    def busy_cores(self) -> int:
        return sum(map(bool, self.work))

    @property
    def balance(self) -> float:
        """The mean work of all the product's cores, over that of the busiest."""
        return sum(self.work) / (self.product.cores * max(self.work)) if any(self.work) else 1.0

    def __str__(self) -> str:
        return (
            f"{self.loaded.total():,} bytes in, {self.stored.total():,} out, "
            f"{self.instructions.total():,} instructions, "
            f"{self.buffer_bytes // 1024} of {self.product.buffer_bytes // 1024} KiB of buffer, "
            f"{self.busy_cores} of {self.product.cores} cores, balance {self.balance:.0%} "
            "(simulator estimates)"
        )


_collected: ContextVar[tuple[list[Counts], ...]] = ContextVar("collected", default=())


@contextlib.contextmanager
def counting() -> Iterator[list[Counts]]:
    """Gives a list that collects the counts of every simulated launch inside the block."""
    launches: list[Counts] = []
    token = _collected.set((*_collected.get(), launches))
    try:
        yield launches
    finally:
        _collected.reset(token)


def publish(counts: Counts) -> None:
    for launches in _collected.get():
        launches.append(counts)
