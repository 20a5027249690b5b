"""Compiling for a GPU where there may be none."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import foldry
from foldry.runtime.cuda import driver as cuda_driver

pytest.importorskip("cuda.bindings.nvrtc", reason="needs the cuda extra")


def standardise(x):
    return (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)


@pytest.fixture(scope="module")
def graph():
    return foldry.trace(standardise, foldry.Spec(("rows", 768), "float16"))


@pytest.mark.parametrize("target", ["cuda", "cuda:sm_80", "cuda:sm_120"])
def test_one_kernel_with_wide_loads(graph, target):
    environment = dict(os.environ)
    (kernel,) = foldry.compile(graph, target).kernels
    assert kernel.schedule.rows == "resident"
    assert "__ldg(((uint4*)" in kernel.source and "atomic" not in kernel.source
    assert os.environ == environment


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_source_is_a_file_that_nvcc_compiles(graph, tmp_path):
    (tmp_path / "kernel.cu").write_text(foldry.compile(graph, "cuda").kernels[0].source)
    subprocess.run(["nvcc", "-arch=sm_80", "-cubin", "kernel.cu"], cwd=tmp_path, check=True)
    assert (tmp_path / "kernel.cubin").read_bytes().startswith(b"\x7fELF")


def test_indices_are_64_bits_wide_only_where_they_must_be():
    def source(length):
        graph = foldry.trace(lambda x: x.sum(), foldry.Spec((length,), "uint8"))
        return foldry.compile(graph, "cuda").kernels[0].source

    assert "for (int64_t" not in source(2**24)
    assert "for (int " not in source(2**31)


def test_arrays_on_the_cpu_are_refused(graph):
    expected = "not arrays on the CPU" if cuda_driver.count() else "no NVIDIA GPU"
    with pytest.raises((RuntimeError, ValueError), match=expected):
        foldry.compile(graph, "cuda")(np.ones((2, 768), "float16"))


@pytest.mark.parametrize("target", ["cuda:sm_75", "cuda:hopper"])
def test_unknown_architectures(graph, target):
    with pytest.raises(ValueError, match="from 'cuda:sm_80' up"):
        foldry.compile(graph, target)
