"""The disk cache: whatever is wrong with it, calls rebuild or go without."""

import os

import numpy as np
import pytest

import foldry
from foldry.runtime import cache

NAME = "a" * 40
REPORT = "print(foldry.sum(big), *foldry.cache_info()[:2], 'tvm' in sys.modules)"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDRY_CACHE_DIR", str(tmp_path))
    assert cache.fetch(NAME, lambda: b"first") == (b"first", True)
    assert cache.fetch(NAME, lambda: b"second") == (b"first", False)
    return cache.folder()


def test_six_processes_fill_one_cache_and_the_next_compiles_nothing(python, tmp_path, big):
    processes = [python.start(REPORT, FOLDRY_CACHE_DIR=tmp_path) for _ in range(6)]
    sums = {python.finish(process).split()[0] for process in processes}
    assert sums == {str(foldry.sum(big))}
    assert python(REPORT, FOLDRY_CACHE_DIR=tmp_path) == f"{sums.pop()} 0 1 False"
    assert len(list((tmp_path / "kernels").iterdir())) == 2  # the kernel and the runtime's own code


def test_a_full_disk(python, tmp_path, big):
    script = """
        import errno, pathlib
        def write_half(path, data):
            with open(path, "wb") as file:
                file.write(data[: len(data) // 2])
            raise OSError(errno.ENOSPC, "No space left on device")
        pathlib.Path.write_bytes = write_half
        print(foldry.sum(big))
    """
    assert python(script, FOLDRY_CACHE_DIR=tmp_path) == str(foldry.sum(big))
    assert not list((tmp_path / "kernels").iterdir())


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:-1] + b"!"]
)
def test_a_damaged_entry_is_rebuilt(folder, damage):
    (folder / NAME).write_bytes(damage((folder / NAME).read_bytes()))
    assert cache.fetch(NAME, lambda: b"second") == (b"second", True)
    assert cache.fetch(NAME, lambda: b"third") == (b"second", False)


def test_an_entry_under_another_name_is_rebuilt(folder):
    (folder / NAME).rename(folder / ("b" * 40))
    assert cache.fetch("b" * 40, lambda: b"second") == (b"second", True)


def test_a_folder_that_cannot_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FOLDRY_CACHE_DIR", str(tmp_path / "file"))
    assert foldry.jit(lambda x: (x * x - x).min())(np.arange(5, dtype="int16")) == 0
    assert foldry.cache_info().entries == 0


@pytest.mark.parametrize("part", ["", NAME])
@pytest.mark.parametrize("bits", [0o020, 0o002])
def test_what_others_can_write_is_not_run(folder, part, bits):
    (folder / part).chmod(0o700 | bits)
    assert cache.fetch(NAME, lambda: b"second") == (b"second", True)


def test_nor_is_what_another_user_owns(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert cache.fetch(NAME, lambda: b"second") == (b"second", True)


def test_it_is_private_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("FOLDRY_CACHE_DIR", str(tmp_path))
    before = os.umask(0)
    try:
        cache.fetch(NAME, lambda: b"first")
    finally:
        os.umask(before)
    assert cache.fetch(NAME, lambda: b"second") == (b"first", False)


def test_each_cpu_has_entries_of_its_own(folder):
    graph = foldry.trace(lambda x: (x * x * x - x).max(), np.ones(3, "uint16"))
    for number, target in enumerate(["x86:avx2", "x86:avx512", "aarch64"]):
        before = foldry.cache_info()
        foldry.compile(graph, target)
        after = foldry.cache_info()
        assert (after.compiles, after.disk_hits) == (before.compiles + 1, before.disk_hits)
        assert (after.folder, after.entries) == (folder, number + 2)


def test_eviction_takes_what_was_used_longest_ago(folder, monkeypatch):
    (folder / "notes.txt").write_text("not an entry")
    for age, digit in enumerate("abcd"):
        cache.fetch(digit * 40, lambda: bytes(1000))
        os.utime(folder / (digit * 40), (age, age))
    cache.fetch("b" * 40, bytes)
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    cache.fetch("0" * 40, lambda: bytes(2000))
    assert sorted(path.name[0] for path in folder.iterdir()) == ["0", "b", "n"]
    assert foldry.cache_info().bytes <= 3500
