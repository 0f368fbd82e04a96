import itertools
import json
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from bench.quality import chi_square
from support import SIGMAS


def test_the_parts_are_subsets_that_hold_the_formats_permutation(device):
    parts = gs.random_split([f"item {i}" for i in range(23)], [10, 0, 13], seed=5)
    expected = [reference.split(23, 5, place) for place in range(23)]
    assert all(isinstance(part, torch.utils.data.Subset) for part in parts)
    assert [part.indices for part in parts] == [expected[:10], [], expected[10:]]
    assert [item for part in parts for item in part] == [f"item {i}" for i in expected]
    assert sorted(expected) == list(range(23))


@pytest.mark.filterwarnings("ignore:.*(is empty|split at index)")
@pytest.mark.parametrize(
    "lengths", [[0.8, 0.2], [0.1] * 10, [1 / 3] * 3, [0.05, 0.9, 0.05], [1], [0, 1], [0.999, 0.001]]
)
def test_fractions_are_rounded_as_in_torch(lengths):
    for n in (0, 1, 2, 7, 10, 29, 1001):
        theirs = torch.utils.data.random_split(range(n), lengths)
        assert list(map(len, gs.random_split(range(n), lengths, seed=0))) == list(map(len, theirs))


def test_fractions_whose_float_sum_is_above_1_still_cover_the_items_once():
    for n in (100, 2**62):
        assert sum(map(len, gs.random_split(n, [0.33, 0.56, 0.11], seed=0))) == n


def test_a_trillion_items_are_split_and_shuffled_without_being_listed():
    train, test = gs.random_split(range(10**12), [0.75, 0.25], seed=5)
    assert (test[0], test[-1]) == (reference.split(10**12, 5, 75 * 10**10), reference.split(10**12, 5, 10**12 - 1))
    assert len(pickle.dumps(train)) < 500
    batch = next(iter(gs.DataLoader(test, 50, shuffle=True, seed=5))).tolist()
    assert all(index in test.indices and index not in train.indices for index in batch)
    assert gs.SubsetRandomSampler(test.indices, seed=5).indices(0, 50).tolist() == batch


def test_a_split_is_unrelated_to_a_shuffle_with_the_same_seed():
    n = 100_000
    split = np.asarray(gs.random_split(n, [n], seed=0)[0].indices)
    shuffle = gs.randperm(n, seed=0).numpy()
    assert abs(chi_square(np.bincount(split * 10 // n * 10 + shuffle * 10 // n, minlength=100))) < SIGMAS


def test_a_batch_is_one_fetch_even_through_a_split_of_a_split():
    class Batched(list):
        def __getitems__(self, indices):
            calls.append(len(indices))
            return [self[index] for index in indices]

    calls = []
    part = gs.random_split(gs.random_split(Batched(range(40)), [20, 20], seed=1)[0], [10, 10], seed=2)[1]
    assert torch.cat(list(gs.DataLoader(part, 4))).tolist() == list(part)
    assert calls == [4, 4, 2]


def test_indices_serve_where_torchs_list_does():
    part, other = gs.random_split(torch.arange(50) * 2, [40, 10], generator=torch.Generator().manual_seed(1))
    listed = list(part.indices)
    assert (np.arange(50)[part.indices].tolist(), torch.arange(50)[part.indices].tolist()) == (listed, listed)
    assert (part.indices[5:30:3], part.indices[::-1], part.indices[-1]) == (listed[5:30:3], listed[::-1], listed[-1])
    assert sorted(part.indices + other.indices) == sorted(listed + other.indices) == list(range(50))
    assert part[[1, 0]].tolist() == [2 * listed[1], 2 * listed[0]]
    assert json.loads(json.dumps(part.indices[:])) == part.indices.copy() == listed
    part.indices = listed[:3]
    assert next(iter(gs.DataLoader(part, 9))).tolist() == [2 * index for index in listed[:3]]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([0.8, 0.1], "fractions, which must sum to 1.* 0.9"),
        ([0.8, 0.3], "fractions, which must sum to 1.* 1.1"),
        ([8, 3], "dataset's 10 items.* 11"),
        ([1.5, -0.5], r"lengths\[1\] must not be negative"),
        ([float("nan")], "finite"),
        ([], "10 items"),
        (0.8, "lengths must be a list"),
    ],
)
def test_bad_lengths_are_named(lengths, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gs.random_split(range(10), lengths, seed=0)


def test_an_empty_part_warns_and_an_index_outside_a_part_raises():
    with pytest.warns(UserWarning, match="part 1 .* is empty"):
        part, _ = gs.random_split(range(10), [0.99, 0.01], seed=0)
    for read in (lambda: part[10], lambda: part.__getitems__([0, 10])):
        with pytest.raises(IndexError, match="10 is outside this part of 10"):
            read()


def test_indices_in_a_checkpoint_load_again_and_a_pickled_part_still_stores_nothing(tmp_path):
    part, _ = gs.random_split(range(5000), [4000, 1000], seed=1)
    torch.save({"train": part.indices}, tmp_path / "saved")
    assert torch.load(tmp_path / "saved", weights_only=True)["train"].tolist() == part.indices
    assert len(carried := pickle.dumps(part)) < 500
    assert list(pickle.loads(carried)) == list(part)


def test_several_ranks_need_a_seed(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="pass seed="):
        gs.random_split(range(10), [5, 5])


def test_a_huge_parts_indices_answer_every_sequence_method_at_once():
    indices = gs.random_split(10**12, [0.5, 0.5], seed=1)[1].indices
    last = indices[-1]
    assert (indices.index(last), indices.count(last), indices.count(-3)) == (len(indices) - 1, 1, 0)
    assert next(reversed(indices)) == last
    with pytest.raises(ValueError, match="not in this part"):
        indices.index(last, 0, 10)


@pytest.mark.parametrize("dumps", [pickle.dumps, ForkingPickler.dumps])
def test_indices_are_still_ints_in_another_process(dumps):
    indices = gs.random_split(99, [60, 39], seed=1)[0].indices
    carried = pickle.loads(dumps(torch.utils.data.Subset(range(99), indices))).indices
    assert list(carried) == list(indices) and type(carried[0]) is int


@pytest.mark.parametrize(
    "fractions", [torch.tensor([0.7, 0.2, 0.1]), np.float32([0.8, 0.2]), list(np.float32([0.9, 0.1]))]
)
@pytest.mark.parametrize("n", [10, 1000, 12_345])
def test_float32_fractions_are_rounded_as_in_torch(fractions, n):
    if np.__version__ < "2" and not isinstance(fractions, torch.Tensor):
        pytest.skip("NumPy 1 adds them in float64, so torch refuses them too")
    theirs = torch.utils.data.random_split(range(n), fractions)
    assert list(map(len, gs.random_split(n, fractions, seed=1))) == list(map(len, theirs))


@pytest.mark.parametrize("output", ["list", "numpy", "tensor"])
def test_a_part_takes_a_batch_in_any_form(output):
    part, _ = gs.random_split(torch.arange(20), [9, 11], seed=1)
    batches = gs.BatchSampler(gs.SequentialSampler(part), 4, output=output)
    for options in ({"batch_sampler": batches}, {"sampler": batches, "batch_size": None}):
        assert torch.cat(list(gs.DataLoader(part, **options))).tolist() == part.indices


def test_a_sampler_of_a_splits_saved_indices_takes_that_splits_state_and_no_other():
    part, other = gs.random_split(100, [50, 50], seed=1)
    (old := gs.SubsetRandomSampler(part.indices, seed=7)).seek(5)
    (new := gs.SubsetRandomSampler(list(part.indices))).load_state_dict(old.state_dict())
    with pytest.raises(ValueError, match="indices is"):
        gs.SubsetRandomSampler(list(other.indices)).load_state_dict(old.state_dict())
    assert list(new) == list(old)


def test_what_would_fill_memory_is_refused_at_once():
    with pytest.raises(ValueError, match="seems endless"):
        gs.random_split(9, itertools.repeat(0))
    with pytest.raises(ValueError, match="too many to list"):
        gs.SubsetRandomSampler(gs.Permutation(10**12))
    with pytest.raises(ValueError, match="too many to list"):
        gs.CustomSampler([range(10**12)]).indices()
