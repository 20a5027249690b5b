"""What the scheduling rules know about each CPU."""

import contextlib
import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from foldry.schedules.loops import Limits
from foldry.schedules.steps import CACHE_BYTES

# A float32 block may have 3 roundings within a tile, and the stack that kernels run on has 4 MiB.
LIMITS = Limits(
    "a CPU", lanes=64, tile=8, instructions=1200, state_bytes=2**19, stack_bytes=2**19 + CACHE_BYTES
)
# A larger last level is shared by so many cores that no one program can count on more of it.
_MOST_SHARED_BYTES = 2**25
_CACHE_FOLDER = Path("/sys/devices/system/cpu/cpu0/cache")


class Caches(NamedTuple):
    """The bytes of the data caches that one core sees."""

    first: int = 2**15
    second: int = 2**19
    last: int = _MOST_SHARED_BYTES


@dataclass(frozen=True)
class Cpu:
    """Its repr is part of the key of compiled code, and so leaves out what only the rules read."""

    name: str
    triple: str
    model: str  # LLVM's name for the instruction set
    features: frozenset[str] = field(repr=False)  # what the host must have, by LLVM's names
    vector_bytes: int
    registers: int = field(repr=False)  # for vectors
    fma: bool = True
    float16: bool = True  # It converts float16 to and from float32.
    caches: Caches = field(default=Caches(), repr=False)
    limits: Limits = LIMITS


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = frozenset({"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# The best come first. Every AArch64 has NEON.
CPUS = (
    Cpu("x86:avx512", _X86, "x86-64-v4", _AVX512, 64, 32),
    Cpu("x86:avx2", _X86, "x86-64-v3", _AVX2, 32, 16),
    Cpu("x86:baseline", _X86, "x86-64", frozenset({"sse2"}), 16, 16, fma=False, float16=False),
    Cpu("aarch64", "aarch64-unknown-linux-gnu", "generic", frozenset(), 16, 32),
)


@functools.cache
def on_this_host(cpu: Cpu) -> Cpu:
    """With the sizes of the caches that Linux reports, and typical ones for the rest."""
    found = {}
    for folder in _CACHE_FOLDER.glob("index*"):
        with contextlib.suppress(OSError, ValueError):
            level, kind, size = (
                (folder / x).read_text().strip() for x in ("level", "type", "size")
            )
            if kind != "Instruction" and (kibibytes := int(size.removesuffix("K"))):
                found[int(level)] = kibibytes * 2**10
    first, second, last = (found.get(n, typical) for n, typical in enumerate(cpu.caches, 1))
    return replace(cpu, caches=Caches(first, second, min(last, _MOST_SHARED_BYTES)))
