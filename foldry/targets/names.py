"""Targets by name."""

import functools

from foldry.schedules.machines import CPUS
from foldry.targets.cpu.target import CpuTarget
from foldry.targets.target import Target


@functools.cache
def resolve(name: str) -> Target:
    """A family's name ("x86", or "cpu" for any) stands for the best of it that the host can run."""
    family = [
        CpuTarget(cpu) for cpu in CPUS if name in ("cpu", cpu.name, cpu.name.partition(":")[0])
    ]
    if not family:
        known = ", ".join(["cpu", "x86", *(cpu.name for cpu in CPUS)])
        raise ValueError(f"unknown target {name!r}; the targets are {known}")
    return next((target for target in family if not target.device.lacking()), family[-1])
