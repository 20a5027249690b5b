"""The conformance matrix: what every target must get right.

for case in CASES:
    inputs = case.make(np.random.default_rng(0))
    check(case, inputs, foldry.jit(case.fn)(*inputs))

Inputs may be views, so a device test must keep their strides. A name starts with its group.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from oracle import assert_within_bounds

import foldry
from foldry.core import dtypes


class Case(NamedTuple):
    name: str
    fn: Callable[..., Any]
    make: Callable[[np.random.Generator], tuple[np.ndarray, ...]]


def check(case, inputs, results):
    """Raise AssertionError unless the results, flat or nested, keep the accuracy contract."""
    assert_within_bounds(foldry.trace(case.fn, *inputs), inputs, results, case.name)


def sample(rng, shape, dtype="float32"):
    """Normal floats, and integers over their whole range."""
    dtype = np.dtype(dtype)
    if dtype.kind in "biu":
        return rng.integers(*dtypes.bounds(dtype), shape, dtype, endpoint=True)
    values = rng.standard_normal(shape)
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values).astype(dtype)


def _array(*shape, dtype="float32", then=lambda x: x):
    return lambda rng: then(sample(rng, shape, dtype))


def _indices(bound, *shape):
    return lambda rng: rng.integers(-bound, bound, shape)


def _ties(*shape, dtype="float32"):
    return lambda rng: rng.integers(0, 4, shape).astype(dtype)


def _spoiled(*shape, dtype="float32", values=(np.nan, np.inf, -np.inf)):
    """About one special value a row, and a leading row full of the last one."""

    def make(rng):
        x = sample(rng, shape, dtype)
        for value in values:
            x[rng.random(shape) < 1 / max(shape) / len(values)] = value
        x[0] = values[-1]
        return x

    return make


def _case(name, fn, *makers):
    return Case(name, fn, lambda rng: tuple(make(rng) for make in makers))


class TwoLargest(foldry.Reducer):
    def identity(self):
        return -np.inf, -np.inf

    def lift(self, x, index):
        return x, -np.inf

    def combine(self, a, b):
        runner_up = np.maximum(np.minimum(a[0], b[0]), np.maximum(a[1], b[1]))
        return np.maximum(a[0], b[0]), runner_up


class LastPositive(foldry.Reducer):
    """The index of the last positive element, beside the sum of squares."""

    def identity(self):
        return -1, 0.0

    def lift(self, x, index):
        return np.where(x > 0, index, -1), x * x

    def combine(self, a, b):
        return np.maximum(a[0], b[0]), a[1] + b[1]


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm(x, w, b):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(np.mean(centred**2, axis=-1, keepdims=True) + 1e-5) * w + b


def standardise(x, axis):
    return (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True)


def k_means(x, centres):
    d = ((x[:, None] - centres) ** 2).sum(-1)
    return d.argmin(1), d.min(1).sum()


def cross_entropy(z, y):
    return foldry.logsumexp(z, axis=1) - z[np.arange(len(y)), y]


def embed(tokens, mask):
    weights = mask[..., None]
    pooled = (tokens * weights).sum(1) / np.maximum(weights.sum(1), 1)
    return pooled / np.maximum(np.linalg.norm(pooled, axis=1, keepdims=True), 1e-12)


def masked_exponentials(x, keep):
    top = x.max(1, keepdims=True, where=keep, initial=-np.inf)
    return np.exp(x - top).sum(1, where=keep)


def nan_summary(x, axis=0):
    return tuple(f(x, axis=axis) for f in (np.nanmean, np.nanstd, np.nanmin, np.nanmax))


def _sum(axis=None):
    return lambda x: x.sum(axis)


def _sum_and_argmax(axis):
    return lambda x: (x.sum(axis), x.argmax(axis))


_PATTERNS = [
    _case("pattern-R", _sum(), _array(40_003)),
    _case("pattern-R-long", _sum(), _array(300_007)),
    _case("pattern-R-tiny", _sum(), _array(3)),
    _case("pattern-KR", _sum(1), _array(37, 1024)),
    _case("pattern-KR-tail", _sum(1), _array(37, 1001)),
    _case("pattern-KR-short-rows", _sum(1), _array(45_001, 3)),
    _case("pattern-KR-rows-of-17", _sum_and_argmax(1), _array(999, 17)),
    _case("pattern-KR-few-long-rows", _sum_and_argmax(1), _array(2, 70_001)),
    _case("pattern-RK", _sum(0), _array(129, 256)),
    _case("pattern-RK-tail", _sum(0), _array(131, 301)),
    _case("pattern-RK-narrow-columns", _sum(0), _array(45_001, 3)),
    _case("pattern-RK-columns-of-13", _sum_and_argmax(0), _array(2_001, 13)),
    _case("pattern-RK-short-columns", _sum(0), _array(2, 10_007)),
    _case("pattern-KRK", _sum(1), _array(7, 61, 45)),
    _case("pattern-RKR", _sum((0, 2)), _array(13, 11, 147)),
    _case("pattern-KRKR", _sum((1, 3)), _array(5, 9, 7, 35)),
    _case("pattern-RKRK", lambda x: x.max((0, 2), keepdims=True), _array(5, 9, 7, 35)),
    _case("pattern-map", lambda x, y: np.where(x > y, x * 2, y - 1), _array(61, 67), _array(67)),
    _case("pattern-no-axes", _sum(()), _array(9, 21)),
    _case("pattern-drift-rows", _sum(1), lambda _: np.full((2, 100_000), 0.1, "f4")),
    _case("pattern-drift-columns", _sum(0), lambda _: np.full((100_000, 2), 0.1, "f4")),
]

_REDUCERS = [
    _case("reducer-mean", lambda x: x.mean(1), _array(23, 517)),
    _case("reducer-prod", lambda x: x.prod(1), _array(23, 117, then=lambda x: 1 + x / 16)),
    _case("reducer-max", lambda x: x.max(1), _array(23, 517, then=lambda x: -abs(x))),
    _case("reducer-min", lambda x: x.min(0), _array(123, 77, then=abs)),
    _case("reducer-ptp", lambda x: np.ptp(x, 1), _array(23, 517)),
    _case("reducer-argmax-ties", lambda x: x.argmax(1), _ties(23, 517)),
    _case("reducer-argmin-ties", lambda x: x.argmin(0), _ties(123, 77)),
    _case("reducer-argmax-long", lambda x: x.argmax(), _ties(140_001)),
    _case("reducer-all-any", lambda x: ((x < 2.5).all(1), (x > 2.5).any(1)), _array(57, 117)),
    _case("reducer-count-nonzero", lambda x: np.count_nonzero(x, 0), _ties(700, 41, dtype="u1")),
    _case("reducer-var", lambda x: x.var(1, ddof=1), _array(23, 517)),
    _case("reducer-std-columns", lambda x: x.std(0), _array(323, 77, then=lambda x: x + 100)),
    _case("reducer-var-long", lambda x: x.var(), _array(140_001, then=lambda x: x + 10)),
    _case(
        "reducer-average", lambda x, w: np.average(x, 1, w), _array(23, 517), _array(517, then=abs)
    ),
    _case(
        "reducer-norm-2",
        lambda x: np.linalg.norm(x, axis=1),
        _array(23, 517, then=lambda x: x * 1e20),
    ),
    _case("reducer-norm-3", lambda x: np.linalg.norm(x, 3, axis=1), _array(23, 217)),
    _case("reducer-vecdot", np.vecdot, _array(23, 517), _array(23, 517)),
    _case(
        "reducer-logsumexp",
        lambda x: foldry.logsumexp(x, 1),
        _array(23, 517, then=lambda x: x * 50),
    ),
    _case("reducer-logsumexp-long", foldry.logsumexp, _array(140_001)),
    _case("reducer-xor", lambda x: np.bitwise_xor.reduce(x, 1), _array(23, 517, dtype="i4")),
    _case(
        "reducer-and-or",
        lambda x: (np.bitwise_and.reduce(x, 0), np.bitwise_or.reduce(x, 0)),
        _array(3, 517, dtype="u2"),
    ),
    _case(
        "reducer-where-initial",
        lambda x, m: x.max(1, where=m, initial=1),
        _array(83, 7),
        _array(83, 7, dtype="?"),
    ),
    _case(
        "reducer-masked-mean",
        lambda x, m: x.mean(1, where=m),
        _array(23, 217),
        _array(217, dtype="?"),
    ),
    _case("reducer-user", lambda x: TwoLargest()(x, axis=1), _array(23, 517)),
    _case("reducer-user-indexed", lambda x: LastPositive()(x, axis=0), _array(123, 77)),
]

_TYPES = [
    *(
        _case(f"type-{t.name}", lambda x: (x.sum(1), x.max(1)), _array(11, 531, dtype=t))
        for t in dtypes.SUPPORTED
        if t.kind != "c"
    ),
    _case("type-complex64", lambda x: (x * x).sum(1), _array(11, 531, dtype="c8")),
    _case("type-complex128", lambda x: x.mean(0), _array(131, 53, dtype="c16")),
    _case(
        "type-uint8-std", lambda x: (x.mean((0, 1)), x.std((0, 1))), _array(61, 67, 3, dtype="u1")
    ),
    _case("type-uint8-full", _sum(0), lambda _: np.full((1_100, 40), 255, "u1")),
    _case("type-int8-argmin", lambda x: x.argmin(1), _array(11, 531, dtype="i1")),
    _case("type-int32-wraps", lambda x: (x * x).sum(1, dtype="i4"), _array(11, 531, dtype="i4")),
    _case("type-float16-columns", _sum(0), lambda _: np.ones((5000, 2), "f2")),
    _case("type-float16-softmax", softmax, _array(11, 531, dtype="f2")),
    _case("type-bfloat16-rms-norm", foldry.rms_norm, _array(11, 531, dtype=dtypes.BFLOAT16)),
    _case("type-float64-softmax", softmax, _array(11, 531, dtype="f8")),
    _case("type-mixed", lambda x, n: (x * n).sum(1), _array(11, 531), _array(531, dtype="i1")),
]

_LAYOUTS = [
    _case("layout-transposed", _sum_and_argmax(1), _array(131, 67, then=np.transpose)),
    _case("layout-transposed-flat", lambda x: x.argmax(), lambda rng: _ties(131, 67)(rng).T),
    _case("layout-reversed", _sum_and_argmax(1), lambda rng: _ties(31, 267)(rng)[::-1, ::-1]),
    _case("layout-every-other", _sum(1), _array(31, 534, then=lambda x: x[:, ::2])),
    _case("layout-strided", _sum(0), _array(93, 335, then=lambda x: x[::3, ::5])),
    _case("layout-padded-rows", _sum(), _array(31, 300, then=lambda x: x[:, 1:268])),
    _case("layout-offset", softmax, _array(31 * 256 + 1, then=lambda x: x[1:].reshape(31, 256))),
    _case(
        "layout-broadcast",
        _sum_and_argmax(0),
        _array(67, then=lambda x: np.broadcast_to(x, (131, 67))),
    ),
    _case(
        "layout-channels-reversed",
        lambda x: x.mean((0, 1)),
        _array(61, 67, 3, dtype="u1", then=lambda x: x[..., ::-1]),
    ),
    _case(
        "layout-permuted", _sum((0, 3)), _array(5, 6, 7, 33, then=lambda x: x.transpose(2, 3, 0, 1))
    ),
    _case(
        "layout-clashing",
        lambda x, y: (x * y).sum(1),
        _array(67, 131),
        _array(131, 67, then=np.transpose),
    ),
    _case(
        "layout-windows",
        lambda x: x.max(1),
        _array(900, then=lambda x: np.lib.stride_tricks.sliding_window_view(x, 40)),
    ),
]

_RANKS = [
    _case("rank-0", lambda x: (x.sum(), x * 2), _array()),
    _case("rank-unit-axes", softmax, _array(1, 5, 1)),
    *(
        _case(
            f"rank-{rank}",
            _sum(tuple(range(0, rank, 2))),
            _array(*(2, 3, 2, 3, 2, 3, 4, 5)[-rank:]),
        )
        for rank in (5, 6, 7, 8)
    ),
    _case("empty-reduced", lambda x: (x.sum(1), x.prod(1), x.mean(1)), _array(5, 0)),
    _case("empty-kept", lambda x: x.max(1), _array(0, 5)),
    _case("empty-all", lambda x: (x.sum(), x.any(), x.all()), _array(0, 0)),
    _case("empty-softmax", softmax, _array(0, 40)),
]

_SPECIALS = [
    _case("special-sum", _sum(1), _spoiled(41, 133)),
    _case("special-max-min", lambda x: (x.max(1), x.min(1)), _spoiled(41, 133)),
    _case("special-max-columns", lambda x: x.max(0), _spoiled(133, 41)),
    _case("special-arg", lambda x: (x.argmax(1), x.argmin(1)), _spoiled(41, 133)),
    _case("special-arg-columns", lambda x: x.argmax(0), _spoiled(133, 41, dtype="f8")),
    _case("special-var", lambda x: x.var(1), _spoiled(41, 133)),
    _case("special-logsumexp", lambda x: foldry.logsumexp(x, 1), _spoiled(41, 133)),
    _case("special-softmax", softmax, _spoiled(41, 133)),
    _case(
        "special-log-softmax",
        lambda x: foldry.log_softmax(x, 1),
        _spoiled(41, 133, values=(-np.inf,)),
    ),
    _case(
        "special-masked-exponentials",
        masked_exponentials,
        _array(2, 70_001),
        lambda _: np.tri(2, 70_001, -1, dtype="?"),
    ),
    _case("special-float16", lambda x: x.max(1), _spoiled(41, 133, dtype="f2")),
    _case("special-nan-summary", lambda x: nan_summary(x, 1), _spoiled(41, 133, values=(np.nan,))),
    _case("special-nan-columns", nan_summary, _spoiled(53, 9, 15, values=(np.nan,))),
]

_STAGES = [
    _case("stages-softmax", softmax, _array(37, 1001)),
    _case("stages-softmax-short", softmax, _array(2_001, 5)),
    _case("stages-softmax-columns", lambda x: softmax(x, 0), _array(131, 67)),
    _case("stages-softmax-one-row", softmax, _array(1, 140_001)),
    _case("stages-layer-norm", layer_norm, _array(37, 768), _array(768), _array(768)),
    _case("stages-batch-norm", lambda x: standardise(x, (0, 2, 3)), _array(4, 6, 13, 17)),
    _case("stages-three", lambda x: (standardise(x, 1) ** 3).mean(1), _array(23, 317)),
    _case("stages-other-axes", lambda x: (x - x.mean(0)).max(1), _array(61, 67)),
    _case("stages-embedding", embed, _array(5, 19, 96), lambda _: np.tri(5, 19, -1, dtype="i8")),
    _case("nested-k-means", k_means, _array(301, 8), _array(11, 8)),
    _case(
        "nested-distances",
        lambda a, b: abs(a[:, None] - b).sum(-1).min(1),
        _array(33, 70),
        _array(19, 70),
    ),
    _case("nested-max-of-sums", lambda x: x.sum(2).max(1), _array(21, 37, 4)),
    _case("nested-matmul", lambda a, b: a @ b, _array(19, 45), _array(45, 37)),
    _case(
        "siblings-moments",
        lambda x: (x.sum(1), (x * x).sum(1), x.min(1), x.argmax(1)),
        _array(23, 517),
    ),
    _case("siblings-other-axes", lambda x: (x.sum(0), x.sum(1), x.sum()), _array(61, 67)),
    _case(
        "siblings-map",
        lambda x, y: (x + y, foldry.rms_norm(x + y)),
        _array(23, 256),
        _array(23, 256),
    ),
    _case(
        "siblings-global-norm",
        lambda *g: np.sqrt(sum((x * x).sum() for x in g)),
        _array(33, 65),
        _array(129),
        _array(3, 5, 7),
    ),
]

_VIEWS = [
    _case(
        "reshape-groups",
        lambda x: standardise(x.reshape(3, 4, -1), 2).reshape(x.shape),
        _array(3, 8, 9, 11),
    ),
    _case("reshape-pooling", lambda x: x.reshape(17, 2, 23, 2).max((1, 3)), _array(34, 46)),
    _case("reshape-no-strides", lambda x: x.T.reshape(21, 55).sum(1), _array(33, 35)),
    _case("slices-differences", lambda x: abs(x[:, 1:] - x[:, :-1]).sum(1), _array(23, 317)),
    _case(
        "slices-joined",
        lambda x, y: np.concatenate([x, y], 1).max(1),
        _array(23, 31),
        _array(23, 45),
    ),
    _case("gather-cross-entropy", cross_entropy, _array(23, 517), _indices(517, 23)),
    _case("gather-bag", lambda table, i: table[i].sum(1), _array(50, 67), _indices(50, 9, 13)),
    _case("gather-columns", lambda x, i: x[:, i].max(1), _array(23, 50), _indices(50, 77)),
    _case(
        "function-exp-log",
        lambda x: (np.exp(x * 9), np.log(abs(x)), np.log1p(abs(x)), np.expm1(x)),
        _array(2_003),
    ),
    _case(
        "function-tanh-sin-pow",
        lambda x: (np.tanh(x), np.sin(x * 9), np.cos(x), abs(x) ** x),
        _array(2_003),
    ),
    _case(
        "function-integer-division",
        lambda a, b: (a // b, a % b),
        _array(2_003, dtype="i4"),
        _ties(2_003, dtype="i4"),
    ),
]

CASES = [*_PATTERNS, *_REDUCERS, *_TYPES, *_LAYOUTS, *_RANKS, *_SPECIALS, *_STAGES, *_VIEWS]
