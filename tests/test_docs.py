import re

import pytest

from support import ROOT, code_of, run_page

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page.read_text())], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(tmp_path, page):
    assert "reached the end" in run_page(page.read_text(), tmp_path)


def test_every_link_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
