"""How arrays on a GPU reach a device's launcher, with stand-ins for CuPy and for the device."""

import sys
import types

import numpy as np
import pytest

import foldry


class FakeArray:
    __cuda_array_interface__ = None

    def __init__(self, address, shape=(4, 8), strides=(32, 4), device=0):
        self.shape, self.strides, self.dtype = shape, strides, np.dtype("float32")
        self.data = types.SimpleNamespace(ptr=address)
        self.device = types.SimpleNamespace(id=device)


class Echo:
    """Its launches return what they were planned for, and the address that they were given."""

    name = "echo"

    def launcher(self, program, plan, examples):
        layout, device = examples[0].layout, examples[0].device
        return lambda x: (layout.strides, layout.alignment, device, x.address)


@pytest.fixture
def on_host(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", types.SimpleNamespace(ndarray=FakeArray))
    return foldry.compile(foldry.trace(lambda x: x.sum(), foldry.Spec((4, 8))))


def test_a_launch_is_for_one_layout_alignment_and_device(on_host, repeated):
    module = foldry.Module(on_host.program, on_host.kernels, Echo())
    for _ in range(2):
        assert repeated(module, FakeArray(256)) == ((32, 4), 16, 0, 256)
        assert repeated(module, FakeArray(528)) == ((32, 4), 16, 0, 528)
        assert repeated(module, FakeArray(260)) == ((32, 4), 4, 0, 260)
        assert repeated(module, FakeArray(256, device=1)) == ((32, 4), 16, 1, 256)
        assert repeated(module, FakeArray(256, strides=(4, 16))) == ((4, 16), 16, 0, 256)
    with pytest.raises(foldry.UnsupportedError, match="not aligned"):
        module(FakeArray(257))


def test_a_cpu_module_refuses_them(on_host, repeated):
    repeated(on_host, np.ones((4, 8), "float32"))
    with pytest.raises(ValueError, match="an array on a GPU"):
        on_host(FakeArray(256))
