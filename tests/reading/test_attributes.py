"""What torch's samplers let users assign or override has its effect here, or is refused with the way."""

import inspect
import re
import warnings

import pytest
import torch

import gpusample as gs
from gpusample.compat import dinov3, videocomposer, yourmt3
from stacks import BATCHED, flat, listed, point
from support import SAMPLERS

FIXED = {
    "weights": torch.ones(37),
    "num_samples": 3,
    "total_size": 3,
    "rank": 1,
    "num_replicas": 2,
    "generator": torch.Generator(),
}
EVERY = SAMPLERS | {
    "dinov3": lambda seed: dinov3.EpochSampler(size=30, sample_count=9, shuffle=True, seed=seed),
    "wrapper": lambda seed: yourmt3.DistributedSamplerWrapper(gs.RandomSampler(30, seed=seed)),
}


@pytest.mark.parametrize("kind", EVERY)
def test_what_is_fixed_is_refused_and_the_way_is_named(kind):
    sampler = EVERY[kind](seed=1)
    opposites = {"shuffle": not sampler.shuffle, "replacement": not getattr(sampler, "replacement", False)}
    for name, value in (FIXED | opposites).items():
        with pytest.raises(AttributeError, match=f"assigning {name} .*(Make a new one|set_weights|Assign seed|No arg)"):
            setattr(sampler, name, value)
    sampler.shuffle, sampler.rank = sampler.shuffle, 0
    assert list(sampler) == list(EVERY[kind](seed=1))


@pytest.mark.parametrize("make", [*EVERY.values(), lambda seed: dinov3.InfiniteSampler(sample_count=9, seed=seed)])
def test_advice_names_only_arguments_that_the_class_has(make):
    sampler, named = make(seed=1), set()
    for name in [*FIXED, "shuffle", "replacement", "endless", "epoch_size", "len"]:
        with warnings.catch_warnings(action="error"):
            try:
                len(sampler) if name == "len" else setattr(sampler, name, 7)
            except (AttributeError, TypeError, UserWarning) as error:
                named |= set(re.findall(r"(\w+)=", str(error)))
    assert named and named <= inspect.signature(type(sampler)).parameters.keys()


def test_a_loader_shows_what_its_batch_sampler_was_given():
    loader = gs.DataLoader(range(9), 2)
    loader.batch_sampler.batch_size, loader.batch_sampler.drop_last = 4, True
    assert (loader.batch_size, loader.drop_last, len(loader)) == (4, True, 2)
    assert gs.DataLoader(range(9), batch_sampler=loader.batch_sampler).batch_size is None


@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_seed_and_drop_last_take_effect(kind):
    sampler = SAMPLERS[kind](seed=1, rank=3, num_replicas=4)
    sampler.seed, sampler.drop_last = 2, True
    assert list(sampler) == list(SAMPLERS[kind](seed=2, rank=3, num_replicas=4, drop_last=True))


def test_a_smaller_dataset_is_refused_at_the_next_iteration():
    sampler = gs.RandomSampler(range(5))
    sampler.data_source = range(4)
    with pytest.raises(ValueError, match="make a new sampler"):
        list(sampler)


@pytest.mark.parametrize("stack", BATCHED)
def test_a_batch_size_takes_effect_at_the_next_batch(stack):
    loop, sizes, seen = BATCHED[stack](gs.RandomSampler(20, seed=1), 2), [], []
    batches = getattr(loop, "batch_sampler", loop)
    for step in loop:
        sizes.append(len(listed(step)))
        seen += listed(step)
        assert point(loop) == (0, len(seen))
        batches.batch_size += 1
    assert (sizes, seen) == ([2, 3, 4, 5, 6], list(gs.Permutation(20, 1)))
    batches.drop_last = True
    assert (len(loop), flat(loop)) == (2, gs.Permutation(20, 1, epoch=1)[:14].tolist())


def test_a_batch_sampler_takes_another_sampler():
    loader = gs.DataLoader(range(9), 3)
    loader.batch_sampler.sampler = gs.RandomSampler(9, seed=1)
    assert (flat(loader), point(loader)) == (list(gs.Permutation(9, 1)), (0, 9))
    assert loader.sampler is loader.batch_sampler.sampler
    loader.batch_sampler.batch_size = 0
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        list(loader)


@pytest.mark.parametrize(
    ("make", "name", "value", "way"),
    [
        (lambda: gs.DataLoader(range(9)), "batch_size", 2, "loader.batch_sampler.batch_size"),
        (lambda: gs.DataLoader(range(9)), "shuffle", True, "shuffle="),
        (lambda: gs.DataLoader(range(9)), "epoch", 3, "in its sampler"),
        (lambda: gs.TensorLoader(torch.ones(9), batch_size=1), "seed", 3, "in its sampler"),
        (lambda: gs.CustomSampler([[0, 1]]), "batch_size", 1, "source decides"),
        (lambda: gs.BatchSampler(gs.RandomSampler(9), 2), "epoch", 3, "in its sampler"),
        (lambda: gs.BatchSampler(gs.RandomSampler(9), 2), "shuffle", False, "in its sampler"),
        (lambda: gs.MixtureSampler([9, 9]), "alpha", 0.5, "reweight"),
        (lambda: gs.MixtureSampler([9, 9]), "names", "ab", "sizes="),
        (lambda: gs.RandomSampler(9), "endless", True, "endless="),
        (lambda: gs.MixtureSampler([9, 9]), "stages", {5: [1, 0]}, "reweight"),
        (lambda: gs.DataLoader(range(9)), "in_order", False, "any order"),
        (lambda: gs.TensorLoader(torch.ones(9), batch_size=1), "shuffle", True, "shuffle="),
        (lambda: videocomposer.BatchSampler(9, 2), "dataset_size", 5, "dataset_size="),
    ],
)
def test_loaders_and_batch_samplers_name_the_way(make, name, value, way):
    with pytest.raises((AttributeError, ValueError), match=way):
        setattr(make(), name, value)


def test_a_subclass_may_keep_its_own_attribute_and_is_told_that_it_does_nothing():
    class Mine(gs.WeightedRandomSampler):
        def __init__(self, weights):
            self.weights = weights
            super().__init__(weights, 20, seed=1)

    sampler = Mine([1, 0])
    with pytest.warns(UserWarning, match="set_weights"):
        sampler.weights = [0, 1]
    assert (sampler.weights, set(sampler)) == ([0, 1], {0})


class EvenOnly(gs.DistributedSampler):
    def __iter__(self):
        return (index for index in super().__iter__() if index % 2 == 0)


class Reversed(gs.BatchSampler):
    def __iter__(self):
        return (batch[::-1] for batch in super().__iter__())


@pytest.mark.parametrize("build", [*BATCHED.values(), lambda sampler, _: yourmt3.DistributedSamplerWrapper(sampler)])
def test_an_overridden_iter_is_never_bypassed(build):
    with pytest.raises(TypeError, match="EvenOnly overrides __iter__"):
        build(EvenOnly(8), 2)


def test_torchs_loader_uses_an_overridden_iter_and_ours_refuses_a_batch_samplers():
    assert sorted(flat(torch.utils.data.DataLoader(range(8), 2, sampler=EvenOnly(8)))) == [0, 2, 4, 6]
    with pytest.raises(TypeError, match="Reversed overrides __iter__"):
        gs.DataLoader(range(8), batch_sampler=Reversed(gs.RandomSampler(8), 2))


def test_a_subclass_may_keep_torchs_own_set_epoch():
    class Mine(gs.DistributedSampler):
        set_epoch = torch.utils.data.DistributedSampler.set_epoch

    (sampler := Mine(9)).set_epoch(3)
    assert list(sampler) == list(gs.Permutation(9, epoch=3))


def test_a_subclass_that_starts_its_epoch_at_0_moves_on_and_a_later_0_goes_back():
    class Mine(gs.SequentialSampler):
        def __init__(self):
            super().__init__(20, epoch_size=2)
            self.epoch = 0

    sampler = Mine()
    assert [list(sampler) for _ in range(3)] == [[0, 1], [2, 3], [4, 5]]
    sampler.epoch = 0
    assert list(sampler) == [0, 1]


def test_a_name_that_only_looks_like_a_setting_is_absent():
    assert not hasattr(gs.DataLoader(range(9)), "epoch")
    assert not hasattr(gs.TensorLoader(torch.ones(9), batch_size=1), "seed")
    assert not hasattr(gs.RandomSampler(9), "endless")
