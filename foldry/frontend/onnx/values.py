"""What a name in a model stands for: a tracer, or a tensor that is known at import."""

from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from foldry.compiler import ir
from foldry.compiler.ir import Op
from foldry.core.dtypes import INT64, DType
from foldry.core.errors import unsupported
from foldry.core.sizes import Size, Symbolic
from foldry.frontend.numpy_ops.indexing import size_tracer
from foldry.frontend.numpy_ops.views import broadcast_to, reshape
from foldry.frontend.tracing.operands import lift, promote, supported
from foldry.frontend.tracing.tracer import Tracer


class Formulas(NamedTuple):
    """A tensor of integers, some of which are formulas over symbolic dimensions."""

    items: NDArray[Any]
    dtype: DType


Known: TypeAlias = NDArray[Any] | Formulas
Value: TypeAlias = Tracer | Known


def from_sizes(items: Any, dtype: DType = INT64) -> Known:
    """A plain array if none of the sizes has a name in it."""
    array = np.array(items, object)
    is_symbolic = any(isinstance(item, Symbolic) for item in array.flat)
    return Formulas(array, dtype) if is_symbolic else array.astype(dtype)


def items_of(x: Known) -> NDArray[Any]:
    return x.items if isinstance(x, Formulas) else x.astype(object)


def traced(x: Value) -> Tracer:
    if isinstance(x, Tracer):
        return x
    if isinstance(x, Formulas):
        return promote(reshape(_stacked(x.items.flat), x.items.shape), x.dtype)
    # As a literal, a lone number costs no loads, and a constant exponent can be seen.
    return broadcast_to(x.flat[0], x.shape) if x.size == 1 else lift(x)


def _stacked(items: Iterable[Any]) -> Tracer:
    first, *rest = map(size_tracer, items)
    return lift([first, *rest]) if rest else first


def number_in(x: Tracer) -> Any:
    """The value of a scalar that the model holds as a constant, or None."""
    return ir.value_of(x.parts[0]).item() if x.parts[0].op is Op.LITERAL else None


def element_type(code: int) -> DType:
    """For a member of `TensorProto.DataType`."""
    if code not in onnx.helper.get_all_tensor_dtypes():
        raise ValueError(f"{code} is not one of ONNX's element types")
    return supported(onnx.helper.tensor_dtype_to_np_dtype(code))


def array_from(tensor: Any) -> NDArray[Any]:
    """The data of a `TensorProto`."""
    if onnx.external_data_helper.uses_external_data(tensor):
        raise ValueError(
            f"the external data of {tensor.name!r} is not loaded: give the path of the model"
        )
    element_type(tensor.data_type)
    try:
        array: NDArray[Any] = onnx.numpy_helper.to_array(tensor)
    except ValueError as error:
        raise ValueError(f"the tensor {tensor.name!r} is damaged: {error}") from None
    return array


def whole_numbers(items: Iterable[Size], what: str) -> list[int]:
    numbers = list(items)
    if not all(isinstance(number, int) for number in numbers):
        raise unsupported(f"{what} that depend on a symbolic dimension", "give its size in shapes=")
    return [number for number in numbers if isinstance(number, int)]
