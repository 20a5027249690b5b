"""`jit`: replays a function's graph where it is proved closed, and otherwise runs the function."""

import functools
import itertools
import sys
import types
from collections import Counter
from collections.abc import Callable
from typing import Any, overload

from foldry.core import trees
from foldry.core.errors import ScheduleError, UnsupportedError, at_home, raise_if_signalled
from foldry.core.trees import Structure
from foldry.frontend.api.habits import Habit, outward_kind
from foldry.frontend.api.trace import trace_call
from foldry.frontend.tracing.fusing import Fused, Pinned, Traced, kept
from foldry.frontend.tracing.hazards import raises_on_errors
from foldry.frontend.tracing.proving import not_closed, prove
from foldry.frontend.tracing.recording import is_tracing
from foldry.frontend.tracing.routing import Inlined, Tracing
from foldry.runtime import arrays
from foldry.runtime.cpu.device import Host
from foldry.runtime.dispatch import MOST_SIGNATURES, Dispatcher, Memo
from foldry.targets.names import resolve

MOST_NUMBERS, MOST_ITEMS = 512, 8192  # among the arguments of a call that is replayed
MOST_PROOFS = 16  # for the same arrays. A function whose surroundings keep changing is run instead.


class Jit(Fused, Inlined):
    """A function that runs as fused kernels, on the device that its arrays are on."""

    is_pure = False

    def __init__(
        self,
        fn: Callable[..., Any],
        target: str | None = None,
        strict: bool = False,
        schedule: Any = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"jit takes a function, not a {type(fn).__name__}")
        elsewhere = target is not None and not isinstance(resolve(target).device, Host)
        schedule = tuple(schedule) if isinstance(schedule, list) else schedule
        super().__init__(fn, Pinned(target, schedule), strict or elsewhere)
        functools.update_wrapper(self, fn, updated=())
        self._habits = Memo[Callable[[Any, Any], Any]]()  # for the calls that are not replayed
        self._proofs: Counter[Any] = Counter()

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        return reduced(self, (self._fn, self.pinned.target, self._strict, self.pinned.schedule))

    def __repr__(self) -> str:
        return f"<foldry.jit of {self._fn!r}>"

    def explain(self, /, *args: Any, **kwargs: Any) -> str:
        """What a call with these arguments fuses, where it breaks, and why.

        A function that is not closed is run for this, on copies of the arrays that it is given.
        """
        with at_home(self._fn):
            try:
                leaves, structure = self._flattened(args, kwargs)
                return self._explain(structure, leaves)
            except Exception as error:
                cause = _cause(error)
            lines = [f"{getattr(self, '__name__', 'it')} is run on every call, because of {cause}"]
            if isinstance(habit := self._new_habit(args, kwargs), Habit):
                return "\n".join(lines + habit.explain(args, kwargs))
            return "\n".join([*lines, self._explained(*trace_call(self._fn, args, kwargs))])

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_tracing():
            return Tracing(lambda: False).run(self._fn, *args, **kwargs)
        return Dispatcher._dispatch(self, args, kwargs)

    def _resolve(self, /, *args: Any, **kwargs: Any) -> Any:
        kind = outward_kind((args, kwargs))
        if (habit := self._habits.get(kind)) is not None:
            return habit(args, kwargs)
        try:
            with at_home(self._fn):
                leaves, structure = self._flattened(args, kwargs)
                if not any(map(arrays.is_lazy, leaves)):
                    return self._launch(args, kwargs, leaves, structure)
                from foldry.frontend import dask  # here, since Dask is optional

                if not self._strict:
                    inputs = list(map(dask.adopted, leaves))
                    prove(self._fn, trees.strengthened(structure), inputs, strict=True)
        except Exception as error:  # nothing has had an effect yet, so Python has the last word
            _cause(error)
        else:
            return dask.lazy_call(self._fn, self.pinned.target or "cpu", args, kwargs)
        habit = self._new_habit(args, kwargs)
        result = habit(args, kwargs)
        if not raises_on_errors():  # nor does a call that raised say anything of the next
            self._habits.put(kind, habit)
        return result

    def _new_habit(self, args: Any, kwargs: Any) -> Callable[[Any, Any], Any]:
        if self._strict or _has(arrays.is_on_gpu, args, kwargs):
            return self._trace_and_launch
        return Habit(self._fn, self.pinned, _has(arrays.is_tensor, args, kwargs))

    def _trace_and_launch(self, args: Any, kwargs: Any) -> Any:
        with at_home(self._fn):
            traced, leaves = trace_call(self._fn, args, kwargs)
        adopted = list(map(arrays.adopt, leaves))
        return self._bound(traced, leaves, adopted, {}).call(*adopted)

    def _flattened(self, args: Any, kwargs: Any) -> tuple[list[Any], Structure]:
        """Raises unless a call with such arguments could be replayed."""
        if not self._strict and raises_on_errors() and not _has(arrays.is_on_gpu, args, kwargs):
            raise not_closed("numpy.errstate, to catch errors", "")
        count = itertools.count()

        def is_leaf(x: Any) -> bool:
            if next(count) > MOST_ITEMS:
                raise not_closed("so many items among the arguments", "")
            if arrays.has_own_methods(x) or not trees.is_copied_whole(x):
                raise not_closed(f"a {type(x).__name__} as an argument", "")
            return arrays.is_leaf(x)

        leaves, structure = trees.flatten((args, kwargs), is_leaf)
        if sum(map(arrays.is_number, leaves)) > MOST_NUMBERS:
            raise not_closed("so many numbers among the arguments", "")
        return leaves, trees.weakened(structure, self._forget_objects)

    def _forget_objects(self, _: Any) -> None:
        """An object that was an argument is gone, and another may get its address."""
        self._for_any_size = Memo()
        self._proofs[None] += 1
        self._forget()

    def _capture(self, structure: Structure, kinds: list[Any], *, hides_sizes: bool) -> Traced:
        key = structure, *(type(x) if arrays.is_number(x) else x for x in kinds)
        if not self._strict and max(self._proofs[key], self._proofs[None]) >= MOST_PROOFS:
            raise not_closed("values that keep changing", "")
        structure, mode = trees.strengthened(structure), {"is_exact": True, "strict": self._strict}
        captured, guards = prove(self._fn, structure, kinds, hides_sizes=hides_sizes, **mode)
        if len(self._proofs) >= MOST_SIGNATURES:
            self._proofs.clear()
        self._proofs[key] += 1
        holds, fetched = guards.compiled(captured.graph.captured)
        return kept(captured, structure, kinds)._replace(holds=holds, captured=fetched)


@overload
def jit(
    fn: Callable[..., Any],
    /,
    *,
    target: str | None = None,
    strict: bool = False,
    schedule: Any = None,
) -> Jit: ...
@overload
def jit(
    *, target: str | None = None, strict: bool = False, schedule: Any = None
) -> Callable[[Callable[..., Any]], Jit]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    target: str | None = None,
    strict: bool = False,
    schedule: Any = None,
) -> Any:
    """Decorate NumPy code to run it as fused kernels, with NumPy doing what cannot fuse.

    `target` defaults to where the arrays are. With `strict`, a call is one graph or an error.
    `schedule` is pinned for every kernel, as in `compile`.
    """
    decorate = functools.partial(Jit, target=target, strict=strict, schedule=schedule)
    return decorate if fn is None else decorate(fn)


def reduced(fn: Any, arguments: tuple[Any, ...]) -> Any:
    """For pickle: the name, where a decorator has taken the function's, or else how to make it."""
    name: str = getattr(fn, "__qualname__", "<locals>")
    found: Any = sys.modules.get(fn.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is fn else (type(fn), arguments)


def _cause(error: Exception) -> str:
    """Why a call is not replayed. This ends the error's hold on the arguments."""
    raise_if_signalled(error)
    if isinstance(error, ScheduleError):
        raise error
    error.__traceback__ = error.__context__ = None
    if isinstance(error, UnsupportedError):
        return error.cause + error.place
    return f"{type(error).__name__}: {error}"


def _has(test: Callable[[Any], bool], *roots: Any) -> bool:
    """Whether any of the first few thousand items among the arguments passes the test."""
    items = list(roots)
    for x in itertools.islice(items, MOST_ITEMS):
        if isinstance(x, tuple | list | dict) and len(items) < MOST_ITEMS:
            items += itertools.islice(x.values() if isinstance(x, dict) else x, MOST_ITEMS)
    return any(map(test, items))
