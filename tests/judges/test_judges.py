"""NumPy's and SciPy's own tests, each suite in a process of its own."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from judges.suites import SUITES

HERE = Path(__file__).parent


def judged(suite, folder, *options, prelude=""):
    """The finished process, and the adapter's counts."""
    script = f"import sys, adapter, foldry\n{prelude}\nsys.exit(adapter.main(*sys.argv[1:]))"
    report = folder / "report.json"
    done = subprocess.run(
        [sys.executable, "-c", script, suite, report, f"--basetemp={folder / 'tmp'}", *options],
        env=os.environ
        | {
            "PYTHONPATH": os.pathsep.join(map(str, [HERE, *sys.path])),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        },
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert report.exists(), done.stdout + done.stderr
    return done, json.loads(report.read_text(), object_hook=collections.Counter)


@pytest.mark.parametrize("name", SUITES)
def test_suite(name, tmp_path):
    done, counts = judged(name, tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert counts["cases"]["passed"] >= SUITES[name].least_cases
    for path in SUITES[name].functions:
        function = path.rpartition(".")[2]
        calls, fallbacks = counts["calls"][function], counts["fallbacks"][function]
        assert calls > 2 * fallbacks, f"kernels should answer most calls of {function}"


def test_a_wrong_function_is_found_out(tmp_path):
    wrong = "foldry.softmax._fn = foldry.log_softmax._fn"
    done, counts = judged("softmax", tmp_path, "-k", "softmax_array_like", prelude=wrong)
    assert done.returncode == 1 and counts["cases"] == {"passed": 1, "failed": 1}
