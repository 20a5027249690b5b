"""What a function's instructions say about the names that it uses."""

import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType

_ITEM_WRITES = ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
_WRITING_CALLS = {
    "append", "appendleft", "extend", "extendleft", "insert", "pop", "popleft", "popitem", "remove",
    "clear", "rotate", "reverse", "sort", "update", "setdefault", "discard", "add", "fill",
    "fill_diagonal", "put", "copyto", "at",
}  # fmt: skip


@functools.lru_cache(maxsize=1024)  # disassembly would otherwise be most of the cost of a trace
def instructions(code: CodeType) -> tuple[dis.Instruction, ...]:
    """Those of the functions and comprehensions inside it too."""
    own = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    inner = (instructions(each) for each in code.co_consts if isinstance(each, CodeType))
    return tuple(itertools.chain(own, *inner))


def names(code: CodeType) -> Iterator[str]:
    return (step.argval for step in instructions(code) if step.opcode in dis.hasname)


def rebound(code: CodeType) -> Iterator[str]:
    """The attributes, globals and closure variables that it assigns to or deletes."""
    for step in instructions(code):
        action, _, what = step.opname.partition("_")
        if action in ("STORE", "DELETE") and what in ("ATTR", "GLOBAL", "DEREF"):
            yield step.argval


def may_write(code: CodeType) -> bool:
    """Whether it looks able to change the contents of a container or an array."""
    takes_out = any(type(keywords) is tuple and "out" in keywords for keywords in code.co_consts)
    return (
        takes_out
        or not _WRITING_CALLS.isdisjoint(names(code))
        or any(step.opname in _ITEM_WRITES or _is_in_place(step) for step in instructions(code))
    )


@functools.lru_cache(maxsize=1024)
def written(code: CodeType) -> frozenset[str]:
    """The names in the likes of `self.buffer[:] = ` and `log.append`."""
    steps = [(step, span) for step in instructions(code) if (span := _span(step))]
    writes = [span for x, span in steps if x.opname in _ITEM_WRITES or _name(x) in _WRITING_CALLS]
    return frozenset(
        name
        for step, (start, stop) in steps
        if (name := _name(step)) and any(first <= start and stop <= last for first, last in writes)
    )


def _name(step: dis.Instruction) -> str | None:
    return step.argval if step.opcode in (*dis.hasname, *dis.hasfree) else None


def _span(step: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]] | None:
    """Where its expression starts and stops in the source, each as a line and a column."""
    match step.positions:
        case (int(line), int(last_line), int(column), int(last_column)):
            return (line, column), (last_line, last_column)
    return None


def _is_in_place(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_OP" and step.argrepr.endswith("=")


def attributes_read(code: CodeType, name: str) -> Iterator[str | None]:
    """Of that global, with None for a use such as `xp is np`, which a stand-in would change."""
    for step, following in itertools.pairwise(instructions(code)):
        if step.opname == "LOAD_GLOBAL" and step.argval == name:
            yield following.argval if following.opname in ("LOAD_ATTR", "LOAD_METHOD") else None


def attributes_held(code: CodeType, name: str) -> Iterator[str]:
    """Those of that global which may be used as values, and not just called on the spot."""
    for step, following in itertools.pairwise(instructions(code)):
        if step.opname == "LOAD_GLOBAL" and step.argval == name:
            is_method = following.opname == "LOAD_METHOD" or "NULL|self" in following.argrepr
            if not is_method and not (step.arg or 0) & 1:
                yield following.argval


def is_called(code: CodeType, name: str) -> Iterator[bool]:
    """Whether each use of that global starts a call, which the low bit of its argument marks."""
    for step in instructions(code):
        if step.opname == "LOAD_GLOBAL" and step.argval == name:
            yield bool((step.arg or 0) & 1)


def global_uses(code: CodeType) -> Iterator[tuple[str, str]]:
    return ((x.opname, x.argval) for x in instructions(code) if x.opname.endswith("_GLOBAL"))
