"""The target as a user meets it."""

import json
import re
import subprocess
import sys

import matrix
import numpy as np
import pytest

import foldry
from foldry.core import dtypes
from foldry.frontend import aclnn
from foldry.runtime.ascend import counting
from foldry.targets.ascend import export


def compiled(fn, *examples, target="ascend"):
    return foldry.compile(foldry.trace(fn, *examples), target=target)


@pytest.mark.parametrize(
    ("name", "product"), [("ascend", "910B1"), ("ascend:A3", "910_9391"), ("ascend:910B4", "910B4")]
)
def test_products_by_name(name, product):
    assert compiled(np.sum, np.ones(3, "f4"), target=name).target == f"ascend:{product}"


def test_an_unknown_product_is_refused():
    with pytest.raises(ValueError, match=r"'ascend:310P'.*A2, 910B1"):
        compiled(np.sum, np.ones(3, "f4"), target="ascend:310P")


@pytest.mark.parametrize("dtype", ["float64", "complex64", "int8", "uint8"])
def test_only_the_kernels_of_lacking_types_go_to_the_cpu(dtype):
    x, y = np.ones((5, 40), dtype), np.ones((9, 70), "f4")
    module = compiled(lambda x, y: (x.sum(1), y.sum(1)), x, y)
    with counting() as launches:
        a, b = module(x, y)
    assert (a.tolist(), b.tolist(), len(launches)) == ([40] * 5, [70] * 9, 1)
    reasons = re.findall(r"runs on the CPU target, since .* no (\w+)", module.explain())
    assert reasons == [dtype.replace("complex64", "complex")]


def test_scalar_arguments_of_any_type_stay_on_the_vector_cores():
    def fn(x, scale, shift):
        return np.where(shift > 0, x * scale, 0).var(1, ddof=1)

    x = matrix.sample(np.random.default_rng(0), (9, 70))
    module = compiled(fn, x, 2.0, np.float64(3))
    assert "CPU" not in module.explain()
    for scalars in [(0.5, np.float64(7)), (3.0, np.float64(-1))]:
        np.testing.assert_allclose(module(x, *scalars), fn(x, *scalars), rtol=1e-6)


@pytest.mark.parametrize("dtype", dtypes.SUPPORTED, ids=str)
@pytest.mark.parametrize(
    ("shape", "dims"), [((), [0]), ((4, 0), [1]), ((2, 3, 2, 2, 1, 2, 3, 4), [1, -1, 3])]
)
def test_aclnn_reduce_sum(dtype, shape, dims):
    if dtype.kind == "c" and 0 in shape:
        with pytest.raises(ValueError, match=r"empty|complex"):
            compiled(lambda x: aclnn.reduce_sum(x, dims, True, dtype), np.ones(shape, dtype))
        return
    x = np.random.default_rng(0).integers(0, 3, (*shape, 2)).astype(dtype)[..., 0]
    result = compiled(lambda x: aclnn.reduce_sum(x, dims, True, dtype), x)(x)
    exact = x.astype("c16").real.sum(tuple(dims) if shape else None, keepdims=True)
    np.testing.assert_array_equal(result, np.asarray(exact).astype(dtype), strict=True)


def test_an_index_out_of_bounds_raises():
    z, y = np.ones((4, 50), "f4"), np.array([0, 1, 50, 2])
    with pytest.raises(IndexError):
        compiled(matrix.cross_entropy, z, y)(z, y)


def test_the_launch_data_matches_the_functions(tmp_path):
    x = np.ones((2, 100_000), "f4")
    module = compiled(lambda x, scale: (x * scale).sum(1), x, 2.0)
    described = json.loads(export.write(module, tmp_path / "build", x, 0.5).read_text())
    assert described["target"] == "Ascend910B1"
    assert [launch["blocks"] for launch in described["launches"]] == [48, 1]
    for launch in described["launches"]:
        text = (tmp_path / "build" / f"{launch['function']}.mlir").read_text()
        assert text in module.kernels[0].source
        declared = re.findall(r"%(\w+):", re.search(r"func\.func.*", text)[0])
        assert declared == [argument["name"] for argument in launch["arguments"]]
    assert described["launches"][0]["arguments"][-1]["bytes"] == np.float32(0.5).tobytes().hex()
    with pytest.raises(TypeError, match="compiled for Ascend"):
        export.write(compiled(np.sum, x, target="cpu"), tmp_path, x)


def test_a_saved_module_runs_without_the_compiler(tmp_path):
    def fn(x):
        return matrix.softmax(x), x.astype("f8").sum(0)

    compiled(fn, foldry.Spec(("rows", "columns"), "float32")).save(tmp_path / "m.foldry")
    script = """
import sys, numpy as np
from foldry import load
module = load(sys.argv[1])
for x in np.ones((9, 40), "f4"), np.ones((40, 18), "f4").T[::-2], np.ones((1, 30_000), "f4"):
    soft, sums = module(x)
    assert np.allclose(soft, 1 / x.shape[1]) and (sums == len(x)).all()
assert not {"tvm", "foldry.targets.ascend", "foldry.schedules.ascend"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.foldry"], check=True, timeout=60)


def test_tuning_ranks_by_the_estimate():
    x = np.ones((64, 3000), "f4")
    graph = foldry.trace(lambda x: x.sum(1) + 0.25, x)
    work = []
    for module in foldry.compile(graph, "ascend"), foldry.tune(graph, x, target="ascend"):
        with counting() as launches:
            assert (module(x) == 3000.25).all()
        work.append(sum(max(launch.work) for launch in launches))
    assert work[1] <= work[0]
