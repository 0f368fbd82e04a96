"""Ordinary loops get the right data from every sampler, batch sampler and loader, and no warning."""

import contextlib
import itertools
import os
import time

import pytest
import torch

import gpusample as gs
from stacks import BATCHED, DATA_LOADERS, FORKING, STACKS, Items, flat, listed, point
from support import SAMPLERS, take

pytestmark = pytest.mark.filterwarnings("error:.*gpusample")


def cases(stacks):
    """Every stack with a shuffle, and every other kind of sampler with one stack, since a stack sees only indices."""
    turns = itertools.cycle(stack for stack in stacks if stack not in FORKING)
    return [*((stack, "shuffle") for stack in stacks), *((next(turns), kind) for kind in SAMPLERS if kind != "shuffle")]


class Case:
    def __init__(self, stack, kind):
        self.size = 1 if stack == "sampler" else 3
        self.sampler = SAMPLERS[kind](seed=1)
        self.loop = STACKS[stack](self.sampler, 3)
        whole = SAMPLERS[kind](seed=1)
        self.epochs = [list(whole) for _ in range(3)]


@pytest.fixture(params=cases(STACKS), ids="-".join)
def case(request):
    return Case(*request.param)


def surviving(loader):
    """Each batch, or None for one that failed, with the position after it."""
    iterator = iter(loader)
    while True:
        try:
            yield next(iterator), point(loader)[1]
        except OSError:
            yield None, point(loader)[1]
        except StopIteration:
            return


@pytest.mark.parametrize(("stack", "kind"), cases(DATA_LOADERS))
def test_a_loop_that_catches_an_error_gets_the_next_batch(stack, kind):
    epochs = gs.BatchSampler(SAMPLERS[kind](seed=1), 3)
    first, second = list(epochs), list(epochs)
    bad = {first[0][0], first[4][1], first[-1][2]}
    loader = DATA_LOADERS[stack](SAMPLERS[kind](seed=1), 3, bad)
    for batches in (first, second):
        assert list(surviving(loader)) == [(None if bad & {*b} else b, 3 * i) for i, b in enumerate(batches, 1)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_datasets_stop_iteration_does_not_end_the_epoch_in_silence(workers):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(gs.DataLoader(Items(9, {4}, StopIteration), 3, num_workers=workers))


class Flaky(Items):
    """Item 4 misbehaves once, in whichever process reads it."""

    def __init__(self, flag, misbehave):
        super().__init__(9)
        self.flag, self.misbehave = flag, misbehave

    def __getitem__(self, index):
        if index == 4 and not self.flag.exists():
            self.flag.touch()
            self.misbehave()
        return index


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("misbehave", "options", "error"),
    [
        (interrupt, {}, KeyboardInterrupt),
        (lambda: time.sleep(1.5), {"num_workers": 1, "timeout": 1}, RuntimeError),
        (lambda: time.sleep(0.3) or os._exit(1), {"num_workers": 1, "persistent_workers": True}, RuntimeError),
    ],
    ids=["ctrl-c", "timeout", "dead worker"],
)
def test_an_error_that_is_not_the_batchs_own_loses_no_batch(tmp_path, misbehave, options, error):
    loader = gs.DataLoader(Flaky(tmp_path / "flag", misbehave), 3, collate_fn=list, **options)
    iterator = iter(loader)
    assert next(iterator) == [0, 1, 2]
    with pytest.raises(error):
        next(iterator)
    assert (point(loader), list(iterator)) == ((0, 3), [[3, 4, 5], [6, 7, 8]])


def test_a_peek_at_any_point_touches_neither_loop_nor_state(case):
    def peek():
        before = case.loop.state_dict()
        next(iter(case.loop))
        assert case.loop.state_dict() == before

    for epoch in range(2):
        peek()
        seen = []
        for step in case.loop:
            seen += listed(step)
            if len(seen) in (case.size, 15, 30):
                peek()
            assert point(case.loop) == (epoch, len(seen))
        assert seen == case.epochs[epoch]


def test_a_peek_after_a_load_or_a_break_keeps_the_place(case):
    take(case.loop, 6 // case.size)
    next(iter(case.loop))
    assert point(case.loop) == (0, 6)
    case.loop.set_epoch(1)
    case.loop.load_state_dict(case.loop.state_dict() | {"position": 12})
    next(enumerate(case.loop))
    assert (point(case.loop), flat(case.loop)) == ((1, 12), case.epochs[1][12:])


def test_a_peek_at_a_finished_epoch_does_not_make_it_repeat(case):
    case.loop.load_state_dict(case.loop.state_dict() | {"position": 30})
    case.loop.set_epoch(0)
    nothing = next(iter(case.loop), None)
    assert (nothing, flat(case.loop)) == (None, [])


def test_a_generator_that_cycles_may_be_drawn_from_with_next_iter(case):
    def cycle():
        while True:
            yield from case.loop

    steps = cycle()
    assert flat(next(iter(steps)) for _ in range(60 // case.size)) == case.epochs[0] + case.epochs[1]


def test_a_look_that_breaks_inside_a_loop_does_not_freeze_its_state(case):
    seen = []
    for step in case.loop:
        seen += listed(step)
        if len(seen) == 12:
            take(case.loop, 2)
        assert point(case.loop) == (0, len(seen))
    assert (seen, flat(case.loop)) == (case.epochs[0], case.epochs[1])


def test_a_loop_that_breaks_after_one_step_has_trained_on_it(case):
    for _ in case.loop:
        break
    assert point(case.loop) == (0, case.size)


def test_a_running_loop_goes_on_from_a_seek_and_from_a_load(case):
    seen, positions, jumps = [], [], {6: lambda: case.sampler.seek(21), 9: lambda: case.loop.load_state_dict(saved)}
    for step in case.loop:
        seen += listed(step)
        positions.append(point(case.loop)[1])
        if len(seen) == 3:
            saved = case.loop.state_dict()
        jumps.get(len(seen), bool)()
    wanted = [*range(6), *range(21, 24), *range(3, 30)]
    assert seen == [case.epochs[0][position] for position in wanted]
    assert positions == [position + 1 for position in wanted[case.size - 1 :: case.size]]
    assert flat(case.loop) == case.epochs[1]


def test_a_loop_can_roll_back_to_an_earlier_epoch_from_its_last_step(case):
    saved, seen = case.loop.state_dict() | {"position": 24}, []
    case.loop.set_epoch(1)
    for step in case.loop:
        seen += listed(step)
        if len(seen) == 30:
            case.loop.load_state_dict(saved)
    assert seen == case.epochs[1] + case.epochs[0][24:]


def test_a_seek_to_the_end_ends_the_loop(case):
    steps = [case.sampler.seek(30) for _ in case.loop]
    assert (len(steps), flat(case.loop)) == (1, case.epochs[1])


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("n", [9, 10, 13, 14])
def test_uneven_ranks_have_one_state_after_each_step_and_it_skips_nothing(stack, n):
    def ranks():
        return [STACKS[stack](gs.RandomSampler(n, seed=7, rank=r, num_replicas=3, pad=False), 2) for r in range(3)]

    loops, seen = ranks(), []
    iterators = list(map(iter, loops))
    for _ in range(len(loops[0])):
        seen += flat(step for iterator in iterators for step in take(iterator, 1))
        states = [loop.state_dict() for loop in loops]
        assert states == states[:1] * 3
        assert sorted(seen) == sorted(gs.randperm(n, seed=7)[: states[0]["position"]].tolist())
    assert sorted(seen) == list(range(n))


@pytest.mark.parametrize("stack", BATCHED)
def test_the_documented_way_continues_with_another_batch_size(stack):
    sampler = gs.RandomSampler(30, seed=1)
    seen = flat(take(BATCHED[stack](sampler, 3), 2))
    sampler.load_state_dict(sampler.state_dict())
    assert seen + flat(BATCHED[stack](sampler, 5)) == gs.randperm(30, seed=1).tolist()


def test_a_sampler_goes_on_after_its_own_error():
    data = list(range(5))
    iterator = iter(gs.RandomSampler(data, shuffle=False))
    data.pop()
    with pytest.raises(ValueError, match="now has 4"):
        next(iterator)
    data.append(4)
    assert list(iterator) == data


def test_a_tensor_loader_gathers_a_failed_batch_again():
    class Failing(torch.Tensor):
        def index_select(self, *arguments):
            if failures.pop(0):
                raise MemoryError
            return super().index_select(*arguments)

    failures = [False, True, False, False]
    iterator = iter(gs.TensorLoader(torch.arange(6).as_subclass(Failing), batch_size=2))
    next(iterator)
    with pytest.raises(MemoryError):
        next(iterator)
    assert flat(iterator) == [2, 3, 4, 5]


def test_a_counted_loop_whose_last_batch_fails_goes_on_to_the_next_epoch():
    expected = [list(gs.Permutation(6, 1, epoch=epoch)) for epoch in range(2)]
    loader = DATA_LOADERS["loader"](gs.RandomSampler(6, seed=1), 1, bad=expected[0][-1:])
    seen = []
    for _ in range(2):
        iterator = iter(loader)
        for _ in range(len(loader)):
            with contextlib.suppress(OSError):
                seen += next(iterator)
    assert seen == [index for epoch in expected for index in epoch if index != expected[0][-1]]


def test_a_resume_tries_again_the_batch_whose_error_ended_the_loop():
    loader = gs.DataLoader(Items(9, {4}), 3)
    with contextlib.suppress(OSError):
        for _ in loader:
            pass
    assert point(loader) == (0, 3)
