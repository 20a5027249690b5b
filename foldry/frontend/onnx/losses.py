"""ONNX's classification losses."""

from typing import Any

import numpy as np

from foldry.frontend.numpy_ops import normalisers
from foldry.frontend.numpy_ops.conveniences import where
from foldry.frontend.numpy_ops.indexing import getitem
from foldry.frontend.numpy_ops.views import expand_dims, squeeze
from foldry.frontend.onnx.broadcasting import with_dims
from foldry.frontend.onnx.operators import defines
from foldry.frontend.onnx.reductions import softmax_over
from foldry.frontend.tracing.operands import cast, lift
from foldry.frontend.tracing.tracer import Tracer


@defines("NegativeLogLikelihoodLoss")
def _likelihood(
    x: Tracer,
    labels: Tracer,
    weights: Tracer | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Tracer:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be none, sum or mean, not {reduction!r}")
    labels = with_dims(labels, (x.dims[0], *x.dims[2:]))
    counts = lift(np.ones_like(labels, bool)) if ignore_index is None else labels != ignore_index
    classes = where(counts, labels, 0)
    picked = lift(np.take_along_axis(x, expand_dims(classes, 1), 1))  # type: ignore[arg-type]
    weight = cast(1, x.dtype) if weights is None else getitem(weights, classes)
    losses = where(counts, -squeeze(picked, 1) * weight, 0)
    if reduction == "none":
        return losses
    return losses.sum() / where(counts, weight, 0).sum() if reduction == "mean" else losses.sum()


@defines("SoftmaxCrossEntropyLoss")
def _cross_entropy(
    x: Tracer, *inputs: Any, reduction: str, ignore_index: int | None = None
) -> tuple[Tracer, Tracer]:
    logs = softmax_over(normalisers.log_softmax, x, (1,))
    return _likelihood(logs, *inputs, reduction=reduction, ignore_index=ignore_index), logs
