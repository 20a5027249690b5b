"""Running a function once on tracers, to get its graph."""

import functools
import gc
from collections.abc import Callable
from typing import Any

from foldry.compiler.ir.graph import Graph
from foldry.core import trees
from foldry.core.errors import at_home, raise_if_signalled, unsupported
from foldry.core.trees import Fixed, Structure
from foldry.frontend.tracing.capturing import capture
from foldry.frontend.tracing.fusing import Traced, kept
from foldry.frontend.tracing.proving import prove
from foldry.frontend.tracing.routing import Tracing
from foldry.frontend.tracing.tracer import Tracer
from foldry.runtime import arrays


def is_leaf(x: Any) -> bool:
    """Whether an argument becomes an input of the graph, and not a part of its signature."""
    return isinstance(x, Tracer) or arrays.is_leaf(x)


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of `fn` for arguments like these, in which a Spec may stand for an array."""
    leaves, structure = trees.flatten((args, kwargs), is_leaf)
    with at_home(fn):
        return capture(fn, _tracing(fn, structure, leaves), structure, leaves).graph


def trace_call(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Traced, list[Any]]:
    """One graph for this call alone, from a real run with real numbers; and its arrays."""
    given, structure = trees.flatten((args, kwargs), arrays.is_leaf)
    structure = trees.with_leaves(
        structure, (Fixed(x) if arrays.is_number(x) else None for x in given)
    )
    leaves = [x for x in given if not arrays.is_number(x)]
    for x in filter(arrays.has_own_methods, leaves):
        raise unsupported(f"a {type(x).__name__} as an argument", "pass `np.asarray` of it")

    def run(*args: Any, **kwargs: Any) -> Any:
        before = trees.flatten((args, kwargs), lambda x: False)
        result = _tracing(fn, structure, leaves)(*args, **kwargs)
        if trees.flatten((args, kwargs), lambda x: False) != before:
            raise unsupported("writing to a list or a dict among the arguments", "return the value")
        return result

    captured = capture(fn, run, structure, leaves, is_exact=True)
    for generation in range(4):  # garbage may hold a tracer too
        if all(tracer() is None for tracer in captured.recording.tracers):
            return kept(captured, structure, leaves), leaves
        gc.collect(min(generation, 2))
    raise unsupported("keeping a traced array after the call", "return it")


def _tracing(fn: Callable[..., Any], structure: Structure, leaves: list[Any]) -> Callable[..., Any]:
    """`fn`, ready for tracers. The likes of `np.zeros` give tracers too, unless they need not."""

    @functools.cache
    def wants_constructors() -> bool:
        try:
            return prove(fn, structure, leaves, strict=True)[1].has_constructors
        except Exception as error:
            raise_if_signalled(error)
            return True

    return lambda *args, **kwargs: Tracing(wants_constructors).run(fn, *args, **kwargs)
