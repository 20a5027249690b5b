"""What the runtime knows of a compiled graph: its arrays, and how each kernel walks them."""

import builtins
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple, TypeAlias

from foldry.core.dtypes import BOOL, DType
from foldry.core.sizes import Size
from foldry.core.spec import Spec
from foldry.core.trees import Structure

_FLAG = Spec((), BOOL)


class Failure(NamedTuple):
    """An error that only a call can reveal."""

    kind: str  # the name of a built-in exception
    message: str

    def exception(self) -> Exception:
        error: Exception = getattr(builtins, self.kind)(self.message)
        return error


class Input(NamedTuple):
    name: str
    spec: Spec
    by_value: bool = False  # a Python or NumPy number, not an array


@dataclass(frozen=True)
class Interface:
    """How a graph is called: the tree structures of the pair (args, kwargs), and of its value."""

    name: str
    inputs: tuple[Input, ...]
    arguments: Structure
    results: Structure

    def passed(self, captured: int) -> tuple[Input, ...]:
        """The inputs that a caller gives. That many captured arrays follow them."""
        return self.inputs[: len(self.inputs) - captured]


class Role(IntEnum):
    KEPT = 0
    REDUCED = 1
    # Higher numbers are the axes of nested reductions: one number for each set of them.


class Axis(NamedTuple):
    extent: Size
    role: int


class Index(NamedTuple):
    """`offset + sum(step * counter)`. Counters are axes, or from -1 down, gathered indices."""

    steps: tuple[tuple[int, Size], ...] = ()
    offset: Size = 0


class Access(NamedTuple):
    """One operand of a kernel. Without a buffer it is virtual: its value is its only index."""

    buffer: int | None
    dtype: DType
    indices: tuple[Index, ...]
    part: int = 0  # 1 for the imaginary half of a complex array
    written: bool = False


class Argument(NamedTuple):
    number: int


# A kernel's by-value parameter: the bytes of a literal, a size, or one of the call's numbers.
Scalar: TypeAlias = bytes | Size | Argument


@dataclass(frozen=True)
class Step:
    """One kernel's place in the program."""

    axes: tuple[Axis, ...]
    accesses: tuple[Access, ...]
    scalars: tuple[Scalar, ...]
    gathered: int  # the most indices that any one access reads from data


@dataclass(frozen=True)
class Program:
    """Buffers are numbered through the inputs, the outputs, the flags and the temporaries."""

    interface: Interface
    outputs: tuple[Spec, ...]
    flags: tuple[Failure, ...]  # each is a single bool, raised if the run leaves it true
    temporaries: tuple[Spec, ...]
    requirements: tuple[tuple[Size, Failure], ...]  # each is raised if its size is negative
    steps: tuple[Step, ...]

    @property
    def buffers(self) -> list[Spec]:
        inputs = [each.spec for each in self.interface.inputs]
        return [*inputs, *self.outputs, *[_FLAG] * len(self.flags), *self.temporaries]
