"""Each page's snippets run, in order. A block opened with more than "python" is only shown."""

import re
from pathlib import Path

import pytest
from libraries import run_python

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)])
def test_snippets_run(page, tmp_path):
    # In a process of its own, since a page may register an adapter or declare an op.
    assert run_python("\n".join([*snippets(page), "print('end')"]), cwd=tmp_path).endswith("end\n")


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]


def test_the_readme_lists_every_page():
    readme = PAGES["README.md"].read_text()
    pages = PAGES.keys() - {"README.md", "index.md"}  # the site's first page, which is the README
    assert [page for page in pages if f"docs/{page}" not in readme] == []


def test_the_architecture_page_names_real_files():
    sources = [
        "/" + path.relative_to(ROOT).as_posix()
        for folder in ("adapters", "autodiff", "bridge")
        for path in (ROOT / folder).rglob("*.py")
    ]
    named = re.findall(r"`([\w/]+(?:\.py|/))`", PAGES["architecture.md"].read_text())
    assert [name for name in named if not any(f"/{name}" in path for path in sources)] == []
