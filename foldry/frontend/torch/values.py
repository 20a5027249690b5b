"""What torch knows of each node's value before the graph runs, in foldry's terms."""

import math
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from foldry.core import dtypes, sizes
from foldry.core.dtypes import DType
from foldry.core.sizes import Size
from foldry.core.spec import Spec

DTYPES: dict[Any, DType] = {
    getattr(torch, dtype.name): dtype for dtype in dtypes.SUPPORTED if dtype.kind != "c"
}
# Sizes and floats that change from call to call reach a kernel by value, as these types.
NUMBERS: dict[type, type] = {torch.SymInt: np.int64, torch.SymFloat: np.float64}


def example(node: fx.Node) -> Any:
    """A fake tensor, a symbolic number, or a tuple of fake tensors and Nones."""
    return node.meta.get("val")


def tensors(node: fx.Node) -> list[Any]:
    value = example(node)
    values = value if isinstance(value, tuple | list) else [value]
    return [x for x in values if isinstance(x, torch.Tensor)]


def is_plain(x: Any) -> bool:
    """Whether it is a real CPU tensor, with elements, whose shape does not depend on data."""
    dense = x.is_cpu and x.layout is torch.strided and x.dtype in DTYPES
    return dense and not free_unbacked_symbols(x) and typical_bytes(x) > 0


def spec_of(x: Any) -> Spec:
    return Spec(map(_size, x.shape), DTYPES[x.dtype])


def _size(size: Any) -> Size:
    if isinstance(size, int):
        return size
    formula = size.node.expr
    return int(formula) if formula.is_number else sizes.symbol(str(formula))


def typical(size: Any) -> int:
    """The size in the call that is being compiled. Unlike int(), this adds no guard."""
    return size if isinstance(size, int) else int(size.node.hint)


def typical_bytes(x: Any) -> int:
    """Of the memory that it covers, in which a broadcast axis counts once."""
    steps = zip(map(typical, x.shape), map(typical, x.stride()), strict=True)
    return math.prod(size if stride else min(size, 1) for size, stride in steps) * int(x.itemsize)
