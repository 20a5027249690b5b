"""`jit`: replays a function's graph where it is proved closed, and otherwise runs the function."""

import dataclasses
import functools
import gc
import itertools
import math
import sys
import types
from collections import Counter
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from foldry import trees
from foldry.errors import UnsupportedError, at_home, unsupported
from foldry.frontend.api.hosting import on_views
from foldry.frontend.api.trace import tracing
from foldry.frontend.tracing.capturing import capture
from foldry.frontend.tracing.fusing import Fused, Traced, kept
from foldry.frontend.tracing.hazards import raises_on_errors
from foldry.frontend.tracing.pending import LARGE
from foldry.frontend.tracing.proving import OpenError, prove
from foldry.frontend.tracing.recording import Recording, is_tracing
from foldry.frontend.tracing.routing import Inlined, Tracing
from foldry.frontend.tracing.running import Run, RunOnViews
from foldry.runtime import arrays
from foldry.runtime.cpu import Host
from foldry.runtime.dispatch import MOST_SIGNATURES, Dispatcher, Memo
from foldry.targets.names import resolve
from foldry.trees import Fixed, Outline

MOST_NUMBERS, MOST_ITEMS = 512, 8192  # among the arguments of a call that is replayed
MOST_PROOFS = 16  # for the same arrays. A function whose surroundings keep changing is run instead.
_TOLERATED_LOSS, _MOST_LOSSES = 30_000, 3  # nanoseconds in a call, and calls in a row


@dataclasses.dataclass
class _Habit:
    """What has been learnt of an open function, for one kind of call."""

    cause: str
    has_tensors: bool
    is_traced: bool  # since NumPy may not be used
    useful: set[types.CodeType] = dataclasses.field(default_factory=set)
    calls: int = 0
    launches: bool = False
    losses: int = 0


class Jit(Fused, Inlined):
    """A function that runs as fused kernels, on the device that its arrays are on."""

    is_pure = False

    def __init__(
        self, fn: Callable[..., Any], target: str | None = None, strict: bool = False
    ) -> None:
        if not callable(fn):
            raise TypeError(f"jit takes a function, not a {type(fn).__name__}")
        elsewhere = target is not None and not isinstance(resolve(target).device, Host)
        super().__init__(fn, target, strict or elsewhere)
        functools.update_wrapper(self, fn, updated=())
        self._habits = Memo[_Habit]()
        self._proofs: Counter[Any] = Counter()

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return reduced(self, (self._fn, self._target, self._strict))

    def __repr__(self) -> str:
        return f"<foldry.jit of {self._fn!r}>"

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """What a call with these arguments fuses, where it breaks, and why.

        A function that is not closed is run for this, on copies of the arrays that it is given.
        """
        with at_home(self._fn):
            try:
                self._flattened(args, kwargs)
                return super().explain(*args, **kwargs)
            except Exception as error:
                habit = self._habit_for(error, args, kwargs)
            heading = (
                f"{getattr(self, '__name__', 'it')} is run on every call, because of {habit.cause}"
            )
            if habit.is_traced:
                traced, leaves = self._trace_once(args, kwargs)
                return f"{heading}\n{self._explained(traced, list(map(arrays.adopt, leaves)))}"
            leaves, outline = trees.flatten((args, kwargs), _is_data)
            copies = (x.clone() if arrays.is_tensor(x) else x.copy("K") for x in leaves)
            run, lines = self._new_run(habit, is_survey=True), [heading]
            run.pending.breaks = Counter()
            if leaves and all(math.prod(x.shape) < LARGE for x in leaves):
                run.pending.large = 0
                lines.append("NumPy does the work on arrays as small as these. On large ones:")
            _call(functools.partial(run.run, self._fn), habit, *trees.unflatten(outline, copies))
        for (cause, place), count in run.pending.breaks.items():
            lines.append(f"break: {cause}{f' ({count} times)' * (count > 1)}{place}")
        return "\n".join([*lines, *(run.pending.batches.values() or ["no kernels"])])

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_tracing():
            return Tracing(lambda: False).run(self._fn, *args, **kwargs)
        return Dispatcher._dispatch(self, args, kwargs)

    def _resolve(self, /, *args: Any, **kwargs: Any) -> Any:
        kind = _outward_kind((args, kwargs), depth=4)
        if (habit := self._habits.get(kind)) is not None:
            return self._call_open(habit, args, kwargs)
        try:
            with at_home(self._fn):
                leaves, outline = self._flattened(args, kwargs)
                if not any(map(arrays.is_lazy, leaves)):
                    weak = trees.weakened(outline, self._forget_objects)
                    return self._launch(args, kwargs, leaves, weak)
                from foldry.frontend import dask  # here, since Dask is optional

                if not self._strict:
                    prove(self._fn, outline, list(map(dask.adopted, leaves)), strict=True)
        except Exception as error:
            habit = self._habit_for(error, args, kwargs)
        else:
            return dask.lazy_call(self._fn, self._target or "cpu", args, kwargs)
        result = self._call_open(habit, args, kwargs)
        if not raises_on_errors():  # nor does a call that raised say anything of the next
            self._habits.put(kind, habit)
        return result

    def _flattened(self, args: Any, kwargs: Any) -> tuple[list[Any], Outline]:
        if not self._strict and raises_on_errors() and not _has(arrays.is_on_gpu, args, kwargs):
            raise _open("numpy.errstate, to catch errors")
        count = itertools.count()

        def is_leaf(x: Any) -> bool:
            if next(count) > MOST_ITEMS:
                raise _open("so many items among the arguments")
            if arrays.has_own_methods(x) or not trees.is_copied_whole(x):
                raise (unsupported if self._strict and arrays.is_array(x) else _open)(
                    f"a {type(x).__name__} as an argument"
                )
            return arrays.is_leaf(x)

        leaves, outline = trees.flatten((args, kwargs), is_leaf)
        if sum(map(arrays.is_number, leaves)) > MOST_NUMBERS:
            raise _open("so many numbers among the arguments")
        return leaves, outline

    def _forget_objects(self, _: Any) -> None:
        """An object that was an argument is gone, and another may get its address."""
        self._for_any_size = Memo()
        self._proofs[None] += 1
        self._forget()

    def _capture(self, outline: Outline, kinds: list[Any], *, hides_sizes: bool) -> Traced:
        key = outline, *(type(x) if arrays.is_number(x) else x for x in kinds)
        if not self._strict and max(self._proofs[key], self._proofs[None]) >= MOST_PROOFS:
            raise _open("values that keep changing")
        outline, mode = trees.strengthened(outline), {"is_exact": True, "strict": self._strict}
        captured, guards = prove(self._fn, outline, kinds, hides_sizes=hides_sizes, **mode)
        if len(self._proofs) >= MOST_SIGNATURES:
            self._proofs.clear()
        self._proofs[key] += 1
        holds, fetched = guards.compiled(captured.graph.captured)
        return kept(captured, outline, kinds)._replace(holds=holds, captured=fetched)

    def _habit_for(self, error: Exception, args: Any, kwargs: Any) -> _Habit:
        """Python has the last word, unless NumPy may not be used and tracing has been refused."""
        is_traced = self._strict or _has(arrays.is_on_gpu, args, kwargs)
        error.__traceback__ = error.__context__ = None  # their frames hold the arguments
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, UnsupportedError):
            cause = error.cause + error.place
        return _Habit(cause, _has(arrays.is_tensor, args, kwargs), is_traced)

    def _call_open(self, habit: _Habit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if habit.is_traced:
            with at_home(self._fn):
                traced, leaves = self._trace_once(args, kwargs)
            adopted = list(map(arrays.adopt, leaves))
            return self._bound(traced, leaves, adopted, {}).call(*adopted)
        habit.calls += 1
        # A function that has run no kernel gets another look now and then, as its data may change.
        is_survey = not habit.launches and habit.calls.bit_count() == 1
        is_plain = not habit.launches or habit.losses >= _MOST_LOSSES
        if is_plain and not is_survey and not habit.has_tensors:
            return self._fn(*args, **kwargs)
        run = self._new_run(habit, is_survey=is_survey or habit.has_tensors)
        with at_home(self._fn):
            result = _call(functools.partial(run.run, self._fn), habit, args, kwargs)
        pending = run.pending
        habit.launches |= bool(pending.batches)
        loss = run.cost - pending.gain - _TOLERATED_LOSS * (1 + 2 * pending.is_delicate)
        if run.is_spent or (loss > 0 and pending.batches and not is_survey):
            habit.launches, habit.losses = True, _MOST_LOSSES
        else:
            habit.losses = habit.losses + 1 if loss + pending.planning > 0 else 0
        return result

    def _new_run(self, habit: _Habit, *, is_survey: bool) -> Run:
        return (RunOnViews if habit.has_tensors else Run)(self._target, habit.useful, is_survey)

    def _trace_once(self, args: Any, kwargs: Any) -> tuple[Traced, list[Any]]:
        """One graph for this call alone, from a real run with real numbers."""
        everything, outline = trees.flatten((args, kwargs), arrays.is_leaf)
        outline = trees.with_leaves(
            outline, (Fixed(x) if arrays.is_number(x) else None for x in everything)
        )
        leaves = [x for x in everything if not arrays.is_number(x)]
        for x in filter(arrays.has_own_methods, leaves):
            raise unsupported(f"a {type(x).__name__} as an argument", "pass `np.asarray` of it")
        traced_fn = tracing(self._fn, outline, leaves)

        def run(*args: Any, **kwargs: Any) -> Any:
            before = trees.flatten((args, kwargs), lambda x: False)
            result = traced_fn(*args, **kwargs)
            if trees.flatten((args, kwargs), lambda x: False) != before:
                raise unsupported(
                    "writing to a list or a dict among the arguments", "return the values"
                )
            return result

        captured = capture(self._fn, run, outline, leaves, is_exact=True)
        if _has_survivors(captured.recording):
            raise unsupported("keeping a traced array after the call", "return it")
        return kept(captured, outline, leaves), leaves


@overload
def jit(fn: Callable[..., Any], /, *, target: str | None = None, strict: bool = False) -> Jit: ...
@overload
def jit(
    *, target: str | None = None, strict: bool = False
) -> Callable[[Callable[..., Any]], Jit]: ...
def jit(
    fn: Callable[..., Any] | None = None, /, *, target: str | None = None, strict: bool = False
) -> Any:
    """Decorate NumPy code to run it as fused kernels, with NumPy doing what cannot fuse.

    `target` defaults to where the arrays are. With `strict`, a call is one graph or an error.
    """
    return (
        functools.partial(Jit, target=target, strict=strict)
        if fn is None
        else Jit(fn, target, strict)
    )


def reduced(fn: Any, arguments: tuple[Any, ...]) -> Any:
    """For pickle: the name, where a decorator has taken the function's, or else how to make it."""
    name: str = getattr(fn, "__qualname__", "<locals>")
    found: Any = sys.modules.get(fn.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is fn else (type(fn), arguments)


def _open(cause: str) -> OpenError:
    error = OpenError(cause)
    error.cause = cause
    return error


def _is_data(x: Any) -> bool:
    return isinstance(x, np.ndarray) or arrays.is_tensor(x)


def _has_survivors(recording: Recording) -> bool:
    """Whether a tracer is still held, and not merely by garbage."""
    for generation in range(3):
        if all(tracer() is None for tracer in recording.tracers):
            return False
        gc.collect(generation)
    return any(tracer() is not None for tracer in recording.tracers)


def _call(fn: Callable[..., Any], habit: _Habit, args: Any, kwargs: Any) -> Any:
    return on_views(fn, args, kwargs) if habit.has_tensors else fn(*args, **kwargs)


def _has(test: Callable[[Any], bool], *roots: Any) -> bool:
    """Whether any of the first few thousand items among the arguments passes the test."""
    items = list(roots)
    for x in itertools.islice(items, MOST_ITEMS):
        if isinstance(x, tuple | list | dict) and len(items) < MOST_ITEMS:
            items += itertools.islice(x.values() if isinstance(x, dict) else x, MOST_ITEMS)
    return any(map(test, items))


def _outward_kind(x: Any, depth: int) -> Any:
    """What a glance at the arguments shows, at a cost that does not grow with them."""
    kind = type(x)
    if kind is np.ndarray:
        return x.dtype, x.ndim, x.size.bit_length()
    if kind in (tuple, list, dict) and depth:
        items = itertools.islice(x.values() if kind is dict else x, 4 * depth - 3)
        return kind, len(x).bit_length(), *[_outward_kind(item, depth - 1) for item in items]
    if kind is bool or (kind is str and len(x) < 16):
        return x
    return (kind, x.is_cpu, x.numel().bit_length()) if arrays.is_tensor(x) else kind
