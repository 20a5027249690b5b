"""FOLDRY_DEBUG=1 prints each launch."""

import os
import sys

from foldry.abi.program import Program
from foldry.runtime.plan import Launch


def enabled() -> bool:
    return os.environ.get("FOLDRY_DEBUG", "") not in ("", "0")


def report(program: Program, launch: Launch, seconds: float) -> None:
    speed = f"{seconds * 1e6:.1f} us, {launch.traffic / seconds / 1e9:.1f} GB/s"
    tasks = "+".join(map(str, launch.tasks))
    print(
        f"foldry: {program.interface.name}: {speed}, {tasks} tasks, {launch.schedule}",
        file=sys.stderr,
    )
