"""ONNX's backend interface, which also serves models whose axes and shapes come at run time."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.backend import base

from foldry import pipeline
from foldry.core.errors import UnsupportedError, unsupported
from foldry.frontend.onnx.importer import Dims, Model
from foldry.runtime import arrays
from foldry.runtime.module import Module
from foldry.targets.names import resolve

MOST_MODULES = 64  # kept for each model; an older one is traced again, not compiled

_Shapes: TypeAlias = tuple[tuple[str, Dims], ...]
_Constants: TypeAlias = tuple[tuple[str, tuple[int, ...], bytes], ...]


class PreparedModel(base.BackendRep):  # type: ignore[misc]
    def __init__(self, model: Model) -> None:
        self._model = model
        self._outputs = base.namedtupledict("Outputs", model.outputs)
        self._module = functools.lru_cache(MOST_MODULES)(self._import)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by place or by name, for a list or a dict of inputs, or for the only one."""
        given = self._by_name(inputs)
        free = [name for name in self._model.inputs if name not in self._model.decisive]
        fixed = tuple((name, x.shape, x.tobytes()) for name, x in given.items() if name not in free)
        arguments = {name: given[name] for name in free}
        try:
            results = self._call(self._general_shapes(arguments), fixed, arguments)
        except (UnsupportedError, ValueError):  # names will not do, or the error should show sizes
            results = None
        if results is None:
            exact = tuple((name, x.shape) for name, x in arguments.items())
            results = self._call(exact, fixed, arguments)
        results = results if isinstance(results, tuple) else (results,)
        outputs: tuple[Any, ...] = self._outputs(*map(np.asarray, results))
        return outputs

    def _call(self, shapes: _Shapes, fixed: _Constants, arguments: Mapping[str, Any]) -> Any:
        module = self._module(shapes, fixed)
        if isinstance(module, Exception):
            raise module.with_traceback(None)
        return module(*arguments.values())

    def _by_name(self, inputs: Any) -> dict[str, NDArray[Any]]:
        names = self._model.inputs
        if not isinstance(inputs, Mapping):
            listed = [inputs] if arrays.is_array(inputs) else list(inputs)
            if len(listed) != len(names):
                raise TypeError(f"the model takes the inputs {names}, but got {len(listed)}")
            inputs = dict(zip(names, listed, strict=True))
        self._model.check_inputs(inputs)
        if missing := [name for name in names if name not in inputs]:
            raise TypeError(f"the input {missing[0]!r} is missing")
        given = {
            name: np.asarray(arrays.adopt(x) if arrays.is_array(x) else x)
            for name, x in inputs.items()
        }
        for name, x in given.items():
            declared = self._model.declared[name]
            if x.dtype != declared.dtype:
                raise TypeError(f"{name} must have type {declared.dtype}, not {x.dtype}")
            declared.check(x.shape)
        return given

    def _general_shapes(self, given: Mapping[str, NDArray[Any]]) -> _Shapes:
        """Open sizes get a name, the same for equal ones. 0 and 1 stay, since they act apart."""
        names: dict[int, str] = {}
        shapes = []
        for name, x in given.items():
            declared = self._model.declared[name].dims or ["open"] * x.ndim
            dims = (
                n if n <= 1 or n == size else names.setdefault(n, f"n{len(names)}")
                for n, size in zip(x.shape, declared, strict=True)
            )
            shapes.append((name, tuple(dims)))
        return tuple(shapes)

    def _import(self, shapes: _Shapes, fixed: _Constants) -> Module | Exception:
        """A failure is returned, so that it too is remembered."""
        values = {
            name: np.frombuffer(data, self._model.declared[name].dtype).reshape(shape)
            for name, shape, data in fixed
        }
        try:
            return pipeline.lazy_module(self._model.graph(dict(shapes), values), resolve("cpu"))
        except (UnsupportedError, ValueError) as error:
            return error


class Backend(base.Backend):  # type: ignore[misc]
    """Runs ONNX models on the CPU: `Backend.prepare(model).run(inputs)`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device)
        except UnsupportedError:
            return False
        return True

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """For a `ModelProto`, a path or bytes."""
        if not cls.supports_device(device):
            raise unsupported(f"the ONNX device {device!r}", "compile the graph from from_onnx")
        return PreparedModel(Model(model))

    @classmethod
    def run_node(
        cls,
        node: Any,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node, in the newest opset unless `opset_version` is given."""
        helper = onnx.helper
        given = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in given.items()
        ]
        outputs = list(map(helper.make_empty_tensor_value_info, filter(None, node.output)))
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        graph = helper.make_graph([node], node.op_type, declared, outputs)
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device).run(given)
