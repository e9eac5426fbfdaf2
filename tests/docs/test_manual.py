"""The manual's self-contained examples run, and its links lead somewhere."""

import re
from collections import Counter
from pathlib import Path

import pytest

from rudnn_conformance import Supports, check_attention

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("page", ["library.md", "numerics.md", "operations.md", "serving.md"])
def test_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    names = {}
    for example in examples:
        exec(example, names)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_within_the_project_resolve(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", _prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", _prose(target), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file


def _prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def test_the_tutorial_shows_what_its_function_gets():
    page = (ROOT / "docs" / "checking.md").read_text()
    source = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    for text in (source, source.replace(".tril(keys - queries)", ".tril()")):
        exec(text, names := {})
        supports = Supports(features=["causal", "cross"], gradients=False)
        assert check_attention(names["attention"], supports=supports, device="cpu").verdict() in page


def test_no_folder_holds_more_than_18_modules():
    sources = (ROOT / name for name in ("rudnn", "reference", "conformance", "dashboard", "tests"))
    sizes = Counter(path.parent for source in sources for path in source.rglob("*.py"))
    assert [folder for folder, size in sizes.items() if size > 18] == []
