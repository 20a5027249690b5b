"""A second list of jobs, with other shapes, types, layouts and expressions than the first."""

from typing import Any

from workloads import (
    Workload,
    builtin,
    cosine,
    layer_norm,
    logsumexp,
    nearest,
    plain,
    rms_norm,
    softmax,
)


def log_softmax(xp: Any, x: Any) -> Any:
    shifted = x - xp.max(x, axis=-1, keepdims=True)
    return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))


def cross_entropy(xp: Any, logits: Any, targets: Any) -> Any:
    return -xp.mean(xp.sum(targets * log_softmax(xp, logits), axis=-1))


def channel_softmax(xp: Any, x: Any) -> Any:
    weights = xp.exp(x - xp.max(x, axis=1, keepdims=True))
    return weights / xp.sum(weights, axis=1, keepdims=True)


def masked_softmax(xp: Any, scores: Any, noise: Any) -> Any:
    return softmax(xp, xp.where(noise < 1, scores * 0.125, -1e9))


def standardised(axis: Any) -> Any:
    def fn(xp: Any, x: Any) -> Any:
        mean, variance = (op(x, axis=axis, keepdims=True) for op in (xp.mean, xp.var))
        return (x - mean) / xp.sqrt(variance + 1e-5)

    return fn


def unit_rows(xp: Any, x: Any) -> Any:
    return x / xp.sqrt(xp.sum(x * x, axis=-1, keepdims=True))


def unit_range(xp: Any, x: Any) -> Any:
    low, high = xp.min(x, axis=0), xp.max(x, axis=0)
    return (x - low) / (high - low)


def largest_magnitude(xp: Any, x: Any) -> Any:
    return xp.max(xp.abs(x), axis=-1)


def huber(xp: Any, predicted: Any, actual: Any) -> Any:
    gap = xp.abs(predicted - actual)
    return xp.mean(xp.where(gap < 1, 0.5 * gap * gap, gap - 0.5))


def entropy(xp: Any, p: Any) -> Any:
    return -xp.sum(p * xp.log(p), axis=-1)


def weighted_mean(xp: Any, field: Any, area: Any) -> Any:
    return xp.sum(field * area, axis=(1, 2)) / xp.sum(area, axis=(0, 1))


def correlation(xp: Any, a: Any, b: Any) -> Any:
    a, b = (x - xp.mean(x, axis=0) for x in (a, b))
    return xp.sum(a * b, axis=0) / xp.sqrt(xp.sum(a * a, axis=0) * xp.sum(b * b, axis=0))


def exceedances(xp: Any, x: Any) -> Any:
    return xp.sum(x > 1.5, axis=0)


def chamfer(xp: Any, a: Any, b: Any) -> Any:
    return xp.mean(xp.min(xp.sum(xp.abs(a[:, None, :] - b[None, :, :]), axis=-1), axis=1))


def squashed_total(xp: Any, x: Any) -> Any:
    return xp.sum(xp.tanh(x), axis=0)


def column_softmax(xp: Any, x: Any) -> Any:
    weights = xp.exp(x - xp.max(x, axis=0, keepdims=True))
    return weights / xp.sum(weights, axis=0, keepdims=True)


def mixture_scores(xp: Any, x: Any, means: Any, precisions: Any) -> Any:
    return xp.sum(-0.5 * ((x[:, None] - means) * precisions) ** 2, axis=-1)


def _positive(xp: Any, *arrays: Any) -> tuple[Any, ...]:
    return tuple(abs(x) + 0.01 for x in arrays)


def _with_gaps(xp: Any, x: Any) -> tuple[Any, ...]:
    return (xp.where(x > 1.5, xp.nan, x),)


OTHERS = [
    plain("sum_rows_of_24", 1, (100_003, 24)),
    plain("sum_rows_of_100_f64", 1, (15_000, 100), "float64"),
    plain("sum_transposed", 0, (1500, 1700), prepare=lambda xp, x: (x.T,)),
    plain("sum_every_second", 1, (1200, 3001), prepare=lambda xp, x: (x[:, ::2],)),
    plain("sum_cols_i16", 0, (5000, 777), "int16"),
    plain("sum_alternating", (0, 2), (60, 50, 40, 30)),
    plain("mean_cols_f16", 0, (8192, 640), "float16"),
    plain("mean_of_7_by_7", (2, 3), (32, 1280, 7, 7)),
    plain("mean_frames_160MB", 0, (48, 720, 1152)),
    plain("max_rows_of_37", 1, (70_001, 37)),
    plain("max_frames_u8", 0, (30, 480, 640), "uint8"),
    plain("max_rows_f16", 1, (6000, 512), "float16"),
    plain("min_all_i64", None, (1_500_007,), "int64"),
    plain("argmax_rows_of_10", 1, (250_000, 10)),
    plain("argmax_rows_of_1000", 1, (2500, 1000)),
    plain("argmax_channels", 1, (4, 21, 160, 160)),
    plain("argmin_all_f64", None, (2_000_003,), "float64"),
    plain("any_cols", 0, (20_000, 300), prepare=lambda xp, x: (x > 4,)),
    plain("var_rows_of_50_f64", 1, (30_000, 50), "float64"),
    plain("std_all", None, (5_000_011,)),
    plain("nansum_rows_f64", 1, (3000, 500), "float64", prepare=_with_gaps),
    builtin("softmax_attention", softmax, (4, 12, 197, 197)),
    builtin("softmax_rows_of_64", softmax, (32_768, 64)),
    builtin("softmax_rows_f64", softmax, (1000, 900), dtype="float64"),
    builtin("softmax_one_row", softmax, (1, 151_936)),
    builtin("log_softmax_classes", log_softmax, (2000, 1000)),
    builtin("logsumexp_rows_of_40", logsumexp, (50_000, 40)),
    builtin("layer_norm_of_96", layer_norm, (25_088, 96), (96,), (96,)),
    builtin("layer_norm_f16", layer_norm, (1024, 2560), (2560,), (2560,), dtype="float16"),
    builtin("rms_norm_heads", rms_norm, (512, 32, 128), (128,)),
    Workload("cross_entropy", cross_entropy, ((4096, 500), (4096, 500)), grows=2),
    Workload("channel_softmax", channel_softmax, ((4, 21, 160, 160),)),
    Workload("column_softmax", column_softmax, ((500, 3000),)),
    Workload("masked_softmax", masked_softmax, ((24, 300, 300), (300, 300))),
    Workload("batch_norm", standardised((0, 2, 3)), ((16, 48, 56, 56),)),
    Workload("group_norm", standardised((2, 3)), ((8, 32, 10, 1024),)),
    Workload("standardise_cols_f64", standardised(0), ((40_000, 45),), "float64"),
    Workload("unit_rows_of_3", unit_rows, ((700_000, 3),)),
    Workload("unit_range_cols", unit_range, ((10_000, 250),)),
    Workload("largest_magnitude_of_32", largest_magnitude, ((80_000, 32),)),
    Workload("huber_f64", huber, ((1_000_003,), (1_000_003,)), "float64", grows=2),
    Workload("entropy_rows", entropy, ((10_000, 200),), prepare=_positive),
    Workload("weighted_mean", weighted_mean, ((120, 96, 192), (96, 192)), prepare=_positive),
    Workload("correlation_cols", correlation, ((1000, 1500), (1000, 1500)), grows=2),
    Workload("cosine_rows_of_50", cosine, ((30_000, 50), (30_000, 50)), grows=2),
    Workload("exceedances", exceedances, ((730, 4000),)),
    Workload("chamfer", chamfer, ((3000, 3), (1500, 3))),
    Workload("nearest_of_128", nearest, ((200, 128), (2000, 128))),
    Workload("mixture_scores", mixture_scores, ((20_000, 13), (16, 13), (16, 13))),
    Workload("squashed_total", squashed_total, ((3000, 600),)),
    plain("max_20", None, (20,), "float64"),
    plain("var_cols_50x12", 0, (50, 12), "float64"),
    plain("sum_rows_300x300", 1, (300, 300)),
    builtin("rms_norm_4x2048", rms_norm, (4, 2048), (2048,)),
]
