"""The operations of the IR."""

from enum import StrEnum, auto


class Op(StrEnum):
    """What a node does. Its value is its name in listings, and so is part of a kernel's key."""

    # Every target implements the primitives. Integers wrap; nothing is contracted or reassociated.
    ADD = auto()
    SUB = auto()
    MUL = auto()
    NEG = auto()
    ABS = auto()
    DIV = auto()
    SQRT = auto()
    FMA = auto()
    FLOOR = auto()
    CEIL = auto()
    TRUNC = auto()
    RINT = auto()
    MAX = auto()  # Both extremes are NaN if either operand is.
    MIN = auto()
    QUOT = auto()  # Integer division truncates, and is never given 0, or the lowest value and -1.
    REM = auto()
    AND = auto()  # These four are bitwise on integers and logical on bools.
    OR = auto()
    XOR = auto()
    NOT = auto()
    SHL = auto()  # Shifts are by less than the width, and `shr` keeps the sign of a signed type.
    SHR = auto()
    LT = auto()  # Comparisons are false if either operand is NaN.
    LE = auto()
    EQ = auto()
    SELECT = auto()
    RARE = auto()  # It selects, with the hint that its first choice is seldom needed.
    FALLBACK = auto()  # It is a `rare` whose first choice is a reduction's careful form.
    CAST = auto()  # It converts as `astype` does. No arithmetic takes 16-bit floats.
    BITCAST = auto()
    LIBM = auto()  # It calls the C library's function `name`, one element at a time.

    # The float functions have NumPy's meaning, and elementary/ decomposes them into primitives.
    EXP = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOG1P = auto()
    POW = auto()
    CBRT = auto()
    HYPOT = auto()
    FMOD = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATAN2 = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()
    COPYSIGN = auto()
    ERF = auto()
    ERFC = auto()

    # These appear both in graphs and in kernels.
    CONST = auto()  # It is a number that is compiled in.
    POSITION = auto()  # It is the index of the element.
    REDUCE = auto()  # It folds its operands, which are one element's state, with a `reducer`.
    PART = auto()  # It is one `field` of a fold's final state.

    # These appear only in graphs.
    INPUT = auto()
    SCALAR = auto()  # It is an input that is passed by value.
    LITERAL = auto()  # It is a number from the user's code, which is passed at launch.
    SIZE = auto()
    VIEW = auto()
    RESHAPE = auto()
    GATHER = auto()
    REQUIRE = auto()  # It is its operand, in a graph that fails first if `margin` is negative.
    CHECK = auto()  # It is its first operand, in a graph that fails afterwards if the second holds.

    # Graphs also hold composites, which composites.py decomposes.
    CONCATENATE = auto()
    UPDATE = auto()  # It is its first operand, with the second written to a `region` of it.

    # These appear only in kernels.
    PARAM = auto()  # It is an argument that is passed by value.
    LOAD = auto()  # It reads a `place`. Its operands are the indices that come from data.
    REFOLD = auto()  # It is a `reduce` that only a `fallback` runs, for the rows in doubt.

    # Passes add these to a kernel that has its loops.
    KEEP = auto()  # It is its operand, which it also stores at a `place` for a later stage.
    RECALL = auto()  # It reads what `keep` stored, once the stage that is its operand has ended.

    # These stand in for other nodes within one pass.
    VARIABLE = auto()  # It is a placeholder in an expression that is applied to many values.
    ASSEMBLE = auto()  # It is the array that fusion gets by writing its operands to `regions`.
    GIVEN = auto()  # It is a value that Ascend's host computes.
    SHORT = auto()  # It marks an int32 that holds a shorter integer on Ascend.

    def __repr__(self) -> str:
        # A reducer's repr shows its operation, and the keys of stored kernels show that repr.
        return repr(self.value)


def _span(first: Op, last: Op) -> frozenset[Op]:
    ops = list(Op)
    return frozenset(ops[ops.index(first) : ops.index(last) + 1])


PRIMITIVES = _span(Op.ADD, Op.LIBM)
FUNCTIONS = _span(Op.EXP, Op.ERFC)
ELEMENTWISE = PRIMITIVES | FUNCTIONS
COMPARISONS = (Op.LT, Op.LE, Op.EQ)
FOLDS = (Op.REDUCE, Op.REFOLD)
