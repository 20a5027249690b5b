"""The errors that foldry adds to NumPy's, and the line of the user's code that they point at."""

import contextlib
import linecache
import signal
import sys
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType
from typing import Any

_LIBRARIES = sys.stdlib_module_names | {"foldry", "numpy", "torch", "dask", "onnx"}

# The package of the function that is being traced or run.
HOME: ContextVar[str | None] = ContextVar("home", default=None)


class UnsupportedError(NotImplementedError):
    """Something that foldry cannot trace or compile."""

    cause = place = ""


class ScheduleError(ValueError):
    """A step of a schedule that is illegal for a kernel."""


def package_of(x: Any) -> str:
    """The top-level package that a function, a class or a frame belongs to."""
    owner = getattr(x, "__objclass__", x)
    module = (
        x.f_globals.get("__name__") if type(x) is FrameType else getattr(owner, "__module__", 0)
    )
    return module.partition(".")[0] if isinstance(module, str) else ""


@contextlib.contextmanager
def at_home(fn: Any) -> Iterator[None]:
    """Within this, the user's own code is that of this function's package."""
    token = HOME.set(package_of(getattr(fn, "func", fn)))
    try:
        yield
    finally:
        HOME.reset(token)


def is_library(x: Any) -> bool:
    """Whether a function or a frame is Python's own, foldry's, or of a library that it is for."""
    return package_of(x) in _LIBRARIES


def users_line() -> str:
    """The innermost line of the user's own code, as a traceback shows it."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if not is_library(frame)]
    for frame in [frame for frame in frames if package_of(frame) == HOME.get()] + frames:
        filename, number = frame.f_code.co_filename, frame.f_lineno or 0
        text = linecache.getline(filename, number).strip()
        return f'\n  File "{filename}", line {number}' + (f"\n    {text}" if text else "")
    return ""


def raise_if_signalled(error: BaseException) -> None:
    """Call before swallowing an error. One from a signal's handler, such as a timeout, goes on."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    codes = {getattr(getattr(x, "func", x), "__code__", None) for x in handlers}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def unsupported(
    what: str,
    advice: str = "",
    place: str | None = None,
    kind: type[UnsupportedError] = UnsupportedError,
) -> UnsupportedError:
    place = users_line() if place is None else place
    error = kind(f"foldry does not support {what}{': ' * bool(advice)}{advice}{place}")
    error.cause, error.place = what, place
    return error
