"""Settings for the whole run, and fixtures that several folders use."""

import os
import shutil
import subprocess
import sys

import pytest

from foldry.runtime import dispatch
from foldry.schedules import records


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """Every kernel is compiled by the code under test, and the user's own cache stays as it was."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOLDRY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def record_folder(tmp_path, monkeypatch):
    """Tuning in one test must not change the schedules of another."""
    folder = tmp_path / "cache" / "tuning"
    monkeypatch.setattr(records, "folder", lambda: folder)
    yield folder
    if folder.exists():
        dispatch.forget_launches()


@pytest.fixture(scope="session")
def tool():
    def find(name):
        return shutil.which(name) or pytest.skip(f"{name} is not installed")

    return find


@pytest.fixture
def python_without(tmp_path):
    """Runs Python in a new process, in which the `without` packages cannot be imported."""

    def run(*args, without=("torch",)):
        hidden = tmp_path / "-".join(["without", *without])
        hidden.mkdir(exist_ok=True)
        for package in without:
            (hidden / f"{package}.py").write_text(f"raise ImportError('no {package}')")
        env = os.environ | {"PYTHONPATH": str(hidden), "FOLDRY_CACHE_DIR": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, *map(str, args)], env=env, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
