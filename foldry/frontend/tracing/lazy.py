"""Lazy arrays, and what can be asked of them without their values."""

import enum
import functools
import itertools
import math
import operator
import typing
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from foldry.core import dtypes
from foldry.frontend.numpy_ops.stand_ins import LIKE
from foldry.frontend.tracing.hazards import ATOMS
from foldry.frontend.tracing.layouts import Kind, order_of
from foldry.frontend.tracing.rewriting import NOT_IN_PLACE, Deferring
from foldry.frontend.tracing.routing import Thunk, name_of
from foldry.frontend.tracing.steps import HOLE, Outcome, outcome_of

ARRAYS = frozenset({np.ndarray, np.memmap})
_TYPES = frozenset(dtypes.SUPPORTED)
_CONSTANTS = (np.dtype, np.number, np.bool_, enum.Enum)
_POWERS = {operator.pow, operator.ipow, np.power, np.float_power}  # best compiled for one exponent
_COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}
_OPERATORS = {*NOT_IN_PLACE, *NOT_IN_PLACE.values(), *_COMPARISONS}
ARITHMETIC = set(map(id, _OPERATORS))
_TAKING_NUMBERS = {*_OPERATORS, operator.setitem, np.where, np.clip, np.ndarray.clip} - _POWERS

_OF_TYPES = {isinstance, type, hasattr, callable, np.ndim, np.result_type, np.can_cast}
_OF_TYPES |= {np.iterable, np.isscalar, np.iscomplexobj, np.isrealobj}
_QUESTIONS = set(map(id, (*_OF_TYPES, *LIKE, len, np.shape, np.size, operator.is_)))
_TYPE_ATTRIBUTES = {"dtype", "ndim", "itemsize", "device", "__class__", "__array_namespace__"}


class Deferred:
    """One operation. A local that is never read again holds this in place of its lazy array."""

    __slots__ = ("gain", "is_delicate", "is_viewed", "mask", "operands", "outcome", "value")

    def __init__(
        self, outcome: Outcome, operands: Sequence[Any], mask: Any, is_delicate: bool
    ) -> None:
        self.outcome, self.operands, self.mask, self.is_viewed = outcome, operands, mask, False
        self.is_delicate = is_delicate  # NumPy may get it wrong, so it is always a kernel's
        self.gain = [math.inf if is_delicate else 0.0]  # of its batch; a list, to outlive this
        self.value: Any = None

    def in_numpy(self) -> Any:
        if self.value is None and (step := self.outcome.step):
            operands = [x.in_numpy() if type(x) is Deferred else x for x in self.operands]
            with np.errstate(all="ignore"):  # as it was recorded, whatever holds by now
                self.value, self.operands = step(operands), ()
        return self.value

    @property
    def is_derived(self) -> bool:
        """Whether only NumPy can give its value: it is a view, or the data decides its size."""
        return self.outcome.viewed is not None or self.outcome.kind.mask_rank > 0

    # These serve debuggers, and libraries such as numexpr that look into their caller's frame.
    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.asarray(self.in_numpy(), dtype, copy=copy)

    def __repr__(self) -> str:
        return repr(self.in_numpy())


class Lazy(Deferring):
    """The array that code holds. Its operation counts as pending for as long as this lives."""

    __slots__ = ("deferred", "pending")

    def __init__(self, deferred: Deferred, pending: dict[Deferred, None]) -> None:
        self.deferred, self.pending = deferred, pending
        pending[deferred] = None

    def __del__(self) -> None:
        self.pending.pop(self.deferred, None)

    __array__ = property(operator.attrgetter("deferred.__array__"))
    __repr__ = property(operator.attrgetter("deferred.__repr__"))


class Holding(Deferring):
    """A tuple with lazy arrays in it, or a local list that may get some.

    Libraries collect their arguments in these only to ask for their types.
    """

    __slots__ = ("is_real", "items")

    def __init__(self, items: Any) -> None:
        self.items, self.is_real = items, False

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> "Walk":
        return Walk(self)


class Walk(Deferring):
    __slots__ = ("place", "source")

    def __init__(self, source: Holding) -> None:
        self.source, self.place = source, 0

    def __iter__(self) -> "Walk":
        return self

    def __next__(self) -> Any:
        if self.place >= len(self.source):
            raise StopIteration
        x, self.place = self.source.items[self.place], self.place + 1
        return x if any(waiting_in([x])) else value_of(x)


class Method(Deferring):
    """One that has been looked up on a lazy array or a list."""

    __slots__ = ("name", "source")

    def __init__(self, source: Any, name: str) -> None:
        self.source, self.name = source, name


DEFERRING = frozenset({Lazy, Holding, Walk, Method})


def is_waiting(x: Any) -> bool:
    return type(x) is Lazy and x.deferred.value is None


def waiting_in(values: Iterable[Any]) -> Iterator[Deferred]:
    for x in values:
        if type(x) is Lazy:
            yield from [x.deferred] * is_waiting(x)
        elif type(x) is Holding:
            yield from waiting_in(() if x.is_real else x.items)
        elif type(x) in DEFERRING:
            yield from waiting_in([x.source])


def value_of(x: Any) -> Any:
    """As Python has it, once nothing in it is waiting."""
    if type(x) is Lazy:
        return x.deferred.value
    if type(x) is Holding:
        if not x.is_real:
            x.items, x.is_real = type(x.items)(map(value_of, x.items)), True
        return x.items
    if type(x) is Method:
        return getattr(value_of(x.source), x.name)
    return itertools.islice(value_of(x.source), x.place, None) if type(x) is Walk else x


def example(x: Any) -> Any:
    """A value of the same type and shape, which takes no memory."""
    if is_waiting(x):
        return _example(x.deferred.outcome.kind)
    if type(x) is Holding and not x.is_real:
        return type(x.items)(map(example, x.items))
    return None if type(x) in (Walk, Method) else value_of(x)


@functools.lru_cache(maxsize=256)
def _example(kind: Kind) -> Any:
    zero, shape = np.zeros((), kind.dtype), kind.shape[max(kind.mask_rank - 1, 0) :]
    return zero[()] if kind.is_scalar else np.broadcast_to(zero, shape)  # type: ignore[arg-type]


def peek(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Thunk | None:
    """The answer to a question that needs no values."""
    x: Any = args[0] if args else None
    if type(x) is Holding and not x.is_real:
        if fn is len or (fn is operator.getitem and type(args[1]) is int):
            return functools.partial(fn, x.items, *args[1:])
        if fn is operator.getitem and type(args[1]) is slice:
            return functools.partial(Holding, x.items[args[1]])
        if fn is getattr and type(x.items) is list and args[1] == "append":
            return functools.partial(Method, *args[:2])
        if fn is list.append and len(args) == 2 and type(args[1]) not in (Holding, Walk, Method):
            return functools.partial(fn, x.items, args[1])
    if fn is typing.cast:
        return functools.partial(fn, *args, **kwargs)
    if fn is getattr:
        return _attribute(*args) if is_waiting(x) else None
    if id(fn) not in _QUESTIONS or not {Walk, Method}.isdisjoint(map(type, args)):
        return None
    outcomes = [each.outcome for each in waiting_in(args)]
    if not outcomes or not DEFERRING.isdisjoint(map(type, kwargs.values())):
        return None
    if fn is operator.is_:  # a view may turn out to be its base
        is_new = all(x.viewed is None for x in outcomes) or any(x is None for x in args)
        return functools.partial(fn, *args) if is_new else None
    if fn not in _OF_TYPES and any(each.kind.mask_rank for each in outcomes):
        return None
    if fn in LIKE and (outcomes[1:] or not is_waiting(x) or outcomes[0].kind.order != ()):
        return None
    return functools.partial(fn, *map(example, args), **kwargs)


def _attribute(x: Lazy, name: str, *default: Any) -> Thunk | None:
    is_size = name in ("shape", "size", "nbytes") and not x.deferred.outcome.kind.mask_rank
    if is_size or name in _TYPE_ATTRIBUTES or not hasattr(example(x), name):
        return functools.partial(getattr, example(x), name, *default)
    return functools.partial(Method, x, name) if callable(getattr(np.ndarray, name, 0)) else None


def look_up(fn: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Outcome, list[Any]]:
    """The outcome of a call, and its operands: lazy arrays, real ones, and numbers."""
    operands: list[Any] = []
    kinds: list[Any] = []
    takes_numbers = fn in _TAKING_NUMBERS or (type(fn) is np.ufunc and fn not in _POWERS)
    try:
        template = _template(args, takes_numbers, operands, kinds)
        keywords = _template(kwargs.items(), takes_numbers, operands, kinds) if kwargs else (tuple,)
    except LookupError:
        return Outcome(cause=name_of(fn)), []
    return outcome_of(fn, (tuple, template, keywords), *kinds), operands


def _template(
    items: Iterable[Any], takes_numbers: bool, operands: list[Any], kinds: list[Any]
) -> Any:
    """The template of a tuple of these. Its operands and their kinds are added to the lists."""
    template: list[Any] = [tuple]
    for x in items:
        kind, item = type(x), HOLE
        if kind is Lazy and x.deferred.value is not None:
            kind = type(x := x.deferred.value)
        if kind is Lazy:
            kinds.append(x.deferred.outcome.kind)
        elif kind in ARRAYS and x.dtype in _TYPES:
            kinds.append((x.shape, x.dtype, () if x.flags.c_contiguous else order_of(x), False, 0))
        elif takes_numbers and (kind is float or issubclass(kind, np.floating)):
            kinds.append(kind)
        elif kind in ATOMS or kind is type or issubclass(kind, _CONSTANTS):
            item = None, x, kind, x == 0 and repr(x)  # 1 is not 1.0, nor is 0.0 the same as -0.0
        elif kind is tuple or (kind is Holding and type(x.items) is tuple):
            item = _template(getattr(x, "items", x), takes_numbers, operands, kinds)
        elif kind is slice:
            item = slice, *_template((x.start, x.stop, x.step), False, operands, kinds)[1:]
        else:
            raise LookupError
        template.append(item)
        if item is HOLE:
            operands.append(x)
    return tuple(template)
