"""Users' arrays, of whichever library, as memory that kernels can read."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from foldry import dtypes
from foldry.dtypes import BFLOAT16, DType
from foldry.errors import unsupported
from foldry.runtime.plan import Layout
from foldry.spec import Spec

DEVICE_ALIGNMENT = 16  # the widest access that a GPU kernel makes


class DeviceArray(NamedTuple):
    """An array in a GPU's memory."""

    address: int
    layout: Layout
    device: int
    owner: Any


def is_array(x: Any) -> bool:
    return isinstance(getattr(x, "shape", None), tuple | list) and hasattr(x, "dtype")


def is_number(x: Any) -> bool:
    """Whether it is passed to kernels by value."""
    if isinstance(x, np.generic):
        return not isinstance(x, np.bool_ | np.complexfloating | np.character)
    return type(x) in (int, float)


def is_leaf(x: Any) -> bool:
    """Whether an argument is data, and not a part of the call's signature."""
    return type(x) is np.ndarray or is_number(x) or (is_array(x) and not isinstance(x, np.generic))


def is_tensor(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def is_lazy(x: Any) -> bool:
    """Whether it is a Dask array, or wraps one as xarray does."""
    return "dask.array" in sys.modules and bool(sys.modules["dask"].is_dask_collection(x))


def _dtype_of(x: Any) -> DType:
    return (
        x.dtype if isinstance(x.dtype, np.dtype) else np.dtype(str(x.dtype).removeprefix("torch."))
    )


def spec_of(x: Any) -> Spec:
    return Spec(x.shape, _dtype_of(x))


def adopt(x: Any) -> Any:
    """A number, a plain ndarray or a DeviceArray. Copies only what no stride or type can describe."""
    if type(x) is np.ndarray:
        if x.dtype.isnative and (x.flags.aligned or _has_whole_strides(x)):
            return x
        return x.astype(x.dtype.newbyteorder("="))
    if is_number(x):
        return x
    if is_tensor(x):
        return _adopt_tensor(x)
    if hasattr(x, "__cuda_array_interface__"):
        return _adopt_cupy(x)
    if isinstance(x, np.ma.MaskedArray):
        raise unsupported("masked arrays", "pass `x.data` with `where=~x.mask`, or `x.filled(...)`")
    if is_lazy(x):
        raise unsupported(
            "a Dask array here", "pass it as an argument of a jit function, or compute() it"
        )
    changes_arithmetic = isinstance(x, np.ndarray) and (
        isinstance(x, np.matrix) or type(x).__array_ufunc__ is not np.ndarray.__array_ufunc__
    )
    if changes_arithmetic or not hasattr(x, "__array__"):
        raise unsupported(f"a {type(x).__name__} as an array", "pass a plain NumPy array")
    return adopt(np.asarray(x))


def layout_of(x: Any) -> Layout:
    """Of something that `adopt` gave."""
    if type(x) is DeviceArray:
        return x.layout
    array = np.asarray(x)
    return Layout(array.shape, array.strides, array.dtype)


def as_tensor(x: Any) -> Any:
    """A NumPy result as a torch tensor over the same memory."""
    torch, array = sys.modules["torch"], np.asarray(x)
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _has_whole_strides(x: Any) -> bool:
    unit = dtypes.component(x.dtype).itemsize or 1
    return all(
        stride % unit == 0 for size, stride in zip(x.shape, x.strides, strict=True) if size > 1
    )


def _adopt_tensor(x: Any) -> Any:
    torch = sys.modules["torch"]
    if x.requires_grad:
        if torch.is_grad_enabled():
            raise unsupported(
                "tensors that require a gradient", "detach them, or use torch.no_grad()"
            )
        x = x.detach()
    if x.layout is not torch.strided or x.is_nested or not (x.is_cpu or x.is_cuda):
        raise unsupported(f"{x.layout} tensors on {x.device}")
    if x.is_conj() or x.is_neg():  # these are flags, and the memory does not show them
        x = x.resolve_conj().resolve_neg()
    if x.is_cuda:
        size = x.element_size()
        strides = tuple([stride * size for stride in x.stride()])
        return _on_device(x, x.data_ptr(), strides, x.get_device())
    return x.view(torch.int16).numpy().view(BFLOAT16) if x.dtype is torch.bfloat16 else x.numpy()


def _adopt_cupy(x: Any) -> DeviceArray:
    if "cupy" not in sys.modules or not isinstance(x, sys.modules["cupy"].ndarray):
        raise unsupported(f"a {type(x).__name__} on the GPU", "pass a CuPy array or a torch tensor")
    unit = dtypes.component(x.dtype).itemsize
    if x.data.ptr % unit or not _has_whole_strides(x):
        raise unsupported("GPU arrays whose elements are not aligned to their size")
    return _on_device(x, x.data.ptr, x.strides, x.device.id)


def _on_device(x: Any, address: int, strides: tuple[int, ...], device: int) -> DeviceArray:
    layout = Layout(tuple(x.shape), strides, _dtype_of(x), math.gcd(address, DEVICE_ALIGNMENT))
    return DeviceArray(address, layout, device, x)


def is_writable_in_place(x: Any, adopted: Any) -> bool:
    """Whether writing to `adopt(x)` writes to `x`, and each element to a place of its own."""
    if is_tensor(x):
        return False if x.is_cpu else not (x.is_conj() or x.is_neg()) and x.is_contiguous()
    if type(adopted) is DeviceArray:
        return bool(x.flags.c_contiguous)
    return adopted is x and bool(
        x.flags.writeable and (x.flags.c_contiguous or x.flags.f_contiguous)
    )


def copy_into(outs: Sequence[Any], results: Sequence[Any], casting: Any) -> None:
    """Checks them all before it writes to any."""
    for out, result in zip(outs, results, strict=True):
        if tuple(out.shape) != tuple(result.shape):
            raise ValueError(f"out must have shape {tuple(result.shape)}, not {tuple(out.shape)}")
        if not np.can_cast(_dtype_of(result), _dtype_of(out), casting):
            raise TypeError(f"out must be able to hold {_dtype_of(result)}, and {out.dtype} cannot")
        if isinstance(out, np.ndarray | np.generic) and not out.flags.writeable:
            raise ValueError("out is read-only")
    for out, result in zip(outs, results, strict=True):
        out[...] = as_tensor(result) if is_tensor(out) and not is_tensor(result) else result
