"""Prints the GPUs that have a context after each scenario, which runs in a process that has not started CUDA."""

import importlib
import json
import os
import pickle
import sys
import tempfile
import threading

import torch

import gpusample as gs
from gpusample import cli

sys.path.append(os.path.dirname(os.path.dirname(__file__)))
from support import in_fork, take

N = 2**16


def in_a_new_process(scenario):
    def run():
        importlib.import_module("gpusample.compute.placement").GPU_WORTH = N  # only now, or it would see the fork
        return scenario()

    return in_fork(run)


def on_gpu(sampler):
    """The GPUs that an epoch of the sampler used."""
    for index in range(2):
        torch.cuda.reset_peak_memory_stats(index)
    before = [torch.cuda.memory_allocated(index) for index in range(2)]
    list(sampler)
    return [index for index in range(2) if torch.cuda.max_memory_allocated(index) > before[index]]


def a_job_on_the_cpu():
    next(iter(gs.DataLoader(range(10**12), 256, shuffle=True, seed=7)))
    list(gs.WeightedRandomSampler(torch.ones(N))), gs.RandomSampler(N).indices(), gs.randperm(N)
    list(gs.TensorLoader(torch.arange(N), batch_size=N, shuffle=True))
    return in_fork(lambda: str(torch.ones(1, device="cuda").device))  # as a notebook's launcher would


def a_model_on_gpu_1():
    torch.ones(1, device="cuda:1")
    sampler = gs.RandomSampler(N)
    return on_gpu(sampler), on_gpu(sampler), str(gs.randperm(9, device="auto").device)


def local_rank_and_a_named_device():
    os.environ["LOCAL_RANK"] = "1"
    sampler = gs.RandomSampler(N, device="cuda")
    take(sampler, 1)
    return on_gpu(sampler), on_gpu(sampler), str(sampler.indices().device)


def local_rank_and_a_function():
    os.environ["LOCAL_RANK"] = "1"
    return [str(gs.randperm(9, device=device).device) for device in ("auto", "auto", "cuda")]


def local_rank_and_the_command_line():
    os.environ["LOCAL_RANK"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        assert cli.main(["generate", str(N), "-o", f"{folder}/a.npy"]) == 0
    return torch.cuda.max_memory_allocated(1) >= 8 * N


def a_stray_context_and_another_thread():
    os.environ["LOCAL_RANK"] = "1"
    torch.ones(1, device="cuda:0"), torch.cuda.set_device(1)
    found = []
    thread = threading.Thread(target=lambda: found.append(on_gpu(gs.RandomSampler(N))))
    thread.start(), thread.join()
    return found[0]


def a_sampler_stays_and_its_copy_chooses_again():
    torch.ones(1, device="cuda:0")
    sampler = gs.RandomSampler(N)
    first = on_gpu(sampler)
    torch.cuda.set_device(1)
    return first, on_gpu(sampler), on_gpu(pickle.loads(pickle.dumps(sampler)))


def with_contexts(scenario):
    result = scenario()
    return result, [i for i in range(2) if torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(i)]


scenarios = [value for name, value in globals().items() if name.startswith(("a_", "local_"))]
print(json.dumps({one.__name__: in_a_new_process(lambda one=one: with_contexts(one)) for one in scenarios}))
