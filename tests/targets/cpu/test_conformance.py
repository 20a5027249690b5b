"""The matrix and random programs, on every instruction set that this host runs."""

import platform

import fuzzing
import matrix
import numpy as np
import pytest
import random_steps

import foldry

every_case = pytest.mark.parametrize("case", matrix.CASES, ids=lambda case: case.name)


def inputs_of(case):
    return case.make(np.random.default_rng(0))


@every_case
def test_jit(case):
    inputs = inputs_of(case)
    matrix.check(case, inputs, foldry.jit(case.fn)(*inputs))


@every_case
@pytest.mark.parametrize("target", fuzzing.CPU_TARGETS)
def test_between_guard_pages(case, target):
    for at_end in (False, True):
        inputs = [fuzzing.guarded(x, at_end) for x in inputs_of(case)]
        fuzzing.run(case.fn, inputs, target, label=case.name)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="reads x86 assembly")
@pytest.mark.parametrize("case", matrix.CASES[::4], ids=lambda case: case.name)
def test_avx512_compiles_on_any_x86_host(case):
    module = foldry.compile(foldry.trace(case.fn, *inputs_of(case)), target="x86:avx512")
    assert module.target == "x86:avx512"
    assert all("retq" in kernel.source for kernel in module.kernels if kernel.variants)


@pytest.mark.parametrize("seed", range(100))
def test_random_program(seed):
    fuzzing.run_seed(seed)


@pytest.mark.parametrize("seed", range(140))
def test_random_legal_steps(seed):
    random_steps.run_seed(seed)


@pytest.mark.parametrize(
    ("fn", "spoil"),
    [
        (lambda x: x.sum(1), lambda y: y + np.float32(2e-3)),
        (lambda x: x.max(1), lambda y: np.nextafter(y, 9)),
        (lambda x: x.argmax(1), lambda y: y + 1),
        (lambda x: x.var(1), lambda y: y * np.float32(1 + 2e-5)),
        (np.exp, lambda y: y * np.float32(1 + 1e-6)),
        (matrix.softmax, lambda y: y * np.float32(1 + 2e-5)),
        (matrix.softmax, lambda y: y * np.nan),
    ],
)
def test_the_check_notices_small_errors(fn, spoil):
    case = matrix.Case("spoiled", fn, lambda rng: (matrix.sample(rng, (9, 500)),))
    inputs = inputs_of(case)
    matrix.check(case, inputs, fn(*inputs))
    with pytest.raises(AssertionError, match="wrong"):
        matrix.check(case, inputs, spoil(fn(*inputs)))
