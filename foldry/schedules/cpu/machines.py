"""What the scheduling rules know about each machine."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Cpu:
    name: str
    triple: str
    model: str  # LLVM's name for the instruction set
    features: frozenset[str] = field(repr=False)  # what the host must have, by LLVM's names
    vector_bytes: int
    fma: bool = True
    float16: bool = True  # converts float16 to and from float32


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = frozenset({"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# Best first.
CPUS = (
    Cpu("x86:avx512", _X86, "x86-64-v4", _AVX512, 64),
    Cpu("x86:avx2", _X86, "x86-64-v3", _AVX2, 32),
    Cpu("x86:baseline", _X86, "x86-64", frozenset({"sse2"}), 16, fma=False, float16=False),
    Cpu("aarch64", "aarch64-unknown-linux-gnu", "generic", frozenset(), 16),  # every one has NEON
)
