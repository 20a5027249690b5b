"""The elementary functions against long double arithmetic, with fma fused and not."""

import numpy as np
import pytest
from ulps import (
    BINARY,
    SAMPLES,
    ULPS,
    both_signs,
    exact,
    operands,
    single_operands,
    special_values,
    ulps,
    with_neighbours,
)

from foldry.compiler import elementary, ir
from foldry.compiler.ir import Op, reference
from foldry.core.dtypes import FLOAT16, FLOAT32, FLOAT64, HALVES, UINT16

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

every_function = pytest.mark.parametrize("op", sorted(ir.FUNCTIONS))
both_types = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
both_fmas = pytest.mark.parametrize("fused", [True, False], ids=["fused", "unfused"])
both_halves = pytest.mark.parametrize("half", HALVES, ids=str)


def unfuse(node):
    return node.args[0] * node.args[1] + node.args[2] if node.op is Op.FMA else node


def evaluate(build, *arrays, fused=True):
    variables = {ir.variable(i, array.dtype): array for i, array in enumerate(arrays)}
    roots = [build(*variables)]
    return reference.evaluate(roots if fused else ir.rewrite(roots, unfuse), variables)[0]


def compute(op, *arrays, fused):
    return evaluate(lambda *args: elementary.expand(Op(op), *args), *arrays, fused=fused)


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
    root = elementary.expand(Op(op), *(ir.variable(i, dtype) for i in range(1 + (op in BINARY))))
    assert root.dtype == dtype
    assert {node.op for node in ir.walk([root])} <= ir.PRIMITIVES | {Op.CONST, Op.VARIABLE}
    assert "libm" not in usual_operations(root)


def usual_operations(root):
    def skip_seldom(node):
        return node.with_args(node.args[i] for i in (0, 2, 2)) if node.op is Op.RARE else node

    nodes = ir.walk(ir.rewrite([root], skip_seldom))
    return [node.op for node in nodes if node.op not in (Op.CONST, Op.VARIABLE, Op.BITCAST)]


def test_float32_exp_stays_short():
    # 12 instructions, where a comparison and its select make one, and the test for a large x.
    assert len(usual_operations(elementary.expand(Op.EXP, ir.variable("x", FLOAT32)))) <= 15


@both_types
@both_fmas
def test_exp_of_a_masked_score_meets_no_subnormal_and_no_branch(dtype, fused):
    x = ir.variable("x", dtype)
    lowest = np.log(float(np.finfo(dtype).smallest_subnormal)) - 2
    scores = np.array([lowest, 2 * lowest, -1e9, np.finfo(dtype).min, -np.inf], dtype)
    (root,) = ir.rewrite([elementary.expand(Op.EXP, x)], (lambda node: node) if fused else unfuse)
    condition, _, usual = root.args
    assert not reference.evaluate([condition], {x: scores})[0].any()
    for values in reference.evaluate(ir.walk([usual]), {x: scores}):
        assert not ((values != 0) & (abs(values) < np.finfo(dtype).tiny)).any()


WHOLE = np.arange(1.0, 11)
EXACT_CASES = [
    *((op, [0], 1) for op in ("exp", "cos", "cosh")),
    *((op, [1], 0) for op in ("log", "acos", "acosh")),
    *((op, [[-np.inf, -30, 30, np.inf]], [-1, -1, 1, 1]) for op in ("tanh", "erf")),
    ("erfc", [[-np.inf, -7, 0, 30, np.inf]], [2, 2, 1, 0, 0]),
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
