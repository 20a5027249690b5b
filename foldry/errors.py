"""The errors that foldry adds to NumPy's."""

import sysconfig
import traceback
from pathlib import Path

_LIBRARY_FOLDERS = (
    str(Path(__file__).parent) + "/",
    *(sysconfig.get_path(name) + "/" for name in ("stdlib", "purelib", "platlib")),
    "<frozen ",
)


def is_library_file(filename: str) -> bool:
    """Whether the file belongs to foldry, to Python or to an installed package."""
    return filename.startswith(_LIBRARY_FOLDERS)


class UnsupportedError(NotImplementedError):
    """Something that foldry cannot trace or compile."""


def unsupported(what: str, advice: str = "") -> UnsupportedError:
    """The error for `what`, pointing at the innermost line of the user's own code."""
    frames = [frame for frame in traceback.extract_stack() if not is_library_file(frame.filename)]
    message = f"foldry does not support {what}" + (f": {advice}" if advice else "")
    if frames:
        message += f'\n  File "{frames[-1].filename}", line {frames[-1].lineno}'
        message += f"\n    {frames[-1].line}" if frames[-1].line else ""
    return UnsupportedError(message)
