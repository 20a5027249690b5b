"""Compiled code on disk. An entry that is missing, damaged or unwritable is just rebuilt."""

import contextlib
import functools
import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import platformdirs

from foldry.runtime.native import stacks

MOST_BYTES = 2**28
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class CacheInfo(NamedTuple):
    compiles: int  # kernels that this process compiled
    disk_hits: int  # kernels that it found on disk
    folder: Path
    entries: int
    bytes: int


counts: Counter[str] = Counter()


def cache_info() -> CacheInfo:
    """What this process has compiled and loaded, and what the cache folder holds."""
    entries = _entries()
    total = sum(status.st_size for _, status in entries)
    return CacheInfo(counts["compiles"], counts["disk_hits"], folder(), len(entries), total)


def home() -> Path:
    return _home(os.environ.get("FOLDRY_CACHE_DIR"))


@functools.lru_cache(maxsize=1)
def _home(setting: str | None) -> Path:
    """Absolute, so that the cache stays where it is when the process changes its directory."""
    return Path(setting or platformdirs.user_cache_dir("foldry")).absolute()


def folder() -> Path:
    return home() / "kernels"


def digest(*parts: object) -> str:
    """The name for code made from `parts` by this very version of foldry."""
    return hashlib.sha256(repr((_toolchain(), parts)).encode()).hexdigest()[:40]


def fetch(name: str, build: Callable[[], bytes]) -> tuple[bytes, bool]:
    """The entry, built now if need be, and whether it was."""
    with contextlib.suppress(OSError):
        with open(_private_folder() / name, "rb") as file:
            _check_private(os.fstat(file.fileno()))
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(name, data):
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())  # eviction goes by this time
                return data, False
    data = stacks.with_large_stack(build)
    with contextlib.suppress(OSError):
        _write(_private_folder() / name, _checksum(name, data) + data)
        if name.startswith("0"):  # listing the folder is slow, so one write in 16 does it
            evict(MOST_BYTES)
    return data, True


def _write(path: Path, data: bytes) -> None:
    """Privately, and without the wait for the disk of `files.write`: the checksum finds a loss."""
    with tempfile.TemporaryDirectory(dir=path.parent) as staging:
        (staged := Path(staging, "new")).touch(0o600)
        staged.write_bytes(data)
        staged.replace(path)


def evict(most_bytes: int) -> None:
    """Remove the entries that were used longest ago, until the rest fit."""
    for path, status in sorted(_entries(), key=lambda entry: -entry[1].st_mtime):
        most_bytes -= status.st_size
        if most_bytes < 0:
            path.unlink(missing_ok=True)


def _entries() -> list[tuple[Path, os.stat_result]]:
    entries = []
    for path in folder().glob("[0-9a-f]" * 40):
        with contextlib.suppress(OSError):  # another process may be evicting too
            entries.append((path, path.stat()))
    return entries


def _private_folder() -> Path:
    path = folder()
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(path.stat())
    return path


def _check_private(status: os.stat_result) -> None:
    """Entries are run as native code, so nobody else may be able to write them."""
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


@functools.cache
def _toolchain() -> str:
    package = Path(__file__).parent.parent
    sources = b"".join(path.read_bytes() for path in sorted(package.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()
