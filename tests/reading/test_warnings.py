"""Loops that would get other data than was meant raise or have one warning, and their innocent neighbours are quiet."""

import contextlib
import itertools
import warnings

import pytest
import torch

import gpusample as gs
from stacks import STACKS, flat, listed, point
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
def test_a_shuffled_loop_that_is_zipped_with_itself_is_refused(stack):
    loop = shuffled(stack)
    with pytest.raises(RuntimeError, match="side by side.*same samples.*of its own"):
        list(zip(loop, loop, strict=True))


@pytest.mark.parametrize("stack", STACKS)
def test_a_loop_cannot_go_on_once_a_state_was_taken_that_describes_another(stack):
    loop = shuffled(stack)
    take(training := iter(loop), 2)
    take(loop, 2)
    loop.state_dict()
    with pytest.raises(RuntimeError, match="describes the other one"):
        list(training)


@pytest.mark.parametrize("stack", STACKS)
def test_one_shuffled_epoch_again_and_again_warns(stack):
    loop = shuffled(stack)
    with one_warning("same shuffled epoch.*set_epoch"):
        loop.set_epoch(0)
        assert [flat(loop) for _ in range(4)] == [list(gs.Permutation(12, 1))] * 4


@pytest.mark.parametrize("stack", ["sampler", "loader"])
def test_a_peek_used_as_the_way_to_draw_warns(stack):
    loop = shuffled(stack)
    with one_warning("same first batch"):
        for _ in range(5):
            assert listed(next(iter(loop)))[0] == gs.Permutation(12, 1)[0]


def test_repeats_that_are_meant_are_quiet():
    validation, sampler = gs.DataLoader(range(6), 3), gs.RandomSampler(12, seed=1)
    for _ in range(4):
        validation.set_epoch(0)
        assert flat(validation) == flat(batch for batch, _ in zip(validation, validation, strict=True)) == [*range(6)]
        sampler.set_epoch(0)
        assert list(sampler) == list(gs.Permutation(12, 1))


LOADERS = {
    "loader": lambda sampler: gs.DataLoader(range(50), 3, sampler=sampler),
    "batches": lambda sampler: gs.DataLoader(range(50), batch_sampler=gs.BatchSampler(sampler, 3)),
    "tensors": lambda sampler: gs.TensorLoader(torch.arange(50), batch_size=3, sampler=sampler),
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("kind", [kind for kind in SAMPLERS if kind not in ("subset", "custom")])
def test_a_sampler_built_for_a_smaller_dataset_is_refused(loader, kind):
    with pytest.raises(ValueError, match=r"built for \d+ items, but the dataset has 50.*Subset"):
        LOADERS[loader](SAMPLERS[kind](seed=1))


@pytest.mark.parametrize("stack", STACKS)
def test_itertools_cycle_is_refused_and_a_generator_of_that_name_is_not(stack):
    def cycle(loop):
        while True:
            yield from loop

    assert len(take(cycle(shuffled(stack)), 30)) == 30
    assert len(list(zip(itertools.cycle("ab"), shuffled(stack), strict=False))) in (4, 12)
    with pytest.raises(RuntimeError, match="itertools.cycle.*endless=True"):
        take(itertools.cycle(shuffled(stack)), 2)


def test_an_endless_sampler_that_is_sent_to_an_epoch_it_has_begun_is_refused():
    sampler = gs.RandomSampler(12, seed=1, endless=True)
    for epoch, count in enumerate([12, 13]):
        sampler.set_epoch(epoch)
        take(sampler, count)
    sampler.set_epoch(2)
    with pytest.raises(RuntimeError, match="already read into"):
        take(sampler, 1)


@pytest.mark.parametrize("stack", STACKS)
def test_a_later_epoch_may_be_set_after_any_load(stack):
    for position in (0, 12, 6):
        loop = shuffled(stack)
        loop.load_state_dict(loop.state_dict() | {"position": position})
        loop.set_epoch(1)
        assert flat(loop) == list(gs.Permutation(12, 1, epoch=1))


def test_an_overridden_len_warns():
    class Short(gs.RandomSampler):
        def __len__(self):
            return 2

    with one_warning("Short overrides __len__"):
        gs.BatchSampler(Short(12), 3)


def torchs(sampler, **options):
    return torch.utils.data.DataLoader(range(100), 5, sampler=sampler, num_workers=2, **options)


@pytest.mark.parametrize("persistent", [False, True])
def test_a_state_or_a_skip_that_torchs_workers_have_run_ahead_of_is_refused_until_they_have_nothing_more(persistent):
    sampler = gs.RandomSampler(100, seed=1)
    for step, _ in enumerate(torchs(sampler, persistent_workers=persistent), 1):
        for call in (sampler.state_dict, lambda: sampler.skip(1)) if step < 20 else ():
            with pytest.raises(RuntimeError, match="read ahead.*gpusample.DataLoader"):
                call()
        assert step < 20 or point(sampler) == (0, 100)
    assert point(sampler) == (0, 100)


def test_an_epoch_of_torchs_workers_can_be_left_and_a_stream_cannot():
    loader = torchs(gs.RandomSampler(100, seed=1))
    assert [flat(take(loader, 2)) for _ in range(2)] == [gs.Permutation(100, 1, epoch=e)[:10].tolist() for e in (0, 1)]
    take(loader := torchs(gs.RandomSampler(100, seed=1, endless=True)), 2)
    with pytest.raises(RuntimeError, match="go on from where.*read ahead"):
        take(loader, 2)


def test_a_load_cannot_reach_batches_that_torchs_workers_have_fetched():
    batches = iter(torchs(sampler := gs.RandomSampler(100, seed=1)))
    sampler.seek(50)
    with pytest.raises(RuntimeError, match="cannot reach this running loop"):
        next(batches)


def test_the_state_of_a_loader_that_accelerate_reads_ahead_in_is_refused():
    accelerate, loader = pytest.importorskip("accelerate"), shuffled("loader")
    for step, _ in enumerate(accelerate.Accelerator(cpu=True).prepare(loader)):
        with pytest.raises(RuntimeError, match="prepare_loader") if step < 3 else contextlib.nullcontext():
            assert point(loader) == (0, 12)
