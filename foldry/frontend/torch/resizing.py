"""Keeps `interpolate` one operator. AOTAutograd would make it dozens, at ten times the cost."""

from typing import Any

from torch import fx
from torch._dispatch.python import no_python_dispatcher
from torch.fx.experimental.symbolic_shapes import has_free_symbols
from torch.nn import functional


def keep_whole(module: fx.GraphModule) -> None:
    """For fixed sizes, since torch's own operator cannot be traced with others."""
    for node in module.graph.find_nodes(op="call_function", target=functional.interpolate):
        examples = [each.meta.get("example_value") for each in (node, *node.all_input_nodes)]
        if not any(x is None or has_free_symbols(x) for x in examples):
            node.target = _interpolate
    module.recompile()


def _interpolate(*args: Any, **kwargs: Any) -> Any:
    with no_python_dispatcher():  # which is what holds the decompositions
        return functional.interpolate(*args, **kwargs)
