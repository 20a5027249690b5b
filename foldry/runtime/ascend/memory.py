"""Global memory as the simulator sees it: bounded, and watched for cores that share a block."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foldry.core.dtypes import DType
from foldry.runtime.ascend.products import BLOCK_BYTES

POISON = 0xFF  # NaN in every float type, and -1 in the integers


class SimulationError(RuntimeError):
    """A tile program broke a rule of the hardware. That is a fault in the compiler."""


class Allocation:
    """The bytes that an array spans, taken to start on a block as a device's allocations do."""

    def __init__(self, array: NDArray[Any]) -> None:
        low, high = (
            np.lib.array_utils.byte_bounds(array) if array.size else (array.ctypes.data,) * 2
        )
        self.array = array  # keeps the bytes alive
        self.first = array.ctypes.data - low  # where the array's own address lies among them
        self.bytes = np.asarray((ctypes.c_uint8 * (high - low)).from_address(low))
        self._writers: NDArray[np.int16] | None = None

    def view(
        self, start: int, dtype: DType, shape: tuple[int, int], strides: tuple[int, int]
    ) -> NDArray[Any]:
        """`start` and `strides` are in bytes."""
        down, along = (shape[0] - 1) * strides[0], (shape[1] - 1) * strides[1]
        low, high = start + min(down, 0) + min(along, 0), start + max(down, 0) + max(along, 0)
        self._check(low, high + dtype.itemsize)
        return np.ndarray(shape, dtype, self.bytes, start, strides)

    def gather(self, start: int, dtype: DType, offsets: NDArray[np.int64]) -> NDArray[Any]:
        low, high = int(offsets.min()), int(offsets.max())
        first = start + low * dtype.itemsize
        picked: NDArray[Any] = self.view(first, dtype, (1, high - low + 1), (0, dtype.itemsize))[0]
        return picked[offsets - low]

    def claim(
        self, core: int, start: int, shape: tuple[int, int], strides: tuple[int, int]
    ) -> None:
        """Note a write, which must be the only core's to those blocks in this launch."""
        if self._writers is None:
            self._writers = np.zeros(len(self.bytes) // BLOCK_BYTES + 1, np.int16)
        skip = max(BLOCK_BYTES // max(abs(strides[1]), 1), 1)  # still one element in every block
        columns = np.minimum(np.arange(0, shape[1] + skip - 1, skip), shape[1] - 1)
        rows = start + np.arange(shape[0]) * strides[0]
        blocks = (rows[:, None] + columns * strides[1]) // BLOCK_BYTES
        before = self._writers[blocks]
        if (others := before[(before != 0) & (before != core + 1)]).size:
            raise SimulationError(f"cores {others[0] - 1} and {core} write the same 32-byte block")
        self._writers[blocks] = core + 1

    def end_launch(self) -> None:
        self._writers = None

    def _check(self, low: int, high: int) -> None:
        if low < 0 or high > len(self.bytes):
            raise SimulationError(
                f"bytes {low} to {high} are outside an allocation of {len(self.bytes)}"
            )
