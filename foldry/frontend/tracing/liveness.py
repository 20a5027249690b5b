"""Live variable analysis of bytecode."""

from collections.abc import Sequence
from typing import Any

from bytecode.instr import Instr, Label, TryBegin, TryEnd


def last_uses(items: Sequence[Any]) -> set[int]:
    """The places of the loads after which no path reads that local variable's value again."""
    places = {item: place for place, item in enumerate(items) if isinstance(item, Label)}
    handler, handlers, successors = len(items), [], []
    for place, item in enumerate(items):
        if isinstance(item, TryBegin | TryEnd):
            handler = places[item.target] if isinstance(item, TryBegin) else len(items)
        handlers.append(handler)
        successors.append([] if isinstance(item, Instr) and item.is_final() else [place + 1])
        if isinstance(item, Instr) and isinstance(item.arg, Label):
            successors[-1].append(places[item.arg])

    names = [getattr(item, "name", "") for item in items]
    variables = [str(getattr(item, "arg", "")) for item in items]
    live: list[frozenset[str]] = [frozenset()] * (len(items) + 1)  # before each item
    last, is_settled = set[int](), False
    while not is_settled:
        last, is_settled = set(), True
        for place in reversed(range(len(items))):
            needed = frozenset().union(*(live[each] for each in successors[place]))
            if names[place] in ("STORE_FAST", "DELETE_FAST"):
                needed -= {variables[place]}
            needed |= live[handlers[place]]
            if names[place].startswith("LOAD_FAST") and variables[place] not in needed:
                last.add(place)
                needed |= {variables[place]}
            is_settled &= needed == live[place]
            live[place] = needed
    return last
