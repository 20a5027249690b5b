"""Rewrites a function's bytecode so that a router sees each operation before it happens.

No protocol tells a stand-in for an array of `np.asarray(y)`, `type(y)`, a call into C, or a write
to the memory that it reads. The rewritten code does:

    y = np.exp(x) + 1                y = router.call(add, router.call(np.exp, x)(), 1)()
    if y.max(): log = [y]            if router.use(...): log = [router.keep(y)]

The router gives back what to call, so warnings, tracebacks and `super()` still find the function's
own frame. The function itself is never changed, and code with an unknown opcode is not rewritten.
"""

import functools
import inspect
import operator
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from bytecode import Bytecode
from bytecode.instr import CellVar, Instr, Label

from foldry.frontend.tracing.liveness import last_uses
from foldry.frontend.tracing.tracer import BRANCH

ROUTER = ".router"  # a keyword-only parameter, under a name that no source can have
ITERATION, UNPACKING = "iterating over an array", "unpacking an array"

_IF_FALSE = "POP_JUMP_FORWARD_IF_FALSE" if sys.version_info < (3, 12) else "POP_JUMP_IF_FALSE"
_ARITHMETIC = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor".split()  # noqa: SIM905
_BINARY = [getattr(operator, f"__{i}{name}__") for i in ("", "i") for name in _ARITHMETIC]
NOT_IN_PLACE = dict(zip(_BINARY[len(_ARITHMETIC) :], _BINARY, strict=False))
_BINARY.append(operator.getitem)
_OPERATORS: dict[str, tuple[Any, int]] = {
    "UNARY_NEGATIVE": (operator.neg, 1), "UNARY_INVERT": (operator.invert, 1),
    "UNARY_POSITIVE": (operator.pos, 1), "BINARY_SUBSCR": (operator.getitem, 2),
    "DELETE_SUBSCR": (operator.delitem, 2), "STORE_SUBSCR": (operator.setitem, 3),
    "LOAD_ATTR": (getattr, 2), "LOAD_METHOD": (getattr, 2),
    "DELETE_ATTR": (delattr, 2), "STORE_ATTR": (setattr, 3),
}  # fmt: skip
OPERATIONS = {id(x) for x in (*_BINARY, *(x for x, _ in _OPERATORS.values()), operator.is_)}

# These may run the code of that many values on top of the stack, for the reason given.
_TESTS = [f"{kind}_IF_{truth}" for truth in ("TRUE", "FALSE") for kind in (
    "POP_JUMP", "POP_JUMP_FORWARD", "POP_JUMP_BACKWARD")]  # fmt: skip
_USES = {
    name: (cause, count)
    for cause, count, names in [
        (BRANCH, 1, "TO_BOOL UNARY_NOT JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP"),
        (BRANCH, 1, " ".join(_TESTS)),
        (ITERATION, 1, "GET_ITER FOR_ITER UNPACK_SEQUENCE"),
        (UNPACKING, 1, "LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE UNPACK_EX"),
        (UNPACKING, 1, "GET_LEN MATCH_SEQUENCE MATCH_MAPPING"),
        (UNPACKING, 2, "MATCH_KEYS"),
        (UNPACKING, 3, "MATCH_CLASS"),
        ("formatting an array", 1, "FORMAT_VALUE FORMAT_SIMPLE CONVERT_VALUE"),
        ("formatting an array", 2, "FORMAT_WITH_SPEC"),
        ("a context manager", 1, "BEFORE_WITH"),
    ]
    for name in names.split()
}
# These put values where other code can find them. The functions say how many.
_KEEPS: dict[str, Any] = {
    **dict.fromkeys(("STORE_DEREF", "STORE_GLOBAL", "LIST_APPEND", "SET_ADD"), lambda _: 1),
    **dict.fromkeys(("MAP_ADD", "SET_FUNCTION_ATTRIBUTE"), lambda _: 2),
    **dict.fromkeys(("BUILD_LIST", "BUILD_SET", "BUILD_SLICE", "RAISE_VARARGS"), int),
    "BUILD_MAP": lambda pairs: 2 * pairs,
    "BUILD_CONST_KEY_MAP": lambda count: count + 1,
    "MAKE_FUNCTION": lambda flags: flags.bit_count() + 1 if isinstance(flags, int) else 0,
}
# These only move references, or are given values that the router has seen.
_INERT = (
    "NOP", "RESUME", "NOT_TAKEN", "COPY", "SWAP", "POP_", "END_FOR", "JUMP_", "RETURN_", "RERAISE",
    "LOAD_FAST", "STORE_FAST", "DELETE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_COMMON_",
    "LOAD_ASSERTION_", "LOAD_BUILD_CLASS", "LOAD_CLOSURE", "LOAD_DEREF", "MAKE_CELL", "IS_OP",
    "DELETE_DEREF", "DELETE_GLOBAL", "IMPORT_", "LIST_TO_TUPLE", "BUILD_STRING", "YIELD_VALUE",
    "CHECK_EXC_MATCH", "STOPITERATION_ERROR",
)  # fmt: skip
# The last two are pandas' and numexpr's.
_READ_THE_FRAME = {"locals", "vars", "dir", "eval", "exec", "breakpoint", "query", "evaluate"}


class Deferring:
    """Base of the values that may live only in a rewritten frame, in a local or on its stack."""

    __slots__ = ()


class _UnknownOpcode(Exception):
    pass


def rewritten(code: CodeType) -> CodeType | None:
    return _rewritten(code, code.co_filename)  # equal code may come from another file


@functools.lru_cache(maxsize=4096)
def _rewritten(code: CodeType, filename: str) -> CodeType | None:
    is_async = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
    if is_async or sys.version_info >= (3, 15) or not _READ_THE_FRAME.isdisjoint(code.co_names):
        return None
    result = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    plain = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    try:
        result[:] = list(_routed(code, list(_simplified(result)), list(_simplified(plain))))
    except _UnknownOpcode:
        return None
    result.argnames.insert(code.co_argcount + code.co_kwonlyargcount, ROUTER)
    result.kwonlyargcount += 1
    return result.to_code(stacksize=code.co_stacksize + 8, compute_exception_stack_depths=False)


def _simplified(items: Bytecode) -> Iterator[Any]:
    """Without superinstructions, and without borrowed references, which a release would end."""
    for item in items:
        if isinstance(item, Instr) and "_FAST_" in item.name and "CLEAR" not in item.name:
            names = item.name.replace("_BORROW", "").replace("FAST_LOAD", "FAST LOAD")
            names = names.replace("FAST_STORE", "FAST STORE")
            variables = item.arg if isinstance(item.arg, tuple) else (item.arg,)
            for name, variable in zip(names.split(), variables, strict=True):
                yield Instr(name, variable, location=item.location)
        else:
            yield item


def _routed(code: CodeType, items: list[Any], plain: list[Any]) -> Iterator[Any]:
    """The routed code, and then a plain copy, for a long loop that routing only slows."""
    last, heads = last_uses(items), set() if code.co_flags & inspect.CO_GENERATOR else _loops(items)
    for place, item in enumerate(items):
        if not isinstance(item, Instr):
            yield item
            if item in heads:
                ask = [*_hook("turn"), ("LOAD_CONST", None), *_call(0)]
                test = [*ask, (_IF_FALSE, stay := Label())]
                yield from _located([*test, ("JUMP_FORWARD", plain[place]), stay], items[place:])
            continue
        steps = _translated(item, items[place - 1], items[(place + 1) % len(items)])
        if place in last and _loads_a_local(item):
            steps += _if_deferring([("COPY", 1), *_ask("release", 1), ("STORE_FAST", item.arg)])
        if item.name == "RESUME" and item.arg == 0:
            steps += _prologue(code)
        yield from _located(steps, [item])
    for item in plain if heads else ():
        yield item
        if _loads_a_local(item):
            yield from _located(_if_deferring(_filter("keep", 1)), [item])


def _loops(items: list[Any]) -> set[Label]:
    """The heads of the loops that are statements. A comprehension has operands on the stack."""
    places = {item: place for place, item in enumerate(items) if isinstance(item, Label)}
    names = [getattr(item, "name", "") for item in items]
    appends = {"LIST_APPEND", "SET_ADD", "MAP_ADD"}
    jumps = [(items[end].arg, end) for end, name in enumerate(names) if "JUMP_BACKWARD" in name]
    spans = [(head, set(names[places[head] : end])) for head, end in jumps]
    # From 3.12, handlers lie after all the other code, and jump back without making a loop.
    handlers = {"PUSH_EXC_INFO"} if sys.version_info >= (3, 12) else set()
    heads = {head for head, span in spans if span.isdisjoint(handlers)}
    return heads - {head for head, span in spans if span & appends}


def _loads_a_local(item: Any) -> bool:
    is_load = isinstance(item, Instr) and item.name in ("LOAD_FAST", "LOAD_FAST_CHECK")
    return is_load and isinstance(item.arg, str)


def _prologue(code: CodeType) -> list[Any]:
    """Shows the router the arguments that Python has put in a tuple, a dict or a cell."""
    arguments, steps = inspect.getargs(code), []
    for name in filter(None, (*arguments.args, arguments.varargs, arguments.varkw)):
        hooks = _ask("pack", 1) if name in (arguments.varargs, arguments.varkw) else []
        if name in code.co_cellvars:
            cell = CellVar(name)
            steps += [("LOAD_DEREF", cell), *hooks, *_filter("keep", 1), ("STORE_DEREF", cell)]
        elif hooks:
            steps += [("LOAD_FAST", name), *hooks, ("STORE_FAST", name)]
    return steps


def _translated(item: Instr, before: Any, after: Any) -> list[Any]:
    """Every call's empty slot holds `operator.call`, so that all calls look alike on the stack."""
    name, previous = item.name, getattr(before, "name", "")
    arg: Any = item.arg
    name = arg.name.removeprefix("INTRINSIC_") if name.startswith("CALL_INTRINSIC") else name
    steps: list[Any]
    callee = _beneath([("LOAD_CONST", operator.call)], 1)
    match name:
        case "PUSH_NULL" if getattr(after, "name", "") == "CALL_FUNCTION_EX":
            return [("BUILD_MAP", 0)]
        case "PUSH_NULL":
            return callee if sys.version_info >= (3, 13) else callee[:1]
        case "LOAD_GLOBAL":
            return [(name, (False, arg[1])), *callee * arg[0]]
        case "LOAD_SUPER_ATTR":
            return [*_filter("use", 1, "super()"), (name, (False, *arg[1:])), *callee * arg[0]]
        case "LOAD_SPECIAL":
            method = [("LOAD_CONST", f"__{arg.name.lower()}__"), *_apply(_special_method, 2)]
            return [*_filter("use", *_USES["BEFORE_WITH"][::-1]), *method, *callee]
        case "KW_NAMES":  # it must come just before its call
            count = after.arg + 2
            return [*_beneath(_hook("call"), count), item, *_call(count - 1), *_RUN]
        case "PRECALL" | "CALL":
            return [] if previous in ("KW_NAMES", "PRECALL") else [*_ask("call", arg + 2), *_RUN]
        case "CALL_KW":
            return [*_beneath(_hook("call"), arg + 3), (name, arg + 1), *_RUN]
        case "CALL_FUNCTION_EX":
            return [*_ask("spread", 3 if arg == 0 else 4), *_RUN]
        case "BINARY_OP":
            return _operate(_BINARY[arg], 2)
        case "COMPARE_OP":
            comparison, _, cast = arg.name.lower().partition("_")
            test = [*_filter("use", 1, BRANCH), ("TO_BOOL",)] if cast else []
            return [*_operate(getattr(operator, comparison), 2), *test]
        case "IS_OP" if previous != "LOAD_CONST":
            return [*_operate(operator.is_, 2), *[("UNARY_NOT",)] * arg]
        case "CONTAINS_OP":
            return [("SWAP", 2), *_operate(operator.contains, 2), *[("UNARY_NOT",)] * arg]
        case "BINARY_SLICE" | "STORE_SLICE":
            subscript = Instr("STORE_SUBSCR") if name == "STORE_SLICE" else None
            steps = _translated(subscript, item, after) if subscript else _operate(_BINARY[-1], 2)
            return [*_filter("keep", 2), ("BUILD_SLICE", 2), *steps]
        case "BUILD_LIST" if arg == 0 and getattr(after, "name", "") == "STORE_FAST":
            return [item, *_ask("pack", 1)]
        case "BUILD_TUPLE":
            return [item, *_ask("pack", 1)]
        case "WITH_EXCEPT_START":  # it calls a method that lies too deep to show
            unknown = [("LOAD_CONST", object()), *_filter("use", 1, "an exception")]
            return [*unknown, ("POP_TOP",), item]
        case "PUSH_EXC_INFO":
            return [item, *_filter("use", 1, "an exception")]
    if name in _OPERATORS:
        is_method, attribute = arg if isinstance(arg, tuple) else (name == "LOAD_METHOD", arg)
        steps = [("LOAD_CONST", attribute)] if isinstance(attribute, str) else []
        steps += [("SWAP", 2), ("SWAP", 3)] * name.startswith("STORE")  # the value goes last
        ending = [("POP_TOP",)] * name.startswith(("STORE", "DELETE")) + callee * is_method
        return [*steps, *_operate(*_OPERATORS[name]), *ending]
    if name in _USES:
        cause, count = _USES[name]
        return [*_filter("use", count + (name == "FORMAT_VALUE" and arg >= 4), cause), item]
    if name in _KEEPS:
        return [*_filter("keep", _KEEPS[name](arg)), item]
    if name.startswith(_INERT):
        return [item]
    raise _UnknownOpcode


def _special_method(owner: Any, name: str) -> Any:
    if not hasattr(type(owner), name):
        raise TypeError(
            f"{type(owner).__name__!r} object does not support the context manager protocol"
        )
    method = inspect.getattr_static(type(owner), name)
    return method.__get__(owner, type(owner)) if hasattr(method, "__get__") else method


def _located(steps: list[Any], items: list[Any]) -> Iterator[Any]:
    location = next(item.location for item in items if isinstance(item, Instr))
    return (Instr(*x, location=location) if isinstance(x, tuple) else x for x in steps)


def _beneath(load: list[Any], count: int) -> list[Any]:
    return [*load, *(("SWAP", depth) for depth in range(count + 1, 1, -1))]


def _call(count: int) -> list[Any]:
    """Calls what lies beneath `count + 1` arguments, as a method is called."""
    return [("PRECALL", count)] * (sys.version_info < (3, 12)) + [("CALL", count)]


def _apply(function: Any, count: int) -> list[Any]:
    return [*_beneath([("LOAD_CONST", function)], count), *_call(count - 1)]


def _hook(name: str) -> list[Any]:
    attribute = (False, name) if sys.version_info >= (3, 12) else name
    return [("LOAD_FAST", ROUTER), ("LOAD_ATTR", attribute)]


def _ask(hook: str, count: int) -> list[Any]:
    return [*_beneath(_hook(hook), count), *_call(count - 1)]


def _operate(function: Any, count: int) -> list[Any]:
    routed = [*_beneath([("LOAD_CONST", function)], count), *_ask("call", count + 1), *_RUN]
    if function is getattr:
        return _unless("plain_owners", [2], routed, _apply(function, count))
    return _unless("plain_types", range(1, count + 1), routed, _apply(function, count))


def _filter(hook: str, count: int, *cause: str) -> list[Any]:
    """Replaces the top values by those that the hook gives back, which it does in reverse."""
    steps = _beneath([("LOAD_CONST", *cause)], count) if cause else []
    steps += [*_ask(hook, count + len(cause)), ("UNPACK_SEQUENCE", count)]
    return _unless("plain_types", range(1, count + 1), steps, []) if count else []


def _unless(kinds: str, depths: Iterable[int], routed: list[Any], plain: list[Any]) -> list[Any]:
    """Spares the hook, at a tenth of its cost, for values of the types that the router ignores."""
    steps, slow, end = list[Any](), Label(), Label()
    for depth in depths:
        steps += [("COPY", depth), *_apply(type, 1), *_hook(kinds), ("CONTAINS_OP", 0)]
        steps.append((_IF_FALSE, slow))
    return [*steps, *plain, ("JUMP_FORWARD", end), slow, *routed, end]


def _if_deferring(steps: list[Any]) -> list[Any]:
    kind = [("COPY", 1), *_apply(type, 1), ("LOAD_CONST", Deferring), *_apply(issubclass, 2)]
    return [*kind, (_IF_FALSE, end := Label()), *steps, end]


_RUN = _apply(operator.call, 1)
