import numpy as np
import pytest
import torch

import gpusample as gs
import reference

LISTED = [9, 4, 4, 70, 0, 2**40]


@pytest.mark.parametrize(
    "indices", [LISTED, range(90, 3, -7), [5], gs.random_split(99, [60, 39], seed=2)[1].indices[::-2]], ids=str
)
def test_an_epoch_is_the_indices_through_that_permutation(device, indices):
    sampler, index = gs.SubsetRandomSampler(indices, seed=3, epoch_size=50), reference.subset(3, list(indices))
    assert sampler.indices(epoch=1, device=device).tolist() == reference.read(index, len(indices), 0, 50, 1, 50)
    assert list(sampler) == reference.read(index, len(indices), 0, 0, 1, 50)


@pytest.mark.parametrize("values", [[3, 1, 2], range(2, 20, 3), range(4, 5, 9), range(0)], ids=str)
def test_the_same_values_have_the_same_state_whatever_holds_them(values):
    forms = [values, tuple(values), np.array(values, np.uint8), torch.tensor(values, dtype=torch.int32)]
    samplers = [gs.SubsetRandomSampler(form, seed=1) for form in [*forms, list(forms[-1])]]
    assert len({(str(sampler.state_dict()), tuple(sampler)) for sampler in samplers}) == 1
    with pytest.raises(ValueError, match="indices is"):
        samplers[0].load_state_dict(gs.SubsetRandomSampler([3, 2, 9, *values]).state_dict())


def test_indices_reads_as_in_torch_and_is_still_the_method():
    given = np.array([7, 1, 5])
    sampler = gs.SubsetRandomSampler(given, seed=1)
    assert (len(sampler.indices), list(sampler.indices), sampler.indices[0]) == (3, [7, 1, 5], 7)
    assert sampler.indices().tolist() == list(sampler)
    with pytest.raises(AttributeError, match="indices="):
        sampler.indices = [1]
    given[:] = 0
    assert sorted(sampler) == [1, 5, 7]


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([3, -1], "has -1, which is outside"),
        (range(-2, 5), "has -2"),
        (np.array([2**63], np.uint64), "outside"),
        ([True, False], "mask"),
        ([1.0], "must be integers"),
        (["a"], "CustomSampler"),
        (torch.ones(3).nonzero(), r"shape \(3, 1\)"),
        (5, "got int"),
        ({1, 2}, "got set"),
    ],
)
def test_bad_indices_are_named(indices, message):
    with pytest.raises((TypeError, IndexError), match=message):
        gs.SubsetRandomSampler(indices)


def test_a_loader_refuses_an_index_outside_its_dataset():
    sampler = gs.SubsetRandomSampler([1, 12, 3], seed=1)
    with pytest.raises(IndexError, match="12, which is outside the dataset of 12 items"):
        gs.DataLoader(range(12), sampler=sampler)
    assert sorted(gs.DataLoader({1: "a", 12: "b", 3: "c"}, None, sampler=sampler)) == ["a", "b", "c"]


MASKED = np.ma.array([3, 1, 2], mask=[0, 1, 0])


@pytest.mark.parametrize(
    "read",
    [
        gs.SubsetRandomSampler,
        gs.WeightedRandomSampler.balanced,
        gs.Permutation(9).take,
        lambda values: list(gs.CustomSampler(values)),
        lambda values: gs.GroupedBatchSampler(values[:, None], 2),
        lambda values: gs.GroupedBatchSampler.by_length(values, 2),
        lambda values: gs.randperm(values, count=2),
    ],
)
def test_a_masked_entry_is_refused_and_an_empty_mask_is_not(read):
    read(np.ma.array(MASKED.data))
    with pytest.raises(ValueError, match=r"\[1(, 0)?\] is masked"):
        read(MASKED)
