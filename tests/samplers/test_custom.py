import hashlib
import itertools
import random
import struct

import numpy as np
import pytest
import torch
from torch.utils import data

import gpusample as gs
import reference
from stacks import point
from support import interleave, take


class Foreign:
    """Draws from all three global generators, and fills one list again and again."""

    epoch = None

    def __init__(self):
        self.listed = []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 7

    def __iter__(self):
        self.listed.append(self.epoch)
        batch = []
        for size in range(7):
            batch[:] = [self.epoch, random.randrange(99), np.random.randint(99), torch.randint(99, ())][: 2 + size % 3]
            yield batch


def global_draws():
    return torch.rand(1).item(), np.random.randn(), np.random.randn(), random.gauss(), random.gauss()


def seed_globals(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
    np.random.randn(), random.gauss()  # each now holds a spare normal


def test_a_source_is_listed_once_an_epoch_and_leaves_the_global_generators_alone():
    seed_globals(0)
    expected = global_draws()
    seed_globals(0)
    sampler = gs.CustomSampler(source := Foreign(), seed=1)
    for epoch in range(3):
        next(iter(sampler))
        assert {(batch[0], sampler.state_dict()["epoch"]) for batch in sampler} == {(epoch, epoch)}
    assert (source.listed, global_draws()) == ([0, 1, 2], expected)


def test_the_generators_are_seeded_as_the_format_says():
    sampler = gs.CustomSampler(lambda seed, epoch: [seed, epoch, random.getrandbits(60), np.random.randint(99)], seed=5)
    key = reference.key("custom", 5, 3)
    expected = [5, 3, random.Random(key).getrandbits(60), np.random.RandomState(key >> 32).randint(99)]
    assert sampler.indices(epoch=3).tolist() == expected


def test_a_state_holds_the_formats_hash():
    for source, words in [([5, 3], [5, 3]), ([[5], [3, 8]], [5, 3, 8, 1, 3])]:
        digest = hashlib.blake2b(struct.pack(f"<{len(words)}q", *words), digest_size=8).hexdigest()
        assert gs.CustomSampler(source).state_dict()["order"] == f"custom size=2 items={digest}"


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_take_whole_batches_and_resume_on_another_world_size(workers):
    def loaders(world, seed):
        for rank in range(world):
            seed_globals(rank)
            batches = gs.CustomSampler(Foreign(), seed=seed, rank=rank, num_replicas=world)
            yield gs.DataLoader(range(99), batch_sampler=batches, collate_fn=list, num_workers=workers)

    whole, before, after = list(gs.CustomSampler(Foreign(), seed=1)), list(loaders(2, 1)), list(loaders(3, 9))
    assert [len(batch) for batch in whole] == [2, 3, 4, 2, 3, 4, 2]
    seen = interleave([take(loader, 1) for loader in before])
    for loader in after:
        loader.load_state_dict(before[1].state_dict())
    assert (point(after[0]), len(after[0])) == ((0, 2), 3)
    assert seen + interleave(map(list, after)) == whole + whole[:1]
    assert after[1].sampler.indices(0, 2, epoch=0).tolist() == whole[1] + whole[4]


@pytest.mark.parametrize("shape", [(6,), (3, 2), (6, 1)])
def test_the_same_items_are_the_same_order_whatever_holds_them(shape):
    array = np.arange(6)[::-1].reshape(shape).copy()
    forms = [array.tolist(), array, array.astype("u1"), torch.tensor(array), list(array), list(torch.tensor(array))]
    samplers = [gs.CustomSampler(form) for form in forms] + [gs.CustomSampler(lambda *_: iter(array), seed=0)]
    assert len({str(sampler.state_dict()) for sampler in samplers}) == 1
    assert {str(list(sampler)) for sampler in samplers} == {str(array.tolist())}


def test_other_keys_reach_the_dataset_unchanged():
    class Echo:
        def __getitem__(self, key):
            return key

    keys = [(np.int64(3), 224, 0.5), "cat", [(1, 2), (3, 4)]]
    sampler = gs.CustomSampler(keys)
    assert list(gs.DataLoader(Echo(), None, sampler=sampler, collate_fn=lambda key: key)) == keys
    with pytest.raises(ValueError, match="does not reproduce"):
        gs.CustomSampler(keys[::-1]).load_state_dict(sampler.state_dict())


def test_set_epoch_on_the_source_itself_is_followed():
    (source := Foreign()).set_epoch(2)
    sampler, other = gs.CustomSampler(source, seed=0), gs.CustomSampler(source, seed=0)
    assert {batch[0] for batch in sampler} == {2}
    for epoch in (7, 7, 3):
        source.set_epoch(epoch)
        other.indices(epoch=9)
        assert {batch[0] for batch in sampler} == {epoch}


def test_a_batch_sampler_written_for_torchs_base_is_a_source():
    class Mine(gs.BatchSampler):
        def __init__(self):
            pass

        def __len__(self):
            return 1

        def __iter__(self):
            yield [4, 2]

    assert list(gs.CustomSampler(Mine(), seed=0)) == [[4, 2]]


def test_set_epoch_reaches_a_sampler_inside_torchs_batch_sampler():
    inner = data.DistributedSampler(range(9), 1, 0)
    sampler = gs.CustomSampler(data.BatchSampler(inner, 4, False), seed=0)
    list(sampler)
    assert list(itertools.chain(*sampler)) == list(inner)
    assert inner.epoch == 1


@pytest.mark.parametrize("steps", [0, 4, 20])
def test_a_source_that_cannot_be_reproduced_is_refused_and_nothing_changes(steps):
    def make():
        return gs.CustomSampler(data.RandomSampler(range(20), generator=torch.Generator().manual_seed(0)), seed=1)

    sampler, resumed = make(), make()
    for _ in range(5):
        list(sampler)
    sampler.set_epoch(5)
    take(sampler, steps)
    first = resumed.indices().tolist()
    with pytest.raises(ValueError, match=r"does not reproduce epoch 5.*set_epoch\(6\)"):
        resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == first


def test_a_load_succeeds_once_what_the_source_depends_on_is_restored():
    losses = [3, 1, 2, 0]
    sampler = gs.CustomSampler(lambda seed, epoch: np.argsort(losses), seed=0)
    take(sampler, 1)
    losses.reverse()
    resumed = gs.CustomSampler(sampler.source, seed=0)
    losses.reverse()
    resumed.load_state_dict(sampler.state_dict())
    assert list(resumed) == [1, 2, 0]


def test_a_running_epoch_is_not_listed_again_however_many_others_are_read():
    generator = np.random.default_rng(0)
    sampler, seen = gs.CustomSampler(lambda *_: generator.permutation(20_000), seed=0), []
    for index in sampler:
        seen.append(index)
        if len(seen) == 5:
            assert len({sampler.indices(0, 1, epoch=epoch).item() for epoch in range(1, 6)}) == 5
    assert sorted(seen) == list(range(20_000))


class Sharded:
    rank, world_size = 0, 2

    def __iter__(self):
        return iter([0])


BAD = [
    ("DistributedSampler has num_replicas=2", data.DistributedSampler(range(9), 2, 0)),
    ("shards itself", data.BatchSampler(gs.RandomSampler(9, seed=0, rank=0, num_replicas=2), 2, False)),
    ("Give that sampler num_replicas=1", lambda *_: list(gs.SequentialSampler(4, rank=0, num_replicas=2))),
    ("world_size=2", Sharded()),
    ("shards itself", lambda *_: Sharded()),
    ("had 3 items.* gave 2 for epoch 1", lambda seed, epoch: range(3 - epoch)),
    ("had 3 items.* gave at least 4 for epoch 1", lambda seed, epoch: range(3 + epoch)),
    ("seems endless", lambda *_: itertools.repeat([0] * 1000)),
    ("iterator", iter([1, 2])),
    ("source must be", 5),
    ("source must be", "abc"),
    ("must return", lambda *_: None),
    ("index -1", [[0, 1], [-1]]),
    ("outside any dataset", [2**70]),
    ("gave 0.0", np.arange(3.0)),
    ("gave True", torch.ones(3, dtype=torch.bool)),
    (r"len\(source\)", range(10**12)),
]


@pytest.mark.parametrize(("message", "source"), BAD, ids=[f"{i}-{row[0]}" for i, row in enumerate(BAD)])
def test_a_bad_source_is_named(message, source):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        sampler = gs.CustomSampler(source, seed=0)
        list(sampler), list(sampler)


@pytest.mark.parametrize(
    "load",
    [lambda s: gs.DataLoader(range(5), sampler=s), lambda s: gs.TensorLoader(torch.ones(5), batch_size=1, sampler=s)],
)
def test_an_index_outside_the_dataset_is_refused_before_its_epochs_first_batch(load):
    loader = load(gs.CustomSampler(lambda seed, epoch: [0, 1, 4 + epoch], seed=0))
    assert len(list(loader)) == 3
    with pytest.raises(IndexError, match="5, which is outside the dataset of 5 items"):
        next(iter(loader))


@pytest.mark.parametrize(("last", "message"), [(5, "outside the dataset"), (-1, "index -1"), (True, "gave True")])
@pytest.mark.parametrize("kind", [list, tuple])
def test_a_batch_gets_the_same_checks_as_a_list_and_as_a_tuple(kind, last, message):
    with pytest.raises((IndexError, TypeError), match=message):
        next(iter(gs.DataLoader(range(5), batch_sampler=gs.CustomSampler([kind((0, 1)), kind((2, last))]))))


@pytest.mark.filterwarnings("error")
def test_a_tuple_is_a_key_unless_it_is_given_as_a_batch():
    class Scaled:
        __len__, __getitem__ = lambda _: 2, lambda _, key: key[0] * key[1]

    assert next(iter(gs.DataLoader(Scaled(), 2, sampler=gs.CustomSampler([(1, 224), (1, -1)])))).tolist() == [224, -1]


@pytest.mark.parametrize("loader", [gs.DataLoader, data.DataLoader])
@pytest.mark.parametrize("options", [{}, {"epoch_size": 3}])
def test_batches_that_are_batched_again_get_a_warning(loader, options):
    with pytest.warns(UserWarning, match="batched again"):
        list(loader(torch.arange(4), 2, sampler=gs.CustomSampler([[0, 1], [2, 3]], **options)))


def test_indices_given_as_a_batch_sampler_are_refused():
    with pytest.raises(TypeError, match="pass it as sampler="):
        list(gs.DataLoader(range(5), batch_sampler=gs.CustomSampler([1, 2])))


def test_only_a_list_needs_no_seed_on_several_ranks():
    assert list(gs.CustomSampler([4, 2, 7], rank=1, num_replicas=2)) == [2, 4]
    with pytest.raises(ValueError, match="pass seed="):
        gs.CustomSampler(Foreign(), rank=1, num_replicas=2)
