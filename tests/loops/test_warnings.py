"""Loops that probably get other data than was meant have one warning, and their innocent neighbours have none."""

import contextlib
import itertools
import warnings

import pytest
import torch

import gpusample as gs
from stacks import BATCHED, STACKS, flat, listed
from support import SAMPLERS, take

pytestmark = pytest.mark.filterwarnings("error:.*gpusample")


@contextlib.contextmanager
def one_warning(pattern):
    with pytest.warns(UserWarning, match=pattern) as caught:
        warnings.simplefilter("always")
        yield
    ours = [warning for warning in caught if "gpusample" in str(warning.message)]
    assert [warning.filename.endswith(("test_warnings.py", "stacks.py", "support.py")) for warning in ours] == [True]


def shuffled(stack):
    return STACKS[stack](gs.RandomSampler(12, seed=1), 3)


@pytest.mark.parametrize("stack", STACKS)
def test_a_loop_zipped_with_itself_warns(stack):
    loop = shuffled(stack)
    with one_warning("side by side.*of its own"):
        for epoch in range(2):
            left, right = zip(*zip(loop, loop, strict=True), strict=True)
            assert flat(left) == flat(right) == list(gs.Permutation(12, 1, epoch=epoch))


@pytest.mark.parametrize("stack", STACKS)
def test_one_shuffled_epoch_again_and_again_warns(stack):
    loop = shuffled(stack)
    with one_warning("same shuffled epoch.*set_epoch"):
        loop.set_epoch(0)
        assert [flat(loop) for _ in range(4)] == [list(gs.Permutation(12, 1))] * 4


@pytest.mark.parametrize("stack", ["sampler", "loader"])
def test_a_peek_used_as_the_way_to_draw_warns(stack):
    loop = shuffled(stack)
    with one_warning("same place"):
        for _ in range(5):
            assert listed(next(iter(loop)))[0] == gs.Permutation(12, 1)[0]


def test_repeats_that_are_meant_are_quiet():
    validation, sampler = gs.DataLoader(range(6), 3), gs.RandomSampler(12, seed=1)
    for _ in range(4):
        validation.set_epoch(0)
        assert flat(validation) == flat(batch for batch, _ in zip(validation, validation, strict=True)) == [*range(6)]
        sampler.set_epoch(0)
        sampler.seek(0)
        assert list(sampler) == list(gs.Permutation(12, 1))


@pytest.mark.parametrize("stack", BATCHED)
def test_a_new_batch_size_that_restarts_an_epoch_warns(stack):
    sampler = gs.RandomSampler(12, seed=1)
    take(BATCHED[stack](sampler, 3), 2)
    with one_warning(r"sampler.load_state_dict\(sampler.state_dict\(\)\)"):
        assert flat(BATCHED[stack](sampler, 4)) == list(gs.Permutation(12, 1))


LOADERS = {
    "loader": lambda sampler: gs.DataLoader(range(50), 3, sampler=sampler),
    "batches": lambda sampler: gs.DataLoader(range(50), batch_sampler=gs.BatchSampler(sampler, 3)),
    "tensors": lambda sampler: gs.TensorLoader(torch.arange(50), batch_size=3, sampler=sampler),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("kind", [kind for kind in SAMPLERS if kind not in ("subset", "custom")])
def test_a_sampler_built_for_a_smaller_dataset_warns(loader, kind):
    with one_warning(r"built for \d+ items, but the dataset has 50"):
        assert len(flat(LOADERS[loader](SAMPLERS[kind](seed=1)))) == 30


@pytest.mark.parametrize("stack", STACKS)
def test_itertools_cycle_warns_and_a_generator_of_that_name_does_not(stack):
    def cycle(loop):
        while True:
            yield from loop

    assert len(take(cycle(shuffled(stack)), 30)) == 30
    with one_warning("itertools.cycle.*an endless sampler"):
        itertools.cycle(shuffled(stack))


def test_an_endless_sampler_that_is_sent_to_an_epoch_it_has_begun_warns():
    sampler = gs.RandomSampler(12, seed=1, endless=True)
    for epoch, count in enumerate([12, 13]):
        sampler.set_epoch(epoch)
        take(sampler, count)
    sampler.set_epoch(2)
    with one_warning("already read into"):
        take(sampler, 1)


@pytest.mark.parametrize("stack", STACKS)
def test_dropping_the_rest_of_a_loaded_epoch_warns_and_dropping_nothing_does_not(stack):
    for position in (0, 12, 6):
        loop = shuffled(stack)
        loop.load_state_dict(loop.state_dict() | {"position": position})
        loop.set_epoch(1)
        with one_warning("position 6 of epoch 0.*drops the rest") if position == 6 else contextlib.nullcontext():
            assert flat(loop) == list(gs.Permutation(12, 1, epoch=1))


def test_a_name_that_only_looks_like_a_setting_warns():
    for loop, name in [(shuffled("loader"), "epoch"), (shuffled("tensors"), "seed"), (shuffled("sampler"), "endless")]:
        assert not hasattr(loop, name)
        with one_warning(f"assigning {name} does not change"):
            setattr(loop, name, 1)


def test_an_overridden_len_warns():
    class Short(gs.RandomSampler):
        def __len__(self):
            return 2

    with one_warning("Short overrides __len__"):
        gs.BatchSampler(Short(12), 3)


def test_the_state_of_a_loader_whose_sampler_another_reads_warns():
    loader = shuffled("loader")
    take(iterator := iter(torch.utils.data.DataLoader(range(12), batch_sampler=loader.batch_sampler)), 1)
    with one_warning("something other than.*prepare_loader"):
        loader.state_dict()
    assert len(list(iterator)) == 3
