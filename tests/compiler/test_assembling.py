"""Arrays that are joined or assigned piece by piece: their values, and what they cost."""

import cProfile
import pickle

import numpy as np
import pieces
import pytest
from pieces import assert_same, integers

import foldry
from foldry import Spec
from foldry.compiler import ir
from foldry.compiler.fusion.grouping import fuse
from foldry.compiler.ir import Op, reference

MATRIX = Spec(("m", "n"))


def fused(fn, *specs):
    program, kernels = fuse(foldry.trace(fn, *specs))
    return program, [kernel for kernel, _ in kernels]


def operations(kernels):
    return [node.op for kernel in kernels for node in ir.walk(kernel.values)]


@pytest.mark.parametrize("seed", range(40))
def test_random_programs_give_what_numpy_gives(seed):
    program = pieces.random_program(seed)
    x = integers((41, 43), ["float32", "int16", "complex64", "float32"][seed % 4], seed)
    x = np.asfortranarray(x) if seed % 3 == 0 else x
    traced = foldry.trace(program, x)
    assert_same(reference.run(traced, [x]), program(x))
    assert_same(foldry.compile(traced)(x), program(x))


@pytest.mark.parametrize("fn", pieces.LOOPS)
def test_a_loop_over_pieces_takes_linear_work_and_little_code(fn):
    calls, operation_counts = [], []
    for count in (24, 96, 384):  # The first run pays for the imports.
        x = integers((count, 300))
        with cProfile.Profile() as profile:
            program, kernels = fused(fn, x)
        calls.append(sum(entry.callcount for entry in profile.getstats()))
        operation_counts.append(len(operations(kernels)))
    assert calls[2] < 4.6 * calls[1]
    assert operation_counts[2] < 4.6 * operation_counts[1]
    assert len(set(kernels)) <= 6
    assert not any(step.gathered for step in program.steps)
    assert_same(foldry.compile(foldry.trace(fn, x[:40]))(x[:40]), fn(x[:40]))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bool"])
@pytest.mark.parametrize("count", [2, 50])
@pytest.mark.parametrize("axis", [0, 1])
def test_stored_pieces_are_plain_copies_that_share_their_code(dtype, count, axis):
    program, kernels = fused(
        lambda *xs: np.concatenate(xs, axis), *[Spec(("m", "n"), dtype)] * count
    )
    assert not program.temporaries
    assert (len(kernels), operations(set(kernels))) == (count, [Op.LOAD])


def test_long_rows_of_one_array_are_copied_in_turn_and_columns_side_by_side():
    assert len(fused(pieces.filled, Spec((32, 300)))[1]) == 32
    assert len(fused(pieces.filled_by_columns, Spec((32, 300)))[1]) == 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: np.concatenate([x, y], 1).max(1),
        lambda x, y: foldry.softmax(np.concatenate([x, y, x]), 1),
        lambda x, y: np.stack([x, y] * 4).mean(0),
        lambda x, y: np.stack([x, y, x], -1),
    ],
)
def test_a_few_pieces_fuse_without_a_temporary(fn):
    program, kernels = fused(fn, MATRIX, MATRIX)
    assert (len(kernels), program.temporaries) == (1, ())


def test_a_map_over_pieces_reads_them_directly():
    def rotary(x, cos, sin):
        return x * cos + np.concatenate([-x[:, 32:], x[:, :32]], 1) * sin

    program, kernels = fused(rotary, Spec(("m", 64)), Spec((64,)), Spec((64,)))
    assert (len(kernels), program.temporaries, program.steps[0].gathered) == (1, (), 0)


def test_the_steps_of_a_stencil_write_only_their_edges_twice():
    def smooth(u):
        u = u.copy()
        for _ in range(3):
            u[1:-1] = u[2:] + u[:-2]
        return u

    x = integers(2000)
    module = foldry.compile(foldry.trace(smooth, x))
    steps = module.program.steps
    assert not any(step.gathered for step in steps)
    assert [axis.extent for step in steps for axis in step.axes] == [1998] * 3
    assert "is materialised: it is written piece by piece" in module.explain()
    assert_same(module(x), smooth(x))


def test_named_sizes_may_make_pieces_overlap():
    def ends(x):
        y = x * 2
        y[0], y[-1] = x[-1], x[0] + 1
        return y, np.concatenate([y, x])

    module = foldry.compile(foldry.trace(ends, MATRIX))
    for shape in [(1, 5), (2, 1), (70, 33), (3, 0)]:
        assert_same(module(integers(shape)), ends(integers(shape)))
    with pytest.raises((IndexError, ValueError)):
        module(integers((0, 5)))


def test_a_piece_that_is_never_read_still_raises():
    def second(x, ids):
        return np.concatenate([x[ids], x])[3:]

    x = integers(2000)
    module = foldry.compile(foldry.trace(second, x, np.arange(3)))
    assert_same(module(x, np.arange(3)), x)
    with pytest.raises(IndexError):
        module(x, np.array([0, 2000, 1]))


def test_a_saved_module_writes_its_pieces_into_any_layout():
    x = integers((20, 70))
    module = pickle.loads(
        pickle.dumps(foldry.compile(foldry.trace(pieces.filled, Spec((20, "n")))))
    )
    assert_same(module(x), x[::-1])
    out = np.ones((140, 20), x.dtype)
    module(x, out=out[::2].T)
    assert_same(out[::2].T, x[::-1])
    assert (out[1::2] == 1).all()


def test_jit_replays_stored_pieces_and_leaves_gathered_ones_to_numpy():
    x = integers((300, 300))
    assert "NumPy" not in foldry.jit(lambda x: np.concatenate([x * 2, x], 1)).explain(x)
    reduced = foldry.jit(lambda x: np.concatenate([x * 2, x], 1).max(1))
    assert "joined from pieces" in reduced.explain(x)
    assert_same(reduced(x), np.maximum(x * 2, x).max(1))


def test_jit_joins_many_lengths_without_a_formula_for_each():
    xs = [integers(40 + i) for i in range(30)]
    joined = foldry.jit(lambda xs: np.concatenate(xs), strict=True)
    assert_same(joined(xs), np.concatenate(xs))
    assert "n0" not in joined.explain(xs)
