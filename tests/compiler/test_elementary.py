"""The elementary functions against long double arithmetic, with fma fused and not."""

import itertools
import math
from functools import cache

import numpy as np
import pytest

from foldry.compiler import elementary, ir, reference
from foldry.dtypes import FLOAT16, FLOAT32, FLOAT64, HALVES, UINT16, integer

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SAMPLES = 10_000  # of each kind
BINARY = {"pow", "hypot", "fmod", "atan2", "copysign"}
ULPS = dict.fromkeys(ir.FUNCTIONS, 3) | {"tan": 4, "pow": 1, "cbrt": 1, "fmod": 0, "copysign": 0}

every_function = pytest.mark.parametrize("op", sorted(ir.FUNCTIONS))
both_types = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
both_fmas = pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
both_halves = pytest.mark.parametrize("half", HALVES, ids=str)


def unfuse(node):
    return node.args[0] * node.args[1] + node.args[2] if node.op == "fma" else node


def evaluate(build, *arrays, fused=True):
    variables = {ir.variable(i, array.dtype): array for i, array in enumerate(arrays)}
    roots = [build(*variables)]
    return reference.evaluate(roots if fused else ir.rewrite(roots, unfuse), variables)[0]


def compute(op, *arrays, fused):
    return evaluate(lambda *args: elementary.expand(op, *args), *arrays, fused=fused)


def long_erf(x):
    """A series without cancellation: 2/sqrt(pi) exp(-x^2) sum of x (2x^2)^n / (2n + 1)!!."""
    x = np.clip(x, -7, 7)
    total = np.ones_like(x)
    for n in range(140, 0, -1):
        total = 1 + total * (2 * x * x) / (2 * n + 1)
    return x * total * np.exp(-x * x) / np.sqrt(np.arctan(np.longdouble(1)))


def exact(op, *arrays):
    function = long_erf if op == "erf" else getattr(np, op)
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


@every_function
@both_types
def test_error_is_bounded_everywhere(op, dtype):
    arrays = operands(op, dtype)
    wanted = exact(op, *arrays)
    for fused in (True, False):
        errors = ulps(compute(op, *arrays, fused=fused), wanted)
        assert errors.max() <= ULPS[op], (fused, [array[errors.argmax()] for array in arrays])


@every_function
@both_types
def test_only_primitives_remain_and_libm_is_rare(op, dtype):
    root = elementary.expand(op, *(ir.variable(i, dtype) for i in range(1 + (op in BINARY))))
    assert root.dtype == dtype
    assert {node.op for node in ir.walk([root])} <= ir.PRIMITIVES | {"const", "variable"}
    assert "libm" not in usual_operations(root)


def usual_operations(root):
    def skip_seldom(node):
        return node.with_args(node.args[i] for i in (0, 2, 2)) if node.op == "rare" else node

    nodes = ir.walk(ir.rewrite([root], skip_seldom))
    return [node.op for node in nodes if node.op not in ("const", "variable", "bitcast")]


def test_float32_exp_stays_short():
    # 12 instructions, where a comparison and its select make one, and the test for a large x.
    assert len(usual_operations(elementary.expand("exp", ir.variable("x", FLOAT32)))) <= 15


@both_types
@both_fmas
def test_exp_of_a_masked_score_meets_no_subnormal_and_no_branch(dtype, fused):
    x = ir.variable("x", dtype)
    lowest = np.log(float(np.finfo(dtype).smallest_subnormal)) - 2
    scores = np.array([lowest, 2 * lowest, -1e9, np.finfo(dtype).min, -np.inf], dtype)
    (root,) = ir.rewrite([elementary.expand("exp", x)], (lambda node: node) if fused else unfuse)
    condition, _, usual = root.args
    assert not reference.evaluate([condition], {x: scores})[0].any()
    for values in reference.evaluate(ir.walk([usual]), {x: scores}):
        assert not ((values != 0) & (abs(values) < np.finfo(dtype).tiny)).any()


WHOLE = np.arange(1.0, 11)
EXACT_CASES = [
    *((op, [0], 1) for op in ("exp", "cos", "cosh")),
    *((op, [1], 0) for op in ("log", "acos", "acosh")),
    *((op, [[-np.inf, -30, 30, np.inf]], [-1, -1, 1, 1]) for op in ("tanh", "erf")),
    ("expm1", [[-np.inf, -50]], -1),
    ("exp2", [np.arange(-149, 128)], 2.0 ** np.arange(-149, 128)),
    ("log2", [2.0 ** np.arange(-149, 128)], np.arange(-149, 128)),
    ("log10", [10**WHOLE], WHOLE),
    ("cbrt", [np.arange(-255, 256) ** 3], np.arange(-255, 256)),
    ("hypot", [3 * WHOLE, 4 * WHOLE], 5 * WHOLE),
    ("pow", [np.arange(-63, 64)[:, None], range(5)], np.arange(-63, 64)[:, None] ** range(5)),
    ("pow", [10, WHOLE], 10**WHOLE),
    ("pow", [np.arange(4096) ** 2, 0.5], np.arange(4096)),
    ("asin", [1], np.pi / 2),
    ("acos", [[0, -1]], [np.pi / 2, np.pi]),
    ("atan", [[1, np.inf]], [np.pi / 4, np.pi / 2]),
    ("atan2", [[0, 1, 1, np.inf], [-1, 0, -1, np.inf]], np.pi * np.array([1, 0.5, 0.75, 0.25])),
]


@pytest.mark.parametrize(("op", "args", "wanted"), EXACT_CASES, ids=[c[0] for c in EXACT_CASES])
@both_types
@both_fmas
def test_familiar_values_are_exact(op, args, wanted, dtype, fused):
    actual = compute(op, *(np.array(arg, dtype) for arg in args), fused=fused)
    np.testing.assert_array_equal(actual, np.array(wanted, dtype))


def assert_same_floats(actual, wanted):
    np.testing.assert_array_equal(actual, wanted)
    assert (np.signbit(actual) == np.signbit(wanted))[~np.isnan(wanted)].all()


@both_halves
def test_widen_every_value(half):
    bits = np.arange(2**16, dtype=UINT16)
    actual = evaluate(lambda x: elementary.widen(x, half), bits)
    assert actual.dtype == FLOAT32
    assert_same_floats(actual, bits.view(half).astype(FLOAT32))


@both_halves
@both_types
def test_narrow_rounds_once_at_every_tie(half, dtype):
    below = np.arange(np.array(np.inf, half).view(UINT16), dtype=UINT16)
    values = below.view(half).astype(FLOAT64)
    gaps = np.diff(values)
    ties = (values + np.append(gaps, gaps[-1]) / 2).astype(dtype)
    x = np.concatenate([values.astype(dtype), with_neighbours(ties)])
    wanted = np.concatenate([below, below, below + below % 2, below + 1])
    actual = evaluate(lambda x: elementary.narrow(x, half), both_signs(x))
    assert actual.dtype == UINT16
    np.testing.assert_array_equal(actual, np.concatenate([wanted, wanted | 0x8000]))


@both_halves
@both_types
def test_narrow_special_values(half, dtype):
    x = special_values(dtype)
    actual = evaluate(lambda x: elementary.narrow(x, half), x).view(half)
    assert_same_floats(actual.astype(FLOAT32), x.astype(half).astype(FLOAT32))


def test_round_to_odd_makes_a_second_rounding_harmless():
    ties = np.arange(1024.5, 2048)
    x = np.concatenate([single_operands(FLOAT64, SAMPLES), with_neighbours(ties)])
    assert_same_floats(evaluate(elementary.round_to_odd, x).astype(FLOAT16), x.astype(FLOAT16))
