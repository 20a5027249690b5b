"""One thread's values on a GPU: arithmetic, and memory accesses of up to 16 bytes."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, places
from foldry.compiler.ir.kernel import Place, Store
from foldry.compiler.ir.tree import Tree
from foldry.core import dtypes, sizes
from foldry.core.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64
from foldry.targets.tir.code import Value, integer, primitive
from foldry.targets.tir.cuda_code import REINTERPRET, CudaCode
from foldry.targets.tir.walker import Walker

# Stands in for TVM's own, which wants headers that NVRTC does not ship with.
PRELUDE = """\
typedef long int64_t;
typedef unsigned long uint64_t;
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;

static __device__ __forceinline__ float from_half(ushort bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

static __device__ __forceinline__ ushort to_half(float value) {
  ushort bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

static __device__ __forceinline__ float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

static __device__ __forceinline__ float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// As __ldg, and has the L2 cache fetch the whole 128-byte line.
static __device__ __forceinline__ uint load_line(const uint* at) {
  uint v;
  asm("ld.global.nc.L2::128B.u32 %0, [%1];" : "=r"(v) : "l"(at));
  return v;
}

static __device__ __forceinline__ uint2 load_line(const uint2* at) {
  uint2 v;
  asm("ld.global.nc.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(at));
  return v;
}

static __device__ __forceinline__ uint4 load_line(const uint4* at) {
  uint4 v;
  asm("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
      : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at));
  return v;
}

"""

_LIBRARY = {
    op: op.value for op in (*ir.FUNCTIONS, Op.SQRT, Op.FMA, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT)
}
_LIBRARY[Op.ABS] = "fabs"
_WRAPPING = Op.ADD, Op.SUB, Op.MUL, Op.SHL


class ScalarEmitter(Walker):
    code: CudaCode

    def __init__(
        self, loops: Tree, code: CudaCode, words: Mapping[str, Value], widths: Sequence[int]
    ) -> None:
        super().__init__(loops, code, words, INT32 if loops.nest.compact else INT64)
        self.widths = dict(enumerate(widths))  # of the accesses that are sure to be aligned

    def constant(self, node: Node) -> Value:
        value = ir.value_of(node)
        # TVM prints a double to 15 digits only, and needs a header for infinity and NaN.
        if node.dtype == FLOAT64 or (node.dtype == FLOAT32 and not np.isfinite(value)):
            bits = REINTERPRET[node.dtype][0]
            return self.code.bitcast(integer(int(value.view(bits)), bits), node.dtype)
        return super().constant(node)

    def instruction(self, node: Node, args: Sequence[Value]) -> Value | None:
        op, dtype, code = node.op, node.dtype, self.code
        if op is Op.CAST:
            halves = {(FLOAT16, FLOAT32): "from_half", (FLOAT32, FLOAT16): "to_half"}
            function = halves.get((args[0].dtype, dtype))
            return code.call(function, dtype, *args) if function else None
        if op in (Op.MAX, Op.MIN) and dtype != BOOL:
            if dtype == FLOAT32:
                return code.call(f"{op}_or_nan", dtype, *args)
            a, b = args
            wins = b < a if op is Op.MAX else a < b
            if dtype.kind == "f":
                wins = ~(~wins & primitive(Op.EQ, a, a))
            return code.select(wins, a, b)
        if dtype.kind in "iu" and op in _WRAPPING:  # in C, only unsigned arithmetic wraps
            unsigned = UINT64 if dtype.itemsize == 8 else UINT32
            result = primitive(op, *(arg.cast(unsigned) for arg in args))
            return code.let(result.cast(dtype).tir, dtype)
        if dtype.kind != "f":
            return None
        if op is Op.MUL:  # the one product that no compiler flag can fuse into a sum
            return code.call("__fmul_rn" if dtype == FLOAT32 else "__dmul_rn", dtype, *args)
        if op is Op.NEG:
            return code.call("-", dtype, *args)
        name = node.name if op is Op.LIBM else _LIBRARY.get(op)
        return code.call(name + "f" * (dtype == FLOAT32), dtype, *args) if name else None

    def position(self, node: Node) -> Value:
        start = integer(self.code.size(self.nest.operands[node.place.operand].address, self.words))
        return self.code.let(
            (start.cast(node.dtype) + self._index(node).cast(node.dtype)).tir, node.dtype
        )

    def load(self, loads: Sequence[Node]) -> None:
        direct = {node.place: node for node in loads if not node.args}
        for run in self._accesses(direct):
            values = self._read(run[0].operand, self.index(run[0]), len(run))
            self.known.update(zip((direct[place] for place in run), values, strict=True))
        for node in loads:
            if node.args:
                (self.known[node],) = self._read(node.place.operand, self._index(node), 1)

    def store(self, stores: Sequence[Store]) -> None:
        computed = self.evaluate([store.value for store in stores])
        values = dict(zip((store.place for store in stores), computed, strict=True))
        for run in places.runs(values):
            accesses = self._accesses(run)
            pieces = [(each[0], self._pack([values[place] for place in each])) for each in accesses]
            self.write_run(len(run), pieces)

    def write_run(self, length: int, pieces: Sequence[tuple[Place, Value]]) -> None:
        """Store `length` neighbours, packed into pieces that are each one access."""
        for place, piece in pieces:
            self.code.write(self.address(place.operand, self.index(place)), piece)

    def _index(self, node: Node) -> Value:
        index = self.index(node.place)
        steps = self.nest.operands[node.place.operand].gathered
        for value, step in zip(self.evaluate(node.args), steps, strict=False):
            index = index.cast(INT64) + value * self.code.size(step, self.words)
        return index

    def _accesses(self, wanted: Iterable[Place]) -> Iterator[list[Place]]:
        """Runs of neighbours, each as long as its alignment allows."""
        for run in places.runs(wanted):
            while run:
                width = self.widths.get(run[0].operand, 1)
                while width > len(run) or sizes.split_constant(run[0].offset)[1] % width:
                    width //= 2
                yield run[:width]
                run = run[width:]

    @abstractmethod
    def splits_lines(self, operand: int, count: int) -> bool:
        """Whether accesses of `count` elements leave parts of cache lines to other warps."""

    def address(self, operand: int, index: Value) -> Value:
        start = integer(self.code.size(self.nest.operands[operand].address, self.words))
        return start + index.cast(INT64) * self.nest.operands[operand].dtype.itemsize

    def _read(self, operand: int, index: Value, count: int) -> list[Value]:
        """Memory moves as unsigned words of up to 4 bytes, which are then taken apart."""
        code, dtype = self.code, self.nest.operands[operand].dtype
        size = dtype.itemsize
        word = dtypes.integer("u", min(count * size, 4))
        lanes = count * size // word.itemsize
        loaded = code.read(
            self.address(operand, index), word, lanes, self.splits_lines(operand, count)
        )
        words = [code.shuffle([loaded], [lane]) for lane in range(lanes)]
        if size == 8:
            pairs = zip(words[::2], words[1::2], strict=True)
            fields = [_joined([low.cast(UINT64), high.cast(UINT64)], 32) for low, high in pairs]
        else:
            shifts = range(0, 8 * word.itemsize, 8 * size)
            fields = [_shifted(Op.SHR, x, bits) for x in words for bits in shifts]
        bits = dtypes.integer("u", size)
        return [code.bitcast(code.let(field.cast(bits).tir, bits), dtype) for field in fields]

    def _pack(self, values: Sequence[Value]) -> Value:
        size = values[0].dtype.itemsize
        fields = [self.code.bitcast(value, dtypes.integer("u", size)) for value in values]
        if size == 8:
            words = [_shifted(Op.SHR, x, bits).cast(UINT32) for x in fields for bits in (0, 32)]
        else:
            word = dtypes.integer("u", min(len(fields) * size, 4))
            groups = (fields[n : n + 4 // size] for n in range(0, len(fields), 4 // size))
            words = [_joined([x.cast(UINT32) for x in xs], 8 * size).cast(word) for xs in groups]
        named = [self.code.let(word.tir, word.dtype) for word in words]
        return self.code.shuffle(named, range(len(named)))


def _shifted(shift: Op, x: Value, bits: int) -> Value:
    return primitive(shift, x, integer(bits, x.dtype)) if bits else x


def _joined(fields: Sequence[Value], bits: int) -> Value:
    """The first field lowest."""
    whole = fields[0]
    for number, field in enumerate(fields[1:], 1):
        whole = primitive(Op.OR, whole, _shifted(Op.SHL, field, number * bits))
    return whole
