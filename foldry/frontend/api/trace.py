"""Running a function on tracers, to get its graph."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from foldry import trees
from foldry.compiler import ir
from foldry.compiler.graph import Graph, Output
from foldry.errors import unsupported
from foldry.frontend.numpy_ops import library  # noqa: F401  (it registers what tracers can do)
from foldry.frontend.tracing.guards import writable_by
from foldry.frontend.tracing.operands import from_input, lift, stored
from foldry.frontend.tracing.recording import (
    ACTIVE,
    MAX_NODES,
    ChangedArrayError,
    Recording,
    Retrace,
    too_large,
)
from foldry.frontend.tracing.redirecting import redirected
from foldry.frontend.tracing.scalars import Number, is_by_value
from foldry.frontend.tracing.tracer import Ragged, Tracer
from foldry.frontend.tracing.undoing import Start
from foldry.runtime import arrays
from foldry.runtime.program import Interface
from foldry.spec import Spec
from foldry.trees import Branch, Fixed, Outline

# What a function may return besides arrays: values that cannot hold a tracer, or change.
_CONSTANTS = (type(None), int, float, complex, str, bytes, np.dtype, type)
# A run may reveal only one more number whose value it needs. After this many, it is given them all.
_PATIENT_RUNS = 8


def is_leaf(x: Any) -> bool:
    """Whether an argument becomes an input of the graph, and not a part of its signature."""
    return isinstance(x, Tracer) or arrays.is_leaf(x)


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of `fn` for arguments like these, in which a Spec may stand for an array."""
    _, outline = trees.flatten((args, kwargs), is_leaf)
    start = Start(writable_by(fn, *trees.fixed_values(outline)))
    return trace_from(start, fn, args, kwargs)


def trace_from(
    start: Start, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Graph:
    """`trace`, for a call that may have run the function already."""
    graph = _trace(start, fn, args, kwargs, hides_sizes=False)
    assert graph is not None
    return graph


def trace_hiding_sizes(
    start: Start, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Graph | None:
    """The graph for any sizes of 2 or more in place of the names, or None if `fn` depends on them.

    The user never wrote those names, so neither their code nor an error may show one.
    """
    try:
        return _trace(start, fn, args, kwargs, hides_sizes=True)
    except ChangedArrayError:
        raise
    except Exception:  # a real error comes up again when the sizes are given
        return None


def _trace(
    start: Start,
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    hides_sizes: bool,
) -> Graph | None:
    """Runs `fn` until it has all that it needs: the values of some numbers, or the stand-ins."""
    leaves, outline = trees.flatten((args, kwargs), is_leaf)
    names = list(_leaf_names(fn, outline))
    fixed = {number for number, leaf in enumerate(leaves) if not is_by_value(leaf)}
    has_stand_ins = False
    for run in itertools.count(1):
        free = [number for number in range(len(leaves)) if number not in fixed]
        marks = (Fixed(leaf) if number in fixed else None for number, leaf in enumerate(leaves))
        recording = Recording(hides_sizes, has_stand_ins, start.spoilt)
        try:
            with _running(recording, start):
                tracers = [_argument(recording, names[number], leaves[number]) for number in free]
                graph = _record(recording, fn, trees.with_leaves(outline, marks), tracers)
            if not recording.abandoned:
                return graph
        except (Retrace, Exception) as error:
            if isinstance(error, ChangedArrayError) or not recording.abandoned:
                if not recording.may_gain_by_stand_ins:
                    raise
                has_stand_ins = True
        if recording.needs_sizes:
            break
        fixed.update(free[number] for number in recording.needed_inputs)
        if run >= _PATIENT_RUNS:
            fixed.update(number for number in free if arrays.is_number(leaves[number]))
    return None


@contextlib.contextmanager
def _running(recording: Recording, start: Start) -> Iterator[None]:
    start.rewind()
    token = ACTIVE.set(recording)
    try:
        yield
    finally:
        ACTIVE.reset(token)
        if changed := recording.changed_arrays():
            start.spoilt += changed
            raise recording.refuse_change()


def _argument(recording: Recording, name: str, example: Any) -> Tracer:
    if isinstance(example, Tracer):
        example = Spec(example.dims, example.dtype)
    if isinstance(example, int | float | np.generic):
        return Number(type(example), recording.number(name, example))
    return from_input(recording.array(name, example))


def _record(
    recording: Recording, fn: Callable[..., Any], arguments: Outline, tracers: list[Tracer]
) -> Graph:
    args, kwargs = trees.unflatten(arguments, iter(tracers))
    returned, results = trees.flatten(redirected(fn)(*args, **kwargs), _is_result)
    outputs = tuple(Output(Spec(x.dims, x.dtype), stored(x, x.dtype)) for x in map(lift, returned))
    name = getattr(inspect.unwrap(fn), "__name__", type(fn).__name__)
    interface = Interface(name, tuple(recording.inputs), arguments, results)
    graph = Graph(interface, outputs, tuple(recording.captured))
    if len(ir.walk(graph.roots)) > MAX_NODES:
        raise too_large()
    return graph


def _is_result(x: Any) -> bool:
    if isinstance(x, Ragged):
        raise x.refusal
    if isinstance(x, Tracer) or arrays.is_array(x):
        return True
    if not isinstance(x, (tuple, list, dict, *_CONSTANTS)):
        raise unsupported(f"returning a {type(x).__name__}", "use tuples, lists and dicts")
    return False


def _leaf_names(fn: Callable[..., Any], arguments: Outline) -> Iterator[str]:
    """Such as `x` and `layers[0]['bias']`."""
    assert isinstance(arguments, Branch)
    args, kwargs = arguments.children
    assert isinstance(args, Branch) and isinstance(kwargs, Branch)
    positional = zip(_positional_names(fn), args.children, strict=False)
    for name, outline in (*positional, *zip(kwargs.keys, kwargs.children, strict=True)):
        yield from _paths(name, outline)


def _positional_names(fn: Callable[..., Any]) -> Iterator[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # written in C
        parameters = []
    yield from (p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
    yield from (f"{rest}[{number}]" for number in itertools.count())


def _paths(name: str, outline: Outline) -> Iterator[str]:
    if outline is None:
        yield name
    elif isinstance(outline, Branch):
        keys = outline.keys or range(len(outline.children))
        for key, child in zip(keys, outline.children, strict=True):
            yield from _paths(f"{name}[{key!r}]", child)
