"""The allow-list: values that never change, and functions that only compute."""

import builtins
import cmath
import functools
import itertools
import math
import operator
import sys
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np

from foldry.core.errors import package_of
from foldry.frontend.numpy_ops.stand_ins import CONSTRUCTORS, has_traced_form
from foldry.frontend.tracing.hazards import ATOMS

_NAMES = {
    builtins: "abs all any bool callable complex dict divmod enumerate filter float frozenset "
    "getattr hasattr int isinstance issubclass iter len list map max min next pow range reversed "
    "round set slice sorted str sum tuple type zip",
    functools: "partial reduce",
    itertools: "accumulate chain combinations islice pairwise product zip_longest",
    np: "arange blackman broadcast_shapes dtype errstate finfo hamming hanning iinfo indices "
    "isdtype isscalar issubdtype ndarray ndindex promote_types tri tril_indices triu_indices",
    np.lib.array_utils: "normalize_axis_index normalize_axis_tuple",
    math: " ".join(name for name in vars(math) if not name.startswith("_")),
    cmath: " ".join(name for name in vars(cmath) if not name.startswith("_")),
    operator: "abs add and_ eq ge getitem gt index le lt matmul mul ne neg or_ pow sub truediv",
}
_PURE = {id(getattr(module, name)) for module, names in _NAMES.items() for name in names.split()}
_PURE |= set(map(id, CONSTRUCTORS))
_WITH_FILES_OR_SETTINGS = ("save", "array2string", "array_repr", "array_str")


def is_constant(x: Any) -> bool:
    """Whether code that is handed `x` can learn nothing new from it later, and change nothing."""
    kind = type(x)
    if kind in ATOMS or id(x) in _PURE or kind is CodeType:
        return True
    if kind in (tuple, frozenset, slice):
        return all(map(is_constant, (x.start, x.stop, x.step) if kind is slice else x))
    if issubclass(kind, np.generic | np.dtype | np.finfo | np.iinfo):
        is_numpys = package_of(kind) in ("numpy", "ml_dtypes")
        return is_numpys and kind is not np.void  # which may be a view of a record
    if kind is np.ufunc:
        return any(
            getattr(sys.modules.get(name), x.__name__, None) is x
            for name in ("numpy", "scipy.special")
        )
    if kind is type(np.sum):
        return not x.__name__.startswith(_WITH_FILES_OR_SETTINGS)
    if kind is type:
        return issubclass(x, np.generic) or is_plain_namedtuple(x)
    if kind is BuiltinFunctionType:
        return has_traced_form(x)
    if kind is FunctionType:
        return x.__globals__.get("__name__", "").startswith("foldry.frontend.") or has_traced_form(
            x
        )
    return package_of(kind) == "foldry" and has_traced_form(x)


def is_plain_namedtuple(kind: type) -> bool:
    """Whether it is a named tuple with no code of the user's."""
    return (
        kind.__bases__ == (tuple,)
        and "_fields" in vars(kind)
        and all(
            name in ("_make", "__new__")
            or getattr(x, "__module__", "") == "collections"
            or name in kind._fields  # type: ignore[attr-defined]
            for name, x in vars(kind).items()
            if callable(x) or hasattr(x, "__get__")
        )
    )
