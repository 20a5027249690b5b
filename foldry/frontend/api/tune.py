"""`tune`, for a graph or for a `jit` function."""

from typing import Any, overload

from foldry.compiler.ir.graph import Graph
from foldry.frontend.api.jit import Jit
from foldry.frontend.tracing.fusing import watching
from foldry.tuning import tuner
from foldry.tuning.report import Report
from foldry.tuning.tuner import TunedModule


class TunedJit(Jit):
    """A `jit` function like any other, with the trials that led to its schedules."""

    tuning: Report

    def __init__(self, original: Jit, target: str | None) -> None:
        super().__init__(original._fn, target or original.pinned.target, original._strict)

    def __reduce__(self) -> Any:
        return Jit, (self._fn, self.pinned.target, self._strict)


@overload
def tune(
    fn: Graph, /, *args: Any, target: str | None = None, seconds: float = 10.0, **kwargs: Any
) -> TunedModule: ...
@overload
def tune(
    fn: Jit, /, *args: Any, target: str | None = None, seconds: float = 10.0, **kwargs: Any
) -> TunedJit: ...
def tune(
    fn: Graph | Jit, /, *args: Any, target: str | None = None, seconds: float = 10.0, **kwargs: Any
) -> TunedModule | TunedJit:
    """Search for up to `seconds` for the fastest schedules on these arguments.

    What wins is recorded, on Ctrl-C too, and every later call with similar sizes on this machine
    uses it. `target` defaults to where the arrays are. The trials are in the result's `tuning`.
    A `jit` function is called once, and the kernels of that call are tuned.
    """
    if isinstance(fn, Graph):
        return tuner.tune(fn, *args, target=target, seconds=seconds, **kwargs)
    if not isinstance(fn, Jit):
        wanted = "a graph from foldry.trace or a function from foldry.jit"
        raise TypeError(f"expected {wanted}, not a {type(fn).__name__}")
    if fn.pinned.schedule is not None:
        raise ValueError("this function has a pinned schedule, which tuning would not change")
    deadline = tuner.deadline_after(seconds)
    tuned = TunedJit(fn, target)
    with watching() as calls:
        tuned(*args, **kwargs)
    if not calls:
        raise ValueError("this call ran no kernel, so there is nothing to tune; `explain` says why")
    tuned.tuning = tuner.tune_calls(getattr(fn, "__name__", "function"), calls, deadline)
    return tuned
