"""Operations that TIR lacks or gets wrong on a CPU, as LLVM intrinsics and short functions."""

from collections.abc import Sequence

from foldry.compiler.ir import Node, Op
from foldry.core import dtypes
from foldry.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType
from foldry.schedules.cpu.machines import Cpu
from foldry.targets.tir.code import Value, integer, primitive, type_name
from foldry.targets.tir.emitter import CONVERTIBLE
from foldry.targets.tir.llvm_code import LlvmCode

_INTRINSICS = {Op.ABS: "fabs", Op.SQRT: "sqrt", Op.FMA: "fma", Op.FLOOR: "floor", Op.CEIL: "ceil"}
_INTRINSICS |= {Op.TRUNC: "trunc", Op.RINT: "roundeven"}


def _llvm_type(dtype: DType, lanes: int, half: bool = False) -> str:
    names = {BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}
    scalar = "half" if half else names.get(dtype, f"i{8 * dtype.itemsize}")
    return f"<{lanes} x {scalar}>" if lanes > 1 else scalar


class Instructions:
    def __init__(self, code: LlvmCode, cpu: Cpu) -> None:
        self.code, self.cpu = code, cpu
        self.definitions: dict[str, str] = {}
        self._bytes: dict[Value, Value] = {}
        self._unpoisoned: dict[Value, tuple[Value, Value]] = {}

    def operate(self, node: Node, args: Sequence[Value]) -> Value | None:
        """None for what plain TIR does right."""
        op, dtype, lanes = node.op, node.dtype, args[0].lanes
        if op is Op.CAST:
            return self._cast(args[0], dtype)
        if dtype.kind in "iu" and op in (Op.ADD, Op.SUB, Op.MUL, Op.SHL):
            # TVM marks its own integer arithmetic as never overflowing; NumPy's wraps.
            return self._inline(op, f"%r = {op} {{a}} %a0, %a1", args, dtype)
        if op in (Op.AND, Op.MIN, Op.OR, Op.MAX) and all(arg in self._bytes for arg in args):
            merge = Op.MIN if op in (Op.AND, Op.MIN) else Op.MAX
            merged = primitive(merge, *(self._bytes[arg] for arg in args))
            return self.truth(self.code.let(merged.tir, UINT8, lanes))
        if args[0].dtype == BOOL and op in (Op.XOR, Op.EQ):
            # TVM compares bools with a floating-point instruction, which LLVM rejects.
            differ = self._inline("xor", "%r = xor {a} %a0, %a1", args, BOOL)
            return differ if op is Op.XOR else ~differ
        if dtype.kind != "f":
            return None
        if op is Op.NEG:
            return self._inline(op, "%r = fneg {a} %a0", args, dtype)
        if op is Op.MUL:
            return self._product(*args)
        if op is Op.FMA and not self.cpu.fma:
            return self.code.let(
                primitive(Op.ADD, self._product(*args[:2]), args[2]).tir, dtype, lanes
            )
        if op in (Op.MAX, Op.MIN):
            return self._extreme(op, *args)
        if op is Op.LIBM:
            return self._lane_by_lane(node.name + "f" * (dtype == FLOAT32), args)
        return (
            self.code.intrinsic(_INTRINSICS[op], args, dtype, lanes) if op in _INTRINSICS else None
        )

    def truth(self, byte: Value) -> Value:
        """As a bool. Logic on such bools stays on their bytes, which saves a comparison each."""
        result = byte.cast(BOOL)
        self._bytes[result] = byte
        return result

    def _extreme(self, op: Op, a: Value, b: Value) -> Value:
        """One instruction finds it unless there is a NaN, which a mask beside it notes.

        A tree of these passes the masks up, so that only its root has to act on them.
        """
        (x, x_nan), (y, y_nan) = (self._unpoisoned.get(value, (value, None)) for value in (a, b))
        masks = [mask for mask in (x_nan, y_nan) if mask is not None]
        if plain := [value for value in (a, b) if value not in self._unpoisoned]:
            pair = [plain[0], plain[-1]]
            masks.append(self._inline("unordered", "%r = fcmp uno {a} %a0, %a1", pair, BOOL))
        nan = (
            masks[0] if len(masks) == 1 else self._inline("or", "%r = or {a} %a0, %a1", masks, BOOL)
        )
        ordered = self.code.select(y < x if op is Op.MAX else x < y, x, y)
        result = self._poisoned(ordered, nan)
        self._unpoisoned[result] = ordered, nan
        return result

    def _poisoned(self, x: Value, mask: Value) -> Value:
        """NaN where the mask holds: setting every bit is cheaper than a blend."""
        bits = _llvm_type(dtypes.integer("i", x.dtype.itemsize), x.lanes)
        body = f"""%m = sext {_llvm_type(BOOL, x.lanes)} %a1 to {bits}
            %x = bitcast {{a}} %a0 to {bits}
            %o = or {bits} %x, %m
            %r = bitcast {bits} %o to {{a}}"""
        return self._inline("poisoned", body, [x, mask], x.dtype)

    def prefetch(self, pointer: object) -> None:
        read, keep_in_every_level, data = (integer(n, INT32) for n in (0, 3, 1))
        self.code.run_intrinsic("prefetch", pointer, read, keep_in_every_level, data)

    def store_non_temporal(self, address: Value, vector: Value) -> None:
        """Saves reading the line first. The address is aligned, and a `fence` must follow."""
        alignment = min(vector.lanes * vector.dtype.itemsize, 64)
        body = f"""%p = inttoptr i64 %a1 to ptr
            store {{a}} %a0, ptr %p, align {alignment}, !nontemporal !{{{{i32 1}}}}
            %r = freeze {{a}} %a0"""
        self._inline("bypass", body, [vector, address], vector.dtype)

    def fence(self) -> None:
        self._inline("fence", "fence seq_cst\n%r = freeze i64 %a0", [integer(0)], INT64)

    def peek(self, address: Value) -> Value:
        """Read a word that other threads may be writing."""
        body = "%p = inttoptr i64 %a0 to ptr\n%r = load atomic i64, ptr %p monotonic, align 8"
        return self._inline("peek", body, [address], INT64)

    def post(self, address: Value, word: Value) -> None:
        body = "%p = inttoptr i64 %a0 to ptr\n%r = atomicrmw min ptr %p, i64 %a1 monotonic"
        self._inline("post", body, [address, word], INT64)

    def _product(self, a: Value, b: Value) -> Value:
        # Unfenced, LLVM fuses a product into some of the sums that use it and not into others:
        # `x * s - max(x * s)` would not be 0 at the maximum.
        return self._fenced(primitive(Op.MUL, a, b))

    def _fenced(self, x: Value) -> Value:
        return self.code.intrinsic("arithmetic.fence", [x], x.dtype, x.lanes)

    def _cast(self, x: Value, dtype: DType) -> Value | None:
        half = _llvm_type(FLOAT16, x.lanes, half=True)
        if self.cpu.float16 and x.dtype == FLOAT16 and dtype == FLOAT32:
            body = f"%h = bitcast {{a}} %a0 to {half}\n%r = fpext {half} %h to {{r}}"
            # Unfenced, LLVM makes a maximum of such values a blend of halves, over twice as slow.
            return self._fenced(self._inline("widen", body, [x], dtype))
        if self.cpu.float16 and x.dtype == FLOAT32 and dtype == FLOAT16:
            body = f"%h = fptrunc {{a}} %a0 to {half}\n%r = bitcast {half} %h to {{r}}"
            return self._inline("narrow", body, [x], dtype)
        if x.dtype in (FLOAT32, FLOAT64) and dtype in CONVERTIBLE:
            # Out of range, LLVM's result would be poison.
            convert = "fptoui" if dtype.kind == "u" else "fptosi"
            body = f"%p = {convert} {{a}} %a0 to {{r}}\n%r = freeze {{r}} %p"
            return self._inline(convert, body, [x], dtype)
        return None

    def _lane_by_lane(self, function: str, args: Sequence[Value]) -> Value:
        dtype, lanes = args[0].dtype, args[0].lanes
        results = []
        for lane in range(lanes):
            operands = [self.code.shuffle([arg], [lane]) for arg in args]
            results.append(self.code.call(function, operands, dtype))
        return self.code.shuffle(results, range(lanes))

    def _inline(self, stem: str, body: str, args: Sequence[Value], dtype: DType) -> Value:
        """Call LLVM text that computes %r from %a0, %a1 and so on; {a} and {r} are their types."""
        lanes = args[0].lanes
        name = f"{stem}.{type_name(args[0].dtype, lanes)}.{dtype.name}"
        if name not in self.definitions:
            types, result = [_llvm_type(x.dtype, x.lanes) for x in args], _llvm_type(dtype, lanes)
            parameters = ", ".join(f"{of} %a{number}" for number, of in enumerate(types))
            lines = body.format(a=types[0], r=result)
            header = f"define linkonce_odr {result} @{name}({parameters})"
            self.definitions[name] = f"{header} {{\n{lines}\nret {result} %r\n}}"
        return self.code.call(name, args, dtype, lanes)
