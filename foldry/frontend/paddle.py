"""Paddle's `reduce_sum` operator, on NumPy arrays, tensors or traced values."""

from typing import Any

from foldry.frontend.dialects import PADDLE, reduce


def reduce_sum(x: Any, dim: Any = None, keep_dim: bool = False, reduce_all: bool = False) -> Any:
    """The sum in the type of `x`, so that integers wrap. `reduce_all` overrides `dim`."""
    return reduce(PADDLE, "sum", x, None if reduce_all else dim, keep_dim)
