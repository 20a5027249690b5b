"""Where the commands may write: never over an input, or over a file that foldry did not write."""

import errno
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from foldry.runtime import files


class Output(NamedTuple):
    path: Path
    is_own: Callable[[Path], bool]  # whether a file there is one that foldry wrote


def check(outputs: Iterable[Output], inputs: Iterable[Path]) -> None:
    """Commands call this before their work, so that a refusal wastes none and changes no file."""
    taken = {_identity(path): f"the input {path}" for path in inputs if path.exists()}
    for path, is_own in outputs:
        if path.is_dir() or not path.resolve().parent.exists():
            code = errno.EISDIR if path.is_dir() else errno.ENOENT
            raise OSError(code, os.strerror(code), str(path))
        if path.exists() and not path.is_file():  # a pipe or a device holds nothing to lose
            continue
        if other := taken.get(_identity(path)):
            raise ValueError(f"the output {path} would overwrite {other}")
        files.check_replaceable(path, is_own)
        taken[_identity(path)] = f"the output {path}: give a different name for each"


def _identity(path: Path) -> object:
    """It is equal for all the names of one file, whether or not that exists yet."""
    if not path.exists():
        return path.resolve()
    status = path.stat()
    return status.st_dev, status.st_ino
