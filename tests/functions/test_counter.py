"""`counter`, `AliasTable` and a size for each row."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from bench.quality import chi_square
from support import SIGMAS, WEIGHTS


@pytest.fixture(params=[int, torch.tensor])
def counter(request, device):
    return (lambda t: t) if request.param is int else lambda t: torch.tensor(t, device=device)


@pytest.mark.parametrize("t", [3, 2**62])
def test_for_a_vector_the_counter_is_the_epoch(device, counter, t):
    weights, common = torch.tensor(WEIGHTS, device=device), {"seed": 5, "counter": counter(t)}
    shuffle = [reference.permutation(50, 5, t, x) for x in range(9)]
    assert gs.randperm(50, count=9, device=device, **common).tolist() == shuffle
    for count, replacement in [(9, False), (9, True), (70, True)]:
        index = (reference.alias if replacement else reference.race)(5, WEIGHTS)
        assert gs.multinomial(weights, count, replacement, **common).tolist() == [index(t, p) for p in range(count)]


@pytest.mark.parametrize("t", [3, 2**32 - 1])
def test_each_counter_has_2_to_the_32_rows_of_its_own(device, counter, t):
    weights, common = torch.tensor([WEIGHTS] * 3, device=device), {"seed": 5, "counter": counter(t)}
    rows = [[reference.permutation(50, 5, t * 2**32 + i, x) for x in range(4)] for i in range(3)]
    assert gs.randperm(50, rows=3, count=4, device=device, **common).tolist() == rows
    for replacement in (False, True):
        expected = reference.row_draws(5, weights.tolist(), 4, replacement, t)
        assert gs.multinomial(weights, 4, replacement, **common).tolist() == expected


@pytest.mark.parametrize("count", [1, 5, 70])
def test_rows_with_their_own_sizes_are_the_formats(device, counter, count):
    sizes = [0, 1, 2, 5, 5, 69, 1000, 2**33, 2**62]
    found = gs.randperm(torch.tensor(sizes, device=device), count=count, seed=5, counter=counter(7))
    assert found.tolist() == [reference.sized_row(5, i, n, count) for i, n in enumerate(sizes, 7 * 2**32)]
    assert found.device == device


def test_sizes_may_be_in_any_holder_and_results_empty():
    expected = gs.randperm(torch.tensor([3, 0, 6]), count=4, seed=1)
    assert [sorted(row) for row in expected[:2].tolist()] == [[-1, 0, 1, 2], [-1] * 4] and expected[0, 3] == -1
    for sizes in ([3, 0, 6], (3, 0, 6), np.array([6, 0, 3], np.uint8)[::-1], torch.tensor([3, 9, 0, 9, 6]).int()[::2]):
        assert gs.randperm(sizes, count=4, seed=1, dtype=torch.int8).tolist() == expected.tolist()
    assert [gs.randperm(sizes, count=k).shape for sizes, k in [([], 2), ([4], 0), ([4], 2)]] == [(0, 2), (1, 0), (1, 2)]
    assert gs.randperm(torch.tensor([4])).shape == (4,)  # an integer, to torch


@pytest.mark.parametrize("n", [2, 3, 5])
def test_sized_rows_are_uniform_and_independent_of_the_next_row_step_and_size(n):
    def orders(size, counter=0):
        rows = gs.randperm(np.full(200_000, size), count=n, seed=1, counter=counter).numpy().argsort(1)
        return np.unique(rows @ n ** np.arange(n), return_inverse=True)[1]

    first, kinds = orders(n), math.factorial(n)
    for a, b in [(first[::2], first[1::2]), (first, orders(n, 1)), (first, orders(n + 1))]:
        assert chi_square(np.bincount(a * kinds + b, minlength=kinds**2)) < SIGMAS


@pytest.mark.parametrize(
    ("message", "sizes", "dtype"),
    [(r"n\[2\] must be at least 0", [1, 2, -1], None), ("int8", [1, 129], torch.int8), ("the -1", [1], torch.uint8)],
)
def test_a_bad_size_is_named(device, message, sizes, dtype):
    with pytest.raises(ValueError, match=message):
        gs.randperm(torch.tensor(sizes, device=device), count=2, dtype=dtype)


def test_a_table_gives_multinomials_draws_in_any_shape(device, counter):
    weights = torch.tensor(WEIGHTS, device=device)
    table, expected = gs.AliasTable(weights), gs.multinomial(weights, 24, True, seed=1, counter=3)
    weights.zero_()
    out = torch.empty(4, 6, dtype=torch.int16, device=device).T
    assert table.sample((6, 4), seed=1, counter=counter(3), out=out) is out and out.flatten().long().equal(expected)
    assert table.sample(24, seed=1, counter=counter(3)).equal(expected)
    assert table.sample((), seed=1, counter=3).equal(expected[0])
    assert (len(table), table.device, table.sample((0, 3)).shape) == (len(WEIGHTS), device, (0, 3))


def test_a_table_can_be_copied_and_follows_a_generator():
    table, generator = gs.AliasTable(WEIGHTS), torch.Generator().manual_seed(1)
    first, second = table.sample(30, generator=generator), table.sample(30, generator=generator)
    assert not first.equal(second)
    for twin in (copy.deepcopy(table), pickle.loads(pickle.dumps(table))):
        assert twin.sample(30, generator=generator.manual_seed(1)).equal(first)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("counter must be at least 0", lambda: gs.randperm(5, counter=-1)),
        ("counter must be at least 0", lambda: gs.randperm(5, counter=torch.tensor(-1))),
        ("counter must be an integer", lambda: gs.multinomial([1], 1, counter=0.0)),
        ("counter must be at most", lambda: gs.randperm(5, rows=2, counter=2**32)),
        ("counter must be at most", lambda: gs.randperm([5], count=2, counter=2**32)),
        ("counter must be at most", lambda: gs.multinomial([1], 1, starts=[0], sizes=[1], counter=2**32)),
        ("counter must be at most", lambda: gs.multinomial([[1]], 1, counter=2**32)),
        ("int64 tensor with no dimensions", lambda: gs.randperm(5, counter=torch.tensor([1]))),
        ("int64 tensor with no dimensions", lambda: gs.AliasTable([1]).sample(1, counter=torch.tensor(1).int())),
        ("counter is on meta", lambda: gs.randperm(5, counter=torch.tensor(1, device="meta"))),
        ("non_blocking must be", lambda: gs.multinomial([1], 1, non_blocking="no")),
        ("with count= and without rows=", lambda: gs.randperm([1, 2])),
        ("with count= and without rows=", lambda: gs.randperm([1, 2], rows=2, count=1)),
        ("n must hold integers", lambda: gs.randperm([1.5, 2], count=1)),
        ("shape must be at least 0", lambda: gs.AliasTable([1]).sample((2, -1))),
        (r"weights\[1\] is -1", lambda: gs.AliasTable([1, -1])),
        ("one dimension", lambda: gs.AliasTable([[1, 1]])),
    ],
)
def test_bad_arguments_are_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: gs.randperm(300, dtype=torch.uint8),
        lambda: gs.multinomial([0, 0], 1),
        lambda: gs.multinomial([1, 0], 2),
        lambda: gs.multinomial([[1, math.nan]], 1),
    ],
)
def test_what_torch_refuses_with_a_runtime_error_is_that_and_a_value_error(call):
    with pytest.raises(RuntimeError) as caught:
        call()
    assert isinstance(caught.value, ValueError)


def test_take_and_inverse_read_numpy_arrays():
    p, places = gs.Permutation(99, 1), np.array([[9, 3], [0, 98]], np.uint8)[:, ::-1]
    assert p.take(places).tolist() == [[p[3], p[9]], [p[98], p[0]]]
    assert p.inverse(p.take(places).numpy()).tolist() == places.tolist()


@pytest.mark.parametrize(
    ("values", "call"),
    [
        (torch.tensor([9, 8, 7]), lambda x, **o: gs.randperm(x, count=30, **o)),
        (torch.arange(1.0, 61).view(6, 10), lambda x, **o: gs.multinomial(x, 1, **o)),
        (torch.arange(1.0, 61), lambda x, **o: gs.multinomial(x, 900, True, **o)),
        (torch.full((3000,), 5), lambda x, **o: gs.randperm(3000, counter=x[0], device=x.device, **o)),
        (torch.full((3000,), 5), lambda x, **o: gs.AliasTable(x).sample(3000, counter=x[0], **o)),
    ],
)
def test_out_may_be_an_input_too(device, values, call):
    values = values.to(device, copy=True)
    expected = call(values, seed=1).tolist()
    assert call(values, seed=1, out=values).tolist() == expected
