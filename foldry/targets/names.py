"""Targets by name."""

import functools
import importlib

from foldry.targets.target import Target

# The package of each family. Its `target.named(name)` reads the rest of the name.
_FAMILIES = {"cpu": "cpu", "x86": "cpu", "aarch64": "cpu", "cuda": "cuda", "ascend": "ascend"}


@functools.cache
def resolve(name: str) -> Target:
    package = _FAMILIES.get(str(name).partition(":")[0])
    if package is None:
        raise ValueError(f"unknown target {name!r}; the families are {', '.join(_FAMILIES)}")
    target: Target = importlib.import_module(f"foldry.targets.{package}.target").named(name)
    return target
