"""LogSoftmax decomposed into simpler operators, which loses small results if taken literally.

In float32, `log(sum(exp([0, -18, -18])))` is the logarithm of exactly 1.
"""

from collections.abc import Mapping
from typing import NamedTuple

from foldry.frontend.numpy_ops import normalisers
from foldry.frontend.onnx.nodes import Node
from foldry.frontend.onnx.reductions import softmax_over
from foldry.frontend.onnx.values import Value, traced
from foldry.frontend.tracing.operands import promote
from foldry.frontend.tracing.tracer import Tracer


class LogSoftmax(NamedTuple):
    """The names in `(x - top) - log(total)`: `top` is a maximum, `total` sums `exp(x - top)`."""

    x: str
    top: str
    total: str

    def apply(self, values: Mapping[str, Value]) -> Tracer | None:
        """None unless both reductions keep their axes, and have the same ones."""
        x, top, total = (traced(values[name]) for name in self)
        if top.dims != total.dims or top.ndim != x.ndim:
            return None
        axes = tuple(axis for axis in range(x.ndim) if top.dims[axis] != x.dims[axis])
        return promote(softmax_over(normalisers.log_softmax, x, axes), x.dtype) if axes else None


def log_softmax_at(node: Node, producers: Mapping[str, Node]) -> LogSoftmax | None:
    def operands(name: str, kind: str) -> list[str]:
        producer = producers.get(name)
        return producer.inputs if producer and producer.kind == kind else ["", ""]

    if node.kind != "Sub":
        return None
    shifted, logarithm = node.inputs
    x, top = operands(shifted, "Sub")
    total = operands(logarithm, "Log")[0]
    exponent = operands(operands(total, "ReduceSum")[0], "Exp")[0]
    matches = x and exponent == shifted and operands(top, "ReduceMax")[0] == x
    return LogSoftmax(x, top, total) if matches else None
