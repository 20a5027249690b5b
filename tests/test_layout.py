"""Folders stay small enough to take in at a glance."""

from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MOST_FILES = 25


@pytest.mark.parametrize("top", ["foldry", "tests"])
def test_no_folder_has_too_many_files(top):
    files = (path.relative_to(ROOT) for path in (ROOT / top).rglob("*") if path.is_file())
    counts = Counter(
        str(path.parent)
        for path in files
        if not any(part.startswith(".") or part == "__pycache__" for part in path.parts)
    )
    assert top in counts
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}
