"""What the simulator counted. These are estimates of cost, and none is a timing."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from foldry.runtime.ascend import tiling
from foldry.runtime.ascend.products import Product
from foldry.runtime.ascend.program import TileProgram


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
        return tiling.balance(self.work + [0] * (self.product.cores - len(self.work)))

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
