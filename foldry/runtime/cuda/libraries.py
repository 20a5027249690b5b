"""The libraries whose GPU arrays foldry takes: their allocators and their current streams."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol

from foldry.runtime.arrays import DeviceArray, is_tensor
from foldry.runtime.plan import Layout


class Library(Protocol):
    # These two are called for each launch, so they are built-in functions where they can be.
    address: Callable[[Any], int]
    stream: Callable[[], int]

    def allocator(self, layout: Layout) -> Callable[[], Any]:
        """Makes uninitialised arrays of this dense layout, ordered on the current stream."""


class Torch:
    def __init__(self, ordinal: int) -> None:
        self.torch, self.ordinal = sys.modules["torch"], ordinal
        self.address: Callable[[Any], int] = self.torch.Tensor.data_ptr
        # What torch.compile calls too: torch.cuda.current_stream takes longer than the launch.
        current = self.torch._C._cuda_getCurrentRawStream
        self.stream: Callable[[], int] = functools.partial(current, ordinal)

    def allocator(self, layout: Layout) -> Callable[[], Any]:
        return functools.partial(
            self.torch.empty_strided,
            layout.shape,
            [stride // layout.dtype.itemsize for stride in layout.strides],
            dtype=getattr(self.torch, layout.dtype.name),
            device=self.torch.device("cuda", self.ordinal),
        )


class CuPy:
    def __init__(self, ordinal: int) -> None:
        self.cupy, self.ordinal = sys.modules["cupy"], ordinal
        self.address: Callable[[Any], int] = operator.attrgetter("data.ptr")
        self.stream: Callable[[], int] = lambda: self.cupy.cuda.get_current_stream(ordinal).ptr

    def allocator(self, layout: Layout) -> Callable[[], Any]:
        cupy, nbytes = self.cupy, math.prod(layout.shape) * layout.dtype.itemsize

        def allocate() -> Any:
            if cupy.cuda.runtime.getDevice() != self.ordinal:
                with cupy.cuda.Device(self.ordinal):
                    return allocate()
            return cupy.ndarray(layout.shape, layout.dtype, cupy.cuda.alloc(nbytes), layout.strides)

        return allocate


def library_of(x: DeviceArray) -> Library:
    return Torch(x.device) if is_tensor(x.owner) else CuPy(x.device)
