"""Lets the compiler's one-pass rules see a whole-array graph as the row of a kernel.

A variance or a logsumexp then reads its chunks once, where its two stages would read them twice.
"""

from collections.abc import Sequence

from foldry.abi.program import Role
from foldry.compiler import ir
from foldry.compiler.ir import Node, Op, graph
from foldry.compiler.ir.kernel import Place
from foldry.compiler.passes.one_pass import merge_stages
from foldry.core.sizes import Shape
from foldry.frontend.dask import chunking

Frame = tuple[Shape, tuple[int, ...]]  # the shape that a reduction runs over, and its axes


def frame_of(fold: Node) -> Frame:
    return fold.args[0].shape, fold.axes


def in_one_read(roots: Sequence[Node], frame: Frame) -> tuple[Node, ...]:
    """The same values, with fewer reductions over that frame waiting for one another."""
    row = _Row(frame)

    def rule(node: Node) -> Node:
        if node.op is not Op.PART or frame_of(node.args[0]) != frame:
            return node
        (streamed,) = merge_stages([row.element(node)])
        return graph.broadcast_to(row.array(streamed), node.shape)

    return ir.rewrite(roots, rule)


class _Row:
    """Translates between arrays that broadcast to the frame and expressions for one element."""

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.elements: dict[Node, Node] = {}
        self.arrays: dict[Node, Node] = {}

    def element(self, root: Node) -> Node:
        for node in ir.walk([root], lambda x: x in self.elements or not self._sees_into(x)):
            if node not in self.elements:
                self.elements[node] = self._element(node)
                self.arrays.setdefault(self.elements[node], node)
        return self.elements[root]

    def array(self, root: Node) -> Node:
        for node in ir.walk([root], self.arrays.__contains__):
            if node not in self.arrays:
                self.arrays[node] = self._array(node, [self.arrays[arg] for arg in node.args])
        return self.arrays[root]

    def _sees_into(self, node: Node) -> bool:
        if node.op is Op.PART:
            return frame_of(node.args[0]) == self.frame
        return node.op in ir.ELEMENTWISE or node.op in (Op.REDUCE, Op.CONST) or _repeated(node)

    def _element(self, node: Node) -> Node:
        if not self._sees_into(node):
            shape, axes = self.frame
            own = (1,) * (len(shape) - len(node.shape)) + node.shape
            if all(own[axis] == 1 for axis in axes):
                return Node(Op.PARAM, (), node.dtype, (), len(self.elements))
            return Node(Op.LOAD, (), node.dtype, (), Place(len(self.elements)))
        args = tuple(self.elements[arg] for arg in node.args)
        if node.op is Op.VIEW:
            return args[0]
        attr = (node.reducer, int(Role.REDUCED)) if node.op is Op.REDUCE else node.attr
        return Node(node.op, args, node.dtype, (), attr)

    def _array(self, node: Node, args: list[Node]) -> Node:
        if node.op is not Op.REDUCE:
            return elementwise_over(node, args)
        shape, axes = self.frame
        fields = tuple(graph.broadcast_to(arg, shape) for arg in args)
        kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        return Node(Op.REDUCE, fields, node.dtype, kept, (node.reducer, axes))


def elementwise_over(element: Node, arrays: Sequence[Node]) -> Node:
    """An operation on single elements, applied to arrays."""
    shape = ir.broadcast_shapes((), *(array.shape for array in arrays))
    return Node(element.op, tuple(arrays), element.dtype, shape, element.attr)


def _repeated(node: Node) -> bool:
    """Whether it is a view that does no more than broadcasting would."""
    if node.op is not Op.VIEW:
        return False
    (operand,), (links,) = node.args, chunking.links(node)
    axes = enumerate(operand.shape, len(node.shape) - len(operand.shape))
    return all(size == 1 or link == axis for (axis, size), link in zip(axes, links, strict=True))
