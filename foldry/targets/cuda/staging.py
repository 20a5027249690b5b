"""Coalesces the stores of threads that each hold a long run of neighbours, such as a short row.

Written straight out, each 16 bytes would fill half a sector, and softmax over rows of 10 reached
65% of an H100's bandwidth. So a warp first passes its runs through shared memory.
"""

from collections.abc import Sequence

from foldry.core.dtypes import INT64, UINT32
from foldry.schedules.cuda.lowering import ACCESS_BYTES
from foldry.schedules.steps import WARP
from foldry.targets.tir.code import Value
from foldry.targets.tir.cuda_code import CudaCode

MOST_BYTES = 2**15


def store_through_shared(
    code: CudaCode, thread: Value, threads: int, address: Value, pieces: Sequence[Value]
) -> None:
    """The whole warp must call it, each thread's pieces following those of the thread before."""
    staged = code.allocate(UINT32, lanes=4, count=threads * len(pieces), scope="shared")
    lane = thread % WARP
    for number, piece in enumerate(pieces):
        staged[thread * len(pieces) + number] = piece
    code.barrier("__syncwarp")
    first = code.named((thread - lane) * len(pieces) + lane)
    start = address - (lane * ((len(pieces) - 1) * ACCESS_BYTES)).cast(INT64)
    for number in range(len(pieces)):
        code.write(start + number * WARP * ACCESS_BYTES, staged[first + number * WARP])
