"""The loaders take torch's own samplers."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.utils import data

import gpusample as gs
from stacks import flat

ITEMS = range(12)
ARGUMENTS = [
    ("SequentialSampler", (ITEMS,)),
    ("RandomSampler", (ITEMS,)),
    ("RandomSampler", (ITEMS, True, 30)),
    ("SubsetRandomSampler", ([7, 1, 5, 11],)),
    ("WeightedRandomSampler", ([1, 0, 3] * 4, 20)),
    ("WeightedRandomSampler", ([1, 0, 3] * 4, 6, False)),
]
LOADERS = {
    "sampler": lambda sampler, **more: gs.DataLoader(ITEMS, 5, sampler=sampler, **more),
    "batches": lambda sampler, **more: gs.DataLoader(ITEMS, batch_sampler=data.BatchSampler(sampler, 5, False), **more),
    "tensors": lambda sampler, **more: gs.TensorLoader(torch.arange(12), batch_size=5, sampler=sampler, **more),
}


@pytest.fixture(params=LOADERS)
def load(request):
    return LOADERS[request.param]


@pytest.mark.parametrize(("name", "arguments"), ARGUMENTS)
def test_a_sampler_becomes_its_match_with_its_arguments_and_the_loaders(load, name, arguments):
    common = {"seed": 3, "rank": 1, "num_replicas": 2, "pad": False}
    loader, ours = load(getattr(data, name)(*arguments), **common), getattr(gs, name)(*arguments, **common)
    assert type(loader.sampler) is type(ours)
    assert [flat(loader), flat(loader), loader.state_dict()] == [list(ours), list(ours), ours.state_dict()]


def test_its_generator_gives_the_seed_and_else_the_loaders():
    first, second, third = (torch.Generator().manual_seed(4) for _ in range(3))
    expected = list(gs.RandomSampler(12, generator=first))
    assert flat(gs.DataLoader(ITEMS, 5, sampler=data.RandomSampler(ITEMS, generator=second))) == expected
    assert flat(gs.DataLoader(ITEMS, 5, sampler=data.RandomSampler(ITEMS), generator=third)) == expected


def test_the_epoch_of_torchs_distributed_sampler_is_followed(load):
    theirs, ours = (kind.DistributedSampler(ITEMS, 5, 1, seed=3, drop_last=True) for kind in (data, gs))
    theirs.set_epoch(4)
    loader, other = load(theirs), load(theirs)
    assert flat(loader) == ours.indices(epoch=4).tolist()
    for epoch in (0, 0, 7):
        theirs.set_epoch(epoch)
        assert flat(loader) == flat(other) == ours.indices(epoch=epoch).tolist()
    theirs.epoch = 9
    assert flat(loader) == ours.indices(epoch=9).tolist()
    for theirs_twin, twin in (copy.deepcopy((theirs, loader)), pickle.loads(pickle.dumps((theirs, loader)))):
        theirs_twin.set_epoch(9)
        assert flat(twin) == ours.indices(epoch=9).tolist()


def test_new_weights_on_torchs_sampler_take_effect(load):
    weights = np.eye(12)[3]
    loader = load(theirs := data.WeightedRandomSampler(weights, 9))
    assert set(flat(loader)) == {3}
    weights[3:5] = 0, 1
    assert set(flat(loader)) == {4}
    theirs.weights = torch.eye(12)[5]
    assert set(flat(loader)) == {5}


def test_a_new_batch_size_on_torchs_batch_sampler_takes_effect():
    batches = data.BatchSampler(data.SequentialSampler(ITEMS), 5, True)
    loader = gs.DataLoader(ITEMS, batch_sampler=batches)
    assert list(map(len, loader)) == [5, 5]
    batches.batch_size = 7
    assert list(map(len, loader)) == [7]


def test_any_other_change_is_refused(load):
    loader = load(theirs := data.SubsetRandomSampler([1, 2, 3]))
    theirs.indices[0] = 9
    with pytest.raises(ValueError, match="SubsetRandomSampler has had its indices changed.*new loader"):
        flat(loader)


def test_a_subclass_of_torchs_is_not_taken_for_it(load):
    class Mine(data.RandomSampler):
        pass

    with pytest.raises(TypeError, match=r"Mine\. .*gpusample\.CustomSampler\(sampler, seed=0\)"):
        load(Mine(ITEMS))


def test_ranks_given_twice_must_agree(load):
    assert flat(load(data.DistributedSampler(ITEMS, 6, 1, False), num_replicas=6)) == [1, 7]
    assert flat(load(gs.SequentialSampler(12, rank=1, num_replicas=6), num_replicas=6)) == [1, 7]
    with pytest.raises(ValueError, match="num_replicas=1, but the sampler has 6"):
        load(data.DistributedSampler(ITEMS, 6, 1), num_replicas=1)
