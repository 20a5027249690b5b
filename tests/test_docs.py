"""What the docs show is what foldry prints, and the files that they name exist."""

import re
from pathlib import Path

import pytest

import foldry

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "tutorials" / "README.md"])


def test_one_function_at_each_level():
    page = (ROOT / "docs" / "architecture.md").read_text()
    scope = {"foldry": foldry}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope)
    shown = re.findall(r"`print\((.*?)\)`:\n\n```text\n(.*?)\n```", page, re.DOTALL)
    assert len(shown) == 3
    for expression, text in shown:
        assert str(eval(expression, scope)) == text


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    folders = ("foldry", "tests", "benchmarks", "tools", "tutorials")
    files = [str(path) for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"`(?:python )?([\w/]+\.py)[` ]", page.read_text()))
    assert not {name for name in named if not any(x.endswith(f"/{name}") for x in files)}
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert not [link for link in links if not (page.parent / link).exists()]
