"""A native job that queues one GPU kernel. From Python, that costs as much again as the driver."""

from typing import Any, Generic, NamedTuple, TypeVar

from foldry.runtime.native.assembler import Routine

W = TypeVar("W")

QUEUE = "foldry_queue"


class Driver(NamedTuple):
    """The addresses of the driver's functions, and the context to call them in."""

    cuCtxGetCurrent: int
    cuCtxPushCurrent: int
    cuCtxPopCurrent: int
    cuLaunchKernel: int
    context: int


class Header(NamedTuple, Generic[W]):
    """A job's words are a Driver, then these, then the kernel's own."""

    function: W
    blocks: W
    threads: W
    stream: W
    status: W  # the address of the first error among the call's jobs, or of 0 so far
    arity: W


def define(module: Any) -> None:
    """Leaves the thread's context as it was. The driver has copied the kernel's words by then."""
    f = Routine(module, QUEUE, 3)
    words = f.args[0]
    driver = {name: words[number] for number, name in enumerate(Driver._fields)}
    job = Header(*(words[len(driver) + number] for number in range(len(Header._fields))))
    pointers, current = f.stack(job.arity), f.stack(1)
    with f.count(job.arity) as number:
        pointers[number] = words.address(number + len(driver) + len(job))

    def stop_on_error() -> None:
        with f.when(job.status[0]):
            f.give()

    def check(function: str, *args: Any) -> None:
        job.status[0] = f.call(driver[function], *args).low_half()
        stop_on_error()

    stop_on_error()  # this pass would read what an earlier one has not written
    check("cuCtxGetCurrent", current)
    is_foreign = current[0].differs(driver["context"])
    with f.when(is_foreign):
        check("cuCtxPushCurrent", driver["context"])
    # These are 32 bits wide, but each has a register or a word of the stack to itself.
    grid, block, shared_bytes = (job.blocks, 1, 1), (job.threads, 1, 1), 0
    launched = f.call(
        driver["cuLaunchKernel"], job.function, *grid, *block, shared_bytes, job.stream, pointers, 0
    )
    with f.when(is_foreign):
        check("cuCtxPopCurrent", current)
    job.status[0] = launched.low_half()
    f.give()
