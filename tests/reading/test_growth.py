"""Datasets that grow, and splits that stay."""

import collections
import functools
import hashlib
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

import gpusample as gs
import reference
from bench.quality import chi_square
from support import SAMPLERS, SIGMAS, interleave, take

pytestmark = pytest.mark.filterwarnings("error:.*gpusample")

FINITE = {name: make for name, make in SAMPLERS.items() if name not in ("mixture", "stages", "passes")} | {
    "grouped": lambda n, **common: gs.GroupedBatchSampler([i % 3 for i in range(n)], 4, **common),
    "packed": lambda n, **common: gs.PackingSampler(range(n), 16, **common),
    "whole": lambda n, **common: gs.PackingSampler(range(n), 16, whole=True, truncate=True, **common),
    "stable": lambda n, **common: gs.SubsetRandomSampler(stable(n)[0].indices, **common),
}


def stable(data, fractions=(0.8, 0.2)):
    return gs.random_split(data, fractions, seed=3, stable=True)


def listed(samples):
    return [np.asarray(sample).tolist() for sample in samples]


@pytest.mark.parametrize("kind", FINITE)
def test_a_state_from_between_epochs_loads_into_a_larger_sampler_and_no_other_does(kind):
    make = FINITE[kind]
    old, expected = make(30, seed=1, rank=1, num_replicas=3), make(90, seed=1)
    expected.set_epoch(1)
    take(old, 2)
    middle = old.state_dict()
    list(old)
    states = [old.state_dict()]
    old.set_epoch(1)
    for state in (*states, old.state_dict()):
        ranks = [make(90, seed=9, rank=rank, num_replicas=2, pad=False) for rank in range(2)]
        for sampler in ranks:
            sampler.load_state_dict(state)
        assert interleave(list(map(listed, ranks))) == listed(expected)
    with pytest.raises(ValueError, match="has grown.*Finish that epoch on the first"):
        make(90, seed=1).load_state_dict(middle)
    with pytest.raises(ValueError, match="size is .* here$|size is .* here;"):
        make(30, seed=1).load_state_dict(expected.state_dict())


@pytest.mark.parametrize(
    ("message", "old", "new"),
    [
        ("weights is.*set them before", gs.WeightedRandomSampler([1, 2]), gs.WeightedRandomSampler([2, 1])),
        ("kind is", gs.RandomSampler(5), gs.SequentialSampler(9)),
        ("window is", gs.ChunkSampler([5]), gs.ChunkSampler([5, 5], window=2)),
        ("new source", gs.RandomSampler(5, endless=True), gs.RandomSampler(9, endless=True)),
        ("new source", gs.RandomSampler(5, epoch_size=5), gs.RandomSampler(9, epoch_size=5)),
        ("new source", gs.MixtureSampler([5, 5]), gs.MixtureSampler([5, 9])),
        ("not just appended", gs.PackingSampler([4, 4], 4), gs.PackingSampler([1, 4, 4], 4)),
    ],
)
def test_other_changes_are_still_refused(message, old, new):
    take(old, 10)
    with pytest.raises(ValueError, match=message):
        new.load_state_dict(old.state_dict())


READERS = {
    "sampler": lambda part: gs.RandomSampler(part),
    "indices": lambda part: gs.SubsetRandomSampler(part.indices),
    "nested": lambda part: gs.RandomSampler(ConcatDataset([Subset(part, range(len(part)))])),
    "weighted": lambda part: gs.DataLoader(part, sampler=gs.WeightedRandomSampler([1] * len(part))),
    "packed": lambda part: gs.DataLoader(gs.PackedDataset(part, 4)),
}


@pytest.mark.parametrize("kind", READERS)
def test_a_grown_part_is_refused_unless_its_split_is_stable(kind):
    def resumed(**options):
        old, new = (READERS[kind](gs.random_split([[1]] * n, [0.8, 0.2], seed=1, **options)[0]) for n in (50, 70))
        list(old)
        new.load_state_dict(old.state_dict())
        return new.state_dict()["position"]

    assert resumed(stable=True) > 0
    with pytest.raises(ValueError, match="held-out.*stable=True"):
        resumed()


def test_a_split_of_the_new_items_may_be_joined_to_the_old_part():
    old, new = (gs.random_split(items, [0.8, 0.2], seed=1)[0] for items in (range(50), range(50, 70)))
    (joined := gs.RandomSampler(old + new)).load_state_dict(gs.RandomSampler(old).state_dict())
    assert sorted(joined) == list(range(56))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("kind", ["ours", "workers", "converted", "torch"])
def test_a_plain_shuffle_follows_its_dataset_from_the_next_epoch_on(kind, shuffle):
    data = list(range(6))
    theirs = (torch.utils.data.RandomSampler if shuffle else torch.utils.data.SequentialSampler)(data)
    loader = {
        "ours": lambda: gs.DataLoader(data, 2, shuffle),
        "workers": lambda: gs.DataLoader(data, 2, shuffle, num_workers=1, persistent_workers=True),
        "converted": lambda: gs.DataLoader(data, 2, sampler=theirs),
        "torch": lambda: torch.utils.data.DataLoader(data, 2, sampler=gs.RandomSampler(data, shuffle=shuffle)),
    }[kind]()
    data += [6, 7]
    assert len(loader) == 4
    seen = []
    for step, batch in enumerate(loader):
        seen += batch.tolist()
        if step == 0:
            data += [8, 9]
            assert len(loader) == 4
            loader.sampler.skip(0)
    assert sorted(seen) == list(range(8)) and len(loader) == 5
    assert sorted(torch.cat(list(loader)).tolist()) == data


def test_an_epoch_that_was_loaded_is_finished_on_its_old_size():
    old = gs.RandomSampler(data := list(range(6)), seed=1)
    seen, new = take(old, 2), gs.RandomSampler(data, seed=1)
    data.append(6)
    new.load_state_dict(old.state_dict())
    assert sorted(seen + list(new)) == list(range(6)) and sorted(new) == data


@pytest.mark.parametrize(("options", "size"), [({}, 2), ({"endless": True}, 4), ({"epoch_size": 3}, 4)])
def test_a_dataset_may_not_shrink_nor_grow_under_a_stream(options, size):
    sampler = gs.RandomSampler(data := [0, 1, 2], **options)
    data[:] = range(size)
    with pytest.raises(ValueError, match=f"had 3 items and now has {size}"):
        next(iter(sampler))


@pytest.mark.parametrize("fractions", [[0.9, 0.1], [1 / 3] * 3, [0.0005, 0, 0.5, 0.4995, 0], [1]], ids=str)
def test_a_stable_split_is_the_formats_and_only_gains_items(fractions):
    owners = reference.stable_split(3100, 3, fractions)
    for n in (0, 1, 1023, 1024, 2049, 3100):
        for number, part in enumerate(stable(n, fractions)):
            expected = [item for item in range(n) if owners[item] == number]
            assert list(part.indices) == np.asarray(part.indices).tolist() == expected
            assert part.__getitems__(range(len(part))[::-7]) == expected[::-7]
            assert [item for item in range(-1, n + 1, 97) if item in part.indices] == [
                x for x in expected if x % 97 == 96
            ]


def test_a_stable_split_keeps_its_known_answer():
    held_out = stable(10**12, [0.9, 0.1])[1]
    assert (len(held_out), hashlib.sha256(repr(held_out.indices[-2000:]).encode()).hexdigest()[:16]) == (
        10**11,
        "180e2b17bd52c14a",
    )


@pytest.mark.parametrize("n", [10**12 + 7, 2**62])
def test_any_item_of_a_huge_part_comes_at_once(n):
    parts = pickle.loads(pickle.dumps(stable(n, fractions := [0.7, 0.2, 0.1])))
    assert sum(map(len, parts)) == n
    for number, (part, fraction) in enumerate(zip(parts, fractions, strict=True)):
        assert len(part) == pytest.approx(n * fraction, abs=100)
        positions = gs.randperm(len(part), count=300, seed=1).tolist()
        items = part.__getitems__(positions)
        assert [part.indices.index(item) for item in items[:9]] == positions[:9] and part[positions[0]] == items[0]
        assert {reference.stable_split(range(item, item + 1), 3, fractions)[0] for item in items} == {number}


def test_membership_does_not_depend_on_the_neighbours_or_on_the_place_in_a_block():
    def independent(held):
        pairs = (held[:-lag][:: 2 * lag + 1] * 2 + held[lag:][:: 2 * lag + 1] for lag in (1, 32, 1024))
        fits = [chi_square(np.bincount(pair, minlength=4), np.array([16, 4, 4, 1])) for pair in pairs]
        by_place = held.reshape(-1, 1024).sum(0)
        return max(*fits, chi_square(by_place)) < SIGMAS

    held = np.zeros(1024 * 1000, int)
    held[np.asarray(stable(len(held))[1].indices)] = 1
    assert independent(held)
    assert not independent(np.tile(held[:1024], 1000)) and not independent(np.sort(held.reshape(-1, 8)).ravel())


@pytest.mark.parametrize("how", ["even", "joined", "sizes"])
def test_a_chunk_sampler_over_a_stable_part_decodes_each_chunk_once(how):
    class Rows:
        def __len__(self):
            return 10_000

        def __getitem__(self, index):
            return decode(index // 100)[index % 100]

    decode = functools.lru_cache(4)(lambda chunk: range(100 * chunk, 100 * chunk + 100))
    train = stable(ConcatDataset([Subset(Rows(), range(i, i + 100)) for i in range(0, 10_000, 100)]))[0]
    make = {
        "even": functools.partial(gs.ChunkSampler.even, train, 100),
        "joined": functools.partial(gs.ChunkSampler, train),
    }
    sampler = make.get(how, functools.partial(gs.ChunkSampler, train.chunk_sizes([100] * 100)))(window=4)
    seen = collections.Counter(torch.cat(list(gs.DataLoader(train, 50, sampler=sampler))).tolist())
    assert sorted(seen.elements()) == list(train.indices) and decode.cache_info().misses == 100


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("fractions that sum to 1, and not counts", lambda: stable(10, [8, 2])),
        ("no seed", lambda: gs.random_split(10, [0.5, 0.5], stable=True)),
        ("sum to the whole", lambda: stable(10)[0].chunk_sizes([4])),
    ],
)
def test_a_split_that_could_not_stay_is_refused(message, call):
    with pytest.raises(ValueError, match=message):
        call()
