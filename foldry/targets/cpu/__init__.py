"""x86 and AArch64 code, through LLVM."""
