"""A module as one file: a line with the version and checksum, a line of JSON, then raw bytes.

docs/saving.md describes the format. Every release reads the files of all earlier ones.
"""

import hashlib
import importlib
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast

import numpy as np

from foldry.abi.geometry import Geometry
from foldry.abi.program import Step
from foldry.abi.variant import Binary, LoopSpecialisation, Pass, Specialisation
from foldry.core import dtypes, sizes
from foldry.runtime import arrays, files
from foldry.runtime.cpu.device import Host
from foldry.runtime.module import Device, Module
from foldry.runtime.saved import encoding, samples
from foldry.runtime.saved.portable import PortableKernel, PortableVariant

VERSION = 1
_MAGIC = b"foldry module "
_FIRST_LINE = re.compile(re.escape(_MAGIC) + rb"(\d{1,9}) (.*)\n")
_ACCELERATORS = {"cuda": "foldry.runtime.cuda.device", "ascend": "foldry.runtime.ascend"}


class _Savable(Protocol):
    def portable(self, step: Step, samples: Sequence[Geometry]) -> PortableKernel:
        """Variants for these loops and for those it has met, and a general one."""


def save(module: Module, path: str | os.PathLike[str]) -> None:
    files.write(path, *encode(module))


def load(path: str | os.PathLike[str]) -> Module:
    """Read what `Module.save` wrote. The file holds native code: load only what you would run."""
    with Path(path).open("rb") as file:
        return decode(file, str(path))


def encode(module: Module) -> tuple[bytes, bytes]:
    """A file's first line, and the rest."""
    program, blobs = module.program, _Blobs()
    manifest = {"device": _encode_device(module.device)}
    manifest["program"] = encoding.encode_program(program)
    kernels = (
        cast(_Savable, kernel).portable(step, geometries)
        for kernel, step, geometries in zip(
            module.kernels, program.steps, samples.sample_geometries(program), strict=True
        )
    )
    contents = {
        "kernels": [
            {"summary": k.summary, "variants": [_encode_variant(v, blobs) for v in k.variants]}
            for k in kernels
        ],
        "captured": [_encode_array(array, blobs) for array in module.captured],
    }
    body = b"".join([json.dumps(manifest | contents).encode(), b"\n", *blobs.places])
    return b"%s%d %s\n" % (_MAGIC, VERSION, _checksum(body)), body


def decode(file: BinaryIO, name: str) -> Module:
    """Errors call the file by `name`."""
    manifest, blobs = _read(file, name)
    try:
        device = _decode_device(manifest["device"])
        program = encoding.decode_program(manifest["program"])
        kernels = [
            PortableKernel(k["summary"], tuple(_decode_variant(v, blobs) for v in k["variants"]))
            for k in manifest["kernels"]
        ]
        captured = [_decode_array(array, blobs) for array in manifest["captured"]]
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is not a module that this foldry can read: {error!r}") from None
    if isinstance(device, Host) and (lacking := device.lacking()):
        raise RuntimeError(f"{name} holds code for {device.name}, and this CPU lacks {lacking}")
    return Module(program, kernels, device, captured)


def is_saved_module(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def _read(file: BinaryIO, name: str) -> tuple[Any, memoryview]:
    if not (first := _FIRST_LINE.fullmatch(file.readline(200))):
        raise ValueError(f"{name} is not a saved foldry module, or its start is damaged")
    if (version := int(first[1])) > VERSION:
        raise ValueError(
            f"{name} has format {version}, and this foldry reads up to {VERSION}: upgrade it"
        )
    body = file.read()
    if version < 1 or first[2] != _checksum(body):
        raise ValueError(f"{name} is damaged: its contents do not match its checksum")
    end = body.index(b"\n")
    return json.loads(body[:end]), memoryview(body)[end + 1 :]


def _checksum(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()


class _Blobs:
    """The raw bytes after the manifest. Equal ones, as the code of equal kernels, are kept once."""

    def __init__(self) -> None:
        self.places: dict[bytes, tuple[int, int]] = {}
        self.end = 0

    def add(self, data: bytes) -> tuple[int, int]:
        if data not in self.places:
            self.places[data] = self.end, self.end + len(data)
            self.end += len(data)
        return self.places[data]


def _encode_device(device: Device) -> dict[str, Any]:
    if isinstance(device, Host):
        features = sorted(device.features)
        return {"kind": "cpu", "name": device.name, "triple": device.triple, "features": features}
    return {"kind": device.name.partition(":")[0], "name": device.name}


def _decode_device(data: dict[str, Any]) -> Device:
    if data["kind"] == "cpu":
        return Host(data["name"], data["triple"], frozenset(data["features"]))
    device: Device = importlib.import_module(_ACCELERATORS[data["kind"]]).device_named(data["name"])
    return device


def _encode_variant(variant: PortableVariant, blobs: _Blobs) -> dict[str, Any]:
    specialisation, binary = variant.specialisation, variant.binary
    return {
        "loops": [[loop.role, loop.extent, loop.strides] for loop in specialisation.loops],
        "gathered": specialisation.gathered,
        "compact": specialisation.compact,
        "split": specialisation.split,
        "needs": list(map(sizes.encode, variant.needs)),
        "chosen_for": variant.chosen_for,
        "schedule": variant.schedule,
        "code": blobs.add(binary.code),
        "passes": [
            [each.symbol, each.words, sizes.encode(each.tasks), sizes.encode(each.weight)]
            for each in binary.passes
        ],
        "workspace": sizes.encode(binary.workspace),
        "derived": [[name, sizes.encode(size)] for name, size in binary.derived],
    }


def _decode_variant(data: dict[str, Any], blobs: memoryview) -> PortableVariant:
    loops = tuple(
        LoopSpecialisation(role, extent, tuple(steps)) for role, extent, steps in data["loops"]
    )
    binary = Binary(
        bytes(blobs[slice(*data["code"])]),
        tuple(
            Pass(symbol, tuple(words), sizes.decode(tasks), sizes.decode(weight))
            for symbol, words, tasks, weight in data["passes"]
        ),
        sizes.decode(data["workspace"]),
        tuple((name, sizes.decode(size)) for name, size in data["derived"]),
    )
    return PortableVariant(
        Specialisation(loops, data["gathered"], data["compact"], data["split"]),
        tuple(map(sizes.decode, data["needs"])),
        tuple(map(tuple, data["chosen_for"])),
        data["schedule"],
        binary,
    )


def _encode_array(captured: Any, blobs: _Blobs) -> dict[str, Any]:
    array = arrays.to_host(captured)
    return {"dtype": array.dtype.name, "shape": array.shape, "data": blobs.add(array.tobytes())}


def _decode_array(data: dict[str, Any], blobs: memoryview) -> Any:
    flat = np.frombuffer(blobs[slice(*data["data"])], dtypes.named(data["dtype"]))
    return flat.reshape(data["shape"]).copy()  # aligned, and free of the rest of the file
