"""Files that a release wrote, which every later one must open."""

from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")
