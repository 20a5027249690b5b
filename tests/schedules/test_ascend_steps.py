"""Hand-written steps on Ascend: what they do to a tile program, and which are refused."""

import dataclasses
import json
import random
import re

import matrix
import numpy as np
import pytest
import random_steps
from oracle import assert_within_bounds

import foldry
from foldry import Schedule, ScheduleError, pipeline
from foldry.runtime.ascend import counting
from foldry.schedules import records
from foldry.schedules.ascend import AscendSchedule
from foldry.targets.names import resolve

S = Schedule()


def sample(*shape, dtype="float32"):
    return matrix.sample(np.random.default_rng(0), shape, dtype)


def cropped(*shape):
    """None of its loops can merge."""
    return sample(*(n + 1 for n in shape))[tuple(map(slice, shape))]


def run(fn, schedule, *inputs):
    graph = foldry.trace(fn, *inputs)
    module = pipeline.lazy_module(graph, resolve("ascend"), schedule)
    with counting() as launches:
        assert_within_bounds(graph, inputs, module(*inputs), str(schedule))
    pipeline.refuse_illegal_steps(module)
    return module, launches


@pytest.mark.parametrize(
    ("schedule", "arrangement", "capacity", "reduced", "blocked"),
    [
        (S, "rows", 4096, "n2 n3", False),
        (S.vectorize("i", 512), "columns", 512, "n2 n3", False),
        (S.vectorize("i").vectorize("r", 256), "rows", 256, "n2 n3", False),
        (S.reorder("r", "r1"), "rows", 8192, "n3 n2", False),
        (S.reorder("i", "i1"), "rows", 4096, "n2 n3", False),
        (S.vectorize("i").reorder("i", "i1"), "columns", 8192, "n2 n3", True),
        (S.parallel("r1"), "rows", 4096, "chunk n3", False),
        (S.parallel("r").parallel("r1"), "rows", 4096, "chunk", False),
    ],
)
def test_the_tile_program_follows_the_steps(schedule, arrangement, capacity, reduced, blocked):
    _, (first, *_) = run(lambda x: x.sum((2, 3)), schedule, cropped(3, 9, 5, 70))
    work = first.program.work
    assert (work.arrangement, work.capacity, work.blocked) == (arrangement, capacity, blocked)
    assert " ".join(map(str, work.reduced)) == reduced


@pytest.mark.parametrize(("schedule", "reads"), [(S, 3), (S.one_pass(), 2), (S.cache(), 1)])
def test_jit_takes_steps(schedule, reads):
    x = sample(9, 70)
    with counting() as launches:
        result = foldry.jit(matrix.softmax, target="ascend", schedule=schedule)(x)
    assert_within_bounds(foldry.trace(matrix.softmax, x), (x,), result, "result")
    assert sum(launch.loaded[0] for launch in launches) == reads * x.nbytes


@pytest.mark.parametrize(
    ("schedule", "reason"),
    [
        (S.split("r", 4, "s"), "splits loops only by vectorize and parallel"),
        (S.unroll("r", 2), "does not unroll"),
        (S.search(), "cannot branch"),
        (S.prefetch(), "double buffering"),
        (S.non_temporal(), "stores by DMA"),
        (S.vectorize("r", 16), "capacity of a whole tile, from 256 to 8192"),
        (S.vectorize("i", 256).vectorize("r", 512), "has its capacity already"),
        (S.vectorize("r").vectorize("r"), "has had that step already"),
        (S.vectorize("r1", 512), "innermost loop, which is r$"),
        (S.vectorize("r").reorder("r", "r1"), "innermost loop, which is r1"),
        (S.vectorize("i1").vectorize("i"), "one kept loop and one reduced one"),
        (S.vectorize("i").vectorize("r").vectorize("i1"), "at most two loops"),
        (S.vectorize("n"), "no rolled loop n"),
        (S.reorder("r", "i"), "only loops of one role"),
        (S.parallel("r", tasks=4), "the launch chooses the tasks"),
        (S.parallel("r").parallel("r"), "has had that step already"),
        (S.parallel("r").vectorize("r_chunk"), "a task of its own"),
        (S.vectorize("r").parallel("r1").parallel("r"), "a tile spans r"),
        (S.parallel("r").cache(), "cut into chunks"),
        (S.cache(), "no stage or row reads"),
        (S.cache(nbytes=4096), "fixed share"),
        (S.cache(of="nested"), "no nested reduction"),
        (S.one_pass(), "no stages that can merge"),
    ],
)
def test_an_illegal_step_raises_with_its_reason(schedule, reason):
    with pytest.raises(ScheduleError, match=f"is illegal in kernel 0 .*{reason}"):
        run(lambda x: x.sum((2, 3)), schedule, cropped(3, 9, 5, 70))


def test_a_nested_reduction_has_no_tiles_and_no_tasks():
    for schedule, reason in (S.vectorize("n"), "one step at a time"), (S.parallel("n"), "within"):
        with pytest.raises(ScheduleError, match=reason):
            run(lambda x: x.sum(2).max(1), schedule, sample(21, 37, 4))


def test_only_ascend_caches_operands():
    with pytest.raises(ScheduleError, match="a CPU leaves operands"):
        foldry.compile(foldry.trace(np.sum, sample(9)), "cpu", S.cache(of="broadcasts"))
    with pytest.raises(ScheduleError, match="not 'weights'"):
        S.cache(of="weights")
    with pytest.raises(ScheduleError, match="only broadcasts"):
        S.cache(blocked=True)


@pytest.mark.parametrize(
    ("fn", "x", "schedule", "why"),
    [
        (np.argmax, sample(999), S.vectorize("r", 8192), "a tile of 8192 became .* overflows"),
        (np.argmax, sample(999), AscendSchedule(), "a tile of 8192 became .* overflows"),
        (np.max, sample(99, dtype="f2"), S.vectorize("r", 256), "became one of 512, .* block"),
        (matrix.softmax, sample(1, 40_000), S.cache(), r"cache\(\) became nothing, .* do not fit"),
        (
            matrix.softmax,
            sample(1, 40_000),
            AscendSchedule(rows="resident"),
            "became rows='merged', since the rows do not fit",
        ),
        (np.sum, sample(9), AscendSchedule(spread=True), "spread=True became spread=False"),
        (np.sum, sample(9, dtype="f8"), S.vectorize("r"), "became the CPU's default, .* float64"),
    ],
)
def test_explain_says_why_a_schedule_changed(fn, x, schedule, why):
    assert re.search(why, run(fn, schedule, x)[0].explain())


def test_one_schedule_has_a_variant_for_what_each_size_decides(tmp_path):
    graph = foldry.trace(matrix.softmax, foldry.Spec(("rows", "columns"), "float32"))
    module = foldry.compile(graph, "ascend", S.cache())
    module.save(tmp_path / "m.foldry")
    windows = np.lib.stride_tricks.sliding_window_view(sample(90), 40)
    for x in sample(3, 70), sample(2, 30_000), sample(2, 40_000), windows, sample(3, 70)[::-1]:
        for each in module, foldry.load(tmp_path / "m.foldry"):
            assert_within_bounds(foldry.trace(matrix.softmax, x), (x,), each(x), str(x.shape))


def check_random_steps(fn, inputs, choose):
    """`kernel.steps` must also give the same loops again."""
    schedules = random_steps.schedules_for(foldry.trace(fn, *inputs), inputs, "ascend", choose)
    kernels = run(fn, schedules, *inputs)[0].kernels
    again = run(fn, [kernel.steps for kernel in kernels], *inputs)[0].kernels
    assert [each.loops for each in again] == [each.loops for each in kernels]


@pytest.mark.parametrize(
    "case",
    [x for x in matrix.CASES if x.name.startswith(("layout", "nested", "gather"))],
    ids=lambda case: case.name,
)
def test_random_steps_are_right(case):
    check_random_steps(case.fn, case.make(np.random.default_rng(0)), random.Random(case.name))


@pytest.mark.parametrize("seed", range(12))
def test_random_steps_are_right_for_many_loops(seed):
    choose = random.Random(seed)
    shape = choose.sample([2, 3, 7, 9, 41], 5)
    x, w = cropped(*shape), cropped(*(choose.choice([1, n]) for n in shape))
    axes = tuple(choose.sample(range(5), choose.choice([1, 2, 3])))
    fn = [
        lambda x, w: (x * w).sum(axes),
        lambda x, w: (x + w).argmax(),
        lambda x, w: matrix.softmax(x + w, axes) * w,
        lambda x, w: x - w,
        lambda x, w: abs(x - w).sum(axes, keepdims=True).min((0, 1)),
        lambda x, w: (x - w).var(axes),
    ][seed % 6]
    check_random_steps(fn, (x, w), choose)


def test_a_tuning_record_of_format_1_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "folder", lambda: tmp_path)
    x = sample(64, 3000)
    (kernel,) = run(lambda x: x.sum(1), None, x)[0].kernels
    recorded = AscendSchedule("kept", 512, split=True)
    record = {"version": 1, "schedule": dataclasses.asdict(recorded)}
    kernel.record_key(kernel.geometry).path.write_text(json.dumps(record))
    assert run(lambda x: x.sum(1), None, x)[0].kernels[0].schedule == recorded


def test_what_the_tuner_finds_is_recorded_as_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "folder", lambda: tmp_path)
    x = sample(1, 20_000)  # It is too small for the rule to weigh a split.
    graph = foldry.trace(lambda x: x.sum(1), x)
    foldry.tune(graph, x, target="ascend", seconds=60)
    (path,) = records.paths()
    assert {"step": "parallel", "loop": "r"} in json.loads(path.read_text())["steps"]
    assert "r_chunk" in run(lambda x: x.sum(1), None, x)[0].kernels[0].loops
