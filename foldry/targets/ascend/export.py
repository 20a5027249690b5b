"""Writes out what a CANN user needs in order to finish the build and launch the kernels."""

import json
import os
from pathlib import Path
from typing import Any

from foldry.abi.tile_program import TileProgram
from foldry.runtime.ascend import Counts, counting
from foldry.runtime.ascend.device import Simulated
from foldry.runtime.ascend.products import Product
from foldry.runtime.module import Module
from foldry.targets.ascend import mlir


def source(program: TileProgram, product: Product) -> str:
    """The function, under a summary of how it is launched."""
    work = program.work
    header = [
        f"For {product.vendor_name}: up to {product.cores} vector cores, "
        f"{program.buffer_bytes} of {product.buffer_bytes} bytes of Unified Buffer.",
        f"Tiles of up to {work.capacity} elements as {work.arrangement}, "
        f"over kept {list(work.kept)} and reduced {list(work.reduced)}.",
        *(
            f"%{name} points to {address}."
            for (name, _), address in zip(program.pointers, program.addresses, strict=True)
        ),
        "foldry.targets.ascend.export.write gives the block count and the arguments of a call.",
    ]
    return "".join(f"// {line}\n" for line in header) + mlir.function(program)


def write(module: Module, folder: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> Path:
    """Write one .mlir file a function, and launches.json for a call with these arguments."""
    if not isinstance(module, Module) or not isinstance(module.device, Simulated):
        raise TypeError(f"write takes a module compiled for Ascend, not {module!r}")
    with counting() as launches:
        module(*args, **kwargs)
    path = Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    for launch in launches:
        (path / f"{launch.program.symbol}.mlir").write_text(source(launch.program, launch.product))
    described = {
        "target": module.device.product.vendor_name,
        "launches": list(map(_launch, launches)),
    }
    (path / "launches.json").write_text(json.dumps(described, indent=2) + "\n")
    return path / "launches.json"


def _launch(launch: Counts) -> dict[str, Any]:
    program, values = launch.program, launch.arguments
    arguments: list[dict[str, Any]] = [
        {
            "name": name,
            "type": mlir.type_name(dtype) + "*",
            "array": values[name][0],
            "byte_offset": values[name][1],
        }
        for name, dtype in program.pointers
    ]
    arguments += [{"name": n, "type": "index", "value": values[n]} for n in program.indices]
    arguments += [
        {"name": name, "type": mlir.type_name(dtype), "bytes": values[name].tobytes().hex()}
        for dtype, name in program.numbers
    ]
    return {"function": program.symbol, "blocks": len(launch.work), "arguments": arguments}
