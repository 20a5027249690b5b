"""Several rows side by side, so that short ones share their loops and hide each other's latency.

Within a row, lanes run along it. Whatever is computed once a row has a lane for each row instead,
and one transposing merge leads from the first kind of vector to the second. A nested
reduction's rows are the steps of the reduction around it.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Store
from foldry.compiler.passes import residency
from foldry.core import dtypes
from foldry.schedules.cpu.preset import group_loop
from foldry.targets.cpu.loops import LoopEmitter
from foldry.targets.tir.accumulator import Accumulator
from foldry.targets.tir.code import Value


class AbreastEmitter(LoopEmitter):
    def run(self, begin: Value, end: Value) -> None:
        self.rows, self.role = group_loop(self.nest, self.lane), self.nest.loops[self.lane].role
        self.along_a_row = self.lane, self.lanes, self.schedule
        self.lane, self.lanes = self.rows, self.schedule.abreast
        self.schedule = replace(self.schedule, unroll=1)  # the rows already fill the registers
        super().run(begin, end)

    @contextlib.contextmanager
    def _within_rows(self) -> Iterator[None]:
        across_rows = self.lane, self.lanes, self.schedule
        self.lane, self.lanes, self.schedule = self.along_a_row
        with self.scope():
            yield
        self.lane, self.lanes, self.schedule = across_rows

    def fold(self, folds: Sequence[Node]) -> None:
        if folds[0].role != self.role:
            super().fold(folds)
            return
        totals = [Accumulator(self, fold, 1, 8, self.schedule.abreast) for fold in folds]
        for total in totals:
            total.reset()
        copies = [
            [fold.with_args(args) for args in self._for_each_row(fold.args)] for fold in folds
        ]
        with self._within_rows():
            groups = [[self.accumulator(copy, self.lane) for copy in rows] for rows in copies]

            def end_block() -> None:
                for total, rows in zip(totals, groups, strict=True):
                    total.add(self.merge_lanes(total.reducer, [_with_room(row) for row in rows]))

            self.accumulate([row for rows in groups for row in rows], end_block=end_block)
        for fold, total in zip(folds, totals, strict=True):
            state = total.result()
            if self.rows not in self.nest.free(fold):
                state = [self.code.shuffle([field], [0]) for field in state]
            self.finish(fold, state)

    def map(self, stores: Sequence[Store]) -> None:
        if self.role != Role.REDUCED:
            super().map(stores)
            return
        copies = [
            Store(self.nest.moved(store.place, self.rows, row), value, per_element=True)
            for row, values in enumerate(self._for_each_row([store.value for store in stores]))
            for store, value in zip(stores, values, strict=True)
        ]
        with self._within_rows():
            super().map(copies)

    def _for_each_row(self, roots: Sequence[Node]) -> list[tuple[Node, ...]]:
        """The expressions of each row's elements, with its own lane of what is already computed."""
        reduced = self.nest.of(self.role)

        def is_per_row(node: Node) -> bool:
            return node.op is not Op.CONST and self.nest.free(node).isdisjoint(reduced)

        shared = list(filter(is_per_row, ir.walk(roots, is_per_row)))
        values = self.evaluate(shared)
        copies = []
        for row in range(self.schedule.abreast):
            names = {}
            for node, value in zip(shared, values, strict=True):
                lane = row % value.lanes
                names[node] = ir.variable((node, lane), node.dtype)
                self.known[names[node]] = self.code.shuffle([value], [lane])
            own = residency.for_row(self.nest, ir.substitute(roots, names), row)
            copies.append(self.nest.shifted(own, self.rows, row))
        return copies


def _with_room(row: Accumulator) -> list[Value]:
    """Its block's state, with narrow integers twice as wide, which holds the sum of their lanes."""
    return [
        field.cast(dtypes.integer(field.dtype.kind, 2 * field.dtype.itemsize))
        if field.dtype.kind in "iu" and field.dtype != total.dtype
        else field
        for field, total in zip(row.take(), row.total, strict=True)
    ]
