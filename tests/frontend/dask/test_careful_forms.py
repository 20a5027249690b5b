"""A reduction with a quick and a careful form does not compute both on every chunk."""

import numpy as np
import pytest

import foldry
from foldry.compiler import ir
from foldry.compiler.ir import Op

da = pytest.importorskip("dask.array")


@pytest.fixture
def swept(monkeypatch):
    """The nodes of the kernels that are planned for chunks."""
    from foldry.frontend.dask.sweep import Sweep

    nodes, run = [], Sweep.run

    def watched(self, outputs, target):
        nodes.extend(ir.walk([part for output in outputs for part in output.parts]))
        return run(self, outputs, target)

    monkeypatch.setattr(Sweep, "run", watched)
    return nodes


X = np.array([[1e200, -1e200] * 4, [1.0, 3.0] * 4])


def test_a_row_that_spans_chunks_takes_only_the_careful_form(swept):
    assert foldry.std(da.from_array(X, (2, 4)), 1).compute().tolist() == [1e200, 1]
    assert {node.reducer.careful for node in swept if node.op is Op.REDUCE} == {True}


def test_a_row_within_a_chunk_keeps_its_quick_form(swept):
    assert foldry.std(da.from_array(X, (1, 8)), 1).compute().tolist() == [1e200, 1]
    assert any(node.op is Op.FALLBACK for node in swept)
