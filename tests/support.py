"""Helpers that several test files use."""

import contextlib
import gc
import itertools
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpusample as gs

ROOT = Path(__file__).parents[1]

# A correct sampler passes one statistic with this many standard deviations but for 1 seed in 1.7 million.
SIGMAS = 5

WEIGHTS = [0.5, 0, 3, 1, 1, 7, 0.25, 2, 2, 1, 4] * 3 + [1, 1, 1, 1]


def _weights(n):
    return WEIGHTS * (n // 30 + (n > 30))


# Every kind of sampler, with `n` samples an epoch, for the suite that they all pass. At 30, no index is above 36.
SAMPLERS = {
    "shuffle": lambda n=30, **common: gs.RandomSampler(n + 7, num_samples=n, **common),
    "passes": lambda n=30, **common: gs.RandomSampler(7, num_samples=n, **common),
    "sequence": lambda n=30, **common: gs.RandomSampler(n, shuffle=False, **common),
    "sequential": lambda n=30, **common: gs.SequentialSampler(n, **common),
    "subset": lambda n=30, **common: gs.SubsetRandomSampler([i * i % (n + 7) for i in range(n)], **common),
    "custom": lambda n=30, **common: gs.CustomSampler(torch.utils.data.RandomSampler(range(n)), **common),
    "replacement": lambda n=30, **common: gs.RandomSampler(n + 7, True, n, **common),
    "distributed": lambda n=30, **common: gs.DistributedSampler(n, **common),
    "alias": lambda n=30, **common: gs.WeightedRandomSampler(_weights(n), n, **common),
    "race": lambda n=30, **common: gs.WeightedRandomSampler(_weights(n), n, False, **common),
    "ranges": lambda n=30, **common: gs.WeightedRandomSampler.from_ranges([n, 7], [1, 3], n, **common),
    "mixture": lambda n=30, **common: gs.MixtureSampler([n - 14, 16, 5], [3, 2, 1], num_samples=n, **common),
    "stages": lambda n=30, **common: gs.MixtureSampler(
        [gs.ChunkSampler.even(n - 14, 3), 16, 5], [3, 2, 0], num_samples=n, stages={2 * n: [1, 0, 2]}, **common
    ),
    "chunks": lambda n=30, **common: gs.ChunkSampler([n - 20, 0, 9, 1, 4, 6], window=2, lanes=6, **common),
}


NEED_THE_HOST = ("custom", "race", "chunks", "stages")  # the last has a chunked source


def take(iterable, count):
    return [item for item in itertools.islice(iterable, count)]  # noqa: C416  `list` of one item would be a peek


def interleave(parts):
    """The global sequence that the ranks' parts came from."""
    return [x for step in itertools.zip_longest(*parts) for x in step if x is not None]


def environment(**changes):
    """For a child process that finds the project, installed or not, and whose ranks talk over loopback."""
    path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]))
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "MASTER_ADDR": "127.0.0.1"}
    quiet = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    return os.environ | loopback | quiet | {"PYTHONPATH": path} | {k: str(v) for k, v in changes.items()}


def python(*arguments, check=True, timeout=840, cwd=None, preexec_fn=None, **changes):
    """Run Python with a hard time limit. Nothing that it started outlives it."""
    command = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    options = {"env": environment(**changes), "cwd": cwd, "preexec_fn": preexec_fn, "start_new_session": True}
    with subprocess.Popen(command, **pipes, **options) as child:
        try:
            out, err = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            child.terminate()  # torchrun stops its ranks
            try:
                child.wait(20)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
            raise
    assert not check or child.returncode == 0, f"{out[-3000:]}\n{err[-6000:]}"
    return subprocess.CompletedProcess(command, child.returncode, out, err)


def torchrun(ranks, *arguments, **options):
    """Real processes on the CPU, on a free loopback port."""
    launch = ["--nproc-per-node", ranks, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python("-m", "torch.distributed.run", *launch, *arguments, CUDA_VISIBLE_DEVICES="", **options)


def code_of(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def run_page(text, folder):
    """What a page's code prints, run as one program."""
    script = f"import sys\nsys.path.append({str(ROOT / 'examples')!r})\n{code_of(text)}\nprint('reached the end')"
    return python("-c", script, cwd=folder).stdout


def in_fork(work):
    """What `work` returns in a forked child, or the exception's message. The child must not crash."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            try:
                result = work()
            except Exception as error:
                result = f"{type(error).__name__}: {error}"
            gc.collect()
            with open(writer, "w") as pipe:
                json.dump(result, pipe)
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        text = pipe.read()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    return json.loads(text)


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def counted(work):
    """The launches, copies and host waits of some work, after its self-check."""
    cudasim = pytest.importorskip("cudasim", reason="needs a CUDA simulator to count")
    work()
    before = cudasim.statistics()
    work()
    return tuple(cudasim.statistics()[name] - before[name] for name in ("launches", "copies", "syncs"))


# For a file whose tests all need CUDA, and must not pass by falling back.
ON_GPU = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error:gpusample computes"),
    pytest.mark.usefixtures("short_epochs_use_the_gpu"),
]
