"""Exporting does not depend on the size of its caller's stack."""

import subprocess
import sys

SCRIPT = """
import threading, foldry
graph = foldry.trace(lambda x: foldry.softmax(x, 1), foldry.Spec(("rows", 100)))
export = foldry.export_c
threading.stack_size(2**15)
thread = threading.Thread(target=export, args=[{"k": graph}, "k.o"])
thread.start()
thread.join()
"""


def test_a_small_thread_exports(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True, timeout=120)
    assert (tmp_path / "k.o").read_bytes().startswith(b"\x7fELF")
    assert "k_workspace_size" in (tmp_path / "k.h").read_text()
