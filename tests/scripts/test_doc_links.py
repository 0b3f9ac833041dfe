"""Every link in the docs, and every page that the sources name, must exist."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def resolves(origin, link):
    name, _, anchor = link.partition("#")
    target = origin.parent / name if name else origin
    if not target.exists() or not anchor:
        return target.exists()
    titles = re.findall(r"^#+ (.*)", prose(target), re.M)
    return anchor in {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_between_pages():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^):]+)\)", prose(page))]
    assert links
    assert [(page.name, link) for page, link in links if not resolves(page, link)] == []


def test_pages_that_the_sources_name():
    sources = (file for top in ("include", "src", "python") for file in (ROOT / top).rglob("*"))
    text = "".join(file.read_text() for file in sources if file.suffix in (".h", ".cpp", ".py"))
    links = set(re.findall(r"docs/\w+\.md(?:#[\w-]+)?", text))
    assert links
    assert [link for link in links if not resolves(ROOT / "README.md", link)] == []
