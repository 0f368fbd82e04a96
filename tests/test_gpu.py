"""What only a real GPU shows: streams, pinned memory, and where results land."""

import contextlib
import multiprocessing
import pickle

import pytest
import torch

import gpusample as gs
from support import SAMPLERS, take

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:gpusample computes")]


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_results_land_where_torchs_would():
    weights = torch.ones(9, device="cuda")
    assert gs.randperm(9, device="auto").is_cuda
    assert gs.multinomial(weights, 3).is_cuda
    assert gs.multinomial(weights, 3, device="cpu").is_cpu
    assert gs.RandomSampler(2**20).indices().is_cpu
    assert gs.WeightedRandomSampler(weights).indices().is_cpu
    assert next(iter(gs.BatchSampler(gs.RandomSampler(9, device="cuda"), 4, output="tensor"))).is_cuda
    with torch.device("cuda"):
        assert gs.randperm(9).is_cuda
        assert take(gs.RandomSampler(2**20, seed=0), 9) == gs.Permutation(2**20)[:9].tolist()


def test_a_cuda_generator_seeds_and_is_advanced():
    generator = torch.Generator("cuda").manual_seed(1)
    first, second = gs.randperm(99, generator=generator), gs.randperm(99, generator=generator)
    assert first.is_cuda
    assert not first.equal(second)
    assert list(gs.RandomSampler(99, generator=generator.manual_seed(1))) == first.tolist()


@pytest.mark.parametrize("pinned", [False, True])
def test_a_host_tensor_is_filled_from_the_gpu(pinned):
    out = torch.empty(3 * 10**7, dtype=torch.int64, pin_memory=pinned)
    assert gs.randperm(len(out), seed=1, device="cuda", out=out).equal(gs.randperm(len(out), seed=1, device="cpu"))


def test_more_than_2_to_the_31_indices_fit_one_launch():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    n = 2**31 + 5000
    assert gs.randperm(n, seed=1, device="cuda")[-9000:].cpu().equal(gs.Permutation(n, 1)[-9000:])


@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_feed_is_right_beside_a_busy_stream(kind):
    expected, found = take(SAMPLERS[kind](seed=1, endless=True, device="cpu"), 20_000), []
    iterator, work = (
        iter(SAMPLERS[kind](seed=1, endless=True, device="cuda", block_size=512)),
        torch.ones(2048, 2048).cuda(),
    )
    for _ in range(40):
        work @ work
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
    assert twin._order.home.type == "cpu"
    assert list(sampler) == list(twin) == expected


def test_a_tensor_loader_never_waits_for_the_gpu():
    data = torch.arange(10**6, device="cuda")
    loader = gs.TensorLoader(data, batch_size=4096, shuffle=True, seed=0)
    take(loader, 1)
    with no_sync():
        batches = [batch for (batch,) in loader]
    assert torch.cat(batches).cpu().equal(gs.randperm(10**6, seed=0))


def test_a_forked_child_uses_the_cpu():
    sampler, context = gs.RandomSampler(2**20, seed=0), multiprocessing.get_context("fork")
    expected, queue = take(sampler, 9), context.Queue()
    child = context.Process(target=lambda: queue.put(take(sampler, 9)))
    child.start()
    assert queue.get(timeout=60) == expected
    child.join()
