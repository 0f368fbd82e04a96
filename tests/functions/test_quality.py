"""A shuffle looks random. Each statistic is also shown to reject a weak shuffle."""

import numpy as np
import pytest
import torch

import gpusample as gs
from bench import quality
from gpusample.orders.permutation import network
from support import SIGMAS

FOUR_ROUNDS, SIX_ROUNDS = 2, 3


def epochs(n, count, pairs=None):
    return np.concatenate(list(quality.shuffles(n, count, pairs)))


def test_the_shuffles_under_test_are_the_samplers():
    assert epochs(100, 3).ravel().tolist() == gs.RandomSampler(100, seed=0, endless=True).indices(0, 300).tolist()


@pytest.mark.parametrize("n", [2, 3, 4, 5, 6])
def test_all_orders_are_equally_likely_over_epochs(n):
    assert abs(quality.whole_orders(epochs(n, 300_000))) < SIGMAS


def test_all_orders_are_equally_likely_over_seeds():
    assert abs(quality.whole_orders(np.stack([gs.randperm(5, seed=seed) for seed in range(12_000)]))) < SIGMAS


@pytest.mark.parametrize("n", [4, 5, 6])
def test_four_rounds_favour_some_orders(n):
    assert quality.whole_orders(epochs(n, 300_000, FOUR_ROUNDS)) > SIGMAS


def worst_lag(n, pairs):
    rows = epochs(n, 3_000_000 // n, pairs)
    lags = {1, 2, 3, 8, 768, 2048, *(2**k for k in range(network(n, 0).low_bits + 2))}  # and usual world sizes
    return max(abs(quality.neighbours([rows], n, lag)) for lag in lags if 2 * lag <= n)


@pytest.mark.parametrize("n", [16, 100, 1000, 5000, 70_000])
def test_outputs_at_any_lag_are_unrelated(n):
    assert worst_lag(n, None) < SIGMAS


@pytest.mark.parametrize("n", [16, 100, 1000])
def test_four_rounds_relate_outputs(n):
    assert worst_lag(n, FOUR_ROUNDS) > SIGMAS


def test_the_column_test_passes_and_rejects_four_and_six_rounds():
    scores = {
        pairs: quality.columns(quality.shuffles(2**16, 400, pairs), 2**16) for pairs in (None, FOUR_ROUNDS, SIX_ROUNDS)
    }
    assert abs(scores[None]) < SIGMAS < min(scores[FOUR_ROUNDS], scores[SIX_ROUNDS])


def parity_score(rows):
    inversions = sum((rows[:, :i] > rows[:, i : i + 1]).sum(axis=1) for i in range(rows.shape[1]))
    return abs(quality.binomial((inversions % 2).sum(), len(rows), 0.5))


@pytest.mark.parametrize("n", [16, 64, 100, 256])
def test_odd_and_even_permutations_are_equally_likely(n):
    assert parity_score(epochs(n, 2000)) < SIGMAS


def test_xor_gives_only_even_permutations():
    assert parity_score(np.arange(64) ^ np.random.default_rng(0).integers(64, size=(2000, 1))) > SIGMAS


def deciles(indices, n):
    return quality.chi_square(np.bincount(indices * 10 // n, minlength=10))


@pytest.mark.parametrize("start", [0, 2**31 - 500_000, 3 * 10**9 - 10**6])
def test_deciles_are_flat_at_three_billion(start):
    assert abs(deciles(gs.Permutation(3 * 10**9, 1).block(start, 10**6).numpy(), 3 * 10**9)) < SIGMAS


def test_a_32_bit_word_modulo_three_billion_is_not_flat():
    assert deciles(np.random.default_rng(0).integers(2**32, size=10**6) % (3 * 10**9), 3 * 10**9) > SIGMAS


def dependence(a, b, n):
    """Over the joint distribution of two shuffles' outputs, and over their differences."""
    joint = quality.chi_square(np.bincount(a * 32 // n * 32 + b * 32 // n, minlength=1024))
    return max(joint, quality.chi_square(np.bincount((a - b) % 256, minlength=256)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((0, 0), (1, 0)),
        ((0, 0), (0, 1)),
        ((0, 1), (1, 0)),
        ((0, 0), (2**32, 0)),
        ((0, 0), (0, 2**32)),
        ((2, 3), (3, 2)),
    ],
)
def test_neighbouring_seeds_and_epochs_are_unrelated(first, second):
    a, b = (gs.Permutation(2**18, seed, epoch=epoch)[:].numpy() for seed, epoch in (first, second))
    assert dependence(a, b, 2**18) < SIGMAS < dependence(a, (a + 12345) % 2**18, 2**18)


def test_neighbouring_sizes_are_unrelated():
    a, b = gs.randperm(2**18 - 1, seed=0), gs.randperm(2**18, seed=0)[:-1]
    assert torch.sum(a == b) < 12
