"""Writing the files that users ask for."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the path's place only once it is complete and on the disk."""
    destination = Path(path).resolve()  # a link stays a link
    try:
        if destination.exists() and not destination.is_file():  # a pipe or a device
            with destination.open("wb") as file:
                yield file
            return
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=".foldry-") as staging:
            with (staged := Path(staging, "new")).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if destination.exists():
                staged.chmod(destination.stat().st_mode)
            staged.replace(destination)
    except OSError as error:  # name the user's file, not the temporary one
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def write(path: str | os.PathLike[str], *parts: bytes) -> None:
    with replacing(path) as file:
        file.writelines(parts)
