"""What the commands work on: an ONNX model, a Python function or a saved module."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foldry.compiler.ir.graph import Graph
from foldry.core.spec import Spec
from foldry.frontend.api.jit import Jit
from foldry.frontend.api.trace import trace
from foldry.runtime.saved import saving


class Traced(NamedTuple):
    graph: Graph
    in_numpy: Callable[..., Any]  # the same computation, called as the graph is


def path_of(source: str) -> Path:
    return Path(source.rpartition(":")[0] if _function_name(source) else source)


def is_saved(source: str) -> bool:
    """A damaged module is still known by its name, so that the error can say what is wrong."""
    return not _function_name(source) and (
        source.endswith(".foldry") or saving.is_saved_module(Path(source))
    )


def traced(source: str, given: Sequence[Any], constants: Mapping[str, Any]) -> Traced:
    if name := _function_name(source):
        return _from_python(path_of(source), name, given, constants)
    if source.endswith(".py"):
        raise ValueError(f"name the function too, as in {source}:function")
    if is_saved(source):
        raise ValueError(f"{source} is compiled already: give its ONNX model or its function")
    return _from_onnx(Path(source), given, constants)


def _function_name(source: str) -> str:
    path, _, name = source.rpartition(":")
    return name if path.endswith(".py") else ""


def _from_python(
    path: Path, name: str, given: Sequence[Any], constants: Mapping[str, Any]
) -> Traced:
    spec = importlib.util.spec_from_file_location("__foldry_source__", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # as `python file.py` does
    spec.loader.exec_module(module)
    function = getattr(module, name, None)
    if not callable(function):
        raise ValueError(f"{path} has no function called {name}")
    function = inspect.unwrap(function, stop=lambda f: not isinstance(f, Jit))
    # JSON has no tuples, and NumPy takes no list for `axis`.
    fixed = {key: tuple(x) if isinstance(x, list) else x for key, x in constants.items()}
    bound = functools.update_wrapper(functools.partial(function, **fixed), function)
    try:
        inspect.signature(function).bind(*given, **fixed)
    except TypeError as error:
        raise ValueError(f"{name}: {error}; give each input as 'float32[rows,768]'") from None
    return Traced(trace(bound, *given), bound)


def _from_onnx(path: Path, given: Sequence[Any], constants: Mapping[str, Any]) -> Traced:
    from foldry.frontend.onnx.importer import Model  # imports onnx

    model = Model(path)
    free = [model.declared[name] for name in model.inputs if name not in constants]
    shapes = {}
    for declared, x in zip(free, given, strict=False):
        if isinstance(x, Spec) and x.dtype != declared.dtype:
            raise TypeError(f"{declared.name} must have type {declared.dtype}, not {x.dtype}")
        shape = getattr(x, "shape", ())
        shapes[declared.name] = tuple(n if isinstance(n, int) else str(n) for n in shape)
    if given and len(given) != len(free):
        names = ", ".join(each.name for each in free)
        raise ValueError(f"expected {len(free)} inputs ({names}), but got {len(given)}")

    @functools.cache
    def evaluator() -> Any:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(str(path))

    def in_numpy(*arrays: Any) -> Any:
        feeds = {each.name: x for each, x in zip(free, arrays, strict=True)}
        feeds |= {name: np.array(x, model.declared[name].dtype) for name, x in constants.items()}
        return evaluator().run(None, feeds)

    return Traced(model.graph(shapes, constants), in_numpy)
