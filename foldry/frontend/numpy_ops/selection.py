"""`x[mask]`. Its size depends on the data, so it is kept whole and reduced with `where=`."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from foldry.abi.program import Failure
from foldry.core import dtypes
from foldry.core.dtypes import BOOL, DType
from foldry.frontend.numpy_ops.ufuncs import fail_if_any
from foldry.frontend.numpy_ops.views import expand_dims
from foldry.frontend.tracing.operands import lift, ragged, working
from foldry.frontend.tracing.scalars import Number
from foldry.frontend.tracing.tracer import Ragged, Tracer

_ELEMENTWISE = (np.where, np.clip, np.round, np.astype, np.copy)
_EXTREMES: dict[Any, int] = {np.max: 0, np.amax: 0, np.min: 1, np.amin: 1}  # the bound to start at
_REDUCTIONS = {np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, *_EXTREMES}
_REDUCTIONS |= {np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd}
_NOTHING = Failure("ValueError", "zero-size array to reduction operation which has no identity")


def is_mask(key: Any) -> bool:
    is_array = isinstance(key, np.ndarray) and not isinstance(key, Ragged)
    return is_array and key.dtype == BOOL


def leading_mask(key: Any, x: Tracer) -> Tracer:
    mask = lift(key)
    if mask.dims != x.dims[: mask.ndim]:
        raise IndexError(f"a mask of shape {mask.dims} does not match the shape {x.dims}")
    return mask


def spread(mask: Tracer, x: Tracer) -> Tracer:
    """A mask of the leading axes of `x`, ready to broadcast to it."""
    return expand_dims(mask, tuple(range(mask.ndim, x.ndim)))


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.__array_function__(
        function, (), (self, *args), kwargs
    )


class Selection(Ragged, NDArrayOperatorsMixin):
    """The leading axes of `values` stand for one, which has the elements where `mask` is true."""

    device = Tracer.device
    __array_namespace__ = Tracer.__array_namespace__

    def __init__(self, values: Tracer, mask: Tracer) -> None:
        self.values, self.mask, self.refusal = values, mask, ragged()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def dtype(self) -> DType:
        return self.values.dtype

    @property
    def ndim(self) -> int:
        return self.values.ndim - self.mask.ndim + 1

    def is_by(self, mask: Tracer, rank: int) -> bool:
        """Whether its elements pair up with those that `mask` takes from an array of that rank."""
        return self.mask.parts[0] is mask.parts[0] and self.values.ndim == rank

    def _whole(self, x: Any) -> Any:
        if isinstance(x, Selection) and x.is_by(self.mask, self.values.ndim):
            return x.values
        if isinstance(x, Selection) or (not isinstance(x, type) and np.ndim(x) >= self.ndim):
            raise ragged()
        return x

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        out = kwargs.pop("out", None)
        is_plain = method == "__call__" and ufunc.nout == 1 and not ufunc.signature
        if not is_plain or "where" in kwargs or (out and not isinstance(out[0], Selection)):
            raise ragged()
        operands = list(map(self._whole, inputs))
        if ufunc is np.power and isinstance(inputs[1], Selection):  # a negative one may raise
            operands[1] = np.where(spread(self.mask, self.values), operands[1], False)
        if out:
            ufunc(*operands, out=self._whole(out[0]), **kwargs)
            return out[0]
        return Selection(ufunc(*operands, **kwargs), self.mask)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _ELEMENTWISE and "out" not in kwargs and len(args) <= 3:
            options = {name: self._whole(x) for name, x in kwargs.items()}
            return Selection(function(*map(self._whole, args), **options), self.mask)
        is_plain = len(args) in (1, 2) and kwargs.keys() <= {"axis", "dtype", "keepdims", "ddof"}
        if function not in _REDUCTIONS or not is_plain or args[0] is not self:
            raise ragged()
        return self._reduce(function, *args[1:], **kwargs)

    def _reduce(self, function: Any, axis: Any = None, **options: Any) -> Any:
        axes = range(self.ndim) if axis is None else normalize_axis_tuple(axis, self.ndim)
        extra = self.mask.ndim - 1
        others = tuple(number + extra for number in axes if number)
        if 0 not in axes:
            return Selection(function(self.values, others, **options), self.mask)
        values = self.values
        if function in _EXTREMES:
            if others:  # NumPy refuses these too if they are empty
                values = function(values, others, keepdims=True)
            options["initial"] = dtypes.bounds(working(self.dtype))[_EXTREMES[function]]
        every = (*range(extra + 1), *others)
        result = function(values, every, where=spread(self.mask, values), **options)
        if function in _EXTREMES:
            (is_empty,) = (~self.mask.any()).parts
            parts = tuple(fail_if_any(part, is_empty, _NOTHING) for part in result.parts)
            result = Tracer(result.dtype, parts)
        return result[(0,) * extra] if options.get("keepdims") else result

    @property
    def shape(self) -> tuple[Any, ...]:
        return (self.length(), *self.values.shape[self.mask.ndim :])

    @property
    def size(self) -> Any:
        width = math.prod(self.values.shape[self.mask.ndim :])
        return Number(int, *(self.mask.sum() * width).parts)

    def length(self) -> Number:
        return Number(int, *self.mask.sum().parts)

    def __getitem__(self, key: Any) -> "Selection":
        if (
            not isinstance(key, Selection)
            or key.dtype != BOOL
            or not key.is_by(self.mask, self.mask.ndim)
        ):
            raise ragged()
        return Selection(self.values.copy(), self.mask & key.values)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ragged()

    def __getattr__(self, name: str) -> NoReturn:
        if not name.startswith("_") and hasattr(np.ndarray, name):
            raise ragged()
        raise AttributeError(f"a traced array has no attribute {name!r}")

    __array__ = __bool__ = __len__ = __iter__ = __setitem__ = _refuse
    __int__ = __float__ = __copy__ = _refuse

    sum, prod, mean, var, std = map(_method, (np.sum, np.prod, np.mean, np.var, np.std))
    max, min, all, any = map(_method, (np.max, np.min, np.all, np.any))
    astype, clip, round, copy = map(_method, (np.astype, np.clip, np.round, np.copy))
