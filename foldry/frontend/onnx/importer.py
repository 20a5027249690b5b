"""Reading a model, and tracing it node by node."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from foldry.compiler.ir.graph import Graph
from foldry.core.dtypes import DType
from foldry.core.errors import unsupported
from foldry.core.spec import Spec
from foldry.frontend.api.trace import trace
from foldry.frontend.onnx import constants, functions, idioms
from foldry.frontend.onnx.nodes import Node
from foldry.frontend.onnx.values import Value, array_from, element_type, traced
from foldry.frontend.tracing.tracer import Tracer

Dims: TypeAlias = Sequence[int | str]

_READ_NO_DATA = ("Shape", "Size")


def from_onnx(
    model_or_path: Any,
    *,
    shapes: Mapping[str, Dims] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """The graph of an ONNX model, given as a `ModelProto`, a path or bytes.

    It takes the model's inputs in order, and returns its one output or a tuple of them. `shapes`
    narrows the shapes that inputs are declared with. `constants` gives inputs a value once and for
    all, which those that decide axes or shapes must have.
    """
    return Model(model_or_path).graph(shapes or {}, constants or {})


class Declared(NamedTuple):
    """An input of the model."""

    name: str
    dtype: DType
    dims: Dims | None  # None if even the rank is left open

    def check(self, dims: Dims) -> None:
        if self.dims is not None and (
            len(dims) != len(self.dims)
            or any(isinstance(a, int) and a != b for a, b in zip(self.dims, dims, strict=True))
        ):
            raise ValueError(f"{self.name} must have shape {tuple(self.dims)}, not {tuple(dims)}")


class Model:
    """A model that has been read and checked, and can be traced for any shapes."""

    def __init__(self, model_or_path: Any) -> None:
        proto = _read(model_or_path)
        graph, nodes = proto.graph, functions.inlined(proto)
        if graph.sparse_initializer:
            raise unsupported("sparse initializers")
        self.name = str(graph.name or "model")
        self.nodes = [Node(node, number, opset) for number, (node, opset) in enumerate(nodes)]
        self.initializers = {tensor.name: array_from(tensor) for tensor in graph.initializer}
        self.declared = {info.name: _declared(info) for info in graph.input}
        self.inputs = [name for name in self.declared if name not in self.initializers]
        self.outputs: list[str] = [info.name for info in graph.output]
        self._check_names()
        self.decisive = _decisive(self.nodes)
        producers = {name: node for node in self.nodes for name in node.outputs if name}
        self._idioms = {node: idioms.log_softmax_at(node, producers) for node in self.nodes}

    def _check_names(self) -> None:
        defined = {"", *self.declared, *self.initializers}
        for node in self.nodes:
            with node.blamed():
                if missing := sorted(set(node.inputs) - defined):
                    raise ValueError(f"nothing before it defines its input {missing[0]!r}")
                if again := sorted(set(node.outputs) & defined - {""}):
                    raise ValueError(f"its output {again[0]!r} is already defined")
            defined.update(node.outputs)
        for name in self.outputs:
            if not name or name not in defined:
                raise ValueError(f"nothing defines the model's output {name!r}")

    def check_inputs(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.declared:
                raise ValueError(f"the model has no input {name!r}, only {list(self.declared)}")

    def graph(self, shapes: Mapping[str, Dims], given: Mapping[str, Any]) -> Graph:
        self.check_inputs([*shapes, *given])
        known = self.initializers | {name: self._constant(name, x) for name, x in given.items()}
        names = [name for name in self.inputs if name not in known]
        specs = [self._spec(name, shapes.get(name)) for name in names]

        def run(*arguments: Tracer) -> Any:
            values: dict[str, Value] = dict(known)
            for name, x in zip(names, arguments, strict=True):
                values[name] = self._argument(name, x)
            for node in self.nodes:
                with node.blamed():
                    results = self._apply(node, values)
                values.update(zip(node.outputs, results, strict=False))
            outputs = tuple(traced(values[name]) for name in self.outputs)
            return outputs if len(outputs) > 1 else outputs[0]

        graph = trace(run, *specs)
        captured = {id(array): name for name, array in known.items()}
        names += [captured.get(id(array), "a constant") for array in graph.captured]
        pairs = zip(graph.interface.inputs, names, strict=True)
        inputs = tuple(x._replace(name=name) for x, name in pairs)
        interface = dataclasses.replace(graph.interface, name=self.name, inputs=inputs)
        return dataclasses.replace(graph, interface=interface)

    def _constant(self, name: str, value: Any) -> Any:
        declared, array = self.declared[name], np.asarray(value)
        if array.size and not np.can_cast(array.dtype, declared.dtype, "same_kind"):
            raise TypeError(f"{name} must have type {declared.dtype}, not {array.dtype}")
        declared.check(array.shape)
        return array.astype(declared.dtype)

    def _spec(self, name: str, dims: Dims | None) -> Spec:
        declared = self.declared[name]
        if (dims := declared.dims if dims is None else dims) is None:
            raise ValueError(f"the model does not give the rank of {name!r}: give it in shapes=")
        declared.check(dims)
        return Spec(dims, declared.dtype)

    def _argument(self, name: str, x: Tracer) -> Value:
        if name not in self.decisive:
            return x
        if x.dims == (0,):
            return np.empty(0, x.dtype)
        raise unsupported(
            f"a graph whose axes or shapes depend on the values of its input {name!r}",
            "give them in constants=, or use foldry.frontend.onnx.Backend",
        )

    def _apply(self, node: Node, values: Mapping[str, Value]) -> Sequence[Value]:
        if (idiom := self._idioms[node]) and (result := idiom.apply(values)) is not None:
            return [result]
        inputs = [values[name] if name else None for name in node.inputs]
        known = [x for x in inputs if not isinstance(x, Tracer)]
        if node.kind == "CastLike" and isinstance(inputs[1], Tracer):  # only its type counts
            known.append(np.empty(0, inputs[1].dtype))
        wanted = self.decisive.intersection(node.outputs) or constants.is_brief(node.kind, known)
        if wanted and known and len(known) == len(inputs) and node.kind not in _READ_NO_DATA:
            return constants.evaluate(node.kind, node.apply, known) or node.apply(inputs)
        return node.apply(inputs)


def _read(source: Any) -> Any:
    if not isinstance(source, onnx.ModelProto | bytes | str | os.PathLike):
        raise TypeError(f"an ONNX model is a ModelProto, a path or bytes, not {type(source)}")
    what = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "the model"
    try:
        if isinstance(source, bytes):
            source = onnx.load_model_from_string(source)
        # The loader keeps external data inside the model's folder.
        model = source if isinstance(source, onnx.ModelProto) else onnx.load_model(source)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # each of the formats has errors of its own
        raise ValueError(f"{what} is damaged, or is not ONNX: {error}") from error
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{what} is damaged, or is not ONNX: it lacks outputs or an opset")
    return model


def _declared(info: Any) -> Declared:
    if not info.type.HasField("tensor_type"):
        raise unsupported(f"the input {info.name!r}, which is not a dense tensor")
    tensor = info.type.tensor_type
    dims = [_dimension(dim, f"{info.name}[{axis}]") for axis, dim in enumerate(tensor.shape.dim)]
    dtype = element_type(tensor.elem_type)
    return Declared(info.name, dtype, dims if tensor.HasField("shape") else None)


def _dimension(dim: Any, fresh_name: str) -> int | str:
    """Exporters also write -1, "?" and "None" for a size of which they know nothing."""
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return fresh_name if dim.dim_param in ("", "?", "None", "-1") else str(dim.dim_param)


def _decisive(nodes: Sequence[Node]) -> set[str]:
    """The names whose values some node's axes or shape depend on."""
    names: set[str] = set()
    for node in reversed(nodes):
        names.update(node.inputs[place] for place in node.settings)
        if names.intersection(node.outputs) - {""} and node.kind not in _READ_NO_DATA:
            names.update(node.inputs[:1] if node.kind == "CastLike" else node.inputs)
    return names - {""}
