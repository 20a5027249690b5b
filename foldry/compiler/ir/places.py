"""Finds the accesses of a kernel that lie next to each other in memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from foldry.compiler.ir.kernel import Place
from foldry.core import sizes


def runs(places: Iterable[Place]) -> Iterator[list[Place]]:
    """The places, as runs of consecutive elements of one operand."""
    rows: defaultdict[tuple[int, sizes.Size], dict[int, Place]] = defaultdict(dict)
    for place in places:
        row, column = sizes.split_constant(place.offset)
        rows[place.operand, row][column] = place
    for columns in rows.values():
        run: list[Place] = []
        for column in sorted(columns):
            run.append(columns[column])
            if column + 1 not in columns:
                yield run
                run = []
