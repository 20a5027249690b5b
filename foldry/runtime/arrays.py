"""Users' arrays, of whichever library, as memory that kernels can read."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from foldry.core import dtypes
from foldry.core.dtypes import BFLOAT16, DType
from foldry.core.errors import unsupported
from foldry.core.spec import Spec
from foldry.runtime.native import calls
from foldry.runtime.plan import Layout

DEVICE_ALIGNMENT = 16  # the widest access that a GPU kernel makes


class DeviceArray(NamedTuple):
    """An array in a GPU's memory. Native code reads `layout` and `device` by their places."""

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


def fits_a_word(x: Any) -> bool:
    return type(x) is not int or -(2**63) <= x < 2**63


def is_leaf(x: Any) -> bool:
    """Whether an argument is data, and not a part of the call's signature."""
    return type(x) is np.ndarray or is_number(x) or (is_array(x) and not isinstance(x, np.generic))


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def _is_cupy(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_on_gpu(x: Any) -> bool:
    return bool(x.is_cuda) if is_tensor(x) else hasattr(type(x), "__cuda_array_interface__")


def has_own_methods(x: Any) -> bool:
    """Whether it is an array on which NumPy code means something else, as on a pandas Series."""
    kind = type(x)
    if kind in (np.ndarray, np.memmap) or not is_array(x) or isinstance(x, np.generic):
        return False
    is_dask = kind is getattr(sys.modules.get("dask.array"), "Array", None)
    has_methods = any(hasattr(kind, name) for name in ("__array_ufunc__", "__mul__", "sum", "mean"))
    return has_methods and not (is_tensor(x) or is_dask or is_on_gpu(x))


def is_lazy(x: Any) -> bool:
    """Whether it is a Dask array, or wraps one as xarray does."""
    return bool(sys.modules.get("dask.array") and sys.modules["dask"].is_dask_collection(x))


def _dtype_of(x: Any) -> DType:
    return x.dtype if isinstance(x.dtype, np.dtype) else _numpy_dtype(x.dtype)


@functools.cache
def _numpy_dtype(foreign: Any) -> DType:
    try:
        return np.dtype(str(foreign).removeprefix("torch."))
    except TypeError:
        raise unsupported(f"arrays of type {foreign}") from None


def spec_of(x: Any) -> Spec:
    return Spec(x.shape, _dtype_of(x))


def adopt(x: Any) -> Any:
    """A number, a plain ndarray or a DeviceArray. Copies only what strides cannot describe."""
    if type(x) is np.ndarray:
        if x.dtype.isnative and (x.flags.aligned or _has_whole_strides(layout_of(x))):
            return x
        return x.astype(x.dtype.newbyteorder("="))
    if is_number(x):
        return x
    if is_tensor(x):
        return _adopt_tensor(x)
    if _is_cupy(x):
        return _adopt_cupy(x)
    if hasattr(x, "__cuda_array_interface__"):
        raise unsupported(f"a {type(x).__name__} on the GPU", "pass a CuPy array or a torch tensor")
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


def adopter(x: Any) -> Callable[[Any], Any]:
    """`adopt`, or a quicker way to the same for things of this one's type."""
    return _adopt_tensor if is_tensor(x) else _adopt_cupy if _is_cupy(x) else adopt


def signature(x: Any) -> tuple[Any, ...]:
    """All that a launch depends on, of something that `adopt` gave."""
    if type(x) is np.ndarray:
        return x.shape, x.strides, x.dtype
    if type(x) is DeviceArray:
        return x.layout, x.device, type(x.owner)
    return type(x), fits_a_word(x)


def layout_of(x: Any) -> Layout:
    """Of something that `adopt` gave."""
    if type(x) is DeviceArray:
        return x.layout
    array = np.asarray(x)
    return Layout(array.shape, array.strides, array.dtype)


def as_tensor(x: Any) -> Any:
    """A NumPy result as a torch tensor over the same memory. Times stay, since torch has none."""
    torch, array = sys.modules["torch"], np.asarray(x)
    if dtypes.is_time(array.dtype):
        return x
    if array.dtype.type is BFLOAT16.type:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def returning_tensor(launch: Callable[..., Any], dtype: DType) -> Callable[..., Any]:
    """`launch` and then `as_tensor`, with what depends on the result's type settled beforehand."""
    if dtypes.is_time(dtype):
        return launch
    convert = as_tensor if dtype == BFLOAT16 else sys.modules["torch"].from_numpy
    return lambda *inputs: convert(np.asarray(launch(*inputs)))


def to_host(x: Any) -> Any:
    """An array of any library and device, as a NumPy array."""
    if type(adopt(x)) is DeviceArray:
        x = x.cpu() if is_tensor(x) else x.get()
    return np.asarray(adopt(x))


def _has_whole_strides(x: Layout) -> bool:
    unit = dtypes.component(x.dtype).itemsize or 1
    return all(
        stride % unit == 0 for size, stride in zip(x.shape, x.strides, strict=True) if size > 1
    )


def _adopt_tensor(x: Any, checked: bool = False) -> Any:
    """A CPU tensor becomes a view, which must not be used once the tensor has been resized.

    `Tensor.numpy` prevents that by forbidding the storage ever to grow, and so changes the tensor.
    """
    torch = sys.modules["torch"]
    forward = torch.autograd.forward_ad  # asking each tensor would cost more than all the rest
    if forward._current_level >= 0 and forward.unpack_dual(x).tangent is not None:
        raise unsupported("tensors that carry a forward-mode gradient", "detach them")
    if checked or (x.is_cpu and type(x) is torch.Tensor and not x.requires_grad):
        try:
            view, is_empty, is_complex = _host_layout(x.shape, x.stride(), x.dtype)
            address = x.data_ptr()
            if (address or is_empty) and not (x.is_neg() or (is_complex and x.is_conj())):
                return view(address, x.untyped_storage())
        except RuntimeError:  # quicker than asking first, and what follows says why
            pass
    if checked:
        raise unsupported("tensors with no memory of their own, such as those inside torch.vmap")
    on_host = x.is_cpu
    if x.requires_grad:
        if torch.is_grad_enabled():
            raise unsupported(
                "tensors that require a gradient", "detach them, or use torch.no_grad()"
            )
        x = x.detach()
    if x.is_nested:
        raise unsupported("nested tensors")
    if x.layout is not torch.strided or not (on_host or x.is_cuda):
        raise unsupported(f"{x.layout} tensors on {x.device}")
    if x.is_conj() or x.is_neg():  # these are flags, and the memory does not show them
        x = x.resolve_conj().resolve_neg()
    if not on_host:
        address = x.data_ptr()
        layout = _tensor_layout(x.shape, x.stride(), x.dtype, address % DEVICE_ALIGNMENT)
        return DeviceArray(address, layout, x.get_device(), x)
    spec_of(x)  # refuses the types that NumPy lacks
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise unsupported(f"a {type(x).__name__} as an array", "pass a plain tensor")
    return _adopt_tensor(x, checked=True)


@functools.lru_cache(maxsize=4096)
def _host_layout(
    shape: Any, steps: tuple[int, ...], foreign: Any
) -> tuple[Callable[[int, Any], Any], bool, bool]:
    dtype = _numpy_dtype(foreign)
    view = calls.viewer(shape, [n * dtype.itemsize for n in steps], dtype)
    return view, 0 in shape, dtype.kind == "c"


def _adopt_cupy(x: Any) -> DeviceArray:
    address = x.data.ptr
    layout = _device_layout(x.shape, x.strides, x.dtype, address % DEVICE_ALIGNMENT)
    return DeviceArray(address, layout, x.device.id, x)


@functools.lru_cache(maxsize=4096)
def _tensor_layout(shape: Any, steps: tuple[int, ...], foreign: Any, offset: int) -> Layout:
    dtype = _numpy_dtype(foreign)
    return _device_layout(tuple(shape), tuple(n * dtype.itemsize for n in steps), dtype, offset)


@functools.lru_cache(maxsize=4096)
def _device_layout(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, offset: int
) -> Layout:
    """Cached, because native code knows a layout by its identity."""
    layout = Layout(shape, strides, dtype, math.gcd(offset, DEVICE_ALIGNMENT))
    if offset % dtypes.component(dtype).itemsize or not _has_whole_strides(layout):
        raise unsupported("GPU arrays whose elements are not aligned to their size")
    return layout


def can_write_directly(given: Sequence[Any], outputs: Sequence[Any], inputs: Sequence[Any]) -> bool:
    """Whether a launch on `outputs`, which are `given` adopted, would fill those rightly.

    Kernels read and write some elements twice, so an output may overlap nothing.
    """
    others = list(inputs)
    for original, output in zip(given, outputs, strict=True):
        if not _is_writable_in_place(original, output):
            return False
        for other in others:
            if _may_overlap(output, other):
                return False
        others.append(output)
    return True


def _is_writable_in_place(x: Any, adopted: Any) -> bool:
    """Whether writing to `adopt(x)` writes to `x`, and each element to a place of its own."""
    if adopted is x:
        flags = x.flags
        return bool(flags.writeable and flags.forc)
    if is_tensor(x):
        return not (x.is_conj() or x.is_neg()) and bool(x.is_contiguous())
    return type(adopted) is DeviceArray and bool(x.flags.c_contiguous)


def _may_overlap(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if type(a) is np.ndarray:
        return np.may_share_memory(a, b)
    (a_low, a_high), (b_low, b_high) = _span(a), _span(b)
    return a_low < b_high and b_low < a_high


def _span(x: DeviceArray) -> tuple[int, int]:
    shape, strides, dtype, _ = x.layout
    moves = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    low, high = (sum(extreme(move, 0) for move in moves) for extreme in (min, max))
    return x.address + low, x.address + high + dtype.itemsize


def note_change(x: Any) -> None:
    """Autograd must hear of a write to a tensor's memory, or it may use a saved one regardless."""
    if is_tensor(x):
        sys.modules["torch"].autograd.graph.increment_version(x)


def copy_into(outs: Sequence[Any], results: Sequence[Any], casting: Any) -> None:
    """Checks them all before it writes to any."""
    for out, result in zip(outs, results, strict=True):
        if tuple(out.shape) != tuple(result.shape):
            raise ValueError(f"out must have shape {tuple(result.shape)}, not {tuple(out.shape)}")
        if not np.can_cast(_dtype_of(result), _dtype_of(out), casting):
            raise TypeError(f"out must be able to hold {_dtype_of(result)}, and {out.dtype} cannot")
        if dtypes.is_time(_dtype_of(result)) and _dtype_of(out) != result.dtype:
            # NumPy reduces in the unit of `out`, which a cast of the result cannot make up for.
            raise unsupported(f"an out of type {out.dtype} for {result.dtype}")
        if isinstance(out, np.ndarray | np.generic) and not out.flags.writeable:
            raise ValueError("out is read-only")
    for out, result in zip(outs, results, strict=True):
        out[...] = as_tensor(result) if is_tensor(out) and not is_tensor(result) else result
