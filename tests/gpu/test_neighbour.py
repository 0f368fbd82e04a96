"""Which GPU gpusample uses, and how much of it."""

import json

import pytest
import torch

import gpusample as gs
from gpusample.devices import choice, streams
from support import ON_GPU, ROOT, SAMPLERS, counted, no_sync, python, take

pytestmark = ON_GPU

N = 2**16


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_process_has_a_context_on_its_own_gpu_only():
    assert json.loads(python(ROOT / "tests/jobs/device_choice.py").stdout) == {
        "a_job_on_the_cpu": ["cuda:0", []],
        "a_model_on_gpu_1": [[[1], [1], "cuda:1"], [1]],
        "local_rank_and_a_named_device": [[[1], [1], "cuda:1"], [1]],
        "local_rank_and_a_function": [["cuda:1"] * 3, [1]],
        "local_rank_and_the_command_line": [True, [1]],
        "a_stray_context_and_another_thread": [[1], [0, 1]],
        "a_sampler_stays_and_its_copy_chooses_again": [[[0], [0], [1]], [0, 1]],
    }


def taken_by(work):
    """The most GPU memory that some work takes."""
    torch.ones(1, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize(("replacement", "size"), [(True, 8 * N), (False, (4 + 48) * N)])
@pytest.mark.parametrize("limit", ["fixed", "free"])
def test_auto_moves_a_table_only_if_it_and_its_scratch_space_are_small(monkeypatch, replacement, size, limit):
    def allow(most):
        if limit == "fixed":
            monkeypatch.setattr(choice, "MOST_BYTES", most)
        else:
            monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (16 * most, 2**40))

    def read(device):
        return lambda: take(gs.WeightedRandomSampler(torch.ones(N), None, replacement, device=device), 1)

    allow(size)
    assert taken_by(read("auto")) >= 8 * N
    allow(size - 1)
    assert taken_by(read("auto")) == 0
    assert taken_by(read("cuda")) >= 8 * N
    assert taken_by(lambda: gs.multinomial(torch.ones(N), 9, replacement, device="auto")) < N


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_fallback_frees_the_tables_copies(monkeypatch, unchecked, replacement, home):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    weights = torch.arange(1.0, N + 1).to(home)
    expected, _ = gs.multinomial(weights, N, replacement, seed=0).tolist(), torch.ones(1, device="cuda")
    before = torch.cuda.memory_allocated()
    sampler = gs.WeightedRandomSampler(weights, None, replacement, seed=0)
    iterator = iter(sampler)
    first = next(iterator)
    assert torch.cuda.memory_allocated() >= before + 8 * N
    monkeypatch.setattr(streams.CudaLink, "send", full)
    with pytest.warns(RuntimeWarning, match="out of memory"):
        assert [first, *iterator] == expected
    assert torch.cuda.memory_allocated() == before


@pytest.mark.parametrize("source", ["seed", "generator"])
def test_randperm_is_one_launch_and_no_sync(source):
    options = {source: 1 if source == "seed" else torch.Generator("cuda")}
    gs.randperm(9, device="cuda", **options)
    with no_sync():
        gs.randperm(10**5, device="cuda", **options)
    assert counted(lambda: gs.randperm(10**5, device="cuda", **options)) == (1, 0, 0)


def test_a_chunked_epoch_takes_one_more_launch_for_its_table():
    sampler = gs.ChunkSampler.even(5000, 100, seed=1, block_size=1000, device="cuda")
    assert counted(lambda: list(sampler))[0] == 5 + 1


PREPARED_EACH_EPOCH = ("race", "chunks", "stages")  # the last has a chunked source


@pytest.mark.parametrize("kind", [kind for kind in SAMPLERS if kind not in PREPARED_EACH_EPOCH])
def test_a_samplers_block_is_one_launch_one_copy_and_one_wait(kind):
    sampler = SAMPLERS[kind](seed=1, epoch_size=5000, block_size=1000, device="cuda")
    others = {"custom": (0, 0, 0), "subset": (5, 10, 5)}  # a list on the host; a gather that is copied on the device
    assert counted(lambda: list(sampler)) == others.get(kind, (5, 5, 5))
