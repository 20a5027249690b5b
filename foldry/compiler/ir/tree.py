"""The loop tree: one pass of a kernel, with every loop and every computation in its place.

    Tasks(i)                              parallel for i in range(n):
      Fold(top)                             top = identity
        For(r, jammed: unrolled, lanes)     for r in range(0, m, 64), unrolled 4, vectorized 16:
          Update                              top = max(top, x[i, r])
      Map                                   for r in range(0, m, 16), vectorized 16:
        For(r, jammed: lanes)                 out[i, r] = x[i, r] - top
          Write

An *axis* is one of the nest's loops, and a *level* is one of the loops into which a schedule has
split it. Unrolled loops, lanes and threads are *jammed*: each statement under them runs for all
their steps before the next statement does. Emitters add only what is left over at a loop's end.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple, TypeAlias

from foldry.compiler.ir import Node
from foldry.compiler.ir.kernel import Place, Store
from foldry.compiler.ir.nest import Nest


class Kind(StrEnum):
    TASK = "parallel"
    SERIAL = "serial"
    # These are jammed. Along one axis, the steps of each lie closer than those of the one before.
    STREAM = "streams"  # It is unrolled, and each copy reads its own part of the row.
    UNROLLED = "unrolled"
    THREAD = "threads"
    ROW = "a step to each row"  # Its steps lie down a tile, whose rows are vectors.
    LANE = "vectorized"


class Level(NamedTuple):
    name: str
    axis: int
    kind: Kind = Kind.SERIAL
    trips: int = 0  # An axis's outermost level has none of its own, and covers the whole extent.
    # It is counted in elements of the axis. 0 leaves it to the launch, which gives the trips of
    # the axis's jammed level as an argument of that level's name.
    step: int = 1
    inner_step: int = 0  # It is that of the next rolled level on this axis, if there is one.
    in_state: bool = (
        False  # It is kept but lies inside a reduced loop, so states have it as an axis.
    )


class Let(NamedTuple):
    """Computes values that the loops after it share. With `state`, it keeps one for each step."""

    values: tuple[Node, ...]
    state: tuple[Level, ...] = ()


class Tasks(NamedTuple):
    """Loops whose steps together are numbered in C order, and shared out among cores or blocks."""

    levels: tuple[Level, ...]
    jammed: tuple[Level, ...]
    body: Body


class For(NamedTuple):
    level: Level
    jammed: tuple[Level, ...]
    body: Body
    is_innermost: bool = False  # among the reduced loops of its fold or its map


class Fold(NamedTuple):
    """Sibling folds, which share their loops. The statements after it may read their results."""

    folds: tuple[Node, ...]
    levels: tuple[Level, ...]  # These are all those that it reduces.
    state: tuple[Level, ...]  # These are the kept ones inside it, which are the states' axes.
    body: Body
    # An enclosing vectorized loop is unrolled inside a fold or a map that has lanes of its own.
    across: Level | None = None
    searches: bool = False  # Arg-reductions find their tile first, and their element after.
    stops_early: bool = False


class Update(NamedTuple):
    """Adds an element to each state of the innermost fold."""

    folds: tuple[Node, ...]


class Map(NamedTuple):
    """Loops over a row that store something for each element."""

    stores: tuple[Store, ...]
    body: Body
    across: Level | None = None
    non_temporal: Place | None = None


class Write(NamedTuple):
    stores: tuple[Store, ...]


class Prefetch(NamedTuple):
    """Asks for these places once a tile, counted from the tile's first element."""

    places: tuple[Place, ...]


Statement: TypeAlias = Let | Tasks | For | Fold | Update | Map | Write | Prefetch
Body: TypeAlias = tuple[Statement, ...]


class Buffer(NamedTuple):
    """Where rows wait between the stages that read them."""

    scope: str  # It is "stack", "registers" or "the Unified Buffer".
    nbytes: int = 0


class Note(NamedTuple):
    """Tells a reader what holds for a whole pass, or for some of its operands."""

    text: str
    operands: tuple[int, ...] = ()


class Tree(NamedTuple):
    nest: Nest
    levels: tuple[Level, ...]
    body: Body
    buffer: Buffer | None = None
    threads: int = 1  # in a block of a GPU
    notes: tuple[Note, ...] = ()


def trips(levels: Iterable[Level], *kinds: Kind) -> int:
    """Of all the levels of those kinds together, or of all the levels."""
    return math.prod(level.trips or 1 for level in levels if level.kind in kinds or not kinds)


def find(levels: Iterable[Level], kind: Kind) -> Level | None:
    return next((level for level in levels if level.kind is kind), None)


def statements(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from statements(getattr(statement, "body", ()))
