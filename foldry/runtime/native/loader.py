"""Links object code into this process, with no linker or compiler installed."""

import functools
import os
import threading
from typing import Any

import llvmlite.binding as llvm

# llvmlite frees nothing at shutdown, so workers may still be in this code then.
_libraries: dict[str, Any] = {}
_lock = threading.RLock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


@functools.cache
def host_features() -> frozenset[str]:
    with _lock:
        return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


@functools.cache
def host_triple() -> str:
    with _lock:
        triple: str = llvm.get_process_triple()
        return triple


def assemble(text: str) -> bytes:
    """LLVM IR as an object file that any CPU of the host's architecture can run."""
    with _lock:
        code: bytes = _machine().emit_object(llvm.parse_assembly(text))
        return code


def assemble_instructions(text: str) -> bytes:
    """The host's assembly language as an object file."""
    escaped = "".join(f"\\{byte:02X}" for byte in text.encode())
    return assemble(f'module asm "{escaped}"')


def load(code: bytes, symbols: list[str]) -> list[int]:
    """The addresses of the symbols, which no other code may define. They stay valid for good."""
    with _lock:
        if symbols[0] not in _libraries:
            builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
            for symbol in symbols:
                builder.export_symbol(symbol)
            _libraries[symbols[0]] = builder.link(_linker(), symbols[0])
        return [_libraries[symbols[0]][symbol] for symbol in symbols]


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(host_triple()).create_target_machine(
        opt=1, reloc="pic", codemodel="small"
    )


@functools.cache
def _linker() -> Any:
    """JITLink keeps an object's sections together, which its 32-bit relocations need."""
    return llvm.create_lljit_compiler(_machine(), use_jit_link=True)
