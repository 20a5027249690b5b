"""The command line's inputs: files, numbers and specs."""

import contextlib
import importlib.util
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from foldry.abi.program import Input, Interface
from foldry.core import dtypes, trees
from foldry.core.dtypes import BFLOAT16, FLOAT64, INT64
from foldry.core.spec import Spec
from foldry.runtime import arrays

# Other tools write these for a size of which they know nothing, so no two need be equal.
_UNNAMED = ("None", "none", "null", "?", "_", "*", "-1")


def number_in(text: str) -> int | float | None:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return None


def read(text: str, place: int) -> Any:
    """A Spec, a number or an array, for the input at that place."""
    if spec := re.fullmatch(r"\s*(\w+)\s*\[(.*)\]\s*", text):
        return _spec(spec[1], spec[2], text, place)
    if (number := number_in(text)) is not None:
        return number
    try:
        array = np.lib.format.open_memmap(text, mode="r")
    except ValueError as error:
        raise ValueError(f"{text} is not a .npy file of numbers: {error}") from None
    # The format has no name for bfloat16, so NumPy saves it as pairs of bytes.
    return np.asarray(array).view(BFLOAT16 if array.dtype == "V2" else array.dtype)


def _spec(dtype: str, shape: str, text: str, place: int) -> Spec:
    if dtype not in dtypes.BY_NAME:
        raise ValueError(f"{text}: the type must be one of {', '.join(dtypes.BY_NAME)}")
    sizes = [size.strip() for size in shape.split(",")] if shape.strip() else []
    for axis, size in enumerate(sizes):
        if size in _UNNAMED:
            sizes[axis] = f"input{place}.{axis}"
        elif not (size.isdecimal() or size.isidentifier()):
            raise ValueError(f"{text}: a size is a whole number or a name, not {size!r}")
    return Spec((int(size) if size.isdecimal() else size for size in sizes), dtypes.BY_NAME[dtype])


def values(
    expected: Sequence[Input], given: Sequence[Any], sizes: Mapping[str, int] | None = None
) -> list[Any]:
    """One for each input. With `sizes`, a spec or an absent input becomes random data."""
    if sizes is not None and not given:
        given = [each.spec for each in expected]
    if len(given) != len(expected):
        wanted = ", ".join(f"{each.name}: {each.spec}" for each in expected)
        raise ValueError(f"expected {len(expected)} inputs ({wanted}), but got {len(given)}")
    names = {str(size) for x in given if isinstance(x, Spec) for size in x.shape}
    if unknown := set(sizes or ()) - names:
        raise ValueError(f"no input has a size called {min(unknown)}")
    rng = np.random.default_rng(0)
    made = []
    for each, x in zip(expected, given, strict=True):
        if isinstance(x, Spec):
            if sizes is None:
                raise ValueError(f"{each.name} needs a .npy file, not the spec {x}")
            x = _random(x, sizes, rng)
        made.append(_as_expected(x, each))
    return made


def placed(flat: Sequence[Any], target: str | None) -> list[Any]:
    """The inputs, where the target reads them. GPU arrays are those of CuPy or PyTorch."""
    if not (target or "").startswith("cuda"):
        return list(flat)
    library = next(filter(importlib.util.find_spec, ("cupy", "torch")), None)
    if library is None:
        raise RuntimeError("running on a GPU needs CuPy or PyTorch, to hold the arrays")
    imported = importlib.import_module(library)
    upload = imported.asarray if library == "cupy" else lambda x: arrays.as_tensor(x).cuda()
    return [x if arrays.is_number(x) else upload(np.array(arrays.adopt(x))) for x in flat]


def as_traced(interface: Interface, flat: Sequence[Any]) -> tuple[Any, Any]:
    """The args and kwargs of a call."""
    args, kwargs = trees.unflatten(interface.arguments, iter(flat))
    return args, kwargs


def _as_expected(x: Any, expected: Input) -> Any:
    dtype = expected.spec.dtype
    if arrays.is_number(x) and (dtype.kind not in "biu" or isinstance(x, int)):
        x = np.array(x, dtype)
    if expected.by_value and np.ndim(x) == 0 and np.asarray(x).dtype == dtype:
        return x.item() if dtype in (FLOAT64, INT64) else x[()]
    return x


def _random(spec: Spec, sizes: Mapping[str, int], rng: np.random.Generator) -> Any:
    for size in spec.shape:
        if not isinstance(size, int) and str(size) not in sizes:
            raise ValueError(f"the size {size} needs a value, such as --size {size}=1024")
    shape = [size if isinstance(size, int) else sizes[str(size)] for size in spec.shape]
    if spec.dtype.kind in "biu":  # valid as masks and as indices
        return np.asarray(rng.integers(0, 2, shape, np.uint8), spec.dtype)
    return np.asarray(rng.standard_normal(shape, np.float32), spec.dtype)
