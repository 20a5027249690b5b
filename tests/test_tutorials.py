"""Each tutorial checks its own results. Here they run, and must show what they talk about."""

import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.usefixtures("record_folder")

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("[0-9]*.py"))
SHOWN = {
    "01": "[1. 1.] where NumPy gives",
    "02": "is materialised",
    "03": "GB/s",
    "04": "of 64 predictions",
    "05": "ascend:910B1",
    "06": "1 kernel for ascend:910B1",
    "07": "int reduce_mean(",
    "08": "became vectorize('i', 4), since",
}
PACKAGES = {"02": "matplotlib", "03": "matplotlib", "05": "cuda.bindings"}


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_tutorial(path, tool, tmp_path, monkeypatch, capsys):
    number = path.name[:2]
    if number in PACKAGES:
        pytest.importorskip(PACKAGES[number])
    if number == "07":
        tool("cc")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    assert SHOWN[number] in capsys.readouterr().out
