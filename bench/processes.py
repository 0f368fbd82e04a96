"""Jobs that need a fresh process: cold starts and peak memory."""

import subprocess
import sys
import tempfile
from os import environ

from gpusample.compute.engines import FALLBACK_WARNING

from .harness import CPU, OURS, Figure, Run, figure

FRESH = "first index, in a fresh process"
IMPORT = "`import torch` itself"

_IMPORT = "import time; start = time.perf_counter(); import torch; print(time.perf_counter() - start)"
_COLD = """
import time, torch
torch.zeros(1, device="{device}")
start = time.perf_counter()
{work}
print(time.perf_counter() - start)
"""

# Linux only: writing 5 to clear_refs resets the peak.
_MEMORY = """
import collections, itertools, re, warnings, numpy as np, torch, gpusample as gs, gpusample_kernels.cpu
from pathlib import Path
from gpusample.cli import main
from torch.utils import data
def megabytes(name):
    return int(re.search(name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
def prepare(n):
    return {setup}
def work(n, given):
    {work}
warnings.simplefilter("ignore")
torch.set_num_threads(1)
work(1000, prepare(1000))
given = prepare({n})
Path("/proc/self/clear_refs").write_text("5")
before = megabytes("VmRSS")
work({n}, given)
print(max(0, megabytes("VmHWM") - before))
"""


def _number(code: str, **settings: str) -> float:
    command = [sys.executable, "-W", f"error:{FALLBACK_WARNING}", "-c", code]
    return float(subprocess.run(command, env=environ | settings, stdout=subprocess.PIPE, check=True).stdout)


def cold(run: Run) -> None:
    """A weighted draw needs a compiled kernel at once."""
    for device in run.devices:
        work = f"multinomial(torch.ones(1000, device='{device}'), 10).tolist()"
        ours = _COLD.format(device=device, work="import gpusample; gpusample." + work)
        theirs = _COLD.format(device=device, work="torch." + work)
        empty, filled, peer = [], [], []
        for _ in range(1 if run.quick else 5):
            with tempfile.TemporaryDirectory() as cache:
                empty.append(_number(ours, NUMBA_CACHE_DIR=cache, TRITON_CACHE_DIR=cache))
                filled.append(_number(ours, NUMBA_CACHE_DIR=cache, TRITON_CACHE_DIR=cache))
            peer.append(_number(theirs))
        for name, samples in (("empty", empty), ("filled", filled)):
            figures = {OURS: figure(samples), "torch.multinomial": figure(peer)}
            run.record(f"first weighted draw in a fresh process, {name} cache", 1000, device, "s", figures)


def fresh(run: Run) -> None:
    """A first index, with gpusample's own import in its time."""
    for n in () if run.quick else (10**5, 10**6, 10**7, 10**8):
        works = {
            OURS: f"import gpusample; assert next(iter(gpusample.RandomSampler({n}))) < {n}",
            "torch RandomSampler": f"assert next(iter(torch.utils.data.RandomSampler(range({n})))) < {n}",
            "torch.randperm": f"assert torch.randperm({n})[0] < {n}",
        }
        if n > 3 * 10**7:  # its list would take 5 GB
            del works["torch RandomSampler"]
        codes = {name: _COLD.format(device="cpu", work=work) for name, work in works.items()} | {IMPORT: _IMPORT}
        samples: dict[str, list[float]] = {name: [] for name in codes}
        for name in list(codes) * 3:
            samples[name].append(_number(codes[name], OMP_NUM_THREADS="1"))
        run.record(FRESH, n, CPU, "s", {name: figure(times) for name, times in samples.items()})


def peak(n: int, work: str, setup: str = "None") -> Figure:
    return figure([_number(_MEMORY.format(n=n, work=work, setup=setup), GPUSAMPLE_BACKEND="cpu")])


def memory(run: Run) -> None:
    if sys.platform != "linux":
        return

    def record(job: str, n: int, ours: str, theirs: str | None = None, setup: str = "None") -> None:
        peer = {"torch": peak(n, theirs, setup)} if theirs else {}
        run.record(f"peak memory, {job}", n, CPU, "MB", {OURS: peak(n, ours, setup), **peer})

    first = "next(iter(gs.RandomSampler(n)))"
    record("first index", 10**7, first, "next(iter(data.RandomSampler(range(n))))")
    record("first index", 10**12, first)
    for n in (10**8, 10**12):
        record("first index in 10,000 chunks", n, "next(iter(gs.ChunkSampler.even(n, n // 10**4 or 1)))")
    if run.quick:
        return
    for replacement in (True, False):
        job = f"sampler of float64 weights {'with' if replacement else 'without'} replacement"
        ours = f"next(iter(gs.WeightedRandomSampler(given, n, {replacement})))"
        setup = "torch.rand(n, dtype=torch.float64).add_(1e-9)"
        record(job, 10**7, ours, ours.replace("gs.", "data."), setup)
        record(job, 3 * 10**8, ours, setup=setup)
    lengths = "np.random.default_rng(0).lognormal(5, 1, n).astype(int).tolist()"
    record("lengths in a list", 10**7, "next(iter(gs.GroupedBatchSampler.by_length(given, 32)))", setup=lengths)
    record("iterating every index", 10**9, "collections.deque(gs.RandomSampler(n), 0)")
    record("abandoned iterators", 10**4, "for _ in range(n): next(iter(given))", setup="gs.RandomSampler(10**12)")
    with tempfile.TemporaryDirectory() as folder:
        record("generate", 10**9, f"assert main(['generate', str(n), '--force', '-o', {folder!r} + '/a.npy']) == 0")
