"""CANN's `aclnnReduceSum`, on NumPy arrays, tensors or traced values."""

from typing import Any

from foldry.frontend.dialects import ACLNN, reduce


def reduce_sum(x: Any, dims: Any, keep_dims: bool, dtype: Any, out: Any = None) -> Any:
    """Cast `x` to `dtype`, then sum over `dims`, or over every axis if there are none."""
    if dtype is None:
        raise TypeError("reduce_sum needs a dtype, which is also the type of its result")
    return reduce(ACLNN, "sum", x, dims, keep_dims, dtype, out)
