"""Rows of any length, exclusions, and a counter for each row."""

import itertools
import math

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from bench.quality import chi_square
from support import SIGMAS, WEIGHTS

EPOCHS = [5, 2**32 + 5, -1, 5]


def on(device, *values):
    return [torch.tensor(one, device=device) for one in values]


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_rows_of_any_length_are_the_formats(device, seed, replacement):
    random = np.random.default_rng(seed)
    weights = torch.from_numpy(random.lognormal(0, 3 * seed, 2500) * (random.random(2500) < 0.7))
    weights = weights.to([torch.float32, torch.float64, torch.bfloat16][seed % 3])
    sizes = random.choice([0, 1, 2, 31, 32, 33, 100, 1024, 2500 if seed < 2 else 1025], 7).tolist()
    starts, count = [int(random.integers(2501 - size)) for size in sizes], [1, 15, 32, 33, 70, 2][seed]
    counter = random.integers(-(2**63), 2**63, 7).tolist() if seed % 2 else seed
    bounds = dict(zip(("starts", "sizes", "counter"), on(device, starts, sizes, counter), strict=True))
    found = gs.multinomial(weights.to(device), count, replacement, seed=seed, **bounds)
    assert found.tolist() == reference.ragged_draws(seed, weights.tolist(), starts, sizes, count, replacement, counter)
    assert found.device == device


@pytest.mark.parametrize("replacement", [False, True])
def test_long_rows_that_share_few_programs_give_the_cpus_draws(triton_device, monkeypatch, replacement):
    monkeypatch.setattr("gpusample_kernels.gpu.ragged.MOST_SPARE", 5)
    weights, starts, sizes = torch.rand(9000).clamp(min=0.3) - 0.3, [0, 7, 1, 0, 0], [9000, 3, 2049, 0, 8999]
    options = {"starts": starts, "sizes": sizes, "seed": 1}
    found = gs.multinomial(weights.to(triton_device), 40, replacement, **options).tolist()
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "cpu")
    assert found == gs.multinomial(weights, 40, replacement, **options).tolist()


def test_a_row_without_replacement_is_the_draw_from_its_weights_alone():
    rows = gs.multinomial(WEIGHTS, 5, starts=[3, 0], sizes=np.array([20, 9], np.uint8), seed=1, counter=[7, 8])
    alone = [gs.multinomial(part, 5, seed=1, counter=t).tolist() for part, t in ((WEIGHTS[3:23], 7), (WEIGHTS[:9], 8))]
    assert rows.tolist() == alone
    out = torch.empty(0, dtype=torch.int16)
    assert gs.multinomial([1, 0], 2, starts=[0], sizes=[2], out=out).tolist() == [[0, -1]]
    assert [gs.multinomial([1], k, starts=s, sizes=s).shape for s, k in (([], 2), ([0], 0))] == [(0, 2), (1, 0)]


@pytest.mark.parametrize("replacement", [False, True])
def test_a_graph_with_no_edges_has_no_neighbours(device, replacement):
    assert gs.multinomial(torch.ones(0, device=device), 2, replacement, starts=[0], sizes=[0]).tolist() == [[-1, -1]]


def pairs_fit(pairs, shares):
    counts = np.bincount(pairs[:, 0] * len(shares) + pairs[:, 1], minlength=shares.size)
    possible = shares.ravel() > 0
    return not counts[~possible].any() and chi_square(counts[possible], shares.ravel()[possible]) < SIGMAS


@pytest.mark.parametrize("replacement", [False, True])
def test_a_rows_draws_have_their_exact_shares_and_the_next_row_does_not_depend_on_them(replacement):
    p, rows = np.array([1, 0, 2, 3, 10]) / 16, 200_000
    bounds = {"starts": np.ones(rows, int), "sizes": np.full(rows, 5)}
    drawn = gs.multinomial([99, *p, 99], 2, replacement, seed=1, **bounds).numpy()
    successive = np.outer(p / (1 - p), p) * (1 - np.eye(5))
    assert pairs_fit(drawn, np.outer(p, p) if replacement else successive)
    assert pairs_fit(drawn[:, 0].reshape(-1, 2), np.outer(p, p))
    weak = np.argsort(-np.random.default_rng(0).random((rows, 5)) * p)[:, :2]  # a uniform draw times the weight
    assert not pairs_fit(weak, successive)


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(
    ("message", "starts", "sizes"),
    [
        ("row 1 has the start 3 and the size 3, outside the 5 weights", [0, 3], [1, 3]),
        ("row 0 has the start 0 and the size -9000", [0, 0, 0], [-9000, 2, 2]),
        ("row 1 has the start -1", [0, -1], [1, 1]),
        ("row 0 has the start 1 and the size 9223372036854775807", [1, 0], [2**63 - 1, 2]),
        (r"weights\[2\], in row 1, is -1", [0, 1], [2, 2]),
        (r"weights\[4\], in row 0, is nan", [3], [2]),
    ],
)
def test_a_bad_row_is_named_and_weights_outside_the_rows_are_not_read(device, replacement, message, starts, sizes):
    weights, starts, sizes = on(device, [1, 2, -1, 3, math.nan], starts, sizes)
    assert gs.multinomial(weights, 1, replacement, starts=[3], sizes=[1]).tolist() == [[0]]
    with pytest.raises(ValueError, match=message):
        gs.multinomial(weights, 1, replacement, starts=starts, sizes=sizes)


def test_a_rows_counter_alone_fixes_it_in_every_call(device):
    weights, counter = on(device, [WEIGHTS] * 4, EPOCHS)
    epochs, common = reference.epochs_of(EPOCHS, 4), {"seed": 5, "counter": counter}
    rows = [[reference.permutation(300, 5, t, x) for x in range(290)] for t in epochs]
    assert gs.randperm(300, rows=4, count=290, device=device, **common).tolist() == rows
    assert gs.randperm(counter * 0 + 7, count=9, **common).tolist() == [reference.sized_row(5, t, 7, 9) for t in epochs]
    for replacement in (False, True):
        expected = reference.row_draws(5, weights.tolist(), 4, replacement, EPOCHS)
        assert gs.multinomial(weights, 4, replacement, **common).tolist() == expected
    index = reference.alias(5, WEIGHTS)
    drawn = gs.AliasTable(weights[0]).sample((4, 3, 7), **common)
    assert drawn.flatten(1).tolist() == [[index(t, p) for p in range(21)] for t in epochs]


@pytest.mark.parametrize(("size", "count"), [(600, 3), (9000, 2), (9000, 900)])
def test_a_vector_counter_reaches_every_way_to_draw_from_a_matrix(device, size, count):
    weights, counter = torch.rand(2, size).to(device), torch.tensor([3 * 2**32 + 1, 3 * 2**32], device=device)
    flipped = gs.multinomial(weights.flip(0), count, seed=1, counter=counter)
    assert flipped.flip(0).equal(gs.multinomial(weights, count, seed=1, counter=3))


def sorted_rows(rows):
    sizes = list(map(len, rows))
    return [index for row in rows for index in sorted(row)], [0, *itertools.accumulate(sizes)][:-1], sizes


@pytest.mark.parametrize("counter", [2**40, EPOCHS], ids=["int", "vector"])
def test_exclusions_change_only_the_draws_that_hit_them_as_the_format_says(device, counter):
    weights, everything = [*WEIGHTS, 1e-3], list(range(len(WEIGHTS) + 1))
    rows = [[5, 16, 5, 2], [], everything[:-1], [i for i in everything if weights[i]]]
    table, options = gs.AliasTable(weights, device=device), {"seed": 3, "counter": on(device, counter)[0]}
    expected = reference.without_excluded(3, weights, table.sample((4, 35), **options).tolist(), rows, counter)
    assert expected[2:] == [[len(WEIGHTS)] * 35, [-1] * 35]
    padded = [[-1, *row[::-1]] + [-1] * (40 - len(row)) for row in rows]
    for exclude in (*on(device, padded), tuple(on(device, *sorted_rows(rows))), padded, sorted_rows(rows)):
        assert table.sample((4, 35), exclude=exclude, **options).tolist() == expected
    out = torch.empty(7, 5, 4, dtype=torch.int16, device=device).permute(2, 1, 0)
    assert table.sample((4, 5, 7), exclude=padded, out=out, **options).flatten(1).tolist() == expected


def test_any_number_of_rows_and_of_exclusions_will_do(device):
    table, positives = gs.AliasTable([1, 1], device=device), torch.arange(600, device=device) % 2
    assert table.sample(600, exclude=positives[:, None]).equal(1 - positives)
    assert table.sample((3, 2), exclude=positives.new_empty(3, 0), seed=1).equal(table.sample((3, 2), seed=1))
    assert table.sample((0, 2), exclude=positives.new_empty(0, 4)).shape == (0, 2)


@pytest.mark.parametrize("heavy", [5, 1e5], ids=["drawn again", "found by a scan"])
def test_what_is_not_excluded_keeps_its_proportions(heavy):
    p, rows = np.array([1, 0, 2, 3, 0]) / 6, 100_000
    table = gs.AliasTable([1, heavy, 2, 3, heavy])
    assert pairs_fit(table.sample((rows, 2), exclude=np.tile([4, 1], (rows, 1)), seed=1).numpy(), np.outer(p, p))
    plain = table.sample((rows, 2), seed=1).numpy()
    assert not pairs_fit(np.where(plain % 3 == 1, (plain + 1) % 5, plain), np.outer(p, p))  # taking the next item


@pytest.mark.parametrize(
    ("message", "exclude"),
    [
        ("row 1 of exclude has 5, and the indices are 0 to 4", [[1], [5]]),
        ("row 0 of exclude has -2", [[-2], [1]]),
        ("row 1 of exclude is not sorted", ([3, 2, 1], [0, 1], [1, 2])),
        ("row 1 has the start 2 and the size 2, outside the 3 indices", ([1, 2, 3], [0, 2], [1, 2])),
        ("row 0 has the start 0 and the size -1", ([1], [0, 0], [-1, 1])),
    ],
)
@pytest.mark.parametrize("backend", ["cpu", pytest.param("triton", marks=pytest.mark.release)])
def test_bad_exclusions_are_named(monkeypatch, backend, message, exclude):
    monkeypatch.setenv("GPUSAMPLE_BACKEND", backend)
    with pytest.raises(ValueError, match=message):
        gs.AliasTable([1] * 5).sample((2, 3), exclude=exclude)


TABLE = gs.AliasTable([1, 2])


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("go together", lambda: gs.multinomial([1], 1, starts=[0])),
        ("a vector of weights", lambda: gs.multinomial([[1]], 1, starts=[0], sizes=[1])),
        (
            "sizes must be a vector with a number for each of the 2 rows",
            lambda: gs.multinomial([1], 1, starts=[0, 0], sizes=[1]),
        ),
        ("starts must hold integers", lambda: gs.multinomial([1], 1, starts=[0.5], sizes=[1])),
        ("the -1", lambda: gs.multinomial([1], 1, starts=[0], sizes=[1], dtype=torch.uint8)),
        ("the -1", lambda: TABLE.sample(1, exclude=[[0]], out=torch.empty(1, dtype=torch.uint8))),
        ("exclude must be a matrix with a row for each of the 2 rows", lambda: TABLE.sample((2, 3), exclude=[0, 1])),
        ("exclude must be a matrix with a row for each", lambda: TABLE.sample((2, 3), exclude=[[0]])),
        ("a tuple of three", lambda: TABLE.sample((2, 3), exclude=([0], [1]))),
        ("starts and sizes must be a vector with", lambda: TABLE.sample((2, 3), exclude=([0], [0], [1]))),
        ("counter must be a vector with a number for each of the 2", lambda: gs.randperm(5, rows=2, counter=[1])),
        (
            "counter must be a vector with a number for each of the 1",
            lambda: gs.multinomial([[1, 1]], 1, counter=[1, 2]),
        ),
        ("counter must be a vector", lambda: TABLE.sample((2, 3), counter=torch.zeros(2, 1, dtype=torch.int64))),
        ("counter must hold integers", lambda: TABLE.sample(1, counter=[0.5])),
        ("counter must be int64", lambda: TABLE.sample(1, counter=np.ones(1, np.int32))),
        ("sparse matrix or a mask", lambda: TABLE.sample(2, exclude=torch.eye(2).long().to_sparse())),
        ("sparse matrix or a mask", lambda: TABLE.sample(2, exclude=torch.eye(2).byte())),
        ("has no rows", lambda: gs.multinomial([1, 1], 2, counter=[1, 2])),
    ],
)
def test_bad_arguments_are_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
