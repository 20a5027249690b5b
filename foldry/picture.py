"""A picture of a module: each kernel as a box round its operations, and the arrays in between."""

import statistics
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from foldry.abi.program import Program, Step
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op
from foldry.core.spec import Spec
from foldry.pipeline import FusedKernel
from foldry.runtime.module import Module

_UNSHOWN = (Op.CONST, Op.PARAM, Op.PART, Op.CAST, Op.BITCAST)
_COLOURS = {"array": "#dbe9f6", "reduce": "#f9c784", "elementwise": "white"}
_MOST_BOXES = 400


@dataclass(eq=False)
class _Box:
    label: str
    kind: str
    sources: list["_Box"] = field(default_factory=list)
    row: int = 0
    x: float = 0.0


def draw(module: Module) -> Any:
    """A matplotlib figure, to read from the top down. Only the blue arrays are ever in memory."""
    from matplotlib.figure import Figure  # the extra "plot"

    boxes, bands = _lay_out(module)
    if len(boxes) > _MOST_BOXES:
        raise ValueError(f"{len(boxes)} operations are too many to draw: use explain()")
    reach = max((abs(box.x) for box in boxes), default=0) + 1
    depth = max((box.row for box in boxes), default=0) + 1
    figure = Figure(figsize=(3.4 * reach + 2.2, 0.55 * depth + 0.3))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-reach, reach + 1.3), ylim=(depth - 0.2, -0.8))
    axes.axis("off")
    style: dict[str, Any] = {"fontsize": 9, "parse_math": False, "va": "center"}
    for title, first, last in bands:
        axes.axhspan(first - 0.45, last + 0.45, 0.01, 0.99, color="#eeeeee", zorder=0)
        axes.text(reach + 1.2, (first + last) / 2, title, ha="right", color="#555555", **style)
    for box in boxes:
        structure = {"boxstyle": "round", "facecolor": _COLOURS[box.kind], "linewidth": 0.6}
        axes.text(box.x, box.row, box.label, ha="center", bbox=structure, **style)
    for box in boxes:
        for source in box.sources:
            bend = 0.35 * (box.row - source.row > 1) * (1 if source.x <= box.x else -1)
            arrow = {"arrowstyle": "-", "color": "#777777", "connectionstyle": f"arc3,rad={bend}"}
            axes.annotate("", (box.x, box.row), (source.x, source.row), arrowprops=arrow, zorder=1)
    return figure


def _lay_out(module: Module) -> tuple[list[_Box], list[tuple[str, int, int]]]:
    """The boxes, and each kernel's title with its first and last row."""
    program = module.program
    arrays = [_Box(label, "array") for label in _array_labels(program)]
    boxes = arrays[: len(program.interface.inputs)]
    bands, top = [], 1
    for number, (step, kernel) in enumerate(zip(program.steps, module.kernels, strict=True)):
        if not isinstance(kernel, FusedKernel):
            raise ValueError("a saved module does not hold its graph: draw the one it came from")
        operations, written = _operations(step, kernel, arrays, top)
        bottom = max((box.row for box in operations), default=top)
        for box in written:
            box.row = bottom + 1
        title = "\n".join([f"kernel {number}", *kernel.summary.split(", ")])
        bands.append((title, top, bottom))
        boxes += [*operations, *(box for box in written if box not in boxes)]
        top = bottom + 2

    rows: defaultdict[int, list[_Box]] = defaultdict(list)
    for box in boxes:
        rows[box.row].append(box)
    for row in sorted(rows):
        rows[row].sort(key=lambda box: statistics.fmean([s.x for s in box.sources] or [0]))
        for place, box in enumerate(rows[row]):
            box.x = place - (len(rows[row]) - 1) / 2
    return boxes, bands


def _array_labels(program: Program) -> list[str]:
    return [
        *(f"{each.name}\n{each.spec}" for each in program.interface.inputs),
        *(f"result {number}\n{spec}" for number, spec in enumerate(program.outputs)),
        *(f"check\n{Spec((), bool)}" for _ in program.flags),
        *(f"temporary\n{spec}" for spec in program.temporaries),
    ]


def _operations(
    step: Step, kernel: FusedKernel, arrays: list[_Box], top: int
) -> tuple[list[_Box], list[_Box]]:
    """The kernel's boxes, and those of the arrays that it writes."""
    shown: dict[Node, list[_Box]] = {}  # what stands for each node
    operations: dict[Hashable, _Box] = {}
    for node in ir.walk(kernel.kernel.values):
        sources = list(dict.fromkeys(box for arg in node.args for box in shown[arg]))
        if node.op in (Op.LOAD, Op.POSITION):
            buffer = step.accesses[node.place.operand].buffer
            sources += [] if buffer is None else [arrays[buffer]]
        elif node.op not in _UNSHOWN and sources:
            folds = node.op is Op.REDUCE
            label = node.reducer.name if folds else node.name if node.op is Op.LIBM else node.op
            row = max(top, *(source.row + 1 for source in sources))
            operations[node] = _Box(label, "reduce" if folds else "elementwise", sources, row)
            sources = [operations[node]]
        shown[node] = sources
    written = []
    for store in kernel.kernel.stores:
        buffer = step.accesses[store.place.operand].buffer
        assert buffer is not None
        arrays[buffer].sources += shown[store.value]
        written.append(arrays[buffer])
    return list(operations.values()), list(dict.fromkeys(written))
