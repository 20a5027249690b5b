"""Writing the files that users ask for."""

import contextlib
import io
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

# Formats with a field for their writer hold this there. The digits keep prose from matching it.
SIGNATURE = "foldry/7c1e5a90"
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
            with (staged := Path(staging, "new")).open("w+b") as file:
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


def check_replaceable(path: Path, is_own: Callable[[Path], bool]) -> None:
    """Raises if writing there would lose data that `is_own` does not know as foldry's."""
    if path.is_file() and path.stat().st_size and not is_own(path):
        raise FileExistsError(
            f"that would overwrite {path}, which foldry did not write as such an output: "
            "remove it, or choose another name"
        )


def starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


def is_signed(path: Path) -> bool:
    """Whether a file that is not empty holds the signature."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
        return contents.find(SIGNATURE.encode()) >= 0
