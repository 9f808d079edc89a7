"""Every link in the docs leads somewhere, and the pages and the code name only files that exist."""

import re
from functools import cache
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def links(page):
    """Each local link's file and anchor."""
    inline = (child for token in tokens(page) for child in token.children or ())
    targets = filter(None, (token.attrs.get("href") or token.attrs.get("src") for token in inline))
    parts = (target.partition("#") for target in targets if "://" not in target)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    """The headings' anchors, as GitHub writes them."""
    found = tokens(page)
    headings = (found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open")
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    # A link to a heading that occurs twice might lead to the wrong one.
    assert [(path, name) for path, name in links(page) if name and anchors(path).count(name) != 1] == []


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_the_pages_that_the_code_names_exist():
    folders = "mpd", "export", "kernels", "serving", "benchmarks"
    code = "\n".join(path.read_text("utf-8") for name in folders for path in (ROOT / name).rglob("*.py"))
    named = set(re.findall(r"\bdocs/[\w-]+\.md", code))
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_code_that_the_pages_name_exists():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    named = set(re.findall(r"`((?:mpd|export|kernels|serving|benchmarks|tests)/[\w/.]*)`", text))
    assert named and sorted(name for name in named if not (ROOT / name).exists()) == []
