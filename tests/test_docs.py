import json
import re

import pytest

from support import ROOT, code_of, run_page, torchrun

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page.read_text())], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(tmp_path, page):
    assert "reached the end" in run_page(page.read_text(), tmp_path)


def headings(page):
    return [
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
        for title in re.findall("^#+ (.*)", page.read_text(), re.M)
    ]


def test_every_link_leads_to_a_file_and_a_heading():
    links = [
        (page, *link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert links
    for page, path, heading in links:
        target = page.parent / path if path else page
        assert target.exists() and (not heading or heading in headings(target)), (page.name, path, heading)


@pytest.mark.slow
def test_the_walk_throughs_script_resumes_exactly_on_other_ranks(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(re.findall(r"```py\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)[-1])
    (tmp_path / "whole").mkdir()
    unbroken = torchrun(2, script, cwd=tmp_path / "whole").stdout
    assert "SIGKILL" in torchrun(2, ROOT / "tests/jobs/killed.py", 27, script, cwd=tmp_path, check=False).stderr
    resumed = torchrun(1, script, cwd=tmp_path).stdout
    assert json.loads(resumed) == pytest.approx(json.loads(unbroken), abs=1e-5)
