"""The one node type of the IR, its elementwise operations, and walks over it.

Nodes are interned, so equal expressions are one object and `is` compares them. Operands of an
operation have one type: promotion is the front end's job. Shapes broadcast as in NumPy. Inside a
kernel the same nodes stand for single elements, and have the shape ().
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from foldry.compiler.ir.ops import COMPARISONS as COMPARISONS
from foldry.compiler.ir.ops import ELEMENTWISE as ELEMENTWISE
from foldry.compiler.ir.ops import FOLDS as FOLDS
from foldry.compiler.ir.ops import FUNCTIONS as FUNCTIONS
from foldry.compiler.ir.ops import PRIMITIVES as PRIMITIVES
from foldry.compiler.ir.ops import Op as Op
from foldry.core.dtypes import BOOL, DType
from foldry.core.sizes import Shape, Size

if TYPE_CHECKING:
    from foldry.abi.program import Failure
    from foldry.compiler.ir.graph import Source
    from foldry.compiler.ir.kernel import Place
    from foldry.compiler.ir.reducers import Reducer
    from foldry.compiler.ir.regions import Region

NEVER_POSITIVE = "never positive"  # An `exp` may have this as its attribute.

Operand: TypeAlias = "Node | float"


def _operator(op: Op, *, swap: bool = False) -> Callable[[Node, Operand], Node]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


class Node:
    __slots__ = ("__weakref__", "args", "attr", "dtype", "op", "shape")
    __array_ufunc__ = None  # A NumPy scalar on the left then defers to the operators below.

    op: Op
    args: tuple[Node, ...]
    dtype: DType
    shape: Shape
    attr: Any  # It is only copied whole; the properties below read it by name.

    def __new__(
        cls, op: Op, args: tuple[Node, ...], dtype: DType, shape: Shape = (), attr: Any = None
    ) -> Node:
        key = (op, args, dtype, shape, attr)
        node = _interned.get(key)
        if node is None:
            node = super().__new__(cls)
            node.op, node.args, node.dtype, node.shape, node.attr = key
            node = _interned.setdefault(key, node)
        return node

    def with_args(self, args: Iterable[Node]) -> Node:
        return Node(self.op, tuple(args), self.dtype, self.shape, self.attr)

    @property
    def reducer(self) -> Reducer:
        """How a fold combines its states."""
        reducer: Reducer = self.attr[0]
        return reducer

    @property
    def role(self) -> int:
        """In a kernel, the role of the loops that a fold runs over."""
        role: int = self.attr[1]
        return role

    @property
    def axes(self) -> tuple[int, ...]:
        """In a graph, the axes that a `reduce` folds or a `position` counts along."""
        axes: tuple[int, ...] = self.attr if self.op is Op.POSITION else self.attr[1]
        return axes

    @property
    def field(self) -> int:
        """Which field of its fold's state a `part` is."""
        field: int = self.attr
        return field

    @property
    def place(self) -> Place:
        """In a kernel, the element that a `load`, `position`, `keep` or `recall` is at."""
        place: Place = self.attr
        return place

    @property
    def number(self) -> int:
        """Which argument an `input`, `scalar` or `param` is."""
        number: int = self.attr[0] if self.op is Op.INPUT else self.attr
        return number

    @property
    def component(self) -> int:
        """For an `input`, 1 if it is the imaginary part of a complex array, and otherwise 0."""
        component: int = self.attr[1]
        return component

    @property
    def bits(self) -> bytes:
        """The bytes of a `const` or `literal`."""
        bits: bytes = self.attr
        return bits

    @property
    def size(self) -> Size:
        """The value of a `size`."""
        size: Size = self.attr
        return size

    @property
    def sources(self) -> tuple[Source, ...]:
        """Where a `view` reads along each axis of its operand."""
        sources: tuple[Source, ...] = self.attr
        return sources

    @property
    def axis(self) -> int:
        """The axis along which a `concatenate` joins its operands."""
        axis: int = self.attr
        return axis

    @property
    def region(self) -> Region:
        """Where an `update` writes."""
        region: Region = self.attr
        return region

    @property
    def regions(self) -> tuple[Region, ...]:
        """Where an `assemble` writes each of its operands."""
        regions: tuple[Region, ...] = self.attr
        return regions

    @property
    def margin(self) -> Size:
        """The size that a `require` needs to be 0 or more."""
        margin: Size = self.attr[0]
        return margin

    @property
    def failure(self) -> Failure:
        """What a `require` or `check` raises."""
        failure: Failure = self.attr[1] if self.op is Op.REQUIRE else self.attr
        return failure

    @property
    def name(self) -> Any:
        """What a `libm` calls, or what a `variable` or `given` is called."""
        return self.attr

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype.name}{list(self.shape)}>"

    def __neg__(self) -> Node:
        return apply(Op.NEG, self)

    def __abs__(self) -> Node:
        return apply(Op.ABS, self)

    def __invert__(self) -> Node:
        return apply(Op.NOT, self)

    __add__, __radd__ = _operator(Op.ADD), _operator(Op.ADD, swap=True)
    __sub__, __rsub__ = _operator(Op.SUB), _operator(Op.SUB, swap=True)
    __mul__, __rmul__ = _operator(Op.MUL), _operator(Op.MUL, swap=True)
    __truediv__, __rtruediv__ = _operator(Op.DIV), _operator(Op.DIV, swap=True)
    __lt__, __gt__ = _operator(Op.LT), _operator(Op.LT, swap=True)
    __le__, __ge__ = _operator(Op.LE), _operator(Op.LE, swap=True)
    __and__, __or__, __xor__ = _operator(Op.AND), _operator(Op.OR), _operator(Op.XOR)
    __lshift__, __rshift__ = _operator(Op.SHL), _operator(Op.SHR)


_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def const(value: Any, dtype: DType) -> Node:
    """A number compiled into the kernel. Held as bytes, so that -0.0 and NaN intern properly."""
    return Node(Op.CONST, (), dtype, (), np.array(value, dtype).tobytes())


def value_of(node: Node) -> Any:
    """The number in a `const` or `literal` node, as a NumPy scalar."""
    return np.frombuffer(node.bits, node.dtype)[0]


def is_const(node: Node, value: float) -> bool:
    return node.op is Op.CONST and bool(value_of(node) == value)


def variable(name: Any, dtype: DType) -> Node:
    """A placeholder, for an expression that is written once and applied to many values."""
    return Node(Op.VARIABLE, (), dtype, (), name)


def broadcast_shapes(*shapes: Shape) -> Shape:
    if len(set(shapes)) == 1:
        return shapes[0]
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        distinct = set(sizes) - {1}
        if len(distinct) > 1:
            shown = " ".join(str(shape).replace(" ", "") for shape in shapes)
            raise ValueError(f"operands could not be broadcast together with shapes {shown}")
        result.append(distinct.pop() if distinct else 1)
    return tuple(result)


def _of_one_type(operands: Sequence[Operand]) -> tuple[Node, ...]:
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Node)}
    return tuple(x if isinstance(x, Node) else const(x, dtype) for x in operands)


def _elementwise(op: Op, args: tuple[Node, ...], dtype: DType, attr: Any = None) -> Node:
    return Node(op, args, dtype, broadcast_shapes(*[arg.shape for arg in args]), attr)


def apply(op: Op, *operands: Operand) -> Node:
    """An elementwise operation. Plain numbers become constants of the other operands' type."""
    args = _of_one_type(operands)
    if op is Op.MUL and is_const(args[0], 1):
        return args[1]
    return _elementwise(op, args, BOOL if op in COMPARISONS else args[0].dtype)


def select(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    a, b = _of_one_type((chosen, otherwise))
    if a is b and broadcast_shapes(condition.shape, a.shape) == a.shape:
        return a
    return _elementwise(Op.SELECT, (condition, a, b), a.dtype)


def rare(condition: Node, seldom: Operand, usually: Operand) -> Node:
    a, b = _of_one_type((seldom, usually))
    return _elementwise(Op.RARE, (condition, a, b), a.dtype)


def fallback(doubt: Node, careful: Node, quick: Node) -> Node:
    return _elementwise(Op.FALLBACK, (doubt, careful, quick), quick.dtype)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else _elementwise(Op.CAST, (x,), dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else _elementwise(Op.BITCAST, (x,), dtype)


def libm(name: str, *args: Node) -> Node:
    """`name` is that of the double version: float32 operands add the "f"."""
    return _elementwise(Op.LIBM, args, args[0].dtype, name)


def decay(x: Node) -> Node:
    """`exp`, for an operand that is known not to be above 0."""
    return _elementwise(Op.EXP, (x,), x.dtype, NEVER_POSITIVE)


def maximum(a: Operand, b: Operand) -> Node:
    return apply(Op.MAX, a, b)


def minimum(a: Operand, b: Operand) -> Node:
    return apply(Op.MIN, a, b)


def equal(a: Operand, b: Operand) -> Node:
    return apply(Op.EQ, a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Node:
    """`a * b + c`, rounded once on machines that have the instruction and twice on the rest."""
    return apply(Op.FMA, a, b, c)


def isnan(x: Node) -> Node:
    return ~equal(x, x)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Every node under the roots, operands first. Lists a `stop` node but does not enter it."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:  # A long sum is deeper than Python's stack, so this does not recurse.
        node, entered = pending.pop()
        if entered:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            if not stop(node):
                pending += [(arg, False) for arg in reversed(node.args)]
    return order


def users(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node of a walk, those that take it, once for each time that they do."""
    found: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for arg in node.args:
            found[arg].append(node)
    return found


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Rebuild from the leaves up; `rule` sees each node with its operands already rewritten."""
    done: dict[Node, Node] = {}
    for node in walk(roots):
        args = tuple([done[arg] for arg in node.args])
        done[node] = rule(node if args == node.args else node.with_args(args))
    return tuple(done[root] for root in roots)


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> tuple[Node, ...]:
    """Swap nodes for others, all at once."""
    done = dict(replacements)
    for node in walk(roots, replacements.__contains__):
        if node not in done:
            done[node] = node.with_args(done[arg] for arg in node.args)
    return tuple(done[root] for root in roots)


def listing(roots: Sequence[Node]) -> str:
    """The expressions as text, one operation a line; the same in every process."""
    numbers: dict[Node, int] = {}
    lines = []
    for node in walk(roots):
        numbers[node] = len(numbers)
        words = [f"%{numbers[arg]}" for arg in node.args]
        if node.attr is not None:
            words.append(node.attr.hex() if isinstance(node.attr, bytes) else repr(node.attr))
        lines.append(f"%{numbers[node]}: {node.dtype.name} = {node.op} {' '.join(words)}")
    return "\n".join([*lines, " ".join(["return", *(f"%{numbers[root]}" for root in roots)])])
