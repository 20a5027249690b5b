"""Collects the statements and buffers of a tile program."""

import contextlib
import itertools
from collections.abc import Iterator

from foldry.abi.tile_program import (
    Alloc,
    Buffer,
    For,
    ForBits,
    Grid,
    Let,
    Op,
    Operand,
    Region,
    Span,
    Statement,
    When,
)
from foldry.core import sizes
from foldry.core.dtypes import DType
from foldry.core.sizes import Size


class Writer:
    def __init__(self) -> None:
        self.body: list[Statement] = []
        self.buffers: list[Buffer] = []
        self._numbers = itertools.count()

    def emit(self, instruction: str, out: Span | Grid | Region, *ins: Operand) -> None:
        self.body.append(Op(instruction, out, ins))

    def allocate(self, dtype: DType, capacity: int, length: Size) -> Span:
        self.buffers.append(Buffer(dtype, capacity))
        self.body.append(Alloc(len(self.buffers) - 1))
        return Span(len(self.buffers) - 1, length)

    def type_of(self, span: Span) -> DType:
        return self.buffers[span.buffer].dtype

    def let(self, hint: str, size: Size) -> Size:
        if isinstance(size, int) or any(size == sizes.symbol(name) for name in sizes.names(size)):
            return size
        name = self._name(hint)
        self.body.append(Let(name, size))
        return sizes.symbol(name)

    @contextlib.contextmanager
    def loop(self, hint: str, start: Size, stop: Size, step: Size = 1) -> Iterator[Size]:
        counter = self._name(hint)
        with self._inside(For(counter, start, stop, step, [])):
            yield sizes.symbol(counter)

    @contextlib.contextmanager
    def bits(self, number: Size, without: Size = 0) -> Iterator[tuple[Size, Size]]:
        """Gives the place and the weight of each bit."""
        place, weight = self._name("place"), self._name("weight")
        with self._inside(ForBits(place, weight, number, without, [])):
            yield sizes.symbol(place), sizes.symbol(weight)

    def when(self, positive: Size) -> contextlib.AbstractContextManager[None]:
        return self._inside(When(positive, []))

    @contextlib.contextmanager
    def _inside(self, statement: For | ForBits | When) -> Iterator[None]:
        outer, self.body = self.body, []
        yield
        outer.append(statement._replace(body=tuple(self.body)))
        self.body = outer

    def _name(self, hint: str) -> str:
        return f"{hint}_{next(self._numbers)}"
