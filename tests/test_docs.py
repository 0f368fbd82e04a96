import re

import pytest

from support import ROOT, python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(tmp_path, page):
    script = f"import sys\nsys.path.append({str(ROOT / 'examples')!r})\n{code_of(page)}\nprint('reached the end')"
    assert "reached the end" in python("-c", script, cwd=tmp_path).stdout


def test_every_link_leads_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
