"""What every reduction shares: its axes, its mask, and NumPy's word on types and errors."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from foldry.abi.program import Failure
from foldry.compiler import ir
from foldry.compiler.ir import Node, graph
from foldry.compiler.ir.reducers import SUM, Reducer
from foldry.core import dtypes, sizes
from foldry.core.dtypes import BFLOAT16, FLOAT16, INT64, DType
from foldry.frontend.numpy_ops.arithmetic import isnan
from foldry.frontend.numpy_ops.views import with_axes
from foldry.frontend.tracing import recording
from foldry.frontend.tracing.aliasing import deliver
from foldry.frontend.tracing.operands import UNSET, cast, is_inexact, mask_of, promote, supported
from foldry.frontend.tracing.tracer import Parts, Tracer


def ask_numpy(function: Callable[..., Any], x: Tracer, **options: Any) -> DType:
    """The result type of `function` on an array like `x`; or the error for these options."""
    # Many of NumPy's functions do not know bfloat16 for a float.
    disguised = x.dtype == BFLOAT16 and options.get("dtype") is None
    example = np.ones((1,) * x.ndim, FLOAT16 if disguised else x.dtype)
    dtype = supported(np.asarray(function(example, **options)).dtype)
    return BFLOAT16 if disguised and dtype == FLOAT16 else dtype


def cast_first(x: Tracer, dtype: DType) -> Tracer:
    """`dtype=` casts before reducing, which rounds only if it changes the type."""
    return promote(x, dtype) if x.dtype == dtype else cast(x, dtype)


class Fold:
    """Reductions over some axes of arrays shaped like `x`. Nodes keep those axes until `result`."""

    def __init__(self, x: Tracer, axis: Any, keepdims: Any = False, where: Any = True) -> None:
        self.shape = x.dims
        every_axis = axis is None or not x.dims  # ufuncs let a 0-d array have an axis 0
        self.axes = tuple(range(x.ndim)) if every_axis else normalize_axis_tuple(axis, x.ndim)
        self.length = sizes.product(x.dims[axis] for axis in self.axes)
        self.keepdims = keepdims is not UNSET and bool(keepdims)
        self.mask = mask_of(where, x.dims)

    def skip_nans(self, x: Tracer) -> None:
        if is_inexact(x.dtype):
            for part in x.parts:
                self.mask = ~isnan(part) if self.mask is None else self.mask & ~isnan(part)

    def states(self, reducer: Reducer, values: Parts) -> Parts:
        whole = [graph.broadcast_to(value, self.shape) for value in values]
        return graph.reduce(reducer, whole, self.axes, self.mask)

    def __call__(self, reducer: Reducer, value: Node) -> Node:
        return self.states(reducer, (value,))[0]

    def exact_sum(self, integers: Node) -> Node:
        wide = dtypes.UINT64 if integers.dtype.kind == "u" else INT64
        return self(SUM, ir.cast(integers, wide))

    def count(self, dtype: DType = INT64) -> Node:
        """How many elements each result stands for."""
        if self.mask is None:
            return ir.cast(graph.size_value(self.length), dtype)
        kept = graph.broadcast_to(ir.cast(self.mask, INT64), self.shape)
        return ir.cast(graph.reduce(SUM, [kept], self.axes)[0], dtype)

    def unless_empty(self, x: Node, message: str) -> Node:
        return recording.current().require(x, self.length - 1, Failure("ValueError", message))

    def result(self, dtype: DType, parts: Parts, out: Any = None) -> Tracer:
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.shape))
        order = [axis for axis in range(len(kept)) if self.keepdims or axis not in self.axes]
        parts = tuple(with_axes(graph.broadcast_to(part, kept), order) for part in parts)
        return deliver(Tracer(dtype, parts), out)
