"""The calls and the functions that TVM's LLVM code generator takes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from foldry.core.dtypes import DType
from foldry.targets.tir import code
from foldry.targets.tir.code import Code, Value, integer, type_name
from foldry.targets.tir.nodes import tirx, tvm


class LlvmCode(Code):
    def intrinsic(self, name: str, args: Sequence[Value], dtype: DType, lanes: int) -> Value:
        operands = (arg.tir for arg in args)
        call = tirx.call_llvm_pure_intrin(type_name(dtype, lanes), f"llvm.{name}", *operands)
        return self.let(call, dtype, lanes)

    def run_intrinsic(self, name: str, pointer: Any, *args: Value) -> None:
        self.run(tirx.call_llvm_intrin("void", f"llvm.{name}", pointer, *(x.tir for x in args)))

    def call(self, function: str, args: Iterable[Value], dtype: DType, lanes: int = 1) -> Value:
        call = tirx.call_pure_extern(type_name(dtype, lanes), function, *(x.tir for x in args))
        return self.let(call, dtype, lanes)

    def function(self, parameters: Sequence[Value]) -> Any:
        variables = [parameter.tir for parameter in parameters]
        return tirx.PrimFunc(variables, self.body(), ret_type=tvm.ir.PrimType("int32"))


def generate(functions: Mapping[str, Any], definitions: str, triple: str, model: str) -> Any:
    """`definitions` is LLVM text that the functions call."""
    name, last = list(functions.items())[-1]
    imported = tvm.ir.StringImm(definitions)
    body = tirx.AttrStmt(integer(0).tir, "pragma_import_llvm", imported, last.body)
    target = {"kind": "llvm", "mtriple": triple, "mcpu": model, "opt-level": 2}
    target["cl-opt"] = ["-unroll-runtime:bool=0", "-vectorize-loops:bool=0"]
    return code.generate({**functions, name: last.with_body(body)}, target)
