"""Code that was not written for foldry: functions of SciPy and scikit-learn, and everyday scripts.

Each case is a function, and what makes its arguments from a random generator.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.signal
import scipy.spatial.distance
import scipy.special
import scipy.stats
import sklearn.metrics
import sklearn.preprocessing

CASES: dict[str, tuple[Callable[..., Any], Callable[[Any], list[Any]]]] = {}


def uniform(*shapes: Any, extra: tuple[Any, ...] = ()) -> Callable[[Any], list[Any]]:
    return lambda rng: [*(rng.uniform(0.05, 0.95, shape) for shape in shapes), *extra]


def case(make: Callable[[Any], list[Any]], *functions: Any) -> Any:
    CASES.update({fn.__name__: (fn, make) for fn in functions})
    return lambda fn: case(make, fn) and fn


distance, metrics, stats = scipy.spatial.distance, sklearn.metrics, scipy.stats
case(uniform(400_000, 400_000), distance.minkowski, distance.hamming, stats.wasserstein_distance)
case(uniform(400_000, 400_000), metrics.mean_absolute_error, metrics.explained_variance_score)
case(uniform(400_000, 400_000), metrics.mean_poisson_deviance, metrics.max_error, stats.linregress)
case(uniform((1500, 300)), stats.variation, stats.hmean, stats.describe, stats.gstd, stats.circvar)
case(uniform((1500, 300)), sklearn.preprocessing.scale, sklearn.preprocessing.normalize)
case(uniform((1500, 300)), sklearn.preprocessing.minmax_scale, scipy.signal.detrend)
case(uniform((1500, 300), (1500, 300)), stats.ttest_ind, metrics.pairwise.paired_cosine_distances)
case(uniform(300_000), stats.jarque_bera, stats.norm.logpdf, stats.iqr)
case(uniform(40, 40), distance.braycurtis, metrics.r2_score)


@case(uniform((20_000, 8), (6, 8)))
def k_means(points, centres):
    for _ in range(10):
        offsets = points[:, None] - centres
        labels = (offsets * offsets).sum(-1).argmin(1)
        for k in range(len(centres)):
            if (labels == k).any():
                centres[k] = points[labels == k].mean(0)
    return labels


@case(lambda rng: [SimpleNamespace(w=rng.random(300_000), m=0.0, v=0.0, t=0), rng.random(300_000)])
def adam_step(state, gradient):
    state.t += 1
    state.m = 0.9 * state.m + 0.1 * gradient
    state.v = 0.999 * state.v + 0.001 * gradient**2
    state.w -= (
        1e-3 * (state.m / (1 - 0.9**state.t)) / (np.sqrt(state.v / (1 - 0.999**state.t)) + 1e-8)
    )
    return state.w


@case(uniform((400, 3), (400, 3)))
def n_body(positions, velocities):
    for _ in range(5):
        apart = positions[None] - positions[:, None]
        strength = ((apart**2).sum(-1) + 0.01) ** -1.5
        velocities += 1e-5 * (apart * strength[..., None]).sum(1)
        positions += 1e-2 * velocities


@case(uniform((30_000, 20), 30_000))
def fits_a_logistic_model(x, y):
    weights = np.zeros(x.shape[1])
    for _ in range(6):
        p = scipy.special.expit(x @ weights)
        hessian = x.T @ (x * (p * (1 - p))[:, None])
        weights -= np.linalg.solve(hessian, x.T @ (p - y))
    return weights


@case(uniform(2**19))
def spectral_flatness(signal):
    frames = signal.reshape(-1, 1024)
    power = np.abs(np.fft.rfft((frames - frames.mean(1, keepdims=True)) * np.hanning(1024))) ** 2
    return np.exp(np.log(power + 1e-12).mean(1)) / power.mean(1)


@case(uniform((300, 300)))
def escapes_a_fractal(seed):
    c = (seed * 3 - 2) + 1j * np.linspace(-1, 1, len(seed))
    z, steps = np.zeros_like(c), np.zeros(c.shape, int)
    for _ in range(12):
        inside = np.abs(z) < 2
        z[inside] = z[inside] ** 2 + c[inside]
        steps += inside
    return steps


@case(uniform((600, 600)))
def diffuses(field):
    for _ in range(20):
        around = sum(np.roll(field, shift, axis) for shift in (1, -1) for axis in (0, 1))
        field = field + 0.1 * (around - 4 * field)
    return field


@case(uniform((700, 700)))
def finds_edges(image):
    padded = np.pad(image, 1, mode="edge")
    across, down = padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1]
    return np.hypot(across, down)


@case(uniform((2000, 250)))
def fills_a_table(x):
    table = np.zeros((len(x), 4))
    for power in range(4):
        table[:, power] = (x ** (power + 1)).mean(1)
    return table


@case(uniform(300_000))
def smooths(x):
    return np.convolve(x, np.ones(25) / 25, mode="same")


@case(uniform((1000, 400)))
def repeats_and_tiles(x):
    return np.repeat(x, 2, axis=1) + np.tile(x, (1, 2))


@case(uniform(100_000))
def bootstraps(x):
    rng = np.random.default_rng(0)
    return np.std([x[rng.integers(len(x), size=len(x))].mean() for _ in range(20)])


@case(uniform((200, 200)))
def eliminates(a):
    a += np.eye(len(a)) * len(a)
    for k in range(len(a) - 1):
        a[k + 1 :, k:] -= np.outer(a[k + 1 :, k] / a[k, k], a[k, k:])


@case(uniform(30_000))
def filters_recursively(x):
    scaled, level = (x - x.mean()) / x.std(), 0.0
    for i in range(len(x)):
        level = 0.9 * level + 0.1 * scaled[i]
    return level


@case(lambda rng: [[rng.random(rng.integers(100, 60_000)) for _ in range(120)]])
def clips_gradients(gradients):
    norm = np.sqrt(sum((g * g).sum() for g in gradients))
    if norm > 1:
        for g in gradients:
            g /= norm
    return norm
