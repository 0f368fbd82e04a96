"""The package as a stranger gets it."""

import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpusample as gs
from support import ROOT, python

SHUFFLE = "import gpusample; print(list(gpusample.RandomSampler(9, seed=0)), gpusample.__file__)"
EXPECTED = str(gs.randperm(9, seed=0).tolist())


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that it shows what either lacks."""
    source = tmp_path_factory.mktemp("build") / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "dist"))
    python("-m", "build", "--no-isolation", source)
    return next(source.glob("dist/*.whl"))


@pytest.fixture
def site(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    return tmp_path / "site"


def test_the_wheel_has_every_module_and_no_other_top_level_name(site):
    for package in (ROOT / "gpusample", ROOT / "kernels/gpusample_kernels"):
        wanted = [path for kind in ("*.py", "*.json", "py.typed") for path in package.rglob(kind)]
        assert [path for path in wanted if not (site / path.relative_to(package.parent)).exists()] == []
    assert {path.name for path in site.iterdir() if path.suffix != ".dist-info"} == {"gpusample", "gpusample_kernels"}


def test_it_runs_without_triton_and_with_nowhere_to_write_a_cache(site, tmp_path):
    blocked = site / "gpusample_kernels/cpu/__pycache__"
    blocked.touch()  # a file where each folder would go stops even root
    settings = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], blocked)
    run = python(
        "-c", f"import sys; sys.modules['triton'] = None; {SHUFFLE}", cwd=tmp_path, PYTHONPATH=site, **settings
    )
    assert (run.stdout.strip(), run.stderr) == (f"{EXPECTED} {site / 'gpusample/__init__.py'}", "")
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.slow
def test_eight_processes_start_at_once_on_an_empty_cache_and_a_damaged_one_does_no_harm(site, tmp_path):
    def start(_):
        return python("-c", SHUFFLE, cwd=tmp_path, PYTHONPATH=site).stdout.startswith(EXPECTED)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(start, range(8)))
    assert start(None)
    (entry,) = site.rglob("*.nbc")
    entry.write_bytes(entry.read_bytes()[:1000])
    assert start(None)
