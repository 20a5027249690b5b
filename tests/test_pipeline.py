import traceback

import numpy as np
import pytest

import foldry
from foldry.targets.cpu.target import CpuTarget


def compile_afresh(dtype):
    pinned = foldry.CpuSchedule(grain=987_654, split=7)  # which no other test has compiled
    return foldry.compile(foldry.trace(np.sum, foldry.Spec((99,), dtype)), schedule=pinned)


def test_a_failure_inside_tvm_is_a_clean_error(monkeypatch):
    from foldry.targets.tir import code as tir

    monkeypatch.setattr(CpuTarget, "build", lambda *_: tir.generate({}, {"kind": "no-such-kind"}))
    with pytest.raises(foldry.UnsupportedError, match="code generation failed") as caught:
        compile_afresh("int16")
    assert __file__ in str(caught.value)
    assert "/tvm" not in "".join(traceback.format_exception(caught.value))


def test_other_errors_pass_through(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(CpuTarget, "build", full)
    with pytest.raises(OSError, match="No space"):
        compile_afresh("int8")
