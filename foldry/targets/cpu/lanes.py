"""Vector values on a CPU: loads, stores and arithmetic, with lanes along one loop of the nest."""

from collections.abc import Mapping, Sequence

from foldry.compiler import places
from foldry.compiler.ir import Node
from foldry.compiler.kernel import Place, Store
from foldry.compiler.nest import Nest
from foldry.dtypes import BOOL
from foldry.schedules.machines import Cpu
from foldry.targets.cpu import transposes
from foldry.targets.cpu.instructions import Instructions
from foldry.targets.emitter import Emitter
from foldry.targets.tir import Code, Int, Value, integer, ramp, stored_type


class LaneEmitter(Emitter):
    """Only values that change along the loop `lane` are vectors. Its counter is the first lane."""

    def __init__(
        self, nest: Nest, code: Code, words: Mapping[str, Value], cpu: Cpu, lane: int, lanes: int
    ) -> None:
        super().__init__(nest, code, words)
        self.cpu, self.lane, self.lanes = cpu, lane, lanes
        self.instructions = Instructions(code, cpu)
        self.arrays = {
            number: code.at(integer(self.size(operand.address)), stored_type(operand.dtype))
            for number, operand in nest.used_operands.items()
        }

    def instruction(self, node: Node, args: Sequence[Value]) -> Value | None:
        return self.instructions.operate(node, args)

    def operate(self, node: Node, args: Sequence[Value]) -> Value:
        if node.op == "keep":
            self._write([node.attr], args)
            return args[0]
        if node.op == "recall":
            return self._read([node.attr])[0]
        return super().operate(node, args)

    def any_lane(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.instructions.intrinsic("vector.reduce.or", [mask], BOOL, 1)

    def position(self, node: Node) -> Value:
        start = integer(self.size(self.nest.operands[node.attr.operand].address))
        if node.args:
            index = self._gathered_index(node)
            return index + start.splat(index.lanes)
        # Lane numbers are added last, so that the vector of them is a constant of the loop.
        first = (start + self.index(node.attr)).cast(node.dtype)
        stride, lanes = self._along_lanes(node.attr)
        steps = ramp(integer(0, node.dtype), integer(stride).cast(node.dtype), lanes)
        return first.splat(lanes) + steps

    def load(self, loads: Sequence[Node]) -> None:
        direct = {node.attr: node for node in loads if not node.args}
        for run in places.runs(direct):
            self.known.update(zip((direct[place] for place in run), self._read(run), strict=True))
        for node in loads:
            if node.args:
                element = self.arrays[node.attr.operand][self._gathered_index(node)]
                self.known[node] = element.cast(node.dtype)

    def store(self, stores: Sequence[Store]) -> None:
        computed = self.evaluate([store.value for store in stores])
        values = dict(zip((store.place for store in stores), computed, strict=True))
        for run in places.runs(values):
            self._write(run, [values[place] for place in run])

    def _along_lanes(self, place: Place) -> tuple[Int, int]:
        """The stride from lane to lane, and the number of lanes."""
        stride = self.nest.operands[place.operand].strides[self.lane]
        return self.size(stride), 1 if stride == 0 else self.lanes

    def _gathered_index(self, node: Node) -> Value:
        stride, lanes = self._along_lanes(node.attr)
        indices = self.evaluate(node.args)
        width = max(lanes, *(index.lanes for index in indices))
        total = ramp(self.index(node.attr), stride, lanes).splat(width)
        for index, step in zip(
            indices, self.nest.operands[node.attr.operand].gathered, strict=False
        ):
            total += index.splat(width) * integer(self.size(step)).splat(width)
        return total

    def _read(self, run: Sequence[Place]) -> list[Value]:
        array, first = self.arrays[run[0].operand], self.index(run[0])
        stride, lanes = self._along_lanes(run[0])
        if lanes == 1 or stride == 1:
            values = [array[ramp(first + n, 1, lanes)] for n in range(len(run))]
        elif stride == -1:
            rising = (array[ramp(first + (n + 1 - lanes), 1, lanes)] for n in range(len(run)))
            values = [self.code.shuffle([vector], range(lanes)[::-1]) for vector in rising]
        else:
            values = transposes.load_columns(array, first, stride, len(run), lanes)
        return [value.cast(self.nest.operands[run[0].operand].dtype) for value in values]

    def _write(self, run: Sequence[Place], values: Sequence[Value]) -> None:
        array, first = self.arrays[run[0].operand], self.index(run[0])
        stride, lanes = self._along_lanes(run[0])
        vectors = [value.cast(array.dtype).splat(lanes) for value in values]
        if lanes > 1 and stride not in (1, -1):
            transposes.store_columns(array, first, stride, vectors)
            return
        for n, vector in enumerate(vectors):
            if stride == -1:
                vector, n = self.code.shuffle([vector], range(lanes)[::-1]), n + 1 - lanes
            array[ramp(first + n, 1, lanes)] = vector
