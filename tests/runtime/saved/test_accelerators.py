"""Saving and tuning through the same protocols, on the targets that are not the host."""

import numpy as np
import pytest
from released import FIXTURES

import foldry
from foldry import Spec, trace
from foldry.runtime.saved import samples
from foldry.runtime.saved.saving import load
from foldry.schedules import records
from foldry.tuning.tuner import tune

pytestmark = pytest.mark.usefixtures("record_folder")

ROWS = trace(lambda x: (x * x).sum(1), Spec(("rows", "columns")))


def test_a_saved_ascend_module_takes_any_size_and_layout(tmp_path):
    foldry.compile(ROWS, "ascend").save(tmp_path / "m.foldry")
    module, rng = load(tmp_path / "m.foldry"), np.random.default_rng(0)
    assert module.target == "ascend:910B1"
    for shape in [(1, 1), (5, 0), (0, 5), (3, 17), (70, 2), (50, 300), (1, 70_000)]:
        x = rng.integers(-9, 9, shape).astype(np.float32)
        for view in (x, np.asfortranarray(x), x[::-1, ::2]):
            np.testing.assert_array_equal(module(view), (view * view).sum(1), strict=True)


def test_an_ascend_file_of_format_1_still_runs():
    """It holds `softmax(x, 1), x.sum(0)` for float32[rows, 37]. Never write it again.

    Its tile programs are those of the first release, and today's tiling must still launch them.
    """
    module = load(FIXTURES / "format_1_ascend.foldry")
    for rows in (0, 1, 70, 9000):
        x = np.random.default_rng(rows).integers(-9, 9, (rows, 37)).astype(np.float32)
        for view in (x, np.asfortranarray(x), x[:90][::-2]):
            shares, totals = module(view)
            powers = np.exp(view.astype(np.float64))
            np.testing.assert_allclose(shares, powers / powers.sum(1, keepdims=True), rtol=3e-6)
            np.testing.assert_array_equal(totals, view.sum(0), strict=True)


def test_ascend_is_tuned_by_its_estimate():
    x = np.random.default_rng(0).integers(-9, 9, (48, 512)).astype(np.float32)
    module = tune(ROWS, x, target="ascend", seconds=1)
    np.testing.assert_array_equal(module(x), (x * x).sum(1))
    default, *others = module.tuning.trials
    assert default.outcome == "default"
    assert not [trial for trial in others if trial.outcome in ("wrong result", "failed")]
    kept = [trial for trial in others if trial.outcome == "kept"]
    assert len(records.paths()) == len(kept)
    assert module.kernels[0].schedule == (kept or [default])[0].schedule


def test_a_cuda_module_is_saved_and_loaded_without_a_gpu(tmp_path):
    pytest.importorskip("cuda.bindings")
    compiled = foldry.compile(trace(lambda x: x.sum(1), Spec(("rows", 1024))), "cuda:sm_90")
    compiled.save(tmp_path / "m.foldry")
    module = load(tmp_path / "m.foldry")
    assert module.device == compiled.device
    (aligned,) = samples.dense_inputs(module.program, {"rows": 1024})
    shifted = aligned._replace(alignment=4)
    ((usual, odd),) = samples.geometries(module.program, [[aligned], [shifted]])
    assert module.kernels[0].select(usual)[0].code == compiled.kernels[0].select(usual)[0].code
    assert module.kernels[0].select(odd)[0].code != module.kernels[0].select(usual)[0].code
