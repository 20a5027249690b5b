"""`trace`: runs a function once on tracers, to get its graph."""

import functools
from collections.abc import Callable
from typing import Any

from foldry import trees
from foldry.compiler.graph import Graph
from foldry.errors import at_home
from foldry.frontend.tracing.capturing import capture
from foldry.frontend.tracing.proving import prove
from foldry.frontend.tracing.routing import Tracing
from foldry.frontend.tracing.tracer import Tracer
from foldry.runtime import arrays
from foldry.trees import Outline


def is_leaf(x: Any) -> bool:
    """Whether an argument becomes an input of the graph, and not a part of its signature."""
    return isinstance(x, Tracer) or arrays.is_leaf(x)


def trace(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of `fn` for arguments like these, in which a Spec may stand for an array."""
    leaves, outline = trees.flatten((args, kwargs), is_leaf)
    with at_home(fn):
        return capture(fn, tracing(fn, outline, leaves), outline, leaves).graph


def tracing(fn: Callable[..., Any], outline: Outline, leaves: list[Any]) -> Callable[..., Any]:
    """`fn`, ready for tracers. The likes of `np.zeros` give tracers too, unless they need not."""

    @functools.cache
    def wants_constructors() -> bool:
        try:
            return prove(fn, outline, leaves, strict=True)[1].has_constructors
        except Exception:
            return True

    return lambda *args, **kwargs: Tracing(wants_constructors).run(fn, *args, **kwargs)
