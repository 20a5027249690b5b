"""Schedules written by hand: what they do, what is illegal, and what is scaled back."""

import pickle

import fuzzing
import matrix
import numpy as np
import pytest

import foldry
from foldry import CpuSchedule, Schedule, ScheduleError, Spec
from foldry.compiler.ir import tree
from foldry.schedules import schedule as schedules
from foldry.schedules.verifying import verify

S = Schedule()
TILED = S.vectorize("i", 8).unroll("i", 2).unroll("i1", 3).unroll("r", 2).parallel("i")


def sample(*shape):
    return matrix.sample(np.random.default_rng(0), shape, "float32")


def row_sums(x):
    return x.sum(1)


def product(a, b):
    return (a[:, :, None] * b).sum(1)


def kernel_of(fn, *shapes, target="cpu", schedule=None):
    (kernel,) = foldry.compile(foldry.trace(fn, *map(Spec, shapes)), target, schedule).kernels
    return kernel


def test_no_steps_give_naive_loops_in_the_names_of_the_sizes():
    assert kernel_of(row_sums, ("rows", 768), schedule=S).loops.splitlines() == [
        "for i in range(rows):",
        "  sum0 = identity",
        "  for r in range(768):",
        "    sum0.update(x[i, r])",
        "  out[i] = sum0",
    ]


def test_a_split_that_is_then_vectorized_is_the_short_form():
    forms = S.split("r", 8, "lane").vectorize("lane"), S.vectorize("r", 8)
    assert len({kernel_of(row_sums, (9, 99), schedule=each).loops for each in forms}) == 1


@pytest.mark.parametrize(
    "schedule",
    [
        TILED,
        S.vectorize("i1", 4).reorder("i", "i1").parallel("i1"),
        S.vectorize("i", 4).split("i1", 4, "a").split("i", 3, "b").split("r", 8, "c")
        .reorder("i", "r", "a", "b", "c"),
        S.vectorize("r", 8).vectorize("i", 4).unroll("i1", 2).parallel("r", tasks=8),
    ],
    ids=["register tile", "other order", "cache blocks", "jammed chunks"],
)  # fmt: skip
def test_a_product_at_every_ragged_size(schedule):
    for rows, depth, columns in [(4, 8, 16), (7, 19, 37), (13, 70, 17)]:
        a, b = sample(rows, depth), sample(depth, columns)
        inputs = [fuzzing.guarded(x, at_end=True) for x in (a, b)]
        (kernel,) = fuzzing.run(product, inputs, schedule=schedule, named=True).kernels
        assert kernel.schedule == schedule


def test_fields_of_a_preset_compose():
    preset = CpuSchedule(search=True, abreast=4, split=8)
    (kernel,) = fuzzing.run(lambda x: x.argmax(1), [sample(9, 3001)], schedule=preset).kernels
    assert kernel.schedule == preset and "unrolled 4:" in kernel.loops


@pytest.mark.parametrize("schedule", [S.unroll("r1", 2).unroll("r", 4), S.reorder("r", "r1")])
def test_the_first_of_equal_maxima_wins_in_any_order(schedule):
    x = np.zeros((12, 20), "float32")[:, :16].T
    x[1, 0] = x[0, 3] = 1
    assert foldry.jit(lambda x: x.argmax(), strict=True, schedule=schedule)(x) == 3


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: S.vectorize("r", 12), "power of two"),
        (lambda: S.unroll("r", 0), "from 1 up"),
        (lambda: S.unroll(0), "by their names"),
        (lambda: S.split("r", 4, "a b"), "cannot be the name"),
        (lambda: S.reorder("i", "i"), "once each"),
        (lambda: S.split("r", 4, None), "cannot be the name"),
        (lambda: S.parallel("i", grain=7), "needs a number of tasks"),
    ],
)
def test_a_step_that_suits_no_kernel_raises_at_once(make, reason):
    with pytest.raises(ScheduleError, match=reason):
        make()


@pytest.mark.parametrize(
    ("target", "schedule", "reason"),
    [
        ("cpu", S.vectorize("k", 8), "no rolled loop k; the kernel has i, r"),
        ("cpu", S.vectorize("r"), "say how many lanes"),
        ("cpu", S.vectorize("r", 128), "at most 64 lanes"),
        ("cpu", S.vectorize("r", 4).vectorize("i", 8), "outer vector cannot be the wider"),
        ("cpu", S.unroll("r", 16), "accuracy"),
        ("cpu", S.unroll("r", 2).unroll("r"), "divided r already"),
        ("cpu", S.unroll("i", 2, streams=True), "only a reduced loop"),
        ("cpu", S.split("r", 6, "a").unroll("a", 4), "4 does not divide the 6 steps"),
        ("cpu", S.split("r", 6, "a").vectorize("r", 4), "take the innermost"),
        ("cpu", S.split("r", 6, "a").reorder("a", "r"), "must keep their order"),
        ("cpu", S.reorder("r", "i"), "split i first"),
        ("cpu", S.split("i", 10**6, "a").reorder("r", "a"), "must fit 524288 bytes"),
        ("cpu", S.split("r", 2**63, "a"), "too long"),
        ("cpu", S.split("r", 4, "r_chunk").parallel("r", tasks=4), "one name"),
        ("cpu", S.parallel("r"), "say how many tasks"),
        ("cpu", S.parallel("i", threads=64), "only a GPU"),
        ("cpu", S.cache(), "no stage needs a costly value"),
        ("cpu", S.one_pass(), "no stages that can merge"),
        ("cpu", S.search(), "no arg-reduction"),
        ("cpu", S.non_temporal(), "exactly one value"),
        ("cuda", S.prefetch(), "a GPU"),
        ("cuda", S.parallel("i", threads=32).parallel("r", threads=64), "only 32 threads"),
    ],
    ids=str,
)
def test_an_illegal_step_raises_with_its_reason(target, schedule, reason):
    with pytest.raises(ScheduleError, match=reason) as caught:
        kernel_of(row_sums, (50, 99), target=target, schedule=schedule)
    assert str(caught.value).startswith(f"{schedule.steps[-1]} is illegal in kernel 0 (sum; i = 50")


def test_explain_says_what_was_scaled_back_and_why():
    x, graph = sample(50, 5), foldry.trace(row_sums, Spec(("m", "n")))
    module = foldry.compile(graph, schedule=S.vectorize("r", 16).unroll("i", 2))
    assert "became" not in module.explain()
    np.testing.assert_allclose(module(x), x.sum(1), rtol=1e-5, atol=1e-6)
    assert "vectorize('r', 16) became vectorize('r', 4), since r is shorter" in module.explain()
    module = foldry.compile(graph, schedule=CpuSchedule(strip=4))
    assert "strip=4 became strip=1, since a strip needs lanes along a kept" in module.explain()


def test_a_step_that_rests_on_one_that_is_scaled_back_goes_with_it():
    schedule = S.split("r", np.int64(8), "a").vectorize("a").search()
    module = foldry.compile(foldry.trace(lambda x: x.argmax(1), Spec((40, 5))), schedule=schedule)
    assert "search() became nothing" in module.explain()


def test_no_later_call_of_a_jit_function_fails_for_its_schedule():
    jitted, x = foldry.jit(row_sums, schedule=S.vectorize("r", 16).unroll("r", 4)), sample(40, 300)
    for each in (x, x[:, :1].copy(), x[:, :0], x[:, :1].astype(float)):
        np.testing.assert_allclose(jitted(each), each.sum(1), rtol=1e-4, atol=1e-4)


def test_unrolled_states_count_against_the_stack():
    with pytest.raises(ScheduleError, match="must fit"):
        kernel_of(lambda x: x.sum(0), (9, 10**5), schedule=S.vectorize("i", 64).unroll("i", 600))


def test_loops_that_merge_later_do_without_their_steps(tmp_path):
    graph = foldry.trace(product, Spec(("m", "k")), Spec(("k", "n")))
    module = foldry.compile(graph, schedule=TILED)
    module.save(tmp_path / "m.foldry")
    for rows, columns in [(1, 40), (2, 3), (50, 50), (0, 9)]:
        a, b = sample(rows, 9), sample(9, columns)
        for each in (module, foldry.load(tmp_path / "m.foldry")):
            np.testing.assert_allclose(each(a, b), a @ b, rtol=1e-4, atol=1e-5)
        if rows == 1:
            assert "unroll('i1', 3) became nothing" in module.explain()


def test_jit_takes_a_schedule_whether_it_replays_or_not():
    def noisy(x):
        seen.append(1)
        return np.exp(x).sum(1)

    seen, x, schedule = [], sample(600, 500), S.vectorize("r", 4).unroll("i", 3)
    for fn in (row_sums, noisy):
        jitted = foldry.jit(schedule=schedule)(fn)
        np.testing.assert_allclose(jitted(x), fn(x), rtol=1e-4, atol=1e-4)
        assert f"schedule: {schedule}" in jitted.explain(x)
        with pytest.raises(ScheduleError, match="no rolled loop n"):
            foldry.jit(fn, schedule=S.unroll("n"))(x)
        with pytest.raises(TypeError, match="takes a CpuSchedule or a Schedule"):
            foldry.jit(fn, schedule=foldry.CudaSchedule())(x)
    assert (
        pickle.loads(pickle.dumps(foldry.jit(np.sum, schedule=schedule))).pinned.schedule
        == schedule
    )


def test_a_schedule_reads_back_from_its_text_and_from_a_record():
    schedule = TILED.split("r", 4, "a").reorder("r", "i").unroll("n", 2, streams=True)
    schedule = schedule.parallel("r", tasks=9, grain=3).cache(nbytes=5000).one_pass().search()
    with pytest.raises(TypeError, match="made of the steps"):
        Schedule("abc")
    assert hash(Schedule(list(schedule.steps))) == hash(schedule)
    assert eval(repr(schedule)) == schedules.decode(schedules.encode(schedule)) == schedule


def _without_folds(loops):
    (tasks,) = loops.body
    return loops._replace(body=(tasks._replace(body=tasks.body[1:]),))


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (_without_folds, "a fold ends before"),
        (lambda x: x._replace(body=x.body[0].body), "inside all its loops"),
        (lambda x: x._replace(body=x.body * 2), "each store runs once"),
        (lambda x: x._replace(body=(x.body[0]._replace(body=x.body),)), "no axis is walked twice"),
        (lambda x: x._replace(body=(tree.Update(x.body[0].body[0].folds),)), "innermost fold"),
    ],
)
def test_the_verifier_notices_a_damaged_tree(damage, rule):
    kernel = kernel_of(row_sums, (50, 99), schedule=S.parallel("i"))
    (loops,) = kernel.target.trees(kernel.kernel, *kernel.choose(kernel.geometry))
    verify(loops)
    with pytest.raises(AssertionError, match=rule):
        verify(damage(loops))
