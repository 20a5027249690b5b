"""Hard operands for the elementary functions, their exact values, and errors in ulps."""

import itertools
import math
from functools import cache

import numpy as np

from foldry.compiler import ir
from foldry.core.dtypes import integer

SAMPLES = 10_000  # of each kind
ROOT_OF_PI = 2 * np.sqrt(np.arctan(np.longdouble(1)))
BINARY = {"pow", "hypot", "fmod", "atan2", "copysign"}
ULPS = dict.fromkeys(ir.FUNCTIONS, 3) | {"pow": 1, "cbrt": 1, "fmod": 0, "copysign": 0}
ULPS |= {"tan": 4, "erfc": 4}


def long_erf(x):
    """A series without cancellation: 2/sqrt(pi) exp(-x^2) sum of x (2x^2)^n / (2n + 1)!!."""
    x = np.clip(x, -7, 7)
    total = np.ones_like(x)
    for n in range(140, 0, -1):
        total = 1 + total * (2 * x * x) / (2 * n + 1)
    return x * total * np.exp(-x * x) * 2 / ROOT_OF_PI


def long_erfc(x):
    """Laplace's continued fraction, where 1 - erf would cancel."""
    far = np.clip(x, 1, 30)
    fraction = far
    for n in range(300, 0, -1):
        fraction = far + n / 2 / fraction
    head = far.astype(np.float32).astype(np.longdouble)  # its square is exact
    decay = np.exp(-head * head) * np.exp((head - far) * (head + far))
    return np.where(x > 1, decay / fraction / ROOT_OF_PI, 1 - long_erf(x))


def exact(op, *arrays):
    function = {"erf": long_erf, "erfc": long_erfc}.get(op) or getattr(np, op)
    return function(*(array.astype(np.longdouble) + -0.0 for array in arrays))  # quiets NaNs


def ulps(actual, wanted):
    """Infinite where a NaN, an infinity or a sign is wrong."""
    rounded = wanted.astype(actual.dtype)
    below_largest = np.nextafter(np.finfo(actual.dtype).max, 0)
    error = abs(actual - wanted) / np.spacing(np.minimum(abs(rounded), below_largest))
    error = np.where(np.isinf(rounded), np.where(actual == rounded, 0, np.inf), error)
    error = np.where(np.isnan(actual) | (np.signbit(actual) != np.signbit(wanted)), np.inf, error)
    return np.where(np.isnan(wanted), np.where(np.isnan(actual), 0, np.inf), error)


def with_neighbours(x):
    return np.concatenate([np.nextafter(x, -np.inf), x, np.nextafter(x, np.inf)])


def both_signs(x):
    return np.concatenate([x, -x])


def any_bits(rng, dtype, count):
    return np.frombuffer(rng.bytes(count * dtype.itemsize), dtype)


def special_values(dtype):
    """Among them NaNs with a payload, which integer arithmetic on the bits could lose."""
    info, bits = np.finfo(dtype), integer("u", dtype.itemsize)
    nans = (np.array(np.inf, dtype).view(bits) + np.array([1, 0x155, 0x3FFFFF], bits)).view(dtype)
    plain = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2, 3, info.max, np.inf, np.nan]
    last_odd = 2 / info.eps - 1
    return both_signs(np.concatenate([np.array([*plain, last_odd, last_odd + 1], dtype), nans]))


def hardest_angles(dtype):
    """Floats very near a multiple of pi/2: in each binade, the numerators of its convergents."""
    half_pi = 157079632679489661923132169163975144209858469968755291
    digits, angles = np.finfo(dtype).nmant + 1, []
    for binade in range(1, 30):
        a, b, numerator, previous = half_pi << digits, 10**53 << binade, 1, 0
        while numerator < 2**digits:
            angles.append(math.ldexp(numerator, binade - digits))
            a, b, numerator, previous = b, a % b, a // b * numerator + previous, numerator
    return np.array(angles, dtype)


@cache
def single_operands(dtype, count):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    range_of_exp = -np.log(float(info.smallest_subnormal)) + 5
    exponents = np.arange(info.minexp - info.nmant - 3, info.maxexp + 3)
    steps = np.arange(2 * exponents[0], 0) / 2
    dense = [
        *(rng.uniform(-top, top, count) for top in (1, 2, 7, range_of_exp, 1.5 * range_of_exp)),
        rng.choice([-1, 1], count) * 2 ** rng.uniform(-30, 30, count),
        rng.choice([-1, 1], count) + rng.normal(size=count) * 2 ** rng.uniform(-55, 0, count),
        rng.uniform(-info.tiny, info.tiny, count // 10),
    ]
    edges = [2.0**exponents, steps, steps * np.log(2), np.arange(4500) * np.pi / 2]
    edges += [np.log([float(info.max)]) + np.log([1, 2]), hardest_angles(dtype)]
    edges = with_neighbours(both_signs(np.concatenate(edges).astype(dtype)))
    numbers = np.concatenate(dense).astype(dtype)
    return np.concatenate([numbers, edges, any_bits(rng, dtype, count), special_values(dtype)])


def operands(op, dtype, count=SAMPLES):
    x = single_operands(dtype, count)
    if op == "erfc":  # its results reach the subnormals at 9.2 and 26.5
        return [np.append(x, np.random.default_rng(1).uniform(7, 28, count).astype(dtype))]
    if op not in BINARY:
        return [x]
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    log_of_power = rng.uniform(-1.1, 1.1, x.size) * np.log(float(info.max))
    partners = [rng.permutation(x), x * rng.uniform(-2, 2, x.size)]
    if op == "pow":  # results over the whole range, and whole exponents for the negative bases
        partners[1:] = log_of_power / np.log(abs(x)), rng.integers(-9, 10, x.size)
    if op == "fmod":  # quotients next to a whole number
        partners.append(x / np.rint(2 ** rng.uniform(0, 30, x.size)))
    pairs = [(x, y.astype(dtype)) for y in partners]
    pairs.append(np.array(list(itertools.product(special_values(dtype), repeat=2))).T)
    return [np.concatenate(side) for side in zip(*pairs, strict=True)]
