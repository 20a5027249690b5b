"""What fuses, what is materialised, and how the compiler's work grows with the graph."""

import cProfile

import matrix
import numpy as np
import pytest
from oracle import assert_within_bounds

import foldry
from foldry.compiler.fusion.grouping import fuse
from foldry.compiler.ir.kernel import stages
from foldry.compiler.passes.one_pass import merge_stages

MATRIX, ROW = foldry.Spec(("m", "n")), foldry.Spec(("n",))


def fused(fn, *specs):
    return fuse(foldry.trace(fn, *specs))


@pytest.mark.parametrize(
    ("fn", "specs", "folds"),
    [
        (matrix.softmax, [MATRIX], [1, 1]),
        (lambda x: matrix.softmax(x, 0), [MATRIX], [1, 1]),
        (matrix.layer_norm, [MATRIX, ROW, ROW], [1, 1]),
        (lambda x: foldry.log_softmax(x, 1), [MATRIX], [1, 2]),
        (lambda x, y: (x + y, foldry.rms_norm(x + y)), [MATRIX, MATRIX], [1]),
        (lambda x: (x.min(1), x.max(1), x.mean(1)), [MATRIX], [3]),
        (lambda x: x.sum(1), [foldry.Spec(("m", "n"), "complex64")], [2]),
        (lambda x, w: ((x[:, None] - x * w) ** 2).sum(-1).argmin(1), [MATRIX, ROW], [1]),
        (lambda x: x.reshape(4, 2, 8, 2).max((1, 3)), [foldry.Spec((8, 16))], [1]),
    ],
)
def test_one_kernel_and_no_temporary(fn, specs, folds):
    program, ((kernel, _),) = fused(fn, *specs)
    assert not program.temporaries
    assert [len(stage) for stage in stages(kernel.values)] == folds


def test_only_the_reduced_array_is_materialised_and_a_note_says_why():
    program, kernels = fused(lambda x: (x - x.mean(0)).max(1), MATRIX)
    assert list(map(str, program.temporaries)) == ["float32[1, n]"]
    assert "is materialised: " in kernels[1].notes[0]


@pytest.mark.parametrize("fn", [np.var, np.nanstd, foldry.logsumexp, matrix.softmax])
def test_a_long_row_can_be_folded_in_one_pass(fn):
    _, ((kernel, _),) = fused(fn, ROW)
    assert (len(stages(kernel.values)), len(stages(merge_stages(kernel.values)))) == (2, 1)


def test_sizes_and_numbers_are_no_part_of_a_kernel():
    _, ((a, _),) = fused(lambda x: (x * 2.5).mean(1), foldry.Spec((40, 50)))
    _, ((b, _),) = fused(lambda x: (x * 3.5).mean(1), foldry.Spec((70, 90)))
    assert a == b


def long_expression(x, n):
    return sum(x * (term + 2.5) for term in range(n)).sum(1)


def repeated_centring(x, n):
    for _ in range(n):
        x = x * 0.5 - x.mean(1, keepdims=True) * 0.25
    return x


def refined_centre(x, n):
    centre = x.mean(1, keepdims=True)
    for _ in range(n):
        centre = np.maximum(x, centre * 0.5).mean(1, keepdims=True)
    return centre


def alternating_axes(x, n):
    for step in range(n):
        x = x * 0.5 + x.max(step % 2, keepdims=True) * 0.5
    return x


def rolled_stencil(x, n):
    for _ in range(n):
        x = (x + np.roll(x, 1, 0) + np.roll(x, -1, 1)) / 3
    return x.sum(1)


def joined_stencil(x, n):
    for _ in range(n):
        x = np.concatenate([x[:, :1], (x[:, 2:] + x[:, :-2]) / 2, x[:, -1:]], axis=1)
    return x.sum(1)


@pytest.mark.parametrize(
    ("build", "n"),
    [
        (long_expression, 240),
        (repeated_centring, 100),
        (refined_centre, 40),
        (alternating_axes, 40),
        (rolled_stencil, 40),
        (joined_stencil, 40),
    ],
)
def test_compiling_takes_about_linear_work(build, n):
    x = np.random.default_rng(0).random((9, 70), np.float32)
    calls = []
    for length in (1, n // 4, n):  # the first run imports TVM
        with cProfile.Profile() as profile:
            graph = foldry.trace(lambda x, length=length: build(x, length), x)
            module = foldry.compile(graph)
        calls.append(sum(entry.callcount for entry in profile.getstats()))
    assert calls[2] < 6 * calls[1]
    assert_within_bounds(graph, [x], module(x))


def test_a_thousand_terms():
    x = np.random.default_rng(0).random((9, 70), np.float32)
    graph = foldry.trace(lambda x: long_expression(x, 1000), x)
    assert_within_bounds(graph, [x], foldry.compile(graph)(x))
