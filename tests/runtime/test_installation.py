"""pip is enough: installed away from the checkout, it runs with no compiler on PATH."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run(*command, cwd=None):
    subprocess.run(command, cwd=cwd, check=True, timeout=120)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, as a commit."""
    for tool in ("pip", "hatchling"):
        pytest.importorskip(tool)
    if not shutil.which("git"):
        pytest.skip("needs git")
    root = tmp_path_factory.mktemp("repository")
    shutil.copytree(CHECKOUT / "foldry", root / "foldry")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, root)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "test"]):
        run("git", *command, cwd=root)
    return root


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installation(source, repository, tmp_path, python):
    requirement, site = f"git+{repository.as_uri()}", tmp_path / "site"
    if source == "wheel":
        run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository)
        (requirement,) = tmp_path.glob("*.whl")
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement)
    script = "print(foldry.__file__, foldry.sum(np.arange(1000)), foldry.cache_info().compiles)"
    output = python(script, cwd=tmp_path, PYTHONPATH=site, PATH="", FOLDRY_CACHE_DIR=tmp_path)
    assert output == f"{site / 'foldry' / '__init__.py'} 499500 1"
