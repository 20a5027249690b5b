"""Fixtures for what can only be seen in a process of its own."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import foldry

PRELUDE = """\
import os, sys
import numpy as np
import foldry
big = np.random.default_rng(0).standard_normal(2**21, "float32")
"""


class Python:
    """Runs scripts that have `np`, `foldry` and `big`, and this process's cache unless told."""

    def start(self, script, *, prelude=PRELUDE, cwd=None, **settings):
        inherited = {k: v for k, v in os.environ.items() if k != "FOLDRY_NUM_THREADS"}
        return subprocess.Popen(
            [sys.executable, "-c", prelude + textwrap.dedent(script)],
            env=inherited
            | {"OPENBLAS_NUM_THREADS": "1"}
            | {k: str(v) for k, v in settings.items()},
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def finish(self, process):
        try:
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
        assert process.returncode == 0, errors
        return output.strip()

    def __call__(self, script, **settings):
        return self.finish(self.start(script, **settings))


@pytest.fixture(scope="session")
def big():
    """An array whose sum takes several threads."""
    return np.random.default_rng(0).standard_normal(2**21, "float32")


@pytest.fixture
def python(big):
    foldry.sum(big)  # so that children find its kernel on disk
    return Python()


@pytest.fixture
def matrix():
    return np.random.default_rng(0).standard_normal((6, 40), "float32")


@pytest.fixture
def repeated():
    """`repeated(fn, *args)` calls by each of the ways to a launch, and sees that they agree."""

    def call(fn, /, *args, **kwargs):
        first = fn(*args, **kwargs)
        for _ in range(2):
            again = fn(*args, **kwargs)
            assert type(again) is type(first) and repr(again) == repr(first)
        return again

    return call


@pytest.fixture
def threads():
    before = foldry.get_num_threads()
    yield foldry.set_num_threads
    foldry.set_num_threads(before)
