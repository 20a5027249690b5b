"""Real kernels, with made-up timings in which one unroll factor is the fastest."""

import io
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from released import FIXTURES

import foldry
from foldry import CpuSchedule, Schedule, Spec, trace, tune
from foldry.runtime.cpu.device import Host
from foldry.runtime.saved.saving import load
from foldry.schedules import records
from foldry.targets.cpu.target import CpuTarget
from foldry.targets.names import resolve
from foldry.tuning.checking import agree

pytestmark = pytest.mark.usefixtures("record_folder")

X = np.random.default_rng(0).standard_normal((64, 1000), np.float32)
FIXTURE = FIXTURES / "record_1.json"


def row_means(x):
    return np.mean(x, axis=1)


GRAPH = trace(row_means, X)
ROLLED = Schedule().vectorize("r", 8).parallel("i")


def unroll_of(schedule):
    return next((step.factor for step in schedule.steps if step.method == "unroll"), 1)


@pytest.fixture
def fastest(monkeypatch):
    # The rule's unroll depends on the host's vectors, and must differ from both neighbours.
    monkeypatch.setattr(CpuTarget, "default", lambda *_: CpuSchedule(unroll=4))

    def choose(unroll):
        def timer(self, program, plan, examples):
            return lambda: sum(
                1e-3 if unroll_of(x.schedule) == unroll else 1.2e-3 for x in plan.launches
            )

        def neighbours(self, kernel, geometry, schedule):
            return [ROLLED, ROLLED.unroll("r", 2)]

        monkeypatch.setattr(CpuTarget, "timer", timer)
        monkeypatch.setattr(CpuTarget, "neighbours", neighbours)

    choose(1)
    return choose


def unroll_for(x):
    return unroll_of(foldry.compile(trace(row_means, x)).kernels[0].steps)


def test_every_real_neighbour_gives_the_right_result():
    def softmax(x):
        weights = np.exp(x - x.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    graph, expected = trace(softmax, X), softmax(X.astype(np.float64))
    (kernel,) = foldry.compile(graph).kernels
    target, loops = resolve("cpu"), (kernel.kernel, kernel.geometry)
    steps = {target.tunable(*loops, each) for each in target.neighbours(*loops, kernel.schedule)}
    assert any(".unroll('i', 4)" in str(each) for each in steps)  # No preset has this step.
    assert len(steps) >= 8
    for step in steps:
        np.testing.assert_allclose(foldry.compile(graph, schedule=step)(X), expected, rtol=5e-6)


def test_later_calls_use_the_record(fastest, monkeypatch, capsys):
    monkeypatch.setenv("FOLDRY_DEBUG", "1")
    jitted = foldry.jit(row_means)

    def schedules():
        capsys.readouterr()
        jitted(X), foldry.mean(X, axis=1), foldry.compile(GRAPH)(X)
        return [line.endswith(str(ROLLED)) for line in capsys.readouterr().err.splitlines()]

    assert schedules() == schedules() == [False] * 3
    module = tune(GRAPH, X, seconds=60)
    assert schedules() == [True] * 3
    assert unroll_of(module.kernels[0].schedule) == 1
    assert module.tuning.speedup == pytest.approx(1.2)
    np.testing.assert_allclose(module(X), row_means(X), atol=1e-6)


def test_a_jit_function_is_tuned_as_it_is_called(fastest):
    jitted = foldry.jit(row_means)
    assert str(ROLLED) not in jitted.explain(X)
    tuned = tune(jitted, X, seconds=60)
    assert str(ROLLED) in jitted.explain(X) and tuned.tuning.speedup == pytest.approx(1.2)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(tuned))(X), row_means(X), atol=1e-6)


def test_each_graph_of_a_function_with_breaks_is_tuned(fastest):
    calls = []

    @foldry.jit
    def spread(x):
        calls.append(np.sort(np.exp(x * 2).sum(1)))
        return np.sort(np.tanh(x + 1).max(1))

    large = np.tile(X, (8, 1))
    report = tune(spread, large, seconds=60).tuning
    assert len(calls) == 1 and report.speedup == pytest.approx(1.2)
    assert [trial.kernel for trial in report.trials if trial.outcome == "kept"] == [0, 1]
    assert spread.explain(large).count(str(ROLLED)) == 2


def test_a_function_with_nothing_to_tune_says_so():
    with pytest.raises(ValueError, match="ran no kernel"):
        tune(foldry.jit(np.sort), X)
    with pytest.raises(ValueError, match="pinned schedule"):
        tune(foldry.jit(row_means, schedule=ROLLED), X)


def test_a_record_is_for_one_bucket_and_machine(fastest, monkeypatch):
    tune(GRAPH, X, seconds=60)
    assert unroll_for(X[:60, :900]) == 1
    assert unroll_for(X[:, :200]) != 1
    assert unroll_of(foldry.compile(GRAPH, schedule=CpuSchedule(unroll=2)).kernels[0].steps) == 2
    monkeypatch.setattr(CpuTarget, "machine", lambda self: "another")
    assert unroll_for(X) != 1


def test_a_new_process_uses_the_record(fastest, python_without):
    tune(GRAPH, X, seconds=60)
    program = (
        "import foldry as f, numpy as np; g = f.trace(lambda x: x.mean(1), f.Spec((64, 1000)))"
    )
    assert (
        python_without("-c", f"{program}; print(f.compile(g).kernels[0].schedule)") == f"{ROLLED}\n"
    )


def test_a_saved_module_keeps_the_tuned_schedule(fastest, tmp_path):
    tune(trace(row_means, Spec(("rows", 1000))), X, seconds=60).save(tmp_path / "m.foldry")
    module = load(tmp_path / "m.foldry")
    module(X)
    assert module.kernels[0].schedule == str(ROLLED)


def test_a_record_that_no_longer_wins_is_removed(fastest):
    default = unroll_for(X)
    tune(GRAPH, X, seconds=60)
    fastest(default)
    assert "no trial was reliably faster" in tune(GRAPH, X, seconds=60).tuning.table()
    assert records.paths() == []


def test_each_kernel_is_tuned_and_equal_ones_only_once(fastest):
    def f(a, b):
        return a.sum(1), b.sum(1), a[:40].max(1)

    module = tune(trace(f, X, X), X, X, seconds=60)
    assert [unroll_of(kernel.schedule) for kernel in module.kernels] == [1, 1, 1]
    assert len({trial.kernel for trial in module.tuning.trials}) == len(records.paths()) == 2


def test_a_fast_but_wrong_candidate_is_dropped(fastest, monkeypatch):
    launcher = Host.launcher

    def faulty(self, program, plan, examples):
        launch = launcher(self, program, plan, examples)
        return (lambda x: launch(x) + 0.01) if unroll_of(plan.launches[0].schedule) == 1 else launch

    monkeypatch.setattr(Host, "launcher", faulty)
    trials = tune(GRAPH, X, seconds=60).tuning.trials
    assert [t.outcome for t in trials if unroll_of(t.schedule) == 1] == ["wrong result"]
    assert records.paths() == []


def test_ctrl_c_keeps_what_was_found(fastest, monkeypatch):
    timer = CpuTarget.timer

    def interrupted(self, program, plan, examples):
        if unroll_of(plan.launches[0].schedule) == 2:
            raise KeyboardInterrupt
        return timer(self, program, plan, examples)

    monkeypatch.setattr(CpuTarget, "timer", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tune(GRAPH, X, seconds=60)
    assert unroll_for(X) == 1


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_only_on_a_terminal(fastest, monkeypatch, terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(sys, "stderr", stream := Stream())
    tune(GRAPH, X, seconds=60)
    assert ("3 trials" in stream.getvalue()) if terminal else not stream.getvalue()


def test_the_table_and_the_plot_show_the_trials(fastest):
    pytest.importorskip("matplotlib")
    report = tune(GRAPH, X, seconds=60).tuning
    speed = (X.nbytes + 64 * 4) / 1e-3 / 1e9
    assert f"1 0 1000.0 {speed:.1f} kept -unroll('r', 4)" in " ".join(report.table().split())
    lines = {line.get_label().split(",")[0]: line for line in report.plot().axes[0].lines}
    assert lines["kept"].get_xydata().tolist() == [[1, pytest.approx(speed)]]
    assert set(lines) == {"default", "timed", "kept", "memory limit"}


def test_bad_arguments_and_empty_work():
    for seconds in (-1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="seconds must be"):
            tune(GRAPH, X, seconds=seconds)
    with pytest.raises(TypeError, match=r"a graph from foldry\.trace"):
        tune(row_means, X)
    with pytest.raises(ValueError, match="must have shape"):
        tune(GRAPH, X[1:])
    assert tune(trace(row_means, Spec(("n", 1000))), X[:0]).tuning.trials == []


def test_it_takes_any_call_that_the_module_would(fastest):
    def weighted(*, x, w, scale):
        return (x * w).sum(1) * scale

    graph = trace(weighted, x=X, w=X[0], scale=1.0)
    module = tune(graph, scale=2, w=X[0], x=X, out=np.empty(64, "f"), seconds=0)
    assert module.tuning.trials[0].outcome == "default"
    with pytest.raises(ValueError, match="x must have shape"):
        tune(graph, scale=2, x=X[0], w=X, seconds=0)


def test_concurrent_writers_lose_nothing():
    def write_and_read(number):
        key = records.Key("cpu", "machine", f"kernel {number % 5}", "bucket")
        records.write(key, Schedule().unroll("r", number + 1), {})
        return (unroll_of(records.read(key.path, CpuSchedule)) - 1) % 5

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(write_and_read, range(100))) == [n % 5 for n in range(100)]
    assert len(list(records.folder().iterdir())) == 5


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        '{"version": 3, "schedule": {}}',
        '{"version": 2, "steps": [{"step": "tile"}]}',
        '{"version": 2, "steps": [{"step": "unroll", "loop": "r", "factor": 2.5}]}',
        '{"version": 2, "steps": [{"step": "unroll", "loop": {}}]}',
        '{"version": 2, "steps": [{"step": "unroll", "colour": 1}]}',
        '{"version": 1, "schedule": {"lanes": 3}}',
        '{"version": 1, "schedule": {"strip": 2.5}}',
        '{"version": 1, "schedule": {"prefetch": {}}}',
        '{"version": 1, "schedule": {"colour": 1}}',
    ],
)
def test_an_unusable_record_is_named_and_ignored(fastest, text):
    default = unroll_for(X)
    tune(GRAPH, X, seconds=60)
    (path,) = records.paths()
    path.write_text(text)
    with pytest.warns(UserWarning, match=path.name):
        assert unroll_for(X) == default


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_record_of_format_1_still_opens(encoding):
    """Under the name that it was written with. Never write the fixture again."""
    record = json.loads(FIXTURE.read_bytes())
    records.folder().mkdir(parents=True)
    path = records.folder() / "76aaae4501d2d915ac47d7b672b1df92.json"
    path.write_text(FIXTURE.read_text(), encoding, newline="\r\n")
    key = records.Key(*(record[field] for field in ("target", "machine", "kernel", "bucket")))
    expected = CpuSchedule("kept", 8, 2, 1, ("reduced",), 0, 1, "recomputed")
    assert records.find(key, CpuSchedule) == expected


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.complex128])
def test_results_agree_up_to_rounding(dtype):
    expected = np.array([1, np.inf, np.nan, 0], dtype)
    assert agree(
        np.array([1 + float(ml_dtypes.finfo(dtype).eps), np.inf, np.nan, 0], dtype), expected
    )
    for wrong in ([1.1, np.inf, np.nan, 0], [1, 9, np.nan, 0], [1, np.inf, 0, 0]):
        assert not agree(np.array(wrong, dtype), expected)
    assert not agree(np.array([2**60]), np.array([2**60 + 1]))
