"""A peek leaves no trace, and nothing else is taken for one, even in a function that names `next`."""

import itertools

import pytest
import torch
from torch.utils import data

import gpusample as gs
from stacks import STACKS, flat, listed, point
from support import python

pytestmark = pytest.mark.filterwarnings("error:.*gpusample", "error::pytest.PytestUnraisableExceptionWarning")


def torchs(**options):
    return lambda sampler, size: data.DataLoader(range(40), size, sampler=sampler, **options)


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        for batch in self.loader:  # noqa: UP028
            yield batch


LOOPS = {name: STACKS[name] for name in ("sampler", "lists", "tensors", "loader", "workers")} | {
    "torch": torchs(),
    "torch, workers": torchs(num_workers=2),
    "torch, persistent": torchs(num_workers=1, persistent_workers=True),
    "torch, our batches": lambda sampler, size: data.DataLoader(
        range(40), batch_sampler=gs.BatchSampler(sampler, size)
    ),
    "wrapped": lambda sampler, size: Wrapper(STACKS["loader"](sampler, size)),
    "torch, wrapped": lambda sampler, size: Wrapper(torchs()(sampler, size)),
}
EXACT = [name for name in LOOPS if name not in ("torch, workers", "torch, persistent")]  # whose state is not ahead


def epoch(number):
    return list(gs.Permutation(40, 1, epoch=number))


def build(name, position=0):
    sampler = gs.RandomSampler(40, seed=1)
    sampler.seek(position)
    return sampler, LOOPS[name](sampler, 8), 1 if name == "sampler" else 8


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("position", [0, 32, 39], ids=["first", "last", "short last"])
def test_peeks_show_the_next_loops_first_batch_and_move_nothing(name, position):
    sampler, loop, size = build(name, position)
    shown = listed(next(iter(loop))), listed(next(enumerate(loop))[1])
    assert shown == (epoch(0)[position:][:size],) * 2
    assert (point(sampler), sampler.epoch) == ((0, position), 0)
    assert (flat(loop), flat(loop)) == (epoch(0)[position:], epoch(1))


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("position", [0, 39])
def test_a_whole_loop_in_one_call_is_no_peek(name, position):
    sampler, loop, _ = build(name, position)
    assert next(iter([flat(list(loop))])) == epoch(0)[position:]
    sampler.seek(position)
    assert flat(step for _, step in list(enumerate(loop))) == epoch(1)[position:]
    assert point(sampler) == (1, 40)


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_by_next_counts_from_its_first_batch(name):
    sampler, loop, _ = build(name, 24)
    iterator, seen = iter(loop), []
    while len(seen) < 16:
        seen += listed(next(iterator))
    assert (seen, point(sampler), flat(loop)) == (epoch(0)[24:], (0, 40), epoch(1))


def by_name(loop):
    iterator = iter(loop)
    return next(iterator)


def by_islice(loop):
    for batch in itertools.islice(loop, 1):
        trained = batch, next
    return trained


def by_a_generator(loop):
    def one_and_then_nothing():
        yield from itertools.islice(loop, 1)
        yield None

    stream = one_and_then_nothing()
    for _ in range(2):
        next(iter(stream))


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("train", [by_name, by_islice, by_a_generator, lambda loop: list(itertools.islice(loop, 1))])
def test_one_step_of_training_counts(name, train):
    sampler, loop, size = build(name)
    train(loop)
    assert point(sampler) == (0, size)


@pytest.mark.parametrize("name", EXACT)
def test_several_batches_taken_in_one_call_count(name):
    sampler, loop, size = build(name)
    assert next(iter([len(list(itertools.islice(loop, 2)))])) == 2
    assert point(sampler) == (0, 2 * size)


def test_a_peek_through_torchs_batch_sampler_alone_moves_nothing():
    batches = data.BatchSampler(sampler := gs.RandomSampler(40, seed=1), 8, False)
    assert (next(iter(batches)), point(sampler)) == (epoch(0)[:8], (0, 0))
    assert (len(list(itertools.islice(batches, 2))), point(sampler)) == (2, (0, 16))


@pytest.mark.parametrize("name", ["sampler", "loader"])
def test_listing_an_empty_epoch_finishes_it(name):
    sampler, loop, _ = build(name, 40)
    sampler.set_epoch(0)
    assert (next(iter(loop), None), list(loop), flat(loop)) == (None, [], epoch(0))


def test_a_peek_at_another_batch_size_is_no_restart():
    sampler, loop, _ = build("loader")
    for _ in loop:
        break
    assert len(next(iter(gs.TensorLoader(torch.ones(40), batch_size=3, sampler=sampler)))[0]) == 3
    iterator = iter(gs.BatchSampler(sampler, 5))
    next(iterator)
    with pytest.warns(UserWarning, match="another loader or batch size"):
        next(iterator)


@pytest.mark.slow
def test_a_peek_needs_neither_source_nor_column_numbers():
    code = "import gpusample; s = gpusample.RandomSampler(9); next(iter(s)); print(s.state_dict()['position'])"
    assert python("-c", code, PYTHONNODEBUGRANGES=1).stdout == "0\n"


def test_two_peeks_and_then_a_loop_are_quiet():
    _, loop, _ = build("loader")
    assert next(iter(loop)) == next(iter(loop)) == list(loop)[0]  # noqa: RUF015
