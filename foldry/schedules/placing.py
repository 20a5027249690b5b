"""Builds the loop tree: puts each fold, and each value that loops share, as far out as it can go.

    for i: for r: out[i, r] = x[i, r] / sum(x[i, r] for r)

    for i:
        total = sum(x[i, r] for r)
        for r: out[i, r] = x[i, r] / total

This is loop-invariant code motion. Folds that become ready together share their loops.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Store, stages
from foldry.compiler.ir.nest import GONE, Nest
from foldry.compiler.ir.tree import (
    Body,
    Fold,
    For,
    Kind,
    Let,
    Level,
    Map,
    Prefetch,
    Statement,
    Tasks,
    Tree,
    Update,
    Write,
    find,
)
from foldry.compiler.passes import fallbacks, searching
from foldry.schedules import prefetching
from foldry.schedules.loops import Loops

_LEAST_NON_TEMPORAL_BYTES = 16  # No instruction writes a narrower vector past the cache.


def build(nest: Nest, loops: Loops) -> Tree:
    return Tree(nest, loops.levels, _Placer(nest, loops).run(), loops.buffer, loops.threads)


def stops_early(nest: Nest, loops: Loops) -> bool:
    """Rows that share their loops would have to wait for each other."""
    is_alone = max(loops.widths().values(), default=1) == 1 and not loops.of(Role.KEPT, loops.flat)
    return loops.search and is_alone and searching.may_stop_early(nest.stores)


@dataclass(frozen=True)
class _Scope:
    axes: frozenset[int] = frozenset()  # The loops around have fixed the position along these.
    lane: Level | None = None
    done: set[Node] = field(default_factory=set)


_Inside = Callable[[_Scope], Sequence[Statement]]


class _Placer:
    def __init__(self, nest: Nest, loops: Loops) -> None:
        self.nest, self.loops = nest, loops
        self.flat = [level for level in loops.flat if nest.loops[level.axis].role != GONE]
        self.inner = [level for level in loops.rolled if level.in_state]

    def run(self) -> Body:
        outer = [level for level in self.loops.of(Role.KEPT) if not level.in_state]
        tasks = tuple(level for level in outer if level.kind is Kind.TASK)
        serial = [*outer[len(tasks) :], *self.loops.of(Role.KEPT, self.flat)]
        shared = self._hoist(self.nest.values, top := _Scope())
        jammed, scope = self._enter(tasks, top)
        body = self._within(serial, self.nest.values, scope, self._row)
        return *shared, Tasks(tasks, jammed, body)

    def _row(self, scope: _Scope) -> Body:
        """What is left once all the outer kept loops are open."""
        body = self._hoist(self.nest.values, scope, with_state=True) if self.inner else []
        if once := tuple(store for store in self.nest.stores if not store.per_element):
            values = [store.value for store in once]
            body += self._within(self.inner, values, scope, lambda _: [Write(once)])
        if mapped := tuple(store for store in self.nest.stores if store.per_element):
            body += self._map(mapped, scope)
        return tuple(body)

    def _map(self, stores: tuple[Store, ...], scope: _Scope) -> Body:
        values, levels = [store.value for store in stores], self._levels(Role.REDUCED, self.inner)
        place = stores[0].place if self._is_non_temporal(stores) else None

        def inside(scope: _Scope) -> Body:
            return *self._prefetch(values, scope, results=False), Write(stores)

        shared = self._hoist(values, scope)
        body = self._loop(levels, values, scope, inside, is_fold=False)
        return *shared, Map(stores, body, self._across(levels, scope), place)

    def _fold(self, folds: Sequence[Node], state: Sequence[Level], scope: _Scope) -> Body:
        role, values = folds[0].role, [value for fold in folds for value in fold.args]
        levels, is_stage = self._levels(role, state), role == Role.REDUCED
        mapped = [store for store in self.nest.stores if store.per_element]

        def inside(scope: _Scope) -> Body:
            results = not self._is_non_temporal(mapped)
            return *(self._prefetch(values, scope, results) if is_stage else ()), Update(
                tuple(folds)
            )

        shared = self._hoist(values, scope)
        return *shared, Fold(
            tuple(folds),
            tuple(self.loops.of(role, self.loops.levels)),
            self._with_jammed(state),
            self._loop(levels, values, scope, inside),
            self._across(levels, scope) if self._follows_lanes(folds, scope) else None,
            searches=is_stage and self.loops.search,
            stops_early=is_stage and self._stops_early(scope),
        )

    def _hoist(
        self, roots: Sequence[Node], scope: _Scope, with_state: bool = False
    ) -> list[Statement]:
        """Computes all that the open loops determine: first the folds, and then the rest."""
        body: list[Statement] = []
        while siblings := self._ready_folds(roots, scope, with_state):
            for (_, state), folds in siblings.items():
                body += self._fold(folds, state, scope)
                scope.done.update(folds)
            body += self._redone_rows(roots, scope) if with_state else ()

        def is_ready(node: Node) -> bool:
            return self.nest.free(node) <= scope.axes

        def stop(node: Node) -> bool:
            return node in scope.done or node.op is Op.REFOLD or is_ready(node)

        if not all(map(is_ready, roots)):  # Otherwise the statement that needs them is next.
            shared = (node for node in ir.walk(roots, stop) if node not in scope.done)
            if values := tuple(filter(is_ready, shared)):
                body.append(Let(values))
                scope.done.update(values)
        return body

    def _ready_folds(
        self, roots: Sequence[Node], scope: _Scope, with_state: bool
    ) -> dict[tuple[int, tuple[Level, ...]], list[Node]]:
        """Those that wait for no other, by their role and by the axes of their states."""
        waiting: set[Node] = set()
        siblings: dict[tuple[int, tuple[Level, ...]], list[Node]] = {}
        for node in ir.walk(roots, scope.done.__contains__):
            if node in scope.done:
                continue
            if not waiting.isdisjoint(node.args):
                waiting.add(node)
            elif node.op is Op.REDUCE:
                state = self._state_of(node) if with_state and node.role == Role.REDUCED else ()
                if self.nest.free(node) <= scope.axes.union(level.axis for level in state):
                    waiting.add(node)
                    siblings.setdefault((node.role, state), []).append(node)
        return siblings

    def _redone_rows(self, roots: Sequence[Node], scope: _Scope) -> list[Statement]:
        """A fallback is decided once for each state, and not in each tile of a later stage."""
        body: list[Statement] = []
        for node in fallbacks.of_stages(roots):
            is_ready = scope.done.issuperset(itertools.chain(*stages([node])))
            if is_ready and node not in scope.done and (state := self._state_of(node)):
                let = Let((node,), self._with_jammed(state))
                body += self._within(state, [node], scope, lambda _, let=let: [let])  # type: ignore[misc]
                scope.done.add(node)
        return body

    def _state_of(self, node: Node) -> tuple[Level, ...]:
        return tuple(level for level in self.inner if level.axis in self.nest.free(node))

    def _with_jammed(self, state: Sequence[Level]) -> tuple[Level, ...]:
        axes = {level.axis for level in state}
        return *state, *(level for level in self.loops.jammed if level.axis in axes)

    def _levels(self, role: int, state: Sequence[Level]) -> list[Level]:
        loops = self.loops
        return [x for x in (*loops.rolled, *self.flat) if loops.role(x) == role or x in state]

    def _enter(self, levels: Sequence[Level], scope: _Scope) -> tuple[tuple[Level, ...], _Scope]:
        axes = {level.axis for level in levels if not level.inner_step}
        jammed = tuple(level for level in self.loops.jammed if level.axis in axes)
        lane = find(jammed, Kind.LANE) or scope.lane
        return jammed, _Scope(scope.axes | axes, lane, set(scope.done))

    def _within(
        self,
        levels: Sequence[Level],
        roots: Sequence[Node],
        scope: _Scope,
        inside: _Inside,
        is_fold: bool = True,
    ) -> Body:
        return *self._hoist(roots, scope), *self._loop(levels, roots, scope, inside, is_fold)

    def _loop(
        self,
        levels: Sequence[Level],
        roots: Sequence[Node],
        scope: _Scope,
        inside: _Inside,
        is_fold: bool = True,
    ) -> Body:
        if not levels:
            return tuple(inside(scope))
        level, *rest = levels
        jammed, scope = self._enter([level], scope)
        if not is_fold:  # Only a fold reads from memory, so a map gains nothing from streams.
            jammed = tuple(
                x._replace(kind=Kind.UNROLLED) if x.kind is Kind.STREAM else x for x in jammed
            )
        is_innermost = self.loops.role(level) != Role.KEPT and all(x.in_state for x in rest)
        return (
            For(level, jammed, self._within(rest, roots, scope, inside, is_fold), is_innermost),
        )

    def _across(self, levels: Sequence[Level], scope: _Scope) -> Level | None:
        has_lanes = any(lane.axis == level.axis for lane in self.loops.lanes for level in levels)
        return scope.lane if has_lanes else None

    def _follows_lanes(self, folds: Sequence[Node], scope: _Scope) -> bool:
        return any(scope.lane and scope.lane.axis in self.nest.free(fold) for fold in folds)

    def _stops_early(self, scope: _Scope) -> bool:
        """Chunks tell each other through a word for each row, which a shared fold does not have."""
        word = self.nest.window and self.nest.window.settled
        has_word = not word or self.nest.moves(word.operand) <= scope.axes
        return has_word and stops_early(self.nest, self.loops)

    def _is_non_temporal(self, stores: Sequence[Store]) -> bool:
        if not self.loops.non_temporal or len(stores) != 1:
            return False
        row, (lane,) = self.nest.operands[stores[0].place.operand], self.loops.lanes
        is_wide = lane.trips * row.dtype.itemsize >= _LEAST_NON_TEMPORAL_BYTES
        return is_wide and row.strides[lane.axis] == 1

    def _prefetch(self, roots: Sequence[Node], scope: _Scope, results: bool) -> Body:
        if not self.loops.prefetch:
            return ()
        # A fold of a broadcast runs before the loop over the rows, and so has no next one.
        ahead = prefetching.places(self.nest, self.loops, roots, results)
        places = tuple(place for place in ahead if self.nest.moves(place.operand) <= scope.axes)
        return (Prefetch(places),) if places else ()
