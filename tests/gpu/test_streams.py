"""Streams and pinned memory. A simulator that checks ordering sees races that hardware shows only by chance."""

import pickle

import pytest
import torch

import gpusample as gs
from gpusample.reading.schedule import schedule_of
from support import ON_GPU, SAMPLERS, no_sync, take

pytestmark = ON_GPU


@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_feed_is_right_beside_a_busy_stream(kind):
    expected, found = take(SAMPLERS[kind](seed=1, endless=True, device="cpu"), 6000), []
    iterator = iter(SAMPLERS[kind](seed=1, endless=True, device="cuda", block_size=512))
    for _ in range(12):
        torch.cuda._sleep(10**7)
        found += take(iterator, 500)
        assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert found == expected


@pytest.mark.parametrize("replacement", [False, True])
def test_large_gpu_weights_from_another_stream_draw_as_on_the_cpu(replacement):
    with torch.cuda.stream(torch.cuda.Stream()):
        weights = torch.rand(2**24 + 1, device="cuda") ** 8
        sampler = gs.WeightedRandomSampler(weights, 10**6, replacement, seed=0)
        expected = gs.multinomial(weights.cpu(), 10**6, replacement, seed=0).tolist()
    twin = pickle.loads(pickle.dumps(sampler))
    assert schedule_of(twin).order.home.type == "cpu"
    assert list(sampler) == list(twin) == expected


def test_a_tensor_loader_never_waits_for_the_gpu():
    data = torch.arange(10**6, device="cuda")
    loader = gs.TensorLoader(data, batch_size=4096, shuffle=True, seed=0)
    take(loader, 1)
    with no_sync():
        batches = [batch for (batch,) in loader]
    assert torch.cat(batches).cpu().equal(gs.randperm(10**6, seed=0))


@pytest.mark.parametrize("replacement", [False, True])
def test_a_table_that_is_freed_is_not_reused_under_the_block_ahead(replacement):
    weights = torch.rand(9000, device="cuda") + 0.1
    expected = gs.multinomial(weights.cpu(), 9000, replacement, seed=0).tolist()
    assert take(gs.WeightedRandomSampler(weights, 9000, replacement, seed=0), 5) == expected[:5]
    assert torch.zeros(9000, dtype=torch.int64, device="cuda").sum() == 0


@pytest.mark.parametrize("step", [1, 2])
def test_a_pinned_out_is_not_refilled_under_a_pending_copy(step):
    pinned, copies = torch.empty(999 * step, dtype=torch.int64, pin_memory=True), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for seed in range(3):
            gs.randperm(999, seed=seed, device="cuda", out=pinned[::step])
            copies.append(pinned.to("cuda", non_blocking=True))
        assert [copy[::step].tolist() for copy in copies] == [list(gs.Permutation(999, seed)) for seed in range(3)]


@pytest.mark.parametrize("kind", ["TensorLoader", "BatchSampler"])
def test_the_stream_may_change_between_batches(kind):
    sampler, streams = gs.RandomSampler(3000, seed=0, device="cuda"), [torch.cuda.Stream() for _ in range(3)]
    if kind == "TensorLoader":
        batches = (batch for (batch,) in gs.TensorLoader(torch.arange(3000).cuda(), batch_size=100, sampler=sampler))
    else:
        batches = iter(gs.BatchSampler(sampler, 100, output="tensor"))
    found = [next(batches) + 0]
    with no_sync():
        for step in range(29):
            with torch.cuda.stream(streams[step % 3]):
                found.append(next(batches) + 0)
    del batches
    torch.cuda.synchronize()
    assert torch.cat(found).tolist() == list(gs.Permutation(3000))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_kernel_runs_on_its_tensors_gpu_whichever_is_current():
    with torch.cuda.device(0):
        assert gs.randperm(99, seed=1, device="cuda:1").tolist() == list(gs.Permutation(99, 1))
        assert torch.cuda.current_device() == 0
