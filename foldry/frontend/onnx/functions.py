"""Inlines a model's local functions.

`onnx.inliner` drops the defaults of attributes, leaves functions of another opset as they are, and
serialises the whole model, which fails past 2 GiB.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import onnx

from foldry.core.errors import unsupported
from foldry.frontend.onnx.nodes import OLDEST_OPSET, STANDARD_DOMAINS

# A few small functions that each call the next twice would otherwise expand without end.
MOST_CALLS = 100_000

_Key: TypeAlias = tuple[str, str, str]  # a domain, a name and an overload


def inlined(model: Any) -> list[tuple[Any, int]]:
    """The graph's nodes, with each call replaced by its function's, and the opset of each node."""
    functions = {_key(f.domain, f.name, f.overload): f for f in model.functions}
    if len(functions) != len(model.functions):
        raise ValueError("two of the model's functions have the same name")
    calls = itertools.count(1)

    def expand(nodes: Iterable[Any], opset: int, callers: set[_Key]) -> Iterator[tuple[Any, int]]:
        for node in nodes:
            key = _key(node.domain, node.op_type, node.overload)
            if (function := functions.get(key)) is None:
                yield node, opset
                continue
            if key in callers:
                raise ValueError(f"the function {function.name} calls itself")
            if (number := next(calls)) > MOST_CALLS:
                raise unsupported(f"more than {MOST_CALLS:,} calls of local functions")
            body = _body(function, node, f"{function.name}#{number}/")
            yield from expand(body, _opset(function, opset), callers | {key})

    return list(expand(model.graph.node, _opset(model, onnx.defs.onnx_opset_version()), set()))


def _key(domain: str, name: str, overload: str) -> _Key:
    return "" if domain in STANDARD_DOMAINS else domain, name, overload


def _opset(model_or_function: Any, default: int) -> int:
    newest, imports = onnx.defs.onnx_opset_version(), model_or_function.opset_import
    opset: int = max((x.version for x in imports if x.domain in STANDARD_DOMAINS), default=default)
    if not OLDEST_OPSET <= opset <= newest:
        raise unsupported(f"ONNX opset {opset}", f"it reads {OLDEST_OPSET} to {newest}")
    return opset


def _body(function: Any, call: Any, prefix: str) -> Iterator[Any]:
    """The function's nodes, with the call's names and attributes. Its own names get the prefix."""
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ValueError(f"a call of {function.name} has more inputs or outputs than the function")
    names = {"": ""} | dict(itertools.zip_longest(function.input, call.input, fillvalue=""))
    copies = []
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in names:  # it is an input, or is returned twice
            copies.append(onnx.helper.make_node("Identity", [names[formal]], [actual]))
        elif actual:
            names[formal] = actual
    attributes = {x.name: x for x in (*function.attribute_proto, *call.attribute)}
    for number, node in enumerate(function.node):
        yield onnx.NodeProto(
            name=f"{prefix}{node.name or number}",
            domain=node.domain,
            op_type=node.op_type,
            overload=node.overload,
            input=[names.get(name, f"{prefix}{name}") for name in node.input],
            output=[names.get(name, f"{prefix}{name}") for name in node.output],
            attribute=_resolved(node.attribute, attributes),
        )
    yield from copies


def _resolved(attributes: Iterable[Any], given: Mapping[str, Any]) -> Iterator[Any]:
    """A reference to an attribute that has no value is left out, so the node's default applies."""
    for attribute in attributes:
        if not attribute.ref_attr_name:
            yield attribute
        elif attribute.ref_attr_name in given:
            renamed = onnx.AttributeProto()
            renamed.CopyFrom(given[attribute.ref_attr_name])
            renamed.name = attribute.name
            yield renamed
