"""Vector values on a CPU: loads, stores and arithmetic, with lanes along one loop of the nest."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, places
from foldry.compiler.ir.kernel import Place, Store
from foldry.compiler.ir.reducers import Reducer
from foldry.compiler.ir.tree import Tree
from foldry.core.dtypes import BOOL
from foldry.schedules.cpu.machines import Cpu
from foldry.targets.cpu import transposes
from foldry.targets.cpu.instructions import Instructions
from foldry.targets.tir.code import Int, Value, integer, ramp, stored_type
from foldry.targets.tir.llvm_code import LlvmCode
from foldry.targets.tir.walker import Walker

_INTERLEAVED = 4  # registers: logsumexp is then 1.4 times as fast as with one, and more would spill


class LaneEmitter(Walker):
    """Only values that change along the axis `lane` are vectors. Its counter is the first lane."""

    def __init__(self, loops: Tree, code: LlvmCode, words: Mapping[str, Value], cpu: Cpu) -> None:
        super().__init__(loops, code, words)
        self.cpu, self.instructions = cpu, Instructions(code, cpu)
        self.lane: int | None = None
        self.lanes = 1
        self.non_temporal: int | None = None  # an operand whose vectors are aligned just now
        self.arrays = {
            number: code.at(integer(self.size(operand.address)), stored_type(operand.dtype))
            for number, operand in self.nest.used_operands.items()
        }

    def instruction(self, node: Node, args: Sequence[Value]) -> Value | None:
        return self.instructions.operate(node, args)

    def operate(self, node: Node, args: Sequence[Value]) -> Value:
        if node.op is Op.KEEP:
            self._write([node.place], args)
            return args[0]
        if node.op is Op.RECALL:
            return self._read([node.place])[0]
        return super().operate(node, args)

    def compute_all(self, nodes: Sequence[Node]) -> None:
        """Calls of one function go as one wide vector, since each long chain would stall alone."""
        for calls in _independent_calls(nodes) if self.lanes > 1 else []:
            room = _INTERLEAVED * self.cpu.vector_bytes // (self.lanes * calls[0].dtype.itemsize)
            for start in range(0, len(calls) - 1, room) if room > 1 else []:
                self._call_together(calls[start : start + room])
        super().compute_all(nodes)

    def _call_together(self, calls: Sequence[Node]) -> None:
        operands = [self.evaluate(call.args) for call in calls]
        widths = {max(value.lanes for value in values) for values in operands}
        if len(widths) > 1 or (lanes := widths.pop()) == 1:
            return
        every = range(len(calls) * lanes)
        wide = [
            self.code.shuffle([value.splat(lanes) for value in values], every)
            for values in zip(*operands, strict=True)
        ]
        result = self.operate(calls[0], wide)
        for call, first in zip(calls, every[::lanes], strict=True):
            self.known[call] = self.code.shuffle([result], range(first, first + lanes))

    @contextlib.contextmanager
    def serially(self, role: int) -> Iterator[list[int]]:
        with super().serially(role) as loops:
            lanes, self.lanes = self.lanes, 1 if self.lane in loops else self.lanes
            yield loops
            self.lanes = lanes

    def lanes_of(self, node: Node) -> int:
        return self.lanes if self.lane in self.nest.free(node) else 1

    def any_lane(self, mask: Value) -> Value:
        if mask.lanes == 1:
            return mask
        return self.instructions.code.intrinsic("vector.reduce.or", [mask], BOOL, 1)

    def merge_lanes(self, reducer: Reducer, states: Sequence[Sequence[Value]]) -> list[Value]:
        """One state, whose lane `i` is that of all the lanes of `states[i]` together."""
        period = 1
        while len(states) > 1:
            lanes, itemsize = states[0][0].lanes, states[0][0].dtype.itemsize
            block = min(max(16 // itemsize, 2 * period), lanes)  # cheapest within 16 bytes
            picks = transposes.interleavings(lanes, block, period)
            merged = []
            for a, b in zip(states[::2], states[1::2], strict=True):
                pairs = list(zip(a, b, strict=True))
                low, high = ([self.code.shuffle(pair, pick) for pair in pairs] for pick in picks)
                merged.append(self.combine(reducer, low, high))
            states, period = merged, 2 * period
        state = list(states[0])
        while (half := state[0].lanes // 2) >= period:
            low, high = (
                [self.code.shuffle([field], range(start, start + half)) for field in state]
                for start in (0, half)
            )
            state = self.combine(reducer, low, high)
        return state

    def position(self, node: Node) -> Value:
        start = integer(self.size(self.nest.operands[node.place.operand].address))
        if node.args:
            index = self._gathered_index(node)
            return index + start.splat(index.lanes)
        # Lane numbers are added last, so that the vector of them is a constant of the loop.
        first = (start + self.index(node.place)).cast(node.dtype)
        stride, lanes = self._along_lanes(node.place)
        steps = ramp(integer(0, node.dtype), integer(stride).cast(node.dtype), lanes)
        return first.splat(lanes) + steps

    def load(self, loads: Sequence[Node]) -> None:
        direct = {node.place: node for node in loads if not node.args}
        for run in places.runs(direct):
            self.known.update(zip((direct[place] for place in run), self._read(run), strict=True))
        for node in loads:
            if node.args:
                element = self.arrays[node.place.operand][self._gathered_index(node)]
                self.known[node] = element.cast(node.dtype)

    def store(self, stores: Sequence[Store]) -> None:
        computed = self.evaluate([store.value for store in stores])
        values = dict(zip((store.place for store in stores), computed, strict=True))
        for run in places.runs(values):
            self._write(run, [values[place] for place in run])

    def _along_lanes(self, place: Place) -> tuple[Int, int]:
        """The stride from lane to lane, and the number of lanes."""
        stride = 0 if self.lane is None else self.nest.operands[place.operand].strides[self.lane]
        return self.size(stride), 1 if stride == 0 else self.lanes

    def _gathered_index(self, node: Node) -> Value:
        stride, lanes = self._along_lanes(node.place)
        indices = self.evaluate(node.args)
        steps = self.nest.operands[node.place.operand].gathered
        width = max(index.lanes for index in indices)
        if width == 1:  # The lanes lie within one row, and a ramp lets them load as one vector.
            moves = (x * integer(self.size(n)) for x, n in zip(indices, steps, strict=False))
            return ramp(sum(moves, integer(self.index(node.place))), stride, lanes)
        total = ramp(self.index(node.place), stride, lanes).splat(width)
        for index, step in zip(indices, steps, strict=False):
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
        is_bool = self.nest.operands[run[0].operand].dtype == BOOL
        return list(map(self.instructions.truth, values)) if is_bool else values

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
            if run[0].operand == self.non_temporal:
                self.instructions.store_non_temporal(array.address_of(first + n), vector)
            else:
                array[ramp(first + n, 1, lanes)] = vector


def _independent_calls(nodes: Sequence[Node]) -> list[list[Node]]:
    """Groups of calls of one function. None needs another of its own group, or of a later one."""
    depths: dict[Node, int] = {}
    groups: dict[tuple[int, object], list[Node]] = {}
    for node in nodes:
        depths[node] = max((depths.get(arg, 0) for arg in node.args), default=0)
        if node.op in ir.FUNCTIONS:
            depths[node] += 1
            groups.setdefault((depths[node], (node.op, node.attr, node.dtype)), []).append(node)
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]
