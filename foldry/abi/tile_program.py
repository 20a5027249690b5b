"""The tile program: what one vector core does in one launch.

Buffers have fixed sizes and addresses. The shapes of the tiles in them, like extents and strides,
are launch arguments, so one program serves every size.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from foldry.core import sizes
from foldry.core.dtypes import DType
from foldry.core.sizes import Size, Symbolic

CORE = "core"  # the one name that differs between the cores of a launch


class Buffer(NamedTuple):
    dtype: DType
    capacity: int  # in elements
    address: int = 0  # in the Unified Buffer
    copies: int = 1  # 2 if it is double-buffered

    @property
    def nbytes(self) -> int:
        return self.capacity * self.dtype.itemsize * self.copies


class Span(NamedTuple):
    """Consecutive elements of a buffer."""

    buffer: int
    length: Size
    offset: Size = 0


class Grid(NamedTuple):
    """Rows of a buffer, which start `pitch` elements apart."""

    buffer: int
    rows: Size
    columns: Size
    pitch: Size
    offset: Size = 0


class Region(NamedTuple):
    """Elements of global memory, counted from a pointer."""

    pointer: str
    dtype: DType
    offset: Size
    rows: Size
    columns: Size
    strides: tuple[Size, Size]


class Pointer(NamedTuple):
    name: str
    dtype: DType


class Constant(NamedTuple):
    dtype: DType
    bits: str  # its bytes, in hexadecimal

    @property
    def value(self) -> Any:
        return np.frombuffer(bytes.fromhex(self.bits), self.dtype)[0]


class Given(NamedTuple):
    """A number that the host passes."""

    dtype: DType
    name: str


class Counted(NamedTuple):
    """A size as a number of that type, or as an index if there is none."""

    dtype: DType | None
    size: Size


Operand: TypeAlias = Span | Grid | Region | Pointer | Constant | Given | Counted


class Op(NamedTuple):
    instruction: str
    out: Span | Grid | Region
    ins: tuple[Operand, ...]


class Alloc(NamedTuple):
    """From here to its last use the buffer is live. It starts out undefined."""

    buffer: int


class Let(NamedTuple):
    name: str
    size: Size


class For(NamedTuple):
    counter: str
    start: Size
    stop: Size
    step: Size
    body: Sequence[Statement]


class ForBits(NamedTuple):
    """Runs for each bit that is set in `number` and clear in `without`, from the lowest up."""

    place: str
    weight: str  # 2 ** place
    number: Size
    without: Size
    body: Sequence[Statement]


class When(NamedTuple):
    positive: Size
    body: Sequence[Statement]


Statement: TypeAlias = Op | Alloc | Let | For | ForBits | When


class HostStep(NamedTuple):
    """One operation on the kernel's scalar arguments, done once before the launch."""

    name: str
    op: str  # "param", "const", "cast" or the name of a NumPy function
    dtype: DType
    args: tuple[str, ...]  # earlier steps; for "param" a word's name, and for "const" its bits


class Sweep(NamedTuple):
    """One axis of a store. Step i belongs to kept position `i // divisor * weight`, plus others."""

    extent: Size
    stride: Size
    weight: Size
    divisor: Size = 1


class Written(NamedTuple):
    pointer: str
    itemsize: int
    sweeps: tuple[Sweep, ...]


Arrangement: TypeAlias = Literal["rows", "columns", "flat"]


class Work(NamedTuple):
    """What the host must know of a program in order to tile a launch.

    A tile is `lanes` kept by `steps` reduced elements: [lanes, steps] when arranged as "rows", and
    [steps, lanes] as "columns". A "flat" tile is only lanes.
    """

    arrangement: Arrangement
    capacity: int  # the most elements in a tile
    kept: tuple[Size, ...]  # the extents of the positions, from the outermost in
    reduced: tuple[Size, ...]  # with that of the tiled loop last
    nested: Size  # a bound on the steps of any nested reduction
    lane_multiple: int  # which keeps the rows of a tile of columns aligned
    resident: int  # the elements that stay in the buffer of each resident operand; 0 if none do
    written: tuple[Written, ...]
    # The extent of the tiled kept loop, if a launch can take a band of it that is "width" long.
    whole_width: Size | None = None
    most_lanes: Size | None = None  # for which the cached operands fit, with tiles of "steps"
    blocked: bool = False  # whether a kept position is a whole tile of lanes, not one lane


class TileProgram(NamedTuple):
    symbol: str
    pointers: tuple[Pointer, ...]
    addresses: tuple[Size, ...]  # of each pointer, in bytes, from the launch's words
    indices: tuple[str, ...]  # the names of its integer arguments
    numbers: tuple[Given, ...]
    host: tuple[HostStep, ...]
    buffers: tuple[Buffer, ...]
    buffer_bytes: int  # the peak, with room for the temporaries of the vendor's library
    work: Work
    body: Sequence[Statement]


def signature(op: Op, buffers: Sequence[Buffer]) -> tuple[DType, ...]:
    """The types of the inputs that have one, then that of the output."""
    typed = (buffers[x.buffer] if isinstance(x, Span | Grid) else x for x in (*op.ins, op.out))
    return tuple(x.dtype for x in typed if x.dtype is not None)


def walk(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | ForBits | When):
            yield from walk(statement.body)


_RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (
        *(Buffer, Span, Grid, Region, Pointer, Constant, Given, Counted, Op, Alloc, Let),
        *(For, ForBits, When, HostStep, Sweep, Written, Work, TileProgram),
    )
}
_READERS: dict[str, Any] = {"size": sizes.decode, "dtype": np.dtype}


def encode(programs: Sequence[TileProgram]) -> bytes:
    def plain(x: Any) -> Any:
        if isinstance(x, Symbolic):
            return {"size": sizes.encode(x)}
        if isinstance(x, np.dtype):
            return {"dtype": x.name}
        if isinstance(x, tuple | list):
            items = list(map(plain, x))
            return {type(x).__name__: items} if type(x).__name__ in _RECORDS else items
        return x

    return json.dumps(plain(programs), separators=(",", ":")).encode()


def decode(data: bytes) -> tuple[TileProgram, ...]:
    def rebuilt(x: Any) -> Any:
        if isinstance(x, dict):
            ((tag, content),) = x.items()
            return _READERS[tag](content) if tag in _READERS else _RECORDS[tag](*rebuilt(content))
        return tuple(map(rebuilt, x)) if isinstance(x, list) else x

    programs: tuple[TileProgram, ...] = rebuilt(json.loads(data))
    return programs
