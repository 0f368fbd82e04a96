import math
from fractions import Fraction

import numpy as np
import pytest
import torch

import gpusample as gs
from bench.quality import binomial, chi_square
from support import SIGMAS, take

RANDOM = np.random.default_rng(0)


def sources_of(indices, sizes):
    return np.searchsorted(np.cumsum(sizes), np.asarray(indices), side="right")


MIXES = [
    ([500, 40, 3000], [0.2, 0.3, 0.5]),
    ([100, 100], [0.001, 0.999]),
    ([100, 100], [1, 1e-12]),
    ([100, 0], [1, 0]),
    ([1, 77], [1, 2]),
    ([50], [3]),
    (RANDOM.integers(1, 400, 100).tolist(), (RANDOM.random(100) ** 4).tolist()),
]


@pytest.mark.parametrize(("sizes", "weights"), MIXES)
def test_shares_are_exact_and_no_source_repeats_before_it_is_used_up(sizes, weights):
    length, bounds = 5000, np.cumsum([0, *sizes])
    indices = gs.MixtureSampler(sizes, weights, num_samples=length, seed=3, endless=True).indices(0, 4 * length).numpy()
    for end in [epoch * length + min(length, w) for epoch in range(4) for w in range(1024, length + 1024, 1024)]:
        seen = np.bincount(indices[:end], minlength=bounds[-1])
        for first, last, weight in zip(bounds, bounds[1:], weights, strict=False):
            own = seen[first:last]
            assert abs(own.sum() - end * weight / sum(weights)) <= 1 + math.log2(len(sizes))
            assert weight or not own.any()
            assert not len(own) or own.max() - own.min() <= 1


@pytest.mark.parametrize("window", [10**9, 2**52 - 2])
def test_a_window_far_into_a_run_has_its_shares(window):
    sizes, weights = [10**17] * 7, [0.1, 0.2, 1e-9, 0.3, 0.15, 0.05, 0.2]
    drawn = gs.MixtureSampler(sizes, weights, num_samples=2**62, seed=0).indices(window * 1024, 1024)
    found = np.bincount(sources_of(drawn, sizes), minlength=7)
    assert np.abs(found - 1024 * np.array(weights)).max() <= 2 * (1 + math.log2(7))


@pytest.mark.parametrize("options", [{}, {"alpha": 1}, {"weights": [3000, 1, 0, 47, 900]}])
def test_by_size_every_epoch_is_every_item_once(options):
    sampler = gs.MixtureSampler([3000, 1, 0, 47, 900], seed=0, **options)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(10**15)
    assert sorted(first) == sorted(second) == sorted(sampler) == list(range(3948))
    assert first != second


def test_a_used_up_source_starts_again_reshuffled():
    passes = gs.MixtureSampler([4096], seed=0, endless=True).indices(0, 8192).view(2, 4096)
    shared = len(set(passes[0, :1024].tolist()) & set(passes[1, :1024].tolist()))
    assert abs(binomial(shared, 1024, 0.25)) < SIGMAS


def test_epochs_continue_through_a_down_weighted_source():
    sampler = gs.MixtureSampler([1000, 10], [0.1, 0.9], num_samples=1000, seed=0)
    assert {index for _ in range(11) for index in sampler} == set(range(1010))


@pytest.mark.parametrize("world", [2, 768, 2048])
@pytest.mark.parametrize("share", [Fraction(1, 2), Fraction(1, 2048)])
def test_every_rank_sees_the_mixture(world, share):
    steps = 256 if share > 0.1 else 4096
    sampler = gs.MixtureSampler([10**9] * 2, [share.numerator, share.denominator - 1], seed=0)
    rare = (sampler.indices(0, world * steps) < 10**9).view(steps, world)
    each = rare.sum(0).numpy()
    assert chi_square(each) < SIGMAS
    own = gs.MixtureSampler([10**9] * 2, [1, share.denominator - 1], seed=0, rank=1, num_replicas=world)
    assert (own.indices(0, steps) < 10**9).equal(rare[:, 1])


RUNS = {
    "even": ([10**6] * 64, [1] * 64),
    "many": ([10**5 + 7 * i for i in range(1000)], np.linspace(1, 3, 1000)),
    "tiny sources": ([1, 2, 31, 32, 33, 1025], [1, 2, 3, 4, 5, 6]),
    "each far lighter than the last": ([1000] * 20, 0.3 ** np.arange(20)),
    "one too light to be drawn": ([50, 50, 50], [1e-300, 1, 1e-4]),
    "one drawn once in a run": ([50, 10**6], [2**47 - 1, 2**63 - 2**47]),
    "one drawn less than that": ([50, 10**6], [1.4e-5, 1]),
    "equal floats, whose quotients are nearly whole": ([1000] * 8, [0.1] * 7 + [0.3]),
    "one source": ([70_001], [1]),
}


@pytest.mark.parametrize("case", RUNS)
@pytest.mark.parametrize("world", [1, 3, 4])
def test_dealing_whole_windows_gives_what_dealing_each_position_does(case, world):
    sizes, weights = RUNS[case]
    options = {"num_samples": 150_300, "seed": 5, "stages": {10**12 * 150_300 + 9000: weights[::-1]}}
    ranks = [gs.MixtureSampler(sizes, weights, rank=r, num_replicas=12, **options) for r in range(world - 1, 12, world)]
    singly = torch.stack([rank.indices(epoch=10**12) for rank in ranks], 1).flatten()
    sampler = gs.MixtureSampler(sizes, weights, rank=world - 1, num_replicas=world, **options)
    assert sampler.indices(5, epoch=10**12).equal(singly[5:])


def test_alpha_makes_shares_follow_a_power_of_the_size():
    sizes = [100, 0, 10_000, 40_000]
    for alpha, expected in [(0.5, [100, 0, 1000, 2000]), (0, [1033, 0, 1033, 1033])]:
        drawn = gs.MixtureSampler(sizes, alpha=alpha, num_samples=3100, seed=0).indices()
        assert np.abs(np.bincount(sources_of(drawn, sizes)) - expected).max() <= 2


def test_it_takes_datasets():
    parts = [range(5), range(9)]
    expected = list(gs.MixtureSampler([5, 9], seed=0))
    for sizes in (torch.utils.data.ConcatDataset(parts), parts, np.array([5, 9]), torch.tensor([5, 9])):
        assert list(gs.MixtureSampler(sizes, seed=0)) == expected


def test_ten_thousand_sources_of_a_trillion_items_resume_anywhere():
    sampler = gs.MixtureSampler([10**8] * 10_000, alpha=0.7, seed=0)
    sampler.seek(10**12 - 3)
    assert take(sampler, 9) == gs.MixtureSampler([10**8] * 10_000, seed=0).indices(10**12 - 3).tolist()


def test_the_summary_gives_shares_samples_and_passes():
    assert gs.MixtureSampler([1000, 10, 0], [3, 1, 0], num_samples=2000).summary(["web", "books", "none"]) == (
        "source   size  share  samples/epoch  passes/epoch\n"
        "web     1,000    75%          1,500           1.5\n"
        "books      10    25%            500            50\n"
        "none        0     0%              0             0"
    )


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"sizes\[1\] is 0, but weights\[1\]", lambda: gs.MixtureSampler([5, 0], [1, 1])),
        ("both weights and alpha", lambda: gs.MixtureSampler([5], [1], alpha=1)),
        ("all zero", lambda: gs.MixtureSampler([5], [0])),
        (r"len\(sizes\) must be at least 1", lambda: gs.MixtureSampler([])),
        (r"len\(sizes\) must be at most 1048576", lambda: gs.MixtureSampler(range(2**20 + 1))),
        (r"sum of sizes must be at most 2\^62", lambda: gs.MixtureSampler([2**62, 1])),
        ("sizes must be a list", lambda: gs.MixtureSampler(5)),
    ],
)
def test_bad_mixtures_are_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_position_past_the_limit_is_refused():
    sampler = gs.MixtureSampler([2**61])
    sampler.set_epoch(3)
    with pytest.raises(ValueError, match=r"position must be at most 2\^62"):
        take(sampler, 1)
