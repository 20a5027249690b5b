"""Liveness analysis of a program's buffers, so that those that are never live together share room.

In a chain `x -> a -> b -> c -> y` of one kernel an arrow, `a` is dead before `c` is written, so the
two take one slot. `b` is dead before `y` is written, and can wait in the result's own memory.
"""

from collections.abc import Mapping

from foldry.abi.program import Program


def assign_slots(
    program: Program, temporaries: Mapping[int, int], results: Mapping[int, int]
) -> dict[int, list[int]]:
    """The temporaries in each slot, by the buffer that owns it: a result, or its largest member.

    Both arguments give bytes by buffer. Only the `results` that are listed lend their memory.
    """
    first: dict[int | None, int] = {}
    last: dict[int | None, int] = {}
    for number, step in enumerate(program.steps):
        for access in step.accesses:
            first.setdefault(access.buffer, number)
            last[access.buffer] = number

    # A live range is a mask with a bit for each step. That of a result never ends.
    busy = {buffer: -1 << first.get(buffer, 0) for buffer in results}
    room = {**temporaries, **results}
    slots: dict[int, list[int]] = {}
    # Among equals the latest goes first, so that a chain alternates back from its result.
    for buffer in sorted(temporaries, key=lambda n: (room[n], last.get(n, 0)), reverse=True):
        live = (2 << last.get(buffer, 0)) - (1 << first.get(buffer, 0))
        free = (n for n, taken in busy.items() if not taken & live and room[n] >= room[buffer])
        owner = next(free, buffer)
        busy[owner] = busy.get(owner, 0) | live
        slots.setdefault(owner, []).append(buffer)
    return slots
