"""What the scheduling rules need to know about a kernel's expressions."""

import functools
from dataclasses import dataclass, replace

from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.compiler.ir.kernel import Kernel, is_stage_result, stages
from foldry.compiler.passes import fallbacks, one_pass, residency, searching
from foldry.compiler.passes.accumulation import accumulation, total_types
from foldry.core.dtypes import BOOL, HALVES

_FREE = (Op.CONST, Op.PARAM, Op.PART, Op.BITCAST)
_INSTRUCTIONS = {Op.DIV: 4, Op.SQRT: 6, Op.QUOT: 40, Op.REM: 40, Op.POW: 60, Op.EXP: 14}


@dataclass(frozen=True)
class Profile:
    instructions: int  # for each element, roughly
    chained: bool  # whether that includes a function, whose instructions each wait for the last
    lane_bytes: int  # the type size that should fill a vector
    streams: int  # operands read or written for each element
    stages: int
    merged_stages: int  # after those that can have merged into one pass
    mapped: int  # how many values it stores for each element of a row
    state_bytes: int  # of all its stages, for one row, after they have merged
    unmerged_state_bytes: int  # or before, if that is more
    fields: int  # in the states of its widest stage
    kept_rows: int  # how many rows of costly values residency would keep
    kept_itemsize: int  # of the widest of those
    searches: bool  # whether a fold looks for one element
    stops_early: bool
    search_bytes: int  # `lane_bytes` for a search, which has one index a tile
    size: int  # instructions in the code for one element, with those that run once a row

    @property
    def maps(self) -> bool:
        return self.mapped > 0

    @property
    def cost(self) -> int:
        """How many elements of a float32 sum one of its elements is worth, from 1 to 8."""
        arithmetic = 1 if self.instructions < 16 else 2 if self.instructions < 32 else 4
        return arithmetic * max(self.lane_bytes // 4, 1)


def instructions(nodes: list[Node]) -> int:
    """A rough count, for one evaluation of each, less what only the rows in doubt evaluate."""
    if any(node.op is Op.FALLBACK for node in nodes):
        operands = {arg for node in nodes for arg in node.args}
        nodes = ir.walk(fallbacks.always_quick([node for node in nodes if node not in operands]))
    return sum(
        _INSTRUCTIONS.get(node.op, 30 if node.op in ir.FUNCTIONS else 1)
        + (node.op is Op.REDUCE) * 2 * (len(node.args) - 1)
        for node in nodes
        if node.op not in _FREE
    )


@functools.lru_cache(maxsize=1024)
def profile(kernel: Kernel) -> Profile:
    quick = zip(kernel.stores, fallbacks.always_quick(kernel.values), strict=True)
    kernel = replace(kernel, stores=tuple(store._replace(value=value) for store, value in quick))
    passes = stages(kernel.values)
    folds = [fold for folds in passes for fold in folds]
    mapped = [store.value for store in kernel.stores if store.per_element or not folds]
    elements = [field for fold in folds for field in accumulation(fold, 1, 1).element]
    hot = ir.walk([*elements, *mapped], is_stage_result)
    hot = [
        node for node in hot if node.op not in (Op.CONST, Op.PARAM) and not is_stage_result(node)
    ]
    loads = [node for node in hot if node.op is Op.LOAD]
    merged = stages(one_pass.merge_stages(kernel.values)) if len(passes) > 1 else passes
    kept = residency.worth_keeping(kernel.stores, _varies)
    return Profile(
        instructions=instructions(hot + folds),
        chained=any(node.op in ir.FUNCTIONS for node in hot),
        lane_bytes=_lane_bytes(hot),
        streams=len(loads) + len(mapped),
        stages=len(passes),
        merged_stages=len(merged),
        mapped=sum(store.per_element for store in kernel.stores),
        state_bytes=_state_bytes(merged),
        unmerged_state_bytes=max(_state_bytes(merged), _state_bytes(passes)),
        fields=max((sum(len(fold.args) for fold in folds) for folds in passes), default=0),
        kept_rows=len(kept),
        kept_itemsize=max((node.dtype.itemsize for node in kept), default=1),
        searches=searching.has_search(kernel.stores),
        stops_early=searching.may_stop_early(kernel.stores),
        search_bytes=_lane_bytes([node for node in hot if node.op is not Op.POSITION]),
        size=instructions(ir.walk(kernel.values)),
    )


def _state_bytes(passes: list[list[Node]]) -> int:
    return sum(dtype.itemsize for folds in passes for fold in folds for dtype in total_types(fold))


def _lane_bytes(hot: list[Node]) -> int:
    """The widest type up to 4 bytes, or 8 if every operand is that wide."""
    if {node.dtype.itemsize for node in hot if node.op is Op.LOAD} == {8}:
        return 8
    widths = (4 if n.dtype in HALVES else n.dtype.itemsize for n in hot if n.dtype != BOOL)
    return min(max(widths, default=1), 4)


def _varies(node: Node) -> bool:
    return any(each.op in (Op.LOAD, Op.POSITION) for each in ir.walk([node], is_stage_result))
