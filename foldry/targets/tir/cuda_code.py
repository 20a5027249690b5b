"""The calls and the functions that TVM's CUDA code generator takes."""

from collections.abc import Mapping, Sequence
from typing import Any

from foldry.core.dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT32, DType
from foldry.targets.tir import code
from foldry.targets.tir.code import Code, Value, integer, type_name
from foldry.targets.tir.nodes import tirx, tvm
from foldry.targets.tir.tvm_import import switched_on

_DEVICE_KERNEL = 2  # It is TVM's calling convention for __global__ functions.
REINTERPRET = {
    FLOAT32: (UINT32, "__float_as_uint", "__uint_as_float"),
    FLOAT64: (INT64, "__double_as_longlong", "__longlong_as_double"),
}


class CudaCode(Code):
    def let(self, expression: Any, dtype: DType, lanes: int = 1) -> Value:
        name = tvm.ir.Var("v", expression.ty)
        self.statements.append(tirx.Bind(name, expression))
        return Value(name, dtype, lanes)

    def call(self, function: str, dtype: DType, *args: Any, lanes: int = 1) -> Value:
        operands = (arg.tir if isinstance(arg, Value) else arg for arg in args)
        # call_extern would call a function that returns a vector once for each lane.
        call = tvm.backend.cuda.op.cuda_func_call(
            function, *operands, source_code="", return_type=type_name(dtype, lanes)
        )
        return self.let(call, dtype, lanes)

    def read(self, address: Value, word: DType, lanes: int, whole_line: bool) -> Value:
        function = "load_line" if whole_line and word == UINT32 else "__ldg"
        return self.call(function, word, _pointer(address, word, lanes), lanes=lanes)

    def write(self, address: Value, words: Value) -> None:
        pointer = _pointer(address, words.dtype, words.lanes)
        self.run(tirx.call_extern("void", "__stwb", pointer, words.tir))

    def bitcast(self, value: Value, dtype: DType) -> Value:
        if value.dtype in REINTERPRET and value.dtype != dtype:
            bits, function, _ = REINTERPRET[value.dtype]
            return self.call(function, bits, value).cast(dtype)
        if dtype in REINTERPRET and value.dtype != dtype:
            bits, _, function = REINTERPRET[dtype]
            return self.call(function, dtype, value.cast(bits))
        return value.cast(dtype)

    def barrier(self, function: str) -> None:
        self.run(tirx.call_extern("void", function))

    def kernel(
        self, words: Sequence[Value], block: Value, thread: Value, threads: int, is_alone: bool
    ) -> Any:
        """With `is_alone`, ptxas does not spill in order to fit another block beside this one."""
        body, axes = (
            self.body(),
            {"threadIdx.x": (thread, threads), "blockIdx.x": (block, 2**31 - 1)},
        )
        for tag, (counter, extent) in axes.items():
            axis = tirx.IterVar((0, extent), counter.tir, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(axis, "thread_extent", integer(extent, INT32).tir, body)
        function = tirx.PrimFunc([word.tir for word in words], body, tvm.ir.PrimType("void"))
        if is_alone:
            function = function.with_attr("tirx.launch_bounds_min_blocks_per_sm", 1)
        return function.with_attr(
            {"calling_conv": _DEVICE_KERNEL, "tirx.kernel_launch_params": list(axes)}
        )


def generate(kernels: Mapping[str, Any]) -> str:
    """Their CUDA C without TVM's prelude, which is the same for every architecture."""
    # Where it finds a GPU, TVM otherwise compiles the text itself, and with fast math.
    with switched_on("TVM_COMPILE_FORCE_FALLBACK"):
        module = code.generate(kernels, {"kind": "cuda", "arch": "sm_80"})
    text: str = module.inspect_source("cuda")
    return text[text.index('extern "C" __global__') :]


def _pointer(address: Value, word: DType, lanes: int) -> Any:
    pointer = tvm.ir.PointerType(tvm.ir.PrimType(type_name(word, lanes)), "global")
    return tirx.reinterpret(pointer, address.tir)
