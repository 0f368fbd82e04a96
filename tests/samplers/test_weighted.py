import itertools
import tracemalloc
import warnings

import numpy as np
import pytest
import torch

import gpusample as gs
from bench.quality import binomial, chi_square
from support import SIGMAS, python, take

pd = pytest.importorskip("pandas")


def counts(indices, size):
    return np.bincount(np.asarray(indices), minlength=size)


def first_draws(weights, replacement, count=20_000):
    if replacement:
        return gs.multinomial(weights, count, True, seed=0)
    return gs.WeightedRandomSampler(weights, 1, False, seed=0, endless=True).indices(0, count // 5)


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize(
    ("weights", "shares"),
    [
        (np.array([2.1e38, 1.7e38], np.float32), [21, 17]),
        (np.array([1.7e308, 0.9e308, 1e308]), [17, 9, 10]),
        (np.array([5e-324, 1.5e-323, 1e-323]), [1, 3, 2]),
        (np.array([1, 3, 2], np.int32).view(np.float32), [1, 3, 2]),
    ],
)
def test_extreme_weights_draw_in_proportion(weights, shares, replacement):
    found = counts(first_draws(weights, replacement), len(shares))
    assert abs(chi_square(found, np.array(shares))) < SIGMAS < chi_square(found)


def test_a_light_tail_after_a_heavy_head_gets_its_share():
    weights = torch.cat([torch.ones(50_000), torch.full((50_000,), 0.001)])
    tail = int((gs.multinomial(weights, 10**6, True, seed=0) >= 50_000).sum())
    assert abs(binomial(tail, 10**6, 0.001 / 1.001)) < SIGMAS


@pytest.mark.parametrize("replacement", [False, True])
def test_more_weights_than_torch_allows(replacement):
    weights = torch.ones(2**24 + 1)
    weights[-1] = 2**50
    drawn = gs.multinomial(weights, 100, replacement, seed=0)
    assert drawn[0] == 2**24
    assert len(drawn.unique()) == (1 if replacement else 100)


def test_tiny_weights_are_all_drawn_without_replacement():
    drawn = gs.multinomial([1e15, 1e-15, 1e-15], 3, seed=0).tolist()
    assert (drawn[0], sorted(drawn)) == (0, [0, 1, 2])


def test_whole_orders_follow_successive_sampling():
    weights, orders = [1, 2, 3, 6], list(itertools.permutations(range(4)))
    exact = [
        np.prod([weights[i] / sum(weights[j] for j in order[k:]) for k, i in enumerate(order)]) for order in orders
    ]
    rows = gs.WeightedRandomSampler(weights, replacement=False, seed=0, endless=True).indices(0, 80_000).view(-1, 4)
    found = counts([orders.index(tuple(row)) for row in rows.tolist()], 24)
    by_weight_times_uniform = np.argsort(-np.random.default_rng(0).random((20_000, 4)) * weights)
    wrong = counts([orders.index(tuple(row)) for row in by_weight_times_uniform.tolist()], 24)
    assert abs(chi_square(found, np.array(exact))) < SIGMAS < chi_square(wrong, np.array(exact))


def test_successive_draws_are_independent():
    draws, shares = gs.multinomial([1, 2, 3, 6], 200_000, True, seed=0).numpy(), np.array([1, 2, 3, 6])
    assert abs(chi_square(counts(draws[::2] * 4 + draws[1::2], 16), np.outer(shares, shares).ravel())) < SIGMAS


def test_num_samples_defaults_to_the_weights_or_the_positive_ones():
    assert len(gs.WeightedRandomSampler([1, 0, 2])) == 3
    assert sorted(gs.WeightedRandomSampler([1, 0, 2], replacement=False)) == [0, 2]
    assert gs.multinomial([1], 0).tolist() == list(gs.WeightedRandomSampler([1], 0)) == []


def test_a_trillion_draws_cost_nothing_up_front():
    sampler = gs.WeightedRandomSampler([0, 1], 10**12, seed=0, rank=1, num_replicas=2)
    sampler.seek(10**12 - 6)
    assert take(sampler, 9) == [1, 1, 1]


VALUES = [3, 0, 1, 64, 2, 1, 0, 5] * 5


def mapped(folder):
    np.save(folder / "w.npy", np.array(VALUES, np.float32))
    return np.load(folder / "w.npy", mmap_mode="r")


NUMPY_TYPES = ["f2", "f4", "f8", ">f4", ">f8", "i1", "u2", ">i4", "u8", np.longdouble, object]
TORCH_TYPES = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.uint8, torch.int32, torch.uint64]
HOLDERS = {
    **{f"numpy {kind}": lambda _, kind=kind: np.array(VALUES, kind) for kind in NUMPY_TYPES},
    **{str(kind): lambda _, kind=kind: torch.tensor(VALUES).to(kind) for kind in TORCH_TYPES},
    "tuple": lambda _: tuple(VALUES),
    "memory-mapped": mapped,
    "reversed strides": lambda _: np.array(VALUES[::-1], float)[::-1],
    "unaligned": lambda _: np.frombuffer(b"\0" + np.array(VALUES, float).tobytes(), offset=1),
    "strided tensor": lambda _: torch.tensor(VALUES).float().repeat_interleave(2)[::2],
    "requires_grad": lambda _: torch.tensor(VALUES, dtype=torch.float32, requires_grad=True),
    "list of losses": lambda _: list(torch.tensor(VALUES, dtype=torch.float32, requires_grad=True)),
    "sparse": lambda _: torch.tensor(VALUES).to_sparse(),
    "pandas": lambda _: pd.DataFrame({"w": VALUES}, index=range(40, 0, -1), dtype=float)["w"],
    "nullable pandas": lambda _: pd.Series(VALUES, dtype="Int64"),
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("replacement", [False, True])
def test_the_same_values_draw_the_same_whatever_holds_them(tmp_path, holder, replacement):
    with warnings.catch_warnings(action="error"):
        sampler = gs.WeightedRandomSampler(HOLDERS[holder](tmp_path), 25, replacement, seed=0)
    expected = gs.WeightedRandomSampler(VALUES, 25, replacement, seed=0)
    assert (sampler.state_dict(), list(sampler)) == (expected.state_dict(), list(expected))


def test_bools_are_weights():
    for mask in ([True, False, True], np.array([True, False, True]), torch.tensor([True, False, True])):
        assert gs.multinomial(mask, 9, True, seed=0).equal(gs.multinomial([1, 0, 1], 9, True, seed=0))


@pytest.mark.parametrize("replacement", [False, True])
def test_changing_the_callers_array_changes_nothing(replacement):
    weights = np.array(VALUES, float)
    built, updated = (gs.WeightedRandomSampler(w, 25, replacement, seed=0) for w in (weights, np.ones(40)))
    updated.set_weights(weights)
    weights[:] = weights[::-1]
    assert list(built) == list(updated) == gs.multinomial(VALUES, 25, replacement, seed=0).tolist()


def test_new_weights_wait_for_the_next_iteration_and_resume():
    sampler = gs.WeightedRandomSampler([1, 1, 0, 0], 5000, seed=0, block_size=16)
    iterator = iter(sampler)
    next(iterator)
    sampler.set_weights([0, 0, 1, 1])
    midway = sampler.state_dict()
    rest = list(iterator)
    resumed = gs.WeightedRandomSampler([1, 1, 0, 0], 5000)
    resumed.load_state_dict(midway)
    assert (set(rest), list(resumed)) == ({0, 1}, rest)
    resumed.set_weights([0, 0, 1, 1])
    resumed.load_state_dict(sampler.state_dict())
    following = list(sampler)
    assert (set(following), list(resumed)) == ({2, 3}, following)


def test_a_finished_epoch_stays_finished_when_new_weights_change_its_length():
    sampler = gs.WeightedRandomSampler([1, 0, 0], replacement=False, seed=0)
    list(sampler)
    sampler.set_weights([1, 1, 1])
    sampler.load_state_dict(sampler.state_dict())
    assert (sampler.epoch, sorted(sampler)) == (1, [0, 1, 2])


def test_refused_weights_leave_the_old_ones():
    sampler = gs.WeightedRandomSampler([0, 1], seed=0)
    for weights, message in [([1, -1], r"weights\[1\]"), ([1, 1, 1], "3 items")]:
        with pytest.raises(ValueError, match=message):
            sampler.set_weights(weights)
    assert list(sampler) == [1, 1]


@pytest.mark.parametrize("alpha", [0, 0.5, 1, -0.5])
@pytest.mark.parametrize("holder", [list, torch.tensor, lambda labels: pd.Series([f"class {x}" for x in labels])])
def test_balanced_shares_follow_counts_to_the_alpha(alpha, holder):
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [900, 90, 10]))
    drawn = gs.WeightedRandomSampler.balanced(holder(labels.tolist()), alpha, 50_000, seed=0).indices()
    assert abs(chi_square(counts(labels[drawn], 3), np.array([900.0, 90, 10]) ** alpha)) < SIGMAS


def test_ranges_weigh_each_item_and_can_be_reweighted():
    sampler = gs.WeightedRandomSampler.from_ranges([2, 0, 3, 1], [3, 9, 1, 0], 50_000, seed=0)
    found = counts(sampler.indices(), 6)
    assert found[5] == 0
    assert abs(chi_square(found[:5], np.array([3, 3, 1, 1, 1]))) < SIGMAS
    sampler.set_weights([0, 0, 0, 1])
    assert set(sampler) == {5}


def test_ranges_of_a_trillion_items_start_at_once():
    drawn = np.array(take(gs.WeightedRandomSampler.from_ranges([10**12, 4], [1, 10**12 / 4], seed=0), 20_000))
    assert abs(binomial((drawn >= 10**12).sum(), 20_000, 0.5)) < SIGMAS
    assert drawn.max() == 10**12 + 3


W = gs.WeightedRandomSampler
BAD = [
    ("only 1 weights are positive", lambda: gs.multinomial([1, 0, 0], 2)),
    ("only 1 weights are positive", lambda: W([1, 0, 0], 2, False)),
    (r"len\(weights\) must be at least 1", lambda: W([])),
    (r"len\(weights\) must be at most 2\^31", lambda: W(np.broadcast_to(1.0, 2**31 + 1))),
    ("all zero", lambda: W([0, -0.0])),
    (r"one dimension, got shape \(1, 2\)", lambda: W([[1, 2]])),
    ("one dimension", lambda: W([[1, 2], [3]])),
    ("one dimension", lambda: W(torch.tensor(1.0))),
    (r"weights\[1\] is None", lambda: W([1, None])),
    (r"weights\[1\]", lambda: W([1, 10**400])),
    (r"weights\[1\]", lambda: W(pd.Series([1, None], dtype="Int64"))),
    (r"weights\[1\] is masked", lambda: W(np.ma.array([1, 2], mask=[0, 1]))),
    ("real numbers", lambda: W(["1", "2"])),
    ("real numbers", lambda: W(x for x in [1, 2])),
    ("real numbers", lambda: W(torch.ones(2, dtype=torch.complex64))),
    ("num_samples", lambda: W([1], -1)),
    ("endless", lambda: W([1], endless=True).set_weights([2])),
    (r"labels\[1\] is NaN", lambda: W.balanced([1, float("nan")])),
    ("none missing", lambda: W.balanced(["a", None])),
    ("alpha", lambda: W.balanced([1], float("inf"))),
    ("2 weights for 1 sizes", lambda: W.from_ranges([3], [1, 2])),
    (r"sizes\[1\]", lambda: W.from_ranges([3, -1], [1, 2])),
    (r"weights\[0\]", lambda: W.from_ranges([3], [float("nan")])),
    ("nothing to draw", lambda: W.from_ranges([3, 0], [0, 2])),
    ("replacement=True", lambda: W.from_ranges([3], [1], replacement=False)),
]


@pytest.mark.parametrize(("message", "call"), BAD, ids=[f"{i}-{row[0]}" for i, row in enumerate(BAD)])
def test_bad_weights_are_refused_at_construction(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("missing", [float("nan"), None, {1}])
def test_a_missing_label_among_strings_is_refused(missing):
    with pytest.raises(ValueError, match=r"labels\[2\] is .*every item needs a class"):
        gs.WeightedRandomSampler.balanced(["cat", "dog", missing])


def test_string_labels_give_the_order_of_their_numbers_and_a_long_one_costs_only_itself():
    labels = ["a", "b", "b"] * 10_000 + ["x" * 3000]
    expected = gs.WeightedRandomSampler.balanced([0, 1, 1] * 10_000 + [2], seed=1).state_dict()
    tracemalloc.start()
    try:
        assert gs.WeightedRandomSampler.balanced(labels, seed=1).state_dict() == expected
        assert tracemalloc.get_traced_memory()[1] < 100 * len(labels)
    finally:
        tracemalloc.stop()


def test_huge_labels_stay_apart_and_masked_ones_are_refused():
    huge, small = (gs.WeightedRandomSampler.balanced([n, n + 1, n + 1, -1], seed=1) for n in (2**63, 0))
    assert huge.state_dict() == small.state_dict()
    with pytest.raises(ValueError, match=r"labels\[1\] is masked"):
        gs.WeightedRandomSampler.balanced(np.ma.array([1, 2], mask=[0, 1]))


def test_drawing_every_item_once_balances_nothing_and_is_refused():
    labels = [0] * 90 + [1] * 10
    with pytest.raises(ValueError, match="draw every item once.*num_samples such as 10"):
        gs.WeightedRandomSampler.balanced(labels, replacement=False)
    with warnings.catch_warnings(action="error"):
        gs.WeightedRandomSampler.balanced(labels, num_samples=10, replacement=False)


def test_labels_on_another_accelerator_are_read_on_the_cpu():
    """The lazy device stands for one: it has neither CUDA's kernels nor host memory."""
    script = """
import torch, torch._lazy.ts_backend, gpusample
torch._lazy.ts_backend.init()
labels = torch.tensor([0, 0, 0, 1])
print(*(list(gpusample.WeightedRandomSampler.balanced(x, seed=1)) for x in (labels, labels.to("lazy"))), sep="\\n")
"""
    here, there = python("-c", script).stdout.splitlines()
    assert here == there
