"""The package as a stranger gets it."""

import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpusample as gs
from support import ROOT, python

pytestmark = pytest.mark.slow

SHUFFLE = "import gpusample, gpusample_kernels.cpu; print(list(gpusample.RandomSampler(9, seed=0)), gpusample.__file__)"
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
        wanted = [path for kind in ("*.py", "*.pyi", "*.json", "py.typed") for path in package.rglob(kind)]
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
    assert not list(tmp_path.rglob("*.nbc"))


def test_eight_processes_start_at_once_on_an_empty_cache(site, tmp_path):
    def start(_):
        return python("-c", SHUFFLE, cwd=tmp_path, PYTHONPATH=site).stdout.startswith(EXPECTED)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(start, range(8)))
    assert start(None)
    assert [path.suffix for path in site.rglob("small.write_small*")] == [".nbc"]


def test_a_cached_kernel_is_used_only_if_it_is_whole_and_of_this_processor_and_these_sources(site, tmp_path):
    def start(**settings):
        assert python("-c", SHUFFLE, cwd=tmp_path, PYTHONPATH=site, **settings).stdout.startswith(EXPECTED)
        return {path: path.stat().st_ino for path in site.rglob("*.nbc")}

    first = start()
    assert start() == first
    ((entry, whole),) = [(path, path.read_bytes()) for path in first]
    (other,) = start(NUMBA_CPU_NAME="generic").keys() - first.keys()
    for damaged in (whole[:4096] + bytes(4096) + whole[8192:], whole[:1000], other.read_bytes()):
        entry.write_bytes(damaged)
        start()
        assert entry.read_bytes() != damaged
    with (site / "gpusample_kernels/cpu/_vectors.py").open("a") as helpers:
        helpers.write("# edited\n")
    assert len(start()) == 3


def test_numba_disable_jit_is_named():
    assert "NUMBA_DISABLE_JIT is set" in python("-c", SHUFFLE, check=False, NUMBA_DISABLE_JIT=1).stderr


def test_triton_is_only_an_extra(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = [archive.read(name).decode() for name in archive.namelist() if name.endswith("METADATA")]
    wanted = [line for line in metadata.splitlines() if line.startswith("Requires-Dist: triton")]
    assert wanted and all("extra ==" in line for line in wanted)


def test_threads_compile_a_kernel_once_and_a_fork_waits_for_the_compiler():
    code = """
import os, signal, threading, gpusample, gpusample_kernels.cpu
from numba.core import event
busy, names = threading.Event(), []
class Listener(event.Listener):
    def on_start(self, one):
        names.append(one.data["dispatcher"].py_func.__name__)
        busy.set()
    on_end = lambda *_: None
event.register("numba:compile", Listener())
threads = [threading.Thread(target=gpusample.randperm, args=(9,)) for _ in range(4)]
for thread in threads:
    thread.start()
busy.wait()
if not os.fork():
    signal.alarm(60)
    os._exit(len(gpusample.randperm(10**5)) != 10**5)
for thread in threads:
    thread.join()
print(os.wait()[1], names.count("write_small"))
"""
    assert python("-c", code, NUMBA_CACHE_LOCATOR_CLASSES="IPythonCacheLocator").stdout == "0 1\n"


def test_a_fork_waits_for_a_compiler_that_logs_whatever_was_imported_first():
    code = """
import gpusample_kernels, logging, os, threading, time
busy = threading.Event()
def compile():
    busy.set()
    time.sleep(0.5)
    print(logging.getLogger("compiler").name, flush=True)
threading.Thread(target=gpusample_kernels.loaded_once(compile)).start()
busy.wait()
if not os.fork():
    os._exit(0)
print(os.wait()[1])
"""
    assert python("-c", code, timeout=20).stdout == "compiler\n0\n"
