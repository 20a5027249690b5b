"""One real run of a function, in which work on large arrays waits until its values are needed.

A lazy array lives only in the locals and on the stack of rewritten code. It is given its value
before anything else sees it, and before anything that may write to the memory that it reads.
"""

import functools
import inspect
import itertools
import operator
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from foldry.core.dtypes import HALVES
from foldry.core.errors import HOME, is_library, package_of
from foldry.frontend.numpy_ops.stand_ins import has_traced_form
from foldry.frontend.tracing import hazards, lazy
from foldry.frontend.tracing.aliasing import WRITE
from foldry.frontend.tracing.fusing import Fused, Pinned
from foldry.frontend.tracing.lazy import ARRAYS, DEFERRING, Deferred, Holding, Lazy, Method, Walk
from foldry.frontend.tracing.pending import Pending
from foldry.frontend.tracing.rewriting import ITERATION, NOT_IN_PLACE, OPERATIONS, rewritten
from foldry.frontend.tracing.routing import Call, Router, Thunk, name_of, unbound
from foldry.frontend.tracing.steps import Outcome
from foldry.frontend.tracing.tracer import BRANCH

MOST_PENDING, MOST_PENDING_IN_A_LOOP = 96, 8  # operations in one batch
MOST_OUTCOMES = 512  # distinct ones in a run, since each is traced when it is first met
# Roughly, in nanoseconds: to route, to record, and the loss at which loops are left to Python.
_ROUTING, _RECORDING, _PATIENCE = 2_800, 3_000, 40_000_000

_WATCHED = DEFERRING | ARRAYS
_UNKNOWN, _READS, _WRITES = Outcome(), Outcome(only_reads=True), Outcome(cause=WRITE)
_ACCESSES = {id(getattr): _READS, id(operator.getitem): _READS, id(operator.setitem): _WRITES}
# From 3.14, each context may have its own.
_filters: Any = getattr(warnings, "_get_filters", lambda: warnings.filters)
_HALVES = {dtype.type for dtype in HALVES}
_NORMS = ("norm", "vector_norm", "log_softmax")


class Run(Router):
    plain_types = hazards.PLAIN
    plain_owners = hazards.PLAIN | ARRAYS

    def __init__(self, pinned: Pinned, useful: dict[int, CodeType], is_survey: bool) -> None:
        """Only `useful` code, by its id, is followed, unless work is pending.

        A survey follows more, and adds the code that led to a gain above the cost of routing it.
        """
        self.pending, self.useful, self.is_survey = Pending(pinned), useful, is_survey
        self.cost, self.is_spent = 0, False
        self._outcomes: set[int] = set()
        # For a survey. The first two are by the id of rewritten code.
        self._originals: dict[int, CodeType] = {}
        self._own_costs: Counter[int] = Counter()
        self._stacks: list[tuple[list[float], list[int]]] = []  # of each step, with its gain
        self._filter = _filters()[:1]

    def run(self, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        callee, given, keywords = unbound(fn, args, kwargs)
        copy = self.routed(callee) if _can_follow(callee) else None
        result = copy(*given, **keywords) if copy else self.call(fn, *args, **kwargs)()
        (result,) = self._real("", (result,))
        for (gain,), stack in self._stacks:
            if gain > sum(self._own_costs[x] for x in stack):
                self.useful |= {id(code): code for code in map(self._originals.__getitem__, stack)}
        return result

    def call(self, fn: Any, /, *args: Any, **kwargs: Any) -> Thunk:
        self.cost += _ROUTING
        if self.is_survey:
            self._own_costs[id(sys._getframe(1).f_code)] += _ROUTING
        if fn is operator.call and args:
            fn, args = args[0], args[1:]
        if id(fn) in hazards.ON_ANYTHING and DEFERRING.isdisjoint(map(type, args)):
            return functools.partial(fn, *args, **kwargs)
        plain: Call = fn, args, kwargs
        if type(fn) is Method:
            kind = list if type(fn.source) is Holding else type(lazy.example(fn.source))
            fn, args = getattr(kind, fn.name), (fn.source, *args)
        elif not callable(fn):  # Python says why, in its own words
            return functools.partial(operator.call, *self._real("", (fn,)))
        elif type(fn) is not FunctionType and id(fn) not in OPERATIONS:
            inlines = not DEFERRING.isdisjoint(map(type, args))  # or else it may be replayed
            fn, args, kwargs = unbound(fn, args, kwargs, inlines=inlines)
        values = (*args, *kwargs.values()) if kwargs else args
        if type(fn) is FunctionType and self._follows(fn, values) and (copy := self.routed(fn)):
            return functools.partial(copy, *args, **kwargs)
        types = set(map(type, values))
        if types.isdisjoint(DEFERRING):
            if not self.pending and (types.isdisjoint(ARRAYS) or not self._may_gain(fn, values)):
                return functools.partial(plain[0], *plain[1], **plain[2])
        elif id(fn) not in lazy.ARITHMETIC and (thunk := lazy.peek(fn, args, kwargs)):
            return thunk
        if self.is_spent or types.isdisjoint(_WATCHED) or not has_traced_form(fn):
            return self._in_python(plain, fn, values, _ACCESSES.get(id(fn), _UNKNOWN))
        outcome, operands = self._look_up(fn, args, kwargs)
        thunk = self._record(outcome, operands) if outcome.step else None
        return thunk or self._in_python(plain, fn, values, outcome)

    def spread(self, _: Any, fn: Any, args: Any, kwargs: Any = None) -> Thunk:
        return super().spread(_, fn, tuple(args) if type(args) is Holding else args, kwargs)

    def use(self, cause: str, *values: Any) -> tuple[Any, ...]:
        if not DEFERRING.isdisjoint(map(type, values)):
            if cause in (BRANCH, ITERATION) and type(values[0]) in (Holding, Walk):
                return values
            values = self._real(cause, values)
        if self.pending and not all(map(hazards.is_inert, values)):
            self.pending.compute(self.pending, f"the code of a {type(values[0]).__name__}")
        return values[::-1]

    def keep(self, *values: Any) -> tuple[Any, ...]:
        if DEFERRING.isdisjoint(map(type, values)):
            return values[::-1]
        return self._real("keeping an array in a container, a closure or a global", values)[::-1]

    def pack(self, new: Any) -> Any:
        if type(new) is dict:
            return dict(zip(new, self.keep(*new.values())[::-1], strict=True))
        return new if type(new) is tuple and DEFERRING.isdisjoint(map(type, new)) else Holding(new)

    def release(self, x: Any) -> Any:
        """What a local holds after its last use, so that no value is stored on its account."""
        if type(x) is Lazy:
            return x.deferred
        return x.items if type(x) is Holding and not any(lazy.waiting_in([x])) else None

    def turn(self, _: None) -> bool:
        self.cost += _ROUTING
        self.is_spent |= self.cost - self.pending.gain > _PATIENCE
        if self.pending and (self.is_spent or self.pending.length >= MOST_PENDING_IN_A_LOOP):
            self.pending.compute(self.pending, "the next turn of a loop")
        return self.is_spent

    def _follows(self, fn: Any, values: Sequence[Any]) -> bool:
        code = fn.__code__
        if id(code) not in self.useful:
            is_near = self.is_survey and (
                package_of(fn) == HOME.get() or any(map(_holds_array, values))
            )
            if not (is_near or self.pending) or is_library(fn) or not _can_follow(fn):
                return False
            if self.is_survey:
                self._originals[id(rewritten(code))] = code
        # Recursion is seldom followed, since a routed call takes more of the C stack.
        is_recursion = not self.pending and sys._getframe(2).f_code.co_qualname == code.co_qualname
        return not (self.is_spent or is_recursion)

    def _look_up(self, fn: Any, args: Any, kwargs: Any) -> tuple[Outcome, list[Any]]:
        if id(fn) in _ACCESSES and not lazy.is_waiting(args[0]) and not _selects(fn, args):
            return _ACCESSES[id(fn)], []
        if fn in NOT_IN_PLACE and _is_number(args[0]):
            fn = NOT_IN_PLACE[fn]
        self.cost += _RECORDING
        return lazy.look_up(fn, args, kwargs)

    def _may_gain(self, fn: Any, values: Sequence[Any]) -> bool:
        """A quick test, which spares small work the tracing of its step."""
        given = [x for x in values if type(x) in ARRAYS]
        a, b, size = given[0], given[-1], max([x.size for x in given])
        if getattr(fn, "__name__", "") == "outer" or (a.ndim + b.ndim > 2 and a.shape != b.shape):
            size = max(size, a.size * b.size)  # the most that broadcasting can make
        return size >= self.pending.large or _is_delicate(fn, a.dtype)

    def _wants_warnings(self) -> bool:
        """Whether the code has asked for errors in place of warnings, which kernels do not give."""
        newest = _filters()[:1]
        is_added = newest != self._filter and bool(newest) and newest[0][0] == "error"
        return is_added or hazards.raises_on_errors()

    def _record(self, outcome: Outcome, operands: list[Any]) -> Thunk | None:
        step, pending = outcome.step, self.pending
        assert step is not None
        inner, masks, waiting = [*operands], {}, False
        for number, x in enumerate(operands):
            if type(x) is Lazy:
                inner[number], waiting = x.deferred, True
                if x.deferred.mask is not None:
                    masks[id(x.deferred.mask)] = x.deferred.mask
        is_delicate = outcome.reduces and _is_delicate(step.fn, outcome.kind.dtype)
        # BLAS is at the limit, but its float32 sums drift.
        is_worth = outcome.size >= pending.large and (
            outcome.traffic or outcome.kind.dtype.char in "fF"
        )
        if not (waiting or is_worth or is_delicate) or len(masks) > 1 or self._wants_warnings():
            return None
        self._outcomes.add(id(outcome))
        self.is_spent |= len(self._outcomes) > MOST_OUTCOMES
        place = outcome.viewed if step.written is None else step.written
        if place is not None:
            # NumPy makes the views of real arrays, and the writes that another array may see.
            base, is_write = inner[place], step.written is not None
            if type(base) is not Deferred:
                return None
            if is_write and (base.is_viewed or base.is_derived or not outcome.kind.shape):
                return None
            if not is_write and outcome.is_operand:
                return functools.partial(_itself, operands[place])
            base.is_viewed = not is_write
        pending.is_delicate |= is_delicate
        pending.length = pending.length + 1 if pending else 1
        mask = masks.popitem()[1] if outcome.keeps_mask else None
        if outcome.kind.mask_rank and mask is None:
            mask = inner[-1]
        result: Any = (new := Lazy(Deferred(outcome, inner, mask, is_delicate), pending))
        if self.is_survey:
            codes = (id(frame.f_code) for frame, _ in traceback.walk_stack(sys._getframe()))
            self._stacks.append((new.deferred.gain, [x for x in codes if x in self._originals]))
        if step.written is not None:  # the array stays, and its old operation leaves with `new`
            target = operands[step.written]
            new.deferred, target.deferred = target.deferred, new.deferred
            new, result = target, target if outcome.is_operand else None
        if outcome.cause or pending.length > MOST_PENDING:
            return functools.partial(self._hurry, new, result, outcome.cause)
        return functools.partial(_itself, result)

    def _hurry(self, x: Lazy, result: Any, cause: str) -> Any:
        """Runs once the operands have left the stack, so that they are not stored."""
        self.pending.pop(x.deferred, None)  # so that an error is raised only here
        wanted = [x.deferred] if cause else [x.deferred, *self.pending]
        self.pending.compute(wanted, cause or "a long expression")
        return lazy.value_of(result)

    def _in_python(self, plain: Call, fn: Any, values: Any, outcome: Outcome) -> Thunk:
        (original, args, kwargs), pending = plain, self.pending
        cause = "" if pending.breaks is None else outcome.cause or name_of(fn)
        if outcome.cause and pending.breaks is not None and not any(lazy.waiting_in(values)):
            pending.note_break(cause * any(_size(x) >= max(pending.large, 2) for x in values))
        if not DEFERRING.isdisjoint(map(type, values)):
            values = self._real(cause, values)
            original, args = lazy.value_of(original), tuple(map(lazy.value_of, args))
            kwargs = {name: lazy.value_of(x) for name, x in kwargs.items()}
        if pending:
            if (reached := hazards.reached_by(fn, values)) is None:
                pending.compute(pending, cause)
            elif reached and not outcome.only_reads:
                written = reached[:1] if outcome is _WRITES else reached
                pending.compute(pending.reading(written), cause)
        return functools.partial(original, *args, **kwargs)

    def _real(self, cause: str, values: Sequence[Any]) -> tuple[Any, ...]:
        """The values as Python has them. Those that are missing are computed together."""
        self.pending.compute(lazy.waiting_in(values), cause)
        return tuple(map(lazy.value_of, values))


def _itself(x: Any) -> Any:
    return x


def _can_follow(fn: Any) -> bool:
    """A generator could be resumed anywhere, with lazy arrays in its frame."""
    is_plain = type(fn) is FunctionType and not fn.__code__.co_flags & inspect.CO_GENERATOR
    return is_plain and not has_traced_form(fn)


def _holds_array(x: Any) -> bool:
    items = x.values() if type(x) is dict else x if type(x) in (tuple, list) else (x,)
    return not _WATCHED.isdisjoint(map(type, itertools.islice(items, 16)))


def _is_number(x: Any) -> bool:
    return issubclass(type(lazy.example(x) if type(x) is Lazy else x), int | float | np.generic)


def _size(x: Any) -> int:
    return int(lazy.example(x).size) if type(x) is Lazy or type(x) in ARRAYS else 0


def _selects(fn: Any, args: Sequence[Any]) -> bool:
    """Whether this is `x[mask]`."""
    if fn is not operator.getitem or not _size(args[0]):
        return False
    key = lazy.example(args[1])
    mask = key[0] if type(key) is tuple and key else key
    return type(mask) in ARRAYS and mask.dtype == bool


def _is_delicate(fn: Any, dtype: Any) -> bool:
    """Whether NumPy's own reduction may be far off, however small it is."""
    is_norm = dtype.char in "fF" and getattr(fn, "__name__", "") in _NORMS
    return is_norm or dtype.type in _HALVES or isinstance(fn, Fused)
