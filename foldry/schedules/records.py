"""What tuning has found: one JSON file for each kernel, size bucket and machine.

A file is replaced whole, so writers need no lock. docs/tuning.md describes the format.
"""

import dataclasses
import hashlib
import json
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from foldry.abi.geometry import SHORT, Geometry
from foldry.compiler.ir.kernel import Kernel
from foldry.runtime import cache, files
from foldry.schedules.schedule import Schedule, decode, encode

VERSION = 2  # It adds "steps", which stand in place of the "schedule" of a preset.


class Key(NamedTuple):
    target: str
    machine: str
    kernel: str  # a hash of its expressions
    bucket: str

    @property
    def path(self) -> Path:
        return folder() / f"{_hash(json.dumps(self))}.json"


def folder() -> Path:
    return cache.home() / "tuning"


def paths() -> list[Path]:
    return sorted(folder().glob("[0-9a-f]" * 32 + ".json"))


def key(target: str, machine: str, kernel: Kernel, geometry: Geometry) -> Key:
    return Key(target, machine, _hash(kernel.text), bucket(geometry))


def bucket(geometry: Geometry) -> str:
    """Such as "K<=2048:s1 R<=1024:10": each loop's extent, and how it moves each operand."""

    def extent(n: int) -> str:
        return f"={n}" if n <= SHORT else f"<={1 << (n - 1).bit_length()}"

    return " ".join(
        "KRN"[min(loop.role, 2)]
        + f"{extent(loop.extent)}:"
        + "".join({0: "0", 1: "1"}.get(abs(stride), "s") for stride in loop.strides)
        for loop in geometry.loops
    )


def find(key: Key, preset: type) -> Any:
    """The recorded schedule, or None. A record that cannot be used costs only its speed."""
    try:
        return read(key.path, preset)
    except FileNotFoundError:
        return None
    except (OSError, LookupError, TypeError, ValueError) as error:
        warnings.warn(f"ignoring the tuning record {key.path}: {error!r}", stacklevel=2)
        return None


def read(path: Path, preset: type) -> Any:
    record = json.loads(path.read_bytes())
    if record["version"] > VERSION:
        raise ValueError(f"it has format {record['version']}, and this foldry reads {VERSION}")
    if "steps" in record:
        return decode(record["steps"])
    defaults = {field.name: field.default for field in dataclasses.fields(preset)}
    fields = {name: _frozen(value) for name, value in dict(record["schedule"]).items()}
    for name, value in fields.items():
        if name not in defaults:
            raise ValueError(f"a {preset.__name__} has no field {name!r}")
        kind = type(defaults[name])
        is_flag = kind is bool and type(value) is int  # a rule may leave 0 for False
        if kind in (bool, int, str, tuple) and type(value) is not kind and not is_flag:
            raise TypeError(f"{name} must be like {defaults[name]!r}, not {value!r}")
    return preset(**fields)


def write(key: Key, schedule: Schedule, about: dict[str, Any]) -> None:
    """`about` is for people who read the file."""
    record = {"version": VERSION, **key._asdict(), "steps": encode(schedule)}
    folder().mkdir(parents=True, exist_ok=True)
    files.write(key.path, json.dumps(record | about, indent=2).encode(), b"\n")


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
