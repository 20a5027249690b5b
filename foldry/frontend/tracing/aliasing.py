"""Writes to traced arrays. Graphs are pure, so a write gives the tracer new nodes.

Slices and transposes pass a write on to their base, and read it again after one. Whether NumPy
copies for any other view depends on the layout, so those cannot be used after a write.
"""

import contextlib
import weakref
from typing import Any

import numpy as np

from foldry.compiler import ir
from foldry.compiler.ir import Node, graph
from foldry.core.errors import unsupported
from foldry.frontend.tracing import recording
from foldry.frontend.tracing.operands import cast, check_broadcasts, lift
from foldry.frontend.tracing.tracer import Memory, Parts, Tracer

WRITE = "writing into an argument or a NumPy array from a traced function"


def alias(base: Tracer, view: Tracer) -> Tracer:
    """Note that NumPy may make `view` without copying `base`, and return it."""
    if base.is_scalar:
        return view
    if base.memory is None:
        base.memory = Memory(writable=True, aliases=[weakref.ref(base)])
    view.memory = base.memory
    view.memory.aliases.append(weakref.ref(view))
    return view


def as_array(new: Tracer) -> Tracer:
    """Note that NumPy gives an array here even with no axes, which `+=` then changes in place."""
    if new.is_scalar:
        new.memory = Memory(writable=True, aliases=[weakref.ref(new)])
    return new


def writable(target: Any) -> Tracer:
    if not isinstance(target, Tracer) or (target.memory and not target.memory.writable):
        recording.current().needs_constructors |= isinstance(target, np.ndarray)
        raise unsupported(
            WRITE,
            "return the new value, and write `a = a + b` for `a += b`, or start from a copy or "
            "from numpy.zeros_like(x, shape=...)",
        )
    return lift(target)


def assign(target: Any, value: Tracer, where: Node | None = None) -> Tracer:
    """`numpy.copyto` with unsafe casting; returns the target."""
    written = writable(target)
    check_broadcasts(value.dims, written.dims)
    parts: Parts = (value if value.dtype == written.dtype else cast(value, written.dtype)).parts
    if where is not None:
        parts = tuple(ir.select(where, *pair) for pair in zip(parts, written.parts, strict=True))
    parts = tuple(graph.broadcast_to(part, written.dims) for part in parts)
    if written.origin and written.origin.write:
        written.origin.write(Tracer(written.dtype, parts))
    elif written.memory is not None:
        written.origin = None
        alive = [x for reference in written.memory.aliases if (x := reference()) is not None]
        for stale in alive:
            with contextlib.suppress(AttributeError):  # not read since the last write
                del stale.parts
        written.memory.aliases[:] = map(weakref.ref, alive)
    written.parts = parts
    return written


def deliver(result: Tracer, out: Any) -> Tracer:
    """The result of a function that takes `out=`."""
    if out is None:
        return result
    if writable(out).dims != result.dims:
        raise ValueError(f"out has shape {out.dims}, but the result has shape {result.dims}")
    return assign(out, result)
