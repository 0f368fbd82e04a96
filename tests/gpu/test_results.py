"""Where results land, and what seeds them."""

import pytest
import torch

import gpusample as gs
from support import ON_GPU, take

pytestmark = ON_GPU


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
    out = torch.empty(10**7, dtype=torch.int64, pin_memory=pinned)
    assert gs.randperm(len(out), seed=1, device="cuda", out=out).equal(gs.randperm(len(out), seed=1, device="cpu"))


def test_more_than_2_to_the_31_indices_fit_one_launch():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of GPU memory")
    n = 2**31 + 5000
    assert gs.randperm(n, seed=1, device="cuda")[-9000:].cpu().equal(gs.Permutation(n, 1)[-9000:])


def test_more_items_than_cuda_sorts_go_to_the_cpu(monkeypatch, unchecked):
    weights, labels = torch.arange(1.0, 101, device="cuda"), torch.arange(100, device="cuda") // 90
    expected = gs.multinomial(weights, 100, seed=1), list(gs.WeightedRandomSampler.balanced(labels, seed=1))

    def limited(function):
        def call(tensor, **options):
            assert tensor.is_cpu or tensor.shape[-1] <= 99
            return function(tensor, **options)

        return call

    for name in ("sort", "argsort", "unique"):
        monkeypatch.setattr(torch.Tensor, name, limited(getattr(torch.Tensor, name)))
    for module in ("basics.checks", "basics.labels"):
        monkeypatch.setattr(f"gpusample.{module}.MOST_SORTED", 99)
    assert gs.multinomial(weights[:99], 99, seed=1).is_cuda
    with pytest.warns(RuntimeWarning, match="CUDA sorts at most"):
        assert gs.multinomial(weights, 100, seed=1).equal(expected[0])
    assert list(gs.WeightedRandomSampler.balanced(labels, seed=1)) == expected[1]
