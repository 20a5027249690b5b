"""One compiled form of a kernel: what it assumes of its loops, its code, and how to launch it."""

import json
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from foldry.abi.geometry import Geometry
from foldry.core import sizes
from foldry.core.sizes import Size

WORKSPACE = "workspace"

# Below this, indices fit in 32 bits with room to step past the end of a loop.
COMPACT_REACH = 2**30


class LoopSpecialisation(NamedTuple):
    """What is compiled in about one loop. None leaves a number to the launch."""

    role: int
    extent: int | None
    strides: tuple[int | None, ...]


class Specialisation(NamedTuple):
    loops: tuple[LoopSpecialisation, ...]
    gathered: int
    compact: bool  # the geometry's reach is under COMPACT_REACH
    split: int | None  # the reduced loop that is cut into chunks
    widths: tuple[int, ...] = ()  # On a GPU, each operand is aligned to this many elements.


def address_name(operand: int) -> str:
    return f"at{operand}"


def alignment_name(operand: int) -> str:
    """The power of two that divides the operand's address, as far as the target cares."""
    return f"align{operand}"


def extent_name(loop: int) -> str:
    return f"n{loop}"


def stride_name(loop: int, operand: int) -> str:
    """Indices read from data count as the loops -1, -2 and so on."""
    return f"s{operand}_{loop}" if loop >= 0 else f"s{operand}_g{-loop}"


def param_name(number: int) -> str:
    return f"c{number}"


def loop_words(geometry: Geometry) -> dict[str, int]:
    """The extents and strides, under the names that compiled code knows them by."""
    words = {extent_name(number): loop.extent for number, loop in enumerate(geometry.loops)}
    numbered = [
        *enumerate(loop.strides for loop in geometry.loops),
        *((-1 - number, strides) for number, strides in enumerate(geometry.gathered)),
    ]
    for loop, strides in numbered:
        words.update((stride_name(loop, operand), step) for operand, step in enumerate(strides))
    return words


# Launch arguments that are computed in turn, each from the extents and those before it.
Derived: TypeAlias = tuple[tuple[str, Size], ...]


class Pass(NamedTuple):
    """One function of a variant. Its tasks are independent, and may run in any order."""

    symbol: str
    words: tuple[str, ...]  # the names of its 64-bit arguments
    tasks: Size
    # On a CPU, about how many instructions all the tasks take; on a GPU, the threads of a block.
    weight: Size


@dataclass(frozen=True)
class Binary:
    code: bytes
    passes: tuple[Pass, ...]
    workspace: Size = 0  # in bytes
    derived: Derived = ()

    def encode(self) -> bytes:
        header = {
            "passes": [(p.symbol, p.words, *map(sizes.encode, p[2:])) for p in self.passes],
            "workspace": sizes.encode(self.workspace),
            "derived": [(name, sizes.encode(size)) for name, size in self.derived],
        }
        return json.dumps(header).encode() + b"\n" + self.code

    @staticmethod
    def decode(data: bytes) -> "Binary":
        line, _, code = data.partition(b"\n")
        header = json.loads(line)
        return Binary(
            code,
            tuple(Pass(p[0], tuple(p[1]), *map(sizes.decode, p[2:])) for p in header["passes"]),
            sizes.decode(header["workspace"]),
            tuple((name, sizes.decode(size)) for name, size in header["derived"]),
        )
