"""The expressions that foldry is timed on, each written once for any array namespace `xp`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Workload:
    name: str
    fn: Callable[..., Any]
    shapes: tuple[Shape, ...]
    dtype: str = "float32"
    # Turns the standard normal inputs into what the job needs.
    prepare: Callable[..., tuple[Any, ...]] = lambda xp, *arrays: arrays
    reduction: tuple[str, Any] | None = None  # the name and the axis, if that is all it is
    operator: str = ""  # what libraries that have it built in call it
    grows: int = 1  # how many of the inputs get more rows when the job is scaled up

    def make(self, rng: np.random.Generator) -> tuple[Any, ...]:
        normals = (rng.standard_normal(shape, np.float32) for shape in self.shapes)
        return self.finish(np, *normals)

    def finish(self, xp: Any, *normals: Any) -> tuple[Any, ...]:
        if np.dtype(self.dtype).kind in "iu":
            normals = tuple(abs(x) * 20 for x in normals)
        return self.prepare(xp, *(x.astype(self.dtype, copy=False) for x in normals))


def softmax(xp: Any, x: Any) -> Any:
    weights = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def logsumexp(xp: Any, x: Any) -> Any:
    peak = xp.max(x, axis=-1, keepdims=True)
    return peak[..., 0] + xp.log(xp.sum(xp.exp(x - peak), axis=-1))


def layer_norm(xp: Any, x: Any, scale: Any, shift: Any) -> Any:
    gap = x - xp.mean(x, axis=-1, keepdims=True)
    return gap / xp.sqrt(xp.mean(gap * gap, axis=-1, keepdims=True) + 1e-5) * scale + shift


def rms_norm(xp: Any, x: Any, scale: Any) -> Any:
    power = xp.mean(x * x, axis=-1, keepdims=True)
    return x / xp.sqrt(power + 1e-6) * scale


def squared_error(xp: Any, predicted: Any, actual: Any) -> Any:
    return xp.mean((predicted - actual) ** 2)


def summary(xp: Any, table: Any) -> Any:
    return tuple(statistic(table, axis=0) for statistic in (xp.min, xp.max, xp.mean, xp.std))


def cosine(xp: Any, a: Any, b: Any) -> Any:
    ab, aa, bb = (xp.sum(product, axis=-1) for product in (a * b, a * a, b * b))
    return ab / xp.sqrt(aa * bb)


def embedding(xp: Any, tokens: Any, mask: Any) -> Any:
    mean = xp.sum(tokens * mask[:, :, None], axis=1) / xp.sum(mask, axis=1, keepdims=True)
    return mean / xp.sqrt(xp.sum(mean * mean, axis=-1, keepdims=True))


def _distances(xp: Any, a: Any, b: Any) -> Any:
    return xp.sum((a[:, None, :] - b[None, :, :]) ** 2, axis=-1)


def nearest(xp: Any, points: Any, centres: Any) -> Any:
    return xp.argmin(_distances(xp, points, centres), axis=1)


def density(xp: Any, queries: Any, samples: Any) -> Any:
    return xp.sum(xp.exp(-_distances(xp, queries, samples)), axis=1)


def plain(name: str, axis: Any, shape: Shape, dtype: str = "float32", **more: Any) -> Workload:
    op = name.partition("_")[0]
    return Workload(
        name,
        lambda xp, x: getattr(xp, op)(x, axis=axis),
        (shape,),
        dtype,
        reduction=(op, axis),
        **more,
    )


def builtin(name: str, fn: Callable[..., Any], *shapes: Shape, dtype: str = "float32") -> Workload:
    return Workload(name, fn, shapes, dtype, operator=fn.__name__)


WORKLOADS = [
    plain("sum_all_256MB", None, (2**26,)),
    plain("sum_all_1MB", None, (2**18,)),
    plain("sum_rows", 1, (2048, 1024)),
    plain("sum_cols", 0, (2048, 1024)),
    plain("sum_rows_of_3", 1, (10**6, 3)),
    plain("sum_cols_of_3", 0, (10**6, 3)),
    plain("sum_middle_f64", 1, (256, 500, 17), "float64"),
    plain("mean_nchw", (0, 2, 3), (32, 64, 28, 28)),
    plain("sum_nhwc_u8", (0, 1, 2), (32, 224, 224, 3), "uint8"),
    plain("sum_rows_f16", 1, (4096, 1024), "float16"),
    plain("sum_rows_i32", 1, (2048, 1024), "int32"),
    plain("max_rows", 1, (2048, 1024)),
    plain("min_cols", 0, (2048, 1024)),
    plain("argmax_rows", 1, (64, 50257)),
    plain("argmax_cols", 0, (2048, 1024)),
    plain("prod_rows", 1, (32768, 64), prepare=lambda xp, x: (1 + x / 1000,)),
    plain("all_rows", 1, (65536, 100), prepare=lambda xp, x: (x < 100,)),
    plain("var_rows", 1, (2048, 1024)),
    plain("std_cols_f64", 0, (10**5, 30), "float64"),
    plain("var_cols_200MB", 0, (12500, 4000)),
    plain(
        "mean_cropped_view", (1, 2), (64, 256, 256), prepare=lambda xp, x: (x[:, 16:-16, 16:-16],)
    ),
    plain(
        "nanmean_time", 0, (365, 90, 180), prepare=lambda xp, x: (xp.where(x > 1.28, xp.nan, x),)
    ),
    builtin("softmax_rows", softmax, (2048, 1024)),
    builtin("softmax_rows_128MB", softmax, (1024, 32768)),
    builtin("softmax_rows_of_10", softmax, (200_000, 10)),
    builtin("logsumexp_vocab", logsumexp, (64, 50257)),
    builtin("layer_norm", layer_norm, (2048, 768), (768,), (768,)),
    builtin("rms_norm", rms_norm, (512, 4096), (4096,)),
    Workload("squared_error", squared_error, ((2**21,), (2**21,)), grows=2),
    Workload("describe_cols", summary, ((200_000, 20),)),
    Workload("cosine_rows", cosine, ((4096, 384), (4096, 384)), grows=2),
    Workload(
        "pool_and_normalise",
        embedding,
        ((32, 128, 384), (32, 128)),
        prepare=lambda xp, tokens, x: (tokens, (x < 0.84).astype(x.dtype)),
        grows=2,
    ),
    Workload("nearest_centre", nearest, ((20_000, 16), (64, 16))),
    Workload("gaussian_density", density, ((2000, 3), (2000, 3))),
    plain("sum_100", None, (100,)),
    plain("mean_rows_32x64", 1, (32, 64)),
    builtin("softmax_8x128", softmax, (8, 128)),
    builtin("layer_norm_1x768", layer_norm, (1, 768), (768,), (768,)),
]
