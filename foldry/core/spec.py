"""The shape and type of an array, without its data."""

import operator
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from foldry.core import dtypes
from foldry.core.errors import unsupported
from foldry.core.sizes import Shape, Size, Symbolic, symbol


@dataclass(frozen=True, init=False)
class Spec:
    """`Spec(("rows", 768), "float32")`: a size given by name may differ from call to call."""

    shape: Shape
    dtype: dtypes.DType

    def __init__(self, shape: Iterable[Size | str], dtype: DTypeLike = "float32") -> None:
        if isinstance(shape, str | int):
            raise TypeError(f"a shape is a tuple of sizes and names, such as ({shape!r},)")
        given = np.dtype(dtype)
        try:  # Going by name makes one type of int64 and longlong, and drops the byte order.
            known = dtypes.named(given.name)
        except KeyError:
            raise unsupported(f"arrays of type {given}") from None
        object.__setattr__(self, "shape", tuple(map(_size, shape)))
        object.__setattr__(self, "dtype", known)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


def _size(size: Size | str) -> Size:
    if isinstance(size, str):
        return symbol(size)
    if isinstance(size, Symbolic):
        return size
    if operator.index(size) < 0:
        raise ValueError("negative dimensions are not allowed")
    return operator.index(size)
