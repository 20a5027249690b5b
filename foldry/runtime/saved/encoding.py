"""A program as JSON, spelled out field by field: the format must outlast changes to the classes."""

import collections
from typing import Any

import numpy as np

from foldry.abi.program import (
    Access,
    Argument,
    Axis,
    Failure,
    Index,
    Input,
    Interface,
    Program,
    Scalar,
    Step,
)
from foldry.core import dtypes, sizes
from foldry.core.spec import Spec
from foldry.core.trees import Branch, Fixed, Structure

_TYPES: dict[str, type] = {kind.__name__: kind for kind in (bool, int, float, complex)}
_TYPES |= {f"numpy.{name}": dtype.type for name, dtype in dtypes.BY_NAME.items()}


def encode_program(program: Program) -> dict[str, Any]:
    interface = program.interface
    return {
        "name": interface.name,
        "inputs": [
            {"name": x.name, **_encode_spec(x.spec), "by_value": x.by_value}
            for x in interface.inputs
        ],
        "arguments": _encode_structure(interface.arguments),
        "results": _encode_structure(interface.results),
        "outputs": list(map(_encode_spec, program.outputs)),
        "flags": [[failure.kind, failure.message] for failure in program.flags],
        "temporaries": list(map(_encode_spec, program.temporaries)),
        "requirements": [
            [sizes.encode(margin), failure.kind, failure.message]
            for margin, failure in program.requirements
        ],
        "steps": list(map(_encode_step, program.steps)),
    }


def decode_program(data: dict[str, Any]) -> Program:
    inputs = tuple(Input(x["name"], _decode_spec(x), x["by_value"]) for x in data["inputs"])
    structures = (_decode_structure(data[name]) for name in ("arguments", "results"))
    return Program(
        Interface(data["name"], inputs, *structures),
        outputs=tuple(map(_decode_spec, data["outputs"])),
        flags=tuple(Failure(kind, message) for kind, message in data["flags"]),
        temporaries=tuple(map(_decode_spec, data["temporaries"])),
        requirements=tuple(
            (sizes.decode(margin), Failure(kind, message))
            for margin, kind, message in data["requirements"]
        ),
        steps=tuple(map(_decode_step, data["steps"])),
    )


def _encode_spec(spec: Spec) -> dict[str, Any]:
    return {"dtype": spec.dtype.name, "shape": list(map(sizes.encode, spec.shape))}


def _decode_spec(data: dict[str, Any]) -> Spec:
    return Spec(map(sizes.decode, data["shape"]), dtypes.named(data["dtype"]))


def _encode_step(step: Step) -> dict[str, Any]:
    return {
        "axes": [[sizes.encode(axis.extent), int(axis.role)] for axis in step.axes],
        "accesses": [
            {
                "buffer": access.buffer,
                "dtype": access.dtype.name,
                "indices": list(map(_encode_index, access.indices)),
                "part": access.part,
                "written": access.written,
            }
            for access in step.accesses
        ],
        "scalars": list(map(_encode_scalar, step.scalars)),
        "gathered": step.gathered,
    }


def _decode_step(data: dict[str, Any]) -> Step:
    accesses = (
        Access(
            x["buffer"],
            dtypes.BY_NAME[x["dtype"]],
            tuple(map(_decode_index, x["indices"])),
            x["part"],
            x["written"],
        )
        for x in data["accesses"]
    )
    return Step(
        tuple(Axis(sizes.decode(extent), role) for extent, role in data["axes"]),
        tuple(accesses),
        tuple(map(_decode_scalar, data["scalars"])),
        data["gathered"],
    )


def _encode_index(index: Index) -> dict[str, Any]:
    steps = [[counter, sizes.encode(step)] for counter, step in index.steps]
    return {"steps": steps, "offset": sizes.encode(index.offset)}


def _decode_index(data: dict[str, Any]) -> Index:
    steps = tuple((counter, sizes.decode(step)) for counter, step in data["steps"])
    return Index(steps, sizes.decode(data["offset"]))


def _encode_scalar(scalar: Scalar) -> dict[str, Any]:
    if isinstance(scalar, Argument):
        return {"argument": scalar.number}
    return {"bytes": scalar.hex()} if isinstance(scalar, bytes) else {"size": sizes.encode(scalar)}


def _decode_scalar(data: dict[str, Any]) -> Scalar:
    if "argument" in data:
        return Argument(data["argument"])
    return bytes.fromhex(data["bytes"]) if "bytes" in data else sizes.decode(data["size"])


def _encode_structure(structure: Structure) -> dict[str, Any] | None:
    if structure is None:
        return None
    if isinstance(structure, Fixed):
        return {"kind": "fixed", "value": _encode_value(structure.value)}
    data: dict[str, Any] = {"children": list(map(_encode_structure, structure.children))}
    if issubclass(structure.kind, dict):
        return {"kind": "dict", "keys": list(map(_encode_value, structure.keys)), **data}
    if fields := getattr(structure.kind, "_fields", None):
        return {"kind": "record", "name": structure.kind.__name__, "fields": fields, **data}
    return {"kind": "list" if issubclass(structure.kind, list) else "tuple", **data}


def _decode_structure(data: dict[str, Any] | None) -> Structure:
    if data is None:
        return None
    if data["kind"] == "fixed":
        return Fixed(_decode_value(data["value"]))
    kind: type
    if data["kind"] == "record":
        new_class: Any = collections.namedtuple
        kind = new_class(data["name"], data["fields"], rename=True)
    else:
        kind = {"dict": dict, "list": list, "tuple": tuple}[data["kind"]]
    keys = tuple(map(_decode_value, data.get("keys", ())))
    return Branch(kind, keys, tuple(map(_decode_structure, data["children"])))


def _encode_value(value: Any) -> Any:
    """An argument that is part of the signature, or a key of a dict."""
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, np.dtype) and value.name in dtypes.BY_NAME:
        return {"dtype": value.name}
    if type(value) is tuple:
        return {"tuple": list(map(_encode_value, value))}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    for name, kind in _TYPES.items():
        if value is kind:
            return {"type": name}
        if type(value) is kind:  # as bytes, since JSON has no NaN or infinity
            return {"type": name, "bytes": np.asarray(value).tobytes().hex()}
    raise ValueError(
        f"cannot save a module whose signature holds the {type(value).__name__} {value!r}:"
        " trace a function that has it built in"
    )


def _decode_value(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    if "dtype" in data:
        return dtypes.BY_NAME[data["dtype"]]
    if "tuple" in data:
        return tuple(map(_decode_value, data["tuple"]))
    if "type" not in data:
        return bytes.fromhex(data["bytes"])
    kind = _TYPES[data["type"]]
    return kind(np.frombuffer(bytes.fromhex(data["bytes"]), kind)[0]) if "bytes" in data else kind
