"""`randperm` and `multinomial` for many rows at once."""

import itertools
import math

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from bench.quality import chi_square
from support import SIGMAS

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("n", "rows", "count"), [(1, 3, 1), (2, 600, 2), (196, 7, 196), (1100, 2, 1100), (1024, 3, 300), (10**12, 90, 3)]
)
def test_row_i_is_the_start_of_epoch_i(device, n, rows, count):
    found = gs.randperm(n, rows=rows, count=count, seed=5, device=device)
    assert found.tolist() == [[reference.permutation(n, 5, row, x) for x in range(count)] for row in range(rows)]


def test_either_keyword_works_alone_and_results_may_be_empty():
    assert gs.randperm(9, rows=2, seed=1).equal(gs.randperm(9, rows=2, count=9, seed=1))
    assert gs.randperm(2**62, count=4, seed=1).equal(gs.Permutation(2**62, 1)[:4])
    shapes = [gs.randperm(n, rows=rows, count=count).shape for n, rows, count in [(5, 0, 2), (5, 3, 0), (0, 2, None)]]
    assert shapes == [(0, 2), (3, 0), (2, 0)]


def test_a_large_result_is_the_same_on_threads():
    found = gs.randperm(1000, rows=4200, seed=1)
    assert all(found[row].equal(gs.Permutation(1000, 1, epoch=row)[:]) for row in (0, 2097, 2100, 4194, 4199))


@pytest.mark.parametrize(
    "call", [lambda **o: gs.randperm(50, rows=3, count=4, **o), lambda **o: gs.multinomial(torch.ones(3, 50), 4, **o)]
)
def test_a_matrix_goes_to_any_out_and_dtype(device, call):
    expected, wide = call(seed=1).tolist(), torch.zeros(3, 9, dtype=torch.int32, device=device)
    for out in (torch.empty(0, dtype=torch.int64, device=device), wide[:, 1::2], torch.empty(4, 3, device=device).T):
        assert call(seed=1, out=out) is out and out.tolist() == expected
    assert not wide[:, ::2].any() and call(seed=1, dtype=torch.uint8, device=device).tolist() == expected
    with pytest.raises(ValueError, match=r"strided view of shape \(3,\)"):
        call(out=wide[:, 0])
    with pytest.raises(ValueError, match="expanded view"):
        call(out=torch.empty(4, dtype=torch.int64).expand(3, 4))


@pytest.mark.parametrize("n", [2, 3, 4, 5, 6])
def test_small_rows_are_uniform_and_independent_of_their_neighbours(n):
    rows = gs.randperm(n, rows=600_000, seed=n).numpy()
    _, orders, counts = np.unique(rows @ n ** np.arange(n), return_inverse=True, return_counts=True)
    assert len(counts) == math.factorial(n) and chi_square(counts) < SIGMAS
    classes = min(len(counts), 120)
    for gap in (1, 2, 256):
        first, second = (orders[: len(orders) // (2 * gap) * 2 * gap] % classes).reshape(-1, 2, gap).swapaxes(0, 1)
        assert chi_square(np.bincount((first * classes + second).ravel(), minlength=classes**2)) < SIGMAS


def test_rows_of_196_are_uniform_and_independent():
    rows = gs.randperm(196, rows=8000, seed=0).numpy()
    places = np.broadcast_to(np.arange(196), rows.shape)
    for a, b in [(places, rows), (rows[::2], rows[1::2])]:
        assert chi_square(np.bincount((a * 196 + b).ravel(), minlength=196**2)) < SIGMAS


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(("size", "count"), [(1, 1), (8, 2), (9, 5), (65, 30), (600, 9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_draws_by_row_are_the_formats(device, dtype, size, count, replacement):
    weights = torch.from_numpy(RANDOM.random((3, size)) ** 20).to(dtype)
    weights[:, 2::3] = 0
    found = gs.multinomial(weights.to(device), count, replacement, seed=4)
    assert (found.tolist(), found.device) == (reference.row_draws(4, weights.tolist(), count, replacement), device)


def test_each_row_follows_its_own_weights_and_is_independent_of_the_next():
    weights = torch.tensor([[1.0, 0, 2, 3, 0, 0, 0, 0, 0, 4], [0, 5, 0, 0, 0, 0, 0, 0, 5, 0]])
    drawn = gs.multinomial(weights.repeat(20_000, 1), 2, True, seed=0).view(-1, 4).numpy()
    for (a, b), rows in {(0, 1): (0, 0), (0, 2): (0, 1), (2, 3): (1, 1)}.items():
        shares = np.outer(*weights[list(rows)].numpy()).ravel() / 100
        counts = np.bincount(drawn[:, a] * 10 + drawn[:, b], minlength=100)
        assert not counts[shares == 0].any() and chi_square(counts[shares > 0], shares[shares > 0]) < SIGMAS


def test_without_replacement_each_order_has_its_probability():
    weights = np.array([1.0, 2, 0, 3, 4])
    orders = list(itertools.permutations([0, 1, 3, 4]))
    shares = [np.prod(weights[list(order)] / np.cumsum(weights[list(order)][::-1])[::-1]) for order in orders]
    found, counts = np.unique(gs.multinomial(np.tile(weights, (60_000, 1)), 4, seed=0), axis=0, return_counts=True)
    assert list(map(tuple, found)) == orders and chi_square(counts, np.array(shares)) < SIGMAS


@pytest.mark.parametrize("replacement", [False, True])
def test_the_first_draws_and_rows_depend_on_no_later_ones(replacement):
    weights = torch.rand(9, 40, generator=torch.Generator().manual_seed(0))
    whole = gs.multinomial(weights, 40, replacement, seed=1)
    for count in (0, 1, 2, 17):
        assert gs.multinomial(weights[:5], count, replacement, seed=1).equal(whole[:5, :count])


def test_any_holder_of_the_same_values_gives_the_same_draws():
    weights = torch.arange(24).view(4, 6) % 5
    holders = [weights.tolist(), weights.numpy(), weights.bfloat16(), weights.T.contiguous().T, list(weights)]
    holders += [weights.float().requires_grad_(), np.asfortranarray(weights.numpy())]
    assert all(gs.multinomial(one, 3, seed=1).equal(gs.multinomial(weights.double(), 3, seed=1)) for one in holders)
    assert gs.multinomial(torch.ones(0, 5), 2).shape == (0, 2)


def test_a_row_may_be_longer_than_torch_allows():
    weights = torch.zeros(1, 2**24 + 9)
    weights[0, [2**24 + 1, 2**24 + 7]] = 1e-40
    assert set(gs.multinomial(weights, 50, True, seed=0)[0].tolist()) == {2**24 + 1, 2**24 + 7}


@pytest.mark.parametrize("count", [2, 10])
@pytest.mark.parametrize(
    ("message", "values"),
    [
        (r"weights\[2\]\[1\] is -1.0", [5, -1]),
        (r"weights\[2\]\[0\] is nan", [math.nan, 1]),
        (r"weights\[2\]\[1\] is inf", [1, math.inf]),
        (r"weights\[2\] are all zero", [0, -0.0]),
        (r"weights\[2\] has only 1 positive", [0, 1]),
        (r"the sum of weights\[2\] is too large", [1e308, 1e308]),
    ],
)
def test_a_bad_row_is_named_and_out_is_untouched(device, message, values, count):
    weights, out = torch.ones(4, 70, dtype=torch.float64), torch.full((4, count), 7, device=device)
    weights[2] = torch.tensor(values + [0] * 68, dtype=torch.float64)
    with pytest.raises(ValueError, match=message):
        gs.multinomial(weights.to(device), count, out=out)
    assert out.eq(7).all()


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("count must be at most 5, got 6", lambda: gs.randperm(5, count=6)),
        ("rows must be at least 0", lambda: gs.randperm(5, rows=-1)),
        ("rows must be an integer", lambda: gs.randperm(5, rows=2.0)),
        ("rows must be at most", lambda: gs.randperm(2**40, rows=2**40)),
        (r"one dimension or two, got shape \(1, 1, 1\)", lambda: gs.multinomial([[[1]]], 1)),
        ("each row has 2 weights", lambda: gs.multinomial([[1, 1]], 3)),
        ("a row of weights must be at least 1", lambda: gs.multinomial(torch.ones(2, 0), 1, True)),
        (r"weights\[1, 0\] is None", lambda: gs.multinomial([[1, 1], [None, 1]], 1)),
    ],
)
def test_bad_shapes_are_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_list_of_masked_rows_is_refused():
    with pytest.raises(ValueError, match=r"weights\[1, 0\] is masked"):
        gs.multinomial([np.ones(2), np.ma.array([100.0, 1.0], mask=[1, 0])], 1)
