"""A peek leaves no trace, and nothing else is taken for one, whatever names the caller uses."""

import functools
import itertools

import pytest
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
@pytest.mark.parametrize("train", [by_name, by_islice, by_a_generator])
def test_one_step_of_training_counts(name, train):
    sampler, loop, size = build(name)
    train(loop)
    assert point(sampler) == (0, size)


@pytest.mark.parametrize("name", EXACT)
def test_one_batch_that_is_fetched_and_dropped_in_one_call_is_a_peek_whatever_the_call_is(name):
    sampler, loop, _ = build(name)
    list(itertools.islice(loop, 1))
    functools.partial(next)(iter(loop))
    assert point(sampler) == (0, 0)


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


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("size", [8, 12])
@pytest.mark.parametrize("batches", [1, 2, 99])
def test_a_look_in_any_step_of_a_loop_reads_that_epoch_and_leaves_the_state_alone(name, size, batches):
    sampler = gs.RandomSampler(40, seed=1)
    loop = LOOPS[name](sampler, size)
    for number in range(2):
        seen = []
        for step in loop:
            seen += listed(step)
            looked = flat(itertools.islice(loop, batches))
            assert looked == epoch(number)[: len(looked)] and point(sampler) == (number, len(seen))
        assert (seen, point(sampler)) == (epoch(number), (number, 40))


def test_a_peek_that_would_restart_a_loop_with_torchs_persistent_workers_is_refused():
    _, loop, _ = build("torch, persistent")
    with pytest.raises(RuntimeError, match="would restart the loop.*gpusample.DataLoader"):
        for _ in loop:
            next(iter(loop))


def test_a_users_own_batch_sampler_and_names_change_nothing():
    class BatchSampler:
        def __iter__(self):
            indices = iter(sampler)
            while True:
                yield [next(indices) for _ in range(4)]

    def _set_sampler_epoch(dataloader, epoch):
        dataloader.set_epoch(epoch)

    sampler, trainer = gs.RandomSampler(40, seed=1, endless=True), object()
    assert next(iter(BatchSampler())) == epoch(0)[:4] and trainer
    _set_sampler_epoch(sampler, 1)
    assert next(iter(sampler)) == epoch(1)[0]


@pytest.mark.slow
def test_a_peek_needs_neither_source_nor_column_numbers():
    code = "import gpusample; s = gpusample.RandomSampler(9); next(iter(s)); print(s.state_dict()['position'])"
    assert python("-c", code, PYTHONNODEBUGRANGES=1).stdout == "0\n"


def test_two_peeks_and_then_a_loop_are_quiet():
    _, loop, _ = build("loader")
    assert next(iter(loop)) == next(iter(loop)) == list(loop)[0]  # noqa: RUF015
