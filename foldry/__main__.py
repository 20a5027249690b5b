"""`python -m foldry` is the `foldry` command."""

import sys

from foldry.cli import main

if __name__ == "__main__":
    sys.exit(main())
