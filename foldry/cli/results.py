"""What `foldry run` does with results: .npy files, one .npz, or text."""

import contextlib
import io
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy

from foldry.cli.outputs import Output
from foldry.runtime import files

# A .npy header has no field for its writer, and some readers refuse a comment. All of them skip
# spaces, so foldry signs with these, beyond NumPy's own. A multiple of 64 keeps the data aligned.
_PADDING = b" " * 192


def outputs(paths: Sequence[Path]) -> list[Output]:
    if _is_archive(paths):
        return [Output(paths[0], files.is_signed)]
    for path in paths:
        if path.suffix.lower() not in ("", ".npy"):
            raise ValueError(
                f"cannot write {path}: give a .npy for each result, one .npz, or no -o for text"
            )
    return [Output(path, _is_own_npy) for path in paths]


def check_count(paths: Sequence[Path], count: int) -> None:
    if paths and not _is_archive(paths) and len(paths) != count:
        raise ValueError(f"there are {count} results: give a different -o for each, or one .npz")


def write(paths: Sequence[Path], results: Sequence[Any]) -> None:
    if not paths:
        # NumPy's summary suits a terminal, but a file or a pipe must get every value.
        whole = np.printoptions(threshold=sys.maxsize, floatmode="unique")
        with contextlib.nullcontext() if sys.stdout.isatty() else whole:
            print(*results, sep="\n")
    elif _is_archive(paths):
        with files.replacing(paths[0]) as file:
            np.savez(file, *results)
            with zipfile.ZipFile(file, "a") as archive:
                archive.comment = files.SIGNATURE.encode()
    else:
        with contextlib.ExitStack() as stack:  # so that a full disk changes none of the files
            staged = [stack.enter_context(files.replacing(path)) for path in reversed(paths)]
            for file, result in zip(reversed(staged), results, strict=True):
                _write_npy(file, result)


def _is_archive(paths: Sequence[Path]) -> bool:
    return len(paths) == 1 and paths[0].suffix.lower() == ".npz"


def _write_npy(file: BinaryIO, result: Any) -> None:
    array = np.asarray(result, order="C")
    file.write(_npy_header(array.shape, array.dtype))
    file.write(array.reshape(-1).view(np.uint8).data)
    file.flush()


def _npy_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    fields = {"descr": dtype.str.replace("<V", "|V"), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(plain := io.BytesIO(), fields)
    text = plain.getvalue()[npy.MAGIC_LEN + 2 : -1] + _PADDING + b"\n"
    return npy.magic(1, 0) + len(text).to_bytes(2, "little") + text


def _is_own_npy(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            npy.read_magic(file)
            shape, _, dtype = npy.read_array_header_1_0(file)
        except ValueError:
            return False
    return files.starts_with(path, _npy_header(shape, dtype))
