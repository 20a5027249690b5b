"""What a function's instructions say about the names that it uses."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType


@functools.lru_cache(maxsize=1024)  # disassembly would otherwise be most of the cost of a trace
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    """Those of the functions and comprehensions inside it too."""
    own = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    inner = (instructions(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(itertools.chain(own, *inner))


def names(code: CodeType) -> Iterator[str]:
    return (step.argval for step in instructions(code) if step.opcode in dis.hasname)


def attributes_read(code: CodeType, name: str) -> Iterator[str | None]:
    """Of that global, with None for a use such as `xp is np`, which a stand-in would change."""
    for step, following in itertools.pairwise(instructions(code)):
        if step.opname == "LOAD_GLOBAL" and step.argval == name:
            yield following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None


def is_called(code: CodeType, name: str) -> Iterator[bool]:
    """Whether each use of that global starts a call, which the low bit of its argument marks."""
    for step in instructions(code):
        if step.opname == "LOAD_GLOBAL" and step.argval == name:
            yield bool((step.arg or 0) & 1)


def global_uses(code: CodeType) -> Iterator[tuple[str, str]]:
    return ((x.opname, x.argval) for x in instructions(code) if x.opname.endswith("_GLOBAL"))
