"""Reductions with PyTorch's signatures and rules, on NumPy arrays, tensors or traced values."""

import operator
from typing import Any

from foldry.frontend.dialects import ATEN, reduce


def sum(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None, out: Any = None) -> Any:
    """`torch.sum`: integers and bools are summed as int64."""
    return reduce(ATEN, "sum", x, dim, keepdim, dtype, out)


def prod(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None, out: Any = None) -> Any:
    """`torch.prod`, which here also takes several dimensions."""
    return reduce(ATEN, "prod", x, dim, keepdim, dtype, out)


def mean(x: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None, out: Any = None) -> Any:
    """`torch.mean`: integers need a floating-point `dtype`."""
    return reduce(ATEN, "mean", x, dim, keepdim, dtype, out)


def amax(x: Any, dim: Any = None, keepdim: bool = False, out: Any = None) -> Any:
    """`torch.amax`."""
    return reduce(ATEN, "max", x, dim, keepdim, out=out)


def amin(x: Any, dim: Any = None, keepdim: bool = False, out: Any = None) -> Any:
    """`torch.amin`."""
    return reduce(ATEN, "min", x, dim, keepdim, out=out)


def argmax(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    """`torch.argmax`."""
    return reduce(ATEN, "argmax", x, None if dim is None else operator.index(dim), keepdim)


def argmin(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    """`torch.argmin`."""
    return reduce(ATEN, "argmin", x, None if dim is None else operator.index(dim), keepdim)


def all(x: Any, dim: Any = None, keepdim: bool = False, out: Any = None) -> Any:
    """`torch.all`: an empty `dim` reduces nothing, and uint8 stays uint8."""
    return reduce(ATEN, "all", x, dim, keepdim, out=out)


def any(x: Any, dim: Any = None, keepdim: bool = False, out: Any = None) -> Any:
    """`torch.any`: an empty `dim` reduces nothing, and uint8 stays uint8."""
    return reduce(ATEN, "any", x, dim, keepdim, out=out)


def var(
    x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False, out: Any = None
) -> Any:
    """`torch.var`: the divisor is the count less `correction`, which is 1 unless given."""
    return reduce(ATEN, "var", x, dim, keepdim, out=out, correction=correction)


def std(
    x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False, out: Any = None
) -> Any:
    """`torch.std`: the root of `var`."""
    return reduce(ATEN, "std", x, dim, keepdim, out=out, correction=correction)
