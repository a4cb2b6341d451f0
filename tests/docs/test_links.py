"""Every link between the pages leads to a file and a heading that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    [
        *ROOT.glob("*.md"),
        *ROOT.glob("docs/*.md"),
        *ROOT.glob("experiments/README.md"),
        *ROOT.glob("experiments/*/README.md"),
    ]
)


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors_of(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_a_pages_links_work(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_pages_that_the_code_names_exist():
    patterns = ("src/**/*.py", "experiments/**/*.py", "examples/*.*", "search_spaces/*.yaml", "docker-compose.yml")
    text = "\n".join(file.read_text(encoding="utf-8") for pattern in patterns for file in ROOT.glob(pattern))
    assert [page for page in re.findall(r"\bdocs/[\w-]+\.md", text) if not (ROOT / page).exists()] == []


def test_the_readme_leads_to_every_page():
    readme = prose_of(ROOT / "README.md")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}" not in readme] == []
