"""A launch through the real cuda-bindings, which find a stand-in for the driver's library."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import foldry
from foldry.runtime.plan import make_plan
from foldry.runtime.saved import samples

pytest.importorskip("cuda.bindings", reason="needs the cuda extra")
pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="the stand-in needs gcc")

ADDRESS, STREAM = 0x7E12_3456_0000, 0x7D00_0000_0010  # neither fits in 32 bits
PROGRAM = f"""
import os, sys
from types import SimpleNamespace as Record
import numpy as np
import foldry

class Array:
    def __init__(self, shape, dtype, data, strides):
        self.shape, self.dtype, self.data, self.strides = shape, np.dtype(dtype), data, strides
        self.device = Record(id=0)

sys.modules["cupy"] = Record(ndarray=Array, cuda=Record(
    alloc=lambda nbytes: Record(ptr=256),
    runtime=Record(getDevice=lambda: 0),
    get_current_stream=lambda ordinal: Record(ptr={STREAM}),
))
module, x = foldry.load(sys.argv[1]), Array((2**24,), "float32", Record(ptr={ADDRESS}), (4,))
for os.environ["LAUNCH_STATUS"] in ["0", "701", "12345", "0"]:
    try:
        module(x)
    except RuntimeError as error:
        print(error, flush=True)
"""


def test_launches_reach_the_driver_whole_and_stop_at_an_error(tmp_path):
    source = Path(__file__).with_name("driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", tmp_path / "libcuda.so.1"], check=True)
    module = foldry.compile(foldry.trace(lambda x: x.sum(), foldry.Spec((2**24,))), "cuda:sm_90")
    module.save(tmp_path / "sum.foldry")
    inputs = samples.dense_inputs(module.program, {})
    (launch,) = make_plan(module.program, module.kernels, inputs).launches
    places = {0: ADDRESS, 1: 256, 2: 256, -1: 0}
    first, second = (
        f"{blocks} 1 1 {threads} 1 1 0 {STREAM} {word.value + places[word.argument]}"
        for each, blocks, threads in zip(
            launch.binary.passes, launch.tasks, launch.weights, strict=True
        )
        for word in [launch.words[each.words[0]]]
    )

    command = [sys.executable, "-c", PROGRAM, tmp_path / "sum.foldry"]
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.stdout.splitlines() == [
        *(first, second),
        *(first, "cuLaunchKernel failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"),
        *(first, "cuLaunchKernel failed with error 12345"),
        *(first, second),
    ], done.stderr
