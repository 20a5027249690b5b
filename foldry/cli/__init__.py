"""The `foldry` command."""

import sys
import traceback
from collections.abc import Sequence

from foldry.cli.parser import parser
from foldry.core.errors import UnsupportedError, is_library
from foldry.runtime import debug

FAILED, INTERRUPTED = 1, 130  # and argparse gives 2 for bad usage


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args(argv)
    try:
        options.command(options)
    except KeyboardInterrupt:
        print("foldry: interrupted", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:
        if debug.enabled():
            raise
        print(f"foldry: error: {' '.join(_describe(error).split())}", file=sys.stderr)
        return FAILED
    return 0


def _describe(error: Exception) -> str:
    steps = traceback.walk_tb(error.__traceback__)
    own = traceback.StackSummary.extract(step for step in steps if not is_library(step[0]))
    if own and not isinstance(error, UnsupportedError):  # which names its own line
        return f"{own[-1].filename}, line {own[-1].lineno}: {type(error).__name__}: {error}"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__
