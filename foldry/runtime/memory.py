"""Memory for results. Large blocks are reused, since fresh pages cost more than most kernels."""

import collections
import contextlib
import math
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldry.core.dtypes import DType
from foldry.runtime.native import calls

REUSED_FROM = 2**21  # also the size of a huge page
MOST_IDLE_BYTES = 2**29
MOST_IDLE_BLOCKS = 8

# Oldest first. It takes no lock: blocks come back from finalizers, on any thread at any time.
_idle: collections.deque[mmap.mmap] = collections.deque(maxlen=MOST_IDLE_BLOCKS)


def allocator(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType) -> Callable[[], Any]:
    """Makes uninitialised arrays of this dense layout."""
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes >= REUSED_FROM:
        return lambda: np.ndarray(shape, dtype, _lease(nbytes), 0, strides)
    return calls.allocator(shape, strides, dtype)


def _lease(nbytes: int) -> NDArray[np.uint8]:
    """Every view of the result keeps this array alive, and its end frees the block."""
    block = _reused(nbytes) or _fresh(nbytes)
    lease = np.frombuffer(block, np.uint8)
    weakref.finalize(lease, _release, block).atexit = False
    return lease


def _reused(nbytes: int) -> mmap.mmap | None:
    for block in reversed(_idle.copy()):
        if nbytes <= len(block) <= nbytes + max(nbytes // 4, REUSED_FROM):
            with contextlib.suppress(ValueError, IndexError):  # another thread was quicker
                _idle.remove(block)
                return block
    return None


def _fresh(nbytes: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, -(-nbytes // REUSED_FROM) * REUSED_FROM, mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"unable to allocate {nbytes:,} bytes for a result") from None
    with contextlib.suppress(OSError):  # the system may have no huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _release(block: mmap.mmap) -> None:
    _idle.append(block)
    with contextlib.suppress(IndexError):
        while sum(map(len, _idle.copy())) > MOST_IDLE_BYTES:
            _idle.popleft()
