"""Texts that tests compare with stored copies. FOLDRY_UPDATE_GOLDEN=1 rewrites the copies."""

import os
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "schedules" / "golden"


def check(name, texts):
    path = FOLDER / f"{name}.txt"
    actual = "\n".join(f"== {title}\n{text}\n" for title, text in texts.items())
    if os.environ.get("FOLDRY_UPDATE_GOLDEN") == "1":
        FOLDER.mkdir(exist_ok=True)
        path.write_text(actual)
    assert actual == path.read_text()
