"""The emitted CUDA source: right on the emulator, and compiled by NVRTC without spills."""

import re
import shutil

import numpy as np
import pytest
from cuda_emulator import EmulatorFault, Job, compile_for_host
from cuda_matrix import runs
from matrix import CASES, check

import foldry
from foldry import CudaSchedule
from foldry.targets.cuda import nvrtc

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
RUNS = {name: (case, schedule) for name, case, schedule in runs(every=13, programs=12, steps=24)}


@pytest.fixture(scope="module")
def jobs():
    planned = {}
    for name, (case, schedule) in RUNS.items():
        inputs = case.make(np.random.default_rng(0))
        planned[name] = inputs, Job(foldry.trace(case.fn, *inputs), inputs, schedule)
    return planned


@pytest.fixture(scope="module")
def library(jobs, tmp_path_factory):
    sources = [source for _, job in jobs.values() for source in job.sources]
    return compile_for_host(sources, tmp_path_factory.mktemp("emulator"))


@pytest.mark.parametrize("name", RUNS)
def test_conforms_in_both_thread_orders(name, jobs, library):
    inputs, job = jobs[name]
    forwards, backwards = job.run(library), job.run(library, backwards=True)
    check(RUNS[name][0], inputs, forwards)
    as_list = lambda results: results if isinstance(results, list) else [results]  # noqa: E731
    assert [x.tobytes() for x in as_list(forwards)] == [x.tobytes() for x in as_list(backwards)]


@pytest.mark.parametrize("name", [case.name for case in CASES])
def test_nvrtc_compiles_without_spills(name, jobs):
    pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cuda extra")
    for source in jobs[name][1].sources:
        spills = re.findall(r"(\d+) bytes spill", nvrtc.compile(source, "sm_90").log)
        assert spills and set(spills) == {"0"}


def _planted(tmp_path, old, new, count=-1):
    """The outcomes, in both orders, of a row sum whose source has been damaged."""
    x = np.random.default_rng(0).integers(0, 9, (3, 2048)).astype("float32")
    job = Job(foldry.trace(lambda x: x.sum(1), x), [x], CudaSchedule(threads=128, team=128))
    (source,) = job.sources
    assert re.search(old, source)
    library = compile_for_host([re.sub(old, new, source, count=max(count, 0))], tmp_path)
    return [np.array_equal(job.run(library, backwards), x.sum(1)) for backwards in (False, True)]


def test_emulator_passes_an_undamaged_kernel(tmp_path):
    assert all(_planted(tmp_path, "__syncthreads", "__syncthreads"))


def test_emulator_notices_a_missing_barrier(tmp_path):
    assert not all(_planted(tmp_path, r"__syncthreads\(\);", ""))


def test_emulator_notices_an_uninitialised_accumulator(tmp_path):
    assert not any(_planted(tmp_path, r"local\w*\[0\] = 0x0p.*;", "", count=1))


def test_emulator_notices_an_unwritten_result(tmp_path):
    assert not any(_planted(tmp_path, r"__stwb\(", "if (blockIdx.x) __stwb("))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (r"__syncthreads\(\);", "if (threadIdx.x < 64) __syncthreads();", "divergent"),
        (r"\(at0 \+", "(at0 + 4 +", "misaligned"),
        (r"\(at0 \+", "(at0 + 16 +", "out of bounds"),
    ],
)
def test_emulator_stops_at_a_fault(tmp_path, old, new, fault):
    with pytest.raises(EmulatorFault, match=fault):
        _planted(tmp_path, old, new)


def test_short_rows_are_stored_through_shared_memory(tmp_path):
    x = np.random.default_rng(0).integers(0, 9, (200, 10)).astype("float32")
    graph = foldry.trace(lambda x: x - x.max(1, keepdims=True), x)
    job = Job(graph, [x], CudaSchedule("kept", lanes=2, threads=64, flatten=("reduced",)))
    assert "__syncwarp" in job.sources[0]
    library = compile_for_host(job.sources, tmp_path)
    for backwards in (False, True):
        assert np.array_equal(job.run(library, backwards), x - x.max(1, keepdims=True))


def test_a_named_size_that_turns_out_to_be_zero(tmp_path):
    graph = foldry.trace(lambda x: x.sum(0) + 1, foldry.Spec(("rows", 5)))
    job = Job(graph, [np.zeros((0, 5), "float32")])
    assert job.run(compile_for_host(job.sources, tmp_path)).tolist() == [1] * 5
