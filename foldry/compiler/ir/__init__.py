"""The one node type of the IR, its elementwise operations, and walks over it.

Nodes are interned, so equal expressions are one object and `is` compares them. Operands of an
operation have one type: promotion is the front end's job. Shapes broadcast as in NumPy. Inside a
kernel the same nodes stand for single elements, and have the shape ().
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from foldry.core.dtypes import BOOL, DType
from foldry.core.sizes import Shape

# What every target implements. Integers wrap; nothing is contracted or reassociated.
PRIMITIVES = frozenset({
    "add", "sub", "mul", "neg", "abs",
    "div", "sqrt", "fma", "floor", "ceil", "trunc", "rint",  # floats only
    "max", "min",  # NaN if either operand is
    "quot", "rem",  # truncating integer division; never given 0, or the lowest value and -1
    "and", "or", "xor", "not",  # bitwise on integers, logical on bool
    "shl", "shr",  # by less than the width; shr keeps the sign of a signed type
    "lt", "le", "eq",  # false if either operand is NaN
    "select",
    "rare",  # select, with the hint that its first choice is seldom needed and may be skipped
    "fallback",  # rare, where the first choice is a reduction's careful form: see fallbacks.py
    "cast",  # as astype; float16 and bfloat16 appear in no other operation
    "bitcast",
    "libm",  # the C library's function of that name, one element at a time
})  # fmt: skip

# Float functions with NumPy's meaning. elementary/ spells them in primitives.
FUNCTIONS = frozenset({
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "pow", "cbrt", "hypot", "fmod",
    "sin", "cos", "tan", "asin", "acos", "atan", "atan2",
    "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "copysign", "erf", "erfc",
})  # fmt: skip

ELEMENTWISE = PRIMITIVES | FUNCTIONS
FOLDS = ("reduce", "refold")
NEVER_POSITIVE = "never positive"  # as the attribute of an `exp`

Operand: TypeAlias = "Node | float"


def _operator(op: str, *, swap: bool = False) -> Callable[[Node, Operand], Node]:
    return lambda a, b: apply(op, b, a) if swap else apply(op, a, b)


class Node:
    __slots__ = ("__weakref__", "args", "attr", "dtype", "op", "shape")
    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the operators below

    op: str
    args: tuple[Node, ...]
    dtype: DType
    shape: Shape
    attr: Any

    def __new__(
        cls, op: str, args: tuple[Node, ...], dtype: DType, shape: Shape = (), attr: Any = None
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

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype.name}{list(self.shape)}>"

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __invert__(self) -> Node:
        return apply("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")


_interned: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def const(value: Any, dtype: DType) -> Node:
    """A number compiled into the kernel. Held as bytes, so that -0.0 and NaN intern properly."""
    return Node("const", (), dtype, (), np.array(value, dtype).tobytes())


def value_of(node: Node) -> Any:
    """The number in a `const` or `literal` node, as a NumPy scalar."""
    return np.frombuffer(node.attr, node.dtype)[0]


def is_const(node: Node, value: float) -> bool:
    return node.op == "const" and bool(value_of(node) == value)


def variable(name: Any, dtype: DType) -> Node:
    """A placeholder, for an expression that is written once and applied to many values."""
    return Node("variable", (), dtype, (), name)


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


def _elementwise(op: str, args: tuple[Node, ...], dtype: DType, attr: Any = None) -> Node:
    return Node(op, args, dtype, broadcast_shapes(*(arg.shape for arg in args)), attr)


def apply(op: str, *operands: Operand) -> Node:
    """An elementwise operation. Plain numbers become constants of the other operands' type."""
    args = _of_one_type(operands)
    if op == "mul" and is_const(args[0], 1):
        return args[1]
    return _elementwise(op, args, BOOL if op in ("lt", "le", "eq") else args[0].dtype)


def select(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    a, b = _of_one_type((chosen, otherwise))
    if a is b and broadcast_shapes(condition.shape, a.shape) == a.shape:
        return a
    return _elementwise("select", (condition, a, b), a.dtype)


def rare(condition: Node, seldom: Operand, usually: Operand) -> Node:
    a, b = _of_one_type((seldom, usually))
    return _elementwise("rare", (condition, a, b), a.dtype)


def fallback(doubt: Node, careful: Node, quick: Node) -> Node:
    return _elementwise("fallback", (doubt, careful, quick), quick.dtype)


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else _elementwise("cast", (x,), dtype)


def bitcast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else _elementwise("bitcast", (x,), dtype)


def libm(name: str, *args: Node) -> Node:
    """`name` is that of the double version: float32 operands add the "f"."""
    return _elementwise("libm", args, args[0].dtype, name)


def decay(x: Node) -> Node:
    """`exp`, for an operand that is known not to be above 0."""
    return _elementwise("exp", (x,), x.dtype, NEVER_POSITIVE)


def maximum(a: Operand, b: Operand) -> Node:
    return apply("max", a, b)


def minimum(a: Operand, b: Operand) -> Node:
    return apply("min", a, b)


def equal(a: Operand, b: Operand) -> Node:
    return apply("eq", a, b)


def fma(a: Operand, b: Operand, c: Operand) -> Node:
    """`a * b + c`, rounded once on machines that have the instruction and twice on the rest."""
    return apply("fma", a, b, c)


def isnan(x: Node) -> Node:
    return ~equal(x, x)


def walk(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Every node under the roots, operands first. Lists a `stop` node but does not enter it."""
    order: list[Node] = []
    seen: set[Node] = set()
    pending = [(root, False) for root in roots][::-1]
    while pending:  # no recursion: a long sum is deeper than Python's stack
        node, entered = pending.pop()
        if entered:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            if not stop(node):
                pending.extend((arg, False) for arg in reversed(node.args))
    return order


def rewrite(roots: Sequence[Node], rule: Callable[[Node], Node]) -> tuple[Node, ...]:
    """Rebuild from the leaves up; `rule` sees each node with its operands already rewritten."""
    done: dict[Node, Node] = {}
    for node in walk(roots):
        args = tuple(done[arg] for arg in node.args)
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
