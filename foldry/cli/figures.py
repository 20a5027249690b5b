"""Writes matplotlib's figures, signed so that a later command may replace them."""

from pathlib import Path
from typing import Any

from foldry.cli.outputs import Output
from foldry.runtime import files

# The formats for which matplotlib takes metadata, and how a file of each begins.
_STARTS = {"png": b"\x89PNG", "svg": b"<?xml", "pdf": b"%PDF", "ps": b"%!PS", "eps": b"%!PS"}


def outputs(path: Path | None) -> list[Output]:
    return [Output(path, _is_own)] if path else []


def write(figure: Any, path: Path) -> None:
    signed = {"metadata": {"Creator": files.SIGNATURE}} if _format(path) in _STARTS else {}
    with files.replacing(path) as file:
        figure.savefig(file, format=_format(path), **signed)


def _format(path: Path) -> str:
    return path.suffix[1:].lower() or "png"


def _is_own(path: Path) -> bool:
    """The signature alone will not do, since a program that is linked with an export holds it."""
    start = _STARTS.get(_format(path))
    return start is not None and files.starts_with(path, start) and files.is_signed(path)
