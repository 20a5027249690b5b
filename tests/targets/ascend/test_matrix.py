"""The conformance matrix, judged by the oracle and by Huawei's tools."""

import dataclasses
import functools

import ascend_vendor as vendor
import matrix
import numpy as np
import pytest
from oracle import assert_within_bounds

import foldry
from foldry import pipeline
from foldry.runtime.ascend import counting
from foldry.runtime.ascend.products import PRODUCTS
from foldry.schedules.ascend.preset import AscendSchedule
from foldry.targets.ascend.target import named

CASES = {case.name: case for case in matrix.CASES}

# Every pattern, with tails, and every instruction. The drift cases are left out: the rewrite adds
# a vreduce's elements one by one, where the device's library adds them as a tree.
REWRITTEN = [
    "pattern-R-long",
    "pattern-KR-tail",
    "pattern-KR-rows-of-17",
    "pattern-RK-tail",
    "pattern-RK-narrow-columns",
    "pattern-KRK",
    "pattern-RKR",
    "pattern-KRKR",
    "pattern-map",
    "reducer-var-long",
    "reducer-argmin-ties",
    "reducer-masked-mean",
    "reducer-all-any",
    "reducer-norm-2",
    "type-uint16",
    "type-int32",
    "type-float16-softmax",
    "type-bfloat16-rms-norm",
    "layout-reversed",
    "layout-strided",
    "special-max-min",
    "special-arg",
    "special-logsumexp",
    "stages-softmax-columns",
    "stages-softmax-one-row",
    "stages-layer-norm",
    "nested-k-means",
    "gather-cross-entropy",
    "function-exp-log",
    "function-tanh-sin-pow",
    "function-integer-division",
]


@functools.cache
def simulated(name):
    case = CASES[name]
    inputs = case.make(np.random.default_rng(0))
    module = foldry.compile(foldry.trace(case.fn, *inputs), target="ascend")
    return module, inputs, module(*inputs)


@pytest.mark.parametrize("name", CASES)
def test_the_simulator_keeps_the_accuracy_contract(name):
    _, inputs, results = simulated(name)
    matrix.check(CASES[name], inputs, results)


@vendor.required
@pytest.mark.parametrize("name", CASES)
def test_the_vendor_accepts_every_kernel(name):
    module = simulated(name)[0]
    source = "\n".join({kernel.source for kernel in module.kernels})
    lowered = vendor.for_device(source, module.device.product)
    assert lowered.count("hacc.entry") == source.count("hacc.entry")
    assert not vendor.unlinked(lowered)


@vendor.required
@pytest.mark.parametrize("name", REWRITTEN)
def test_the_vendors_cpu_rewrite_agrees(name, monkeypatch):
    module, inputs, ours = simulated(name)
    assert "CPU" not in module.explain()
    vendor.use_cpu_rewrite(monkeypatch)
    theirs = module(*inputs)
    matrix.check(CASES[name], inputs, theirs)
    for a, b in zip(*(r if isinstance(r, tuple) else (r,) for r in (ours, theirs)), strict=True):
        if a.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:  # sums are grouped differently, which can also move a 16-bit result by one place
            a, b, tolerance = a.astype("f8"), b.astype("f8"), 1e-5 if a.itemsize == 4 else 2**-7
            scale = np.abs(a[np.isfinite(a)]).mean() if np.isfinite(a).any() else 0
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=1e-5 * scale)


@vendor.required
@pytest.mark.parametrize(
    ("fn", "shapes", "options"),
    [
        pytest.param(np.matmul, [(9, 70), (70, 37)], {"vector": "kept"}, id="product"),
        pytest.param(np.add, [(5, 700), (700,)], {"vector": "kept", "tile": 256}, id="bias"),
        pytest.param(
            lambda x, m: matrix.softmax(x + m),
            [(5, 19, 45), (19, 45)],
            {"rows": "resident"},
            id="mask",
        ),
        pytest.param(
            lambda x, w: (x * w).sum((0, 2)),
            [(3, 5, 300), (5, 300)],
            {"split": True, "spread": True},
            id="spread",
        ),
    ],
)
def test_the_vendor_agrees_on_the_schedules_of_large_inputs(fn, shapes, options, monkeypatch):
    rng = np.random.default_rng(0)
    inputs = [matrix.sample(rng, shape) for shape in shapes]
    graph, schedule = foldry.trace(fn, *inputs), AscendSchedule(broadcasts="blocked", **options)
    two_cores = dataclasses.replace(named("ascend"), product=PRODUCTS[0]._replace(cores=2))
    module = pipeline.lazy_module(graph, two_cores, schedule)
    with counting() as launches:
        ours = module(*inputs)
    assert launches[0].program.work.blocked
    assert not vendor.unlinked(vendor.for_device(module.kernels[0].source, PRODUCTS[0]))
    vendor.use_cpu_rewrite(monkeypatch)
    for results in (ours, module(*inputs)):
        assert_within_bounds(graph, inputs, results, "result")


@vendor.required
@pytest.mark.parametrize("product", PRODUCTS, ids=lambda product: product.name)
def test_the_capability_table_is_the_vendors(product):
    graph = foldry.trace(lambda x: x.sum(1), foldry.Spec(("rows", 768), "float32"))
    source = foldry.compile(graph, target=f"ascend:{product.name}").kernels[0].source
    lowered = vendor.for_device(source, product)
    assert f'"VECTOR_CORE_COUNT", {product.cores} :' in lowered
    assert f'"UB_SIZE", {product.buffer_bytes * 8} :' in lowered


@vendor.required
def test_the_vendor_rejects_an_overflow():
    module = simulated("pattern-KR-tail")[0]
    kernel = module.kernels[0]
    swollen = kernel.source.replace(f"<{kernel.schedule.tile}x", "<65536x")
    with pytest.raises(vendor.Rejected, match="ub overflow"):
        vendor.for_device(swollen, module.device.product)
