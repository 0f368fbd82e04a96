"""Where the kernel tests run.

With a GPU they run on it. Without one they run on CPU tensors: compiled, under a PTX simulator if one has set
PTXSIM, and otherwise in Triton's interpreter.
"""

import gc
import importlib.util
import os

import pytest
import torch
from packaging.version import Version

import gpusample_kernels.cpu  # or NumPy would stand in for it in whichever tests came first

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")  # before anything imports Triton
for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"):
    os.environ.pop(name, None)

HAS_TRITON = bool(importlib.util.find_spec("triton")) and Version(__import__("triton").__version__) >= Version("3.4")

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=60,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

TRITON_ON_CPU = pytest.param(
    "triton",
    marks=[pytest.mark.kernels, pytest.mark.skipif(HAS_GPU or not HAS_TRITON, reason="no Triton, or a GPU runs it")],
)
TRITON_ON_GPU = pytest.param("cuda", marks=[pytest.mark.kernels, pytest.mark.gpu])


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Triton's interpreter is slow. Until a release it only gives a short known answer of each kernel."""
    for item in items:
        chosen = getattr(getattr(item, "callspec", None), "params", {})
        if "triton" in (chosen.get("device"), chosen.get("triton_device")) and not item.get_closest_marker("brief"):
            item.add_marker(pytest.mark.release)
    gc.freeze()  # the trainers' modules would slow every collection


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture(autouse=True)
def persistent_workers_end_with_their_test(monkeypatch):
    """Left to the collector, each would stall it for 5 s."""
    kind, started = torch.utils.data.dataloader._MultiProcessingDataLoaderIter, []
    reset = kind._reset

    def noting(iterator, *arguments, **keywords):
        started.extend([iterator] * iterator._persistent_workers)
        reset(iterator, *arguments, **keywords)

    monkeypatch.setattr(kind, "_reset", noting)
    yield
    for iterator in started:
        iterator._shutdown_workers()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("no CUDA device")


def select(name, monkeypatch):
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "cpu" if name == "numba" else "triton")
    return torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")


@pytest.fixture(params=["numba", TRITON_ON_CPU, TRITON_ON_GPU])
def device(request, monkeypatch):
    """Sends all work to one backend, with no fallback, and gives the device of its tensors."""
    return select(request.param, monkeypatch)


@pytest.fixture(params=[TRITON_ON_CPU, TRITON_ON_GPU])
def triton_device(request, monkeypatch):
    return select(request.param, monkeypatch)


@pytest.fixture
def kernels(device):
    from gpusample.compute.selfcheck import triton_kernels

    return gpusample_kernels.cpu if os.environ["GPUSAMPLE_BACKEND"] == "cpu" else triton_kernels(device)


@pytest.fixture
def short_epochs_use_the_gpu(monkeypatch):
    monkeypatch.setattr("gpusample.compute.placement.GPU_WORTH", 2**16)


@pytest.fixture
def unchecked(monkeypatch):
    """As in a new process, no kernel has had its self-check and no fallback has been announced."""
    from gpusample.compute import engines

    monkeypatch.setattr(engines, "_warned", set())
    engines.triton_engine.cache_clear()
    yield
    engines.triton_engine.cache_clear()
