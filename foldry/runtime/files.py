"""Writing the files that users ask for."""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_STAGING = ".foldry-"


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the path's place only once it is complete and on the disk."""
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device
            with open(path, "wb") as stream:
                yield (buffer := io.BytesIO())  # since writers may seek
                stream.write(buffer.getbuffer())
            return
        destination = Path(path).resolve()  # a link stays a link
        with tempfile.TemporaryDirectory(dir=destination.parent, prefix=_STAGING) as staging:
            with (staged := Path(staging, "new")).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if destination.exists():
                staged.chmod(destination.stat().st_mode)
            staged.replace(destination)
    except OSError as error:
        if error.filename and _STAGING not in str(error.filename):
            raise  # it names a file that the user knows, which may be another one
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


def write(path: str | os.PathLike[str], *parts: bytes) -> None:
    with replacing(path) as file:
        file.writelines(parts)
