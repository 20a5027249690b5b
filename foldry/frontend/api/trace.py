"""`trace`: runs a function once on tracers, to get its graph."""

import functools
from collections.abc import Callable
from typing import Any

from foldry import trees
from foldry.compiler.graph import Graph
from foldry.errors import UnsupportedError, at_home
from foldry.frontend.tracing.capturing import Captured, capture
from foldry.frontend.tracing.proving import Proof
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
            _attempt(fn, outline, leaves, [], has_constructors=False, strict=True)
        except Exception:
            return True
        return False

    return lambda *args, **kwargs: Tracing(wants_constructors).run(fn, *args, **kwargs)


def prove(
    fn: Callable[..., Any], outline: Outline, leaves: list[Any], **mode: bool
) -> tuple[Captured, Proof]:
    """The graph of a closed function, and its proof. Whether it is or not, this has no effect."""
    proofs: list[Proof] = []
    try:
        return _attempt(fn, outline, leaves, proofs, has_constructors=False, **mode)
    except (UnsupportedError, ValueError, TypeError):  # NumPy turns some errors into its own
        if not proofs or not (proofs[-1].recording.needs_constructors and proofs[-1].constructs):
            raise
    return _attempt(fn, outline, leaves, [], has_constructors=True, **mode)


def _attempt(
    fn: Callable[..., Any],
    outline: Outline,
    leaves: list[Any],
    proofs: list[Proof],
    *,
    has_constructors: bool,
    strict: bool,
    **mode: bool,
) -> tuple[Captured, Proof]:
    def run(*args: Any, **kwargs: Any) -> Any:
        proofs.append(Proof(has_constructors=has_constructors, strict=strict))
        return proofs[-1].run(fn, *args, **kwargs)

    return capture(fn, run, outline, leaves, **mode), proofs[-1]
