"""One node of a model: checked against its schema, then applied to values."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from foldry.core.dtypes import FLOAT32, HALVES, DType
from foldry.core.errors import UnsupportedError, unsupported
from foldry.frontend.onnx import elementwise, losses, reductions, shapes  # noqa: F401
from foldry.frontend.onnx.operators import OPERATORS
from foldry.frontend.onnx.values import Value, array_from, element_type, items_of, traced
from foldry.frontend.tracing.operands import cast, is_inexact, promote
from foldry.frontend.tracing.tracer import Tracer

OLDEST_OPSET, NEWEST_OPSET = 7, 29
STANDARD_DOMAINS = ("", "ai.onnx")
# These jump at certain values, so they must see a 16-bit float as its type would hold it.
_DISCONTINUOUS = {
    "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsInf", "ArgMax", "ArgMin",
    "Floor", "Ceil", "Round", "Sign", "Mod", "ThresholdedRelu",
}  # fmt: skip


class Node:
    def __init__(self, proto: Any, number: int, opset: int) -> None:
        self.kind: str = proto.op_type
        self.label = f"node {proto.name!r}" if proto.name else f"node {number}"
        self.inputs: list[str] = list(proto.input)
        self.outputs: list[str] = list(proto.output)
        if proto.domain not in STANDARD_DOMAINS or self.kind not in OPERATORS:
            name = f"{proto.domain}.{self.kind}" if proto.domain else self.kind
            raise unsupported(f"the ONNX operator {name} ({self.label})")
        self.operator = OPERATORS[self.kind]
        with self.blamed():
            self.schema = _checked_schema(proto, opset)
            self.attributes = self._attributes(proto)
        self.formals = _formals(self.schema.inputs, len(self.inputs))
        # The places of the inputs that must be known at import.
        self.settings = {i for i, f in enumerate(self.formals) if f.name in self.operator.keywords}

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts the node's name before any complaint."""
        try:
            yield
        except UnsupportedError as error:
            raise UnsupportedError(f"{self.label} ({self.kind}): {error}") from None
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise ValueError(f"{self.label} ({self.kind}): {error}") from error

    def _attributes(self, proto: Any) -> dict[str, Any]:
        defaults = {name: spec.default_value for name, spec in self.schema.attributes.items()}
        given = {attribute.name: attribute for attribute in proto.attribute}
        chosen = {n: a for n, a in (defaults | given).items() if a.type and not n.startswith("__")}
        if unknown := sorted(set(chosen) - self.operator.parameters):
            raise unsupported(f"the attribute {unknown[0]}")
        return {name: _python_value(attribute) for name, attribute in chosen.items()}

    def apply(self, inputs: Sequence[Value | None]) -> list[Value]:
        """The outputs, for inputs in which None stands for one that was left out."""
        bound = self._bind_types(inputs)
        types = [bound.get(f.type_str) for f in _formals(self.schema.outputs, len(self.outputs))]
        context = {
            "version": self.schema.since_version,
            "outputs": len([name for name in self.outputs if name]),
            "result_type": types[0],
        }
        keywords = {name: x for name, x in context.items() if name in self.operator.keywords}
        operands, rounds = [], self._is_discontinuous(types[0])
        for place, x in enumerate(inputs):
            if place not in self.settings:
                operands.append(None if x is None else _widened(traced(x), rounds))
            elif isinstance(x, Tracer):
                raise unsupported(
                    f"a value of {self.formals[place].name} that is not known until the model runs",
                    "fix the sizes that it comes from with shapes=",
                )
            elif x is not None:
                keywords[self.formals[place].name] = list(items_of(x).flat)
        results = self.operator.function(*operands, **keywords, **self.attributes)
        results = results if type(results) is tuple else (results,)
        return [
            promote(x, dtype) if isinstance(x, Tracer) and dtype is not None else x
            for x, dtype in zip(results, types, strict=False)
        ]

    def _is_discontinuous(self, result_type: DType | None) -> bool:
        if self.kind not in ("Cast", "CastLike"):
            return self.kind in _DISCONTINUOUS
        return not is_inexact(
            element_type(self.attributes["to"]) if result_type is None else result_type
        )

    def _bind_types(self, inputs: Sequence[Value | None]) -> dict[str, DType]:
        """What each of the schema's type variables stands for."""
        bound: dict[str, DType] = {}
        for formal, x in zip(self.formals, inputs, strict=True):
            if x is None:
                continue
            code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
            if f"tensor({onnx.TensorProto.DataType.Name(code).lower()})" not in formal.types:
                raise TypeError(f"ONNX does not allow {x.dtype} for {formal.name} in this opset")
            if bound.setdefault(formal.type_str, x.dtype) != x.dtype:
                raise TypeError(f"{formal.name} must be {bound[formal.type_str]}, not {x.dtype}")
        return bound


def _checked_schema(proto: Any, opset: int) -> Any:
    if not onnx.defs.has(proto.op_type, opset):
        raise ValueError(f"opset {opset} has no such operator")
    schema = onnx.defs.get_schema(proto.op_type, opset)
    if schema.since_version > NEWEST_OPSET:
        raise unsupported(f"version {schema.since_version} of this operator")
    context = onnx.checker.C.CheckerContext()
    context.ir_version = onnx.IR_VERSION
    # The checker refuses a deprecated version outright, so that is held to its successor's form.
    checked_as = onnx.defs.onnx_opset_version() if schema.deprecated else opset
    context.opset_imports = {"": checked_as}
    standard = onnx.NodeProto()
    standard.CopyFrom(proto)
    standard.domain = ""
    try:
        onnx.checker.check_node(standard, context)
    except onnx.checker.ValidationError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    return schema


def _formals(declared: Sequence[Any], count: int) -> list[Any]:
    """The last of a schema's parameters may stand for many."""
    return [declared[min(place, len(declared) - 1)] for place in range(count)]


def _python_value(attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return array_from(value)
    return value.decode() if isinstance(value, bytes) else value


def _widened(x: Tracer, rounds: bool) -> Tracer:
    if x.dtype not in HALVES:
        return x
    return promote(cast(x, x.dtype) if rounds else x, FLOAT32)
