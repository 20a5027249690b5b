"""A native job that queues one GPU kernel. From Python, that costs as much again as the driver."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from foldry.runtime.assembler import Routine

QUEUE = "foldry_queue"


class Driver(NamedTuple):
    """The addresses of the driver's functions, and the context to call them in."""

    cuCtxGetCurrent: int
    cuCtxPushCurrent: int
    cuCtxPopCurrent: int
    cuLaunchKernel: int
    context: int


# A job's words: a Driver, then these, then the kernel's own.
FIELDS: Sequence[str] = (
    *Driver._fields,
    "function",
    "blocks",
    "threads",
    "stream",
    "status",
    "arity",
)


def define(module: Any) -> None:
    """Leaves the driver's status at that address, and the thread's context as it was."""
    f = Routine(module, QUEUE, 3)
    words = f.args[0]
    job = {name: words[number] for number, name in enumerate(FIELDS)}
    pointers, current, status = f.stack(job["arity"]), f.stack(1), job["status"]
    with f.count(job["arity"]) as number:
        pointers[number] = words.address(number + len(FIELDS))

    def check(function: str, *args: Any) -> None:
        status[0] = f.call(job[function], *args).low_half()
        with f.when(status[0]):
            f.give()

    check("cuCtxGetCurrent", current)
    is_foreign = current[0].differs(job["context"])
    with f.when(is_foreign):
        check("cuCtxPushCurrent", job["context"])
    grid = (job["blocks"], 1, 1, job["threads"], 1, 1)
    launched = f.call(job["cuLaunchKernel"], job["function"], *grid, 0, job["stream"], pointers, 0)
    with f.when(is_foreign):
        check("cuCtxPopCurrent", current)
    status[0] = launched.low_half()
    f.give()
