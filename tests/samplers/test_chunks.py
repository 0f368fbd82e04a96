import functools
import pickle
import warnings

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from bench.quality import chi_square
from support import SIGMAS, interleave, take

UNEVEN = np.random.default_rng(0).integers(0, 60, 400)


def chunks_of(indices, sizes):
    return np.searchsorted(np.cumsum(sizes), np.asarray(indices), side="right")


def decodes(chunks, room):
    """With a cache of that many chunks."""
    read = functools.lru_cache(room)(lambda chunk: None)
    for chunk in chunks.tolist():
        read(chunk)
    return read.cache_info().misses


@pytest.mark.parametrize("sizes", [[1], [0, 0, 5, 0], [1] * 70, [300, 1, 1, 0, 2], UNEVEN[:25].tolist()])
@pytest.mark.parametrize(("window", "lanes"), [(1, 1), (3, 4), (8, 7), (2**40, 1), (2, 1000)])
def test_every_epoch_is_the_formats_permutation(device, sizes, window, lanes):
    n, index = sum(sizes), reference.chunks(5, sizes, window, lanes)
    epochs = gs.ChunkSampler(sizes, window=window, lanes=lanes, seed=5, endless=True).indices(0, 2 * n, device=device)
    assert epochs.tolist() == reference.read(index, n, 0, 0, 1, 2 * n)
    assert [sorted(epoch) for epoch in epochs.view(2, n).tolist()] == [list(range(n))] * 2


@pytest.mark.parametrize(("lanes", "world"), [(1, 1), (1, 3), (8, 1), (8, 8), (6, 4), (7, 5)])
def test_long_runs_are_the_formats_too(device, lanes, world):
    sizes, rank = (UNEVEN[:40] * 9).tolist(), world // 2
    sampler = gs.ChunkSampler(sizes, window=3, lanes=lanes, seed=5, rank=rank, num_replicas=world, pad=False)
    found, index = sampler.indices(epoch=2, device=device).tolist(), reference.chunks(5, sizes, 3, lanes)
    assert found == [index(2, position) for position in range(rank, sum(sizes), world)]


def test_each_way_to_give_the_sizes_is_the_same_sampler():
    parts = [range(4), range(4), range(0), range(2)]
    samplers = [gs.ChunkSampler.even(10, 4, seed=1), gs.ChunkSampler.even(range(10), 4, seed=1)]
    for sizes in (parts, torch.utils.data.ConcatDataset(parts), np.array([4, 4, 2], np.uint8), torch.tensor([4, 4, 2])):
        samplers.append(gs.ChunkSampler(sizes, seed=1))
    assert len({(str(sampler.state_dict()), tuple(sampler)) for sampler in samplers}) == 1


def test_no_items_are_an_empty_epoch():
    assert list(gs.ChunkSampler([0, 0], seed=0)) == list(gs.ChunkSampler.even([], 5, seed=0)) == []


@pytest.mark.parametrize(("world", "room"), [(8, 4), (4, 16), (2, 32), (1, 64)])
def test_ranks_that_divide_the_lanes_decode_each_chunk_once_but_at_the_lanes_ends(world, room):
    parts = [
        gs.ChunkSampler(UNEVEN, window=4, lanes=8, seed=0, rank=rank, num_replicas=world, pad=False).indices()
        for rank in range(world)
    ]
    assert sum(decodes(chunks_of(part, UNEVEN), room) for part in parts) < np.count_nonzero(UNEVEN) + 8


def test_a_resume_on_another_world_size_goes_on_and_keeps_lanes_apart():
    def ranks(world):
        return [gs.ChunkSampler(UNEVEN, lanes=6, seed=0, rank=r, num_replicas=world, pad=False) for r in range(world)]

    before, after = ranks(2), ranks(3)
    seen = interleave([take(sampler, 1001) for sampler in before])
    for sampler in after:
        sampler.load_state_dict(before[0].state_dict())
    parts = [list(sampler) for sampler in after]
    assert seen + interleave(parts) == list(ranks(1)[0])
    assert sum(len(set(chunks_of(part, UNEVEN))) for part in parts) < len(set(chunks_of(interleave(parts), UNEVEN))) + 6


def test_ranks_that_do_not_divide_the_lanes_warn_once():
    sampler = gs.ChunkSampler(UNEVEN, lanes=4, seed=0, rank=0, num_replicas=8, epoch_size=100)
    with pytest.warns(UserWarning, match="lanes=4, which its 8 ranks do not divide") as caught:
        list(sampler), list(sampler)
    assert len(caught) == 1
    with pytest.warns(UserWarning, match="epoch_size=1001, which its 4 ranks do not divide"):
        list(gs.ChunkSampler(UNEVEN, lanes=8, seed=0, rank=0, num_replicas=4, epoch_size=1001))
    with warnings.catch_warnings(action="error"):
        list(gs.ChunkSampler(UNEVEN, lanes=8, seed=0, rank=0, num_replicas=4))


@pytest.mark.parametrize("count", [41, 42, 47])
def test_the_end_of_an_epoch_is_as_well_mixed_as_its_middle(count):
    """A last window of the one or two chunks left over would make half or all of its neighbours share a chunk."""
    chunks = gs.ChunkSampler.even(count * 500, 500, seed=0).indices().numpy() // 500
    alike = [(part[1:] == part[:-1]).mean() for part in np.split(chunks, count)]
    assert min(alike) > 1 / 8 - 0.07 and max(alike) < 1 / 6 + 0.07


def test_over_epochs_every_item_is_as_likely_at_each_place():
    epochs = gs.ChunkSampler([3] * 4, window=2, lanes=2, seed=0, endless=True).indices(0, 12 * 3000).view(-1, 12)
    assert max(chi_square(np.bincount(epochs[:, place], minlength=12)) for place in range(12)) < SIGMAS


def test_a_trillion_items_resume_anywhere_and_a_pickle_carries_no_table():
    sampler = gs.ChunkSampler.even(10**12, 10**9, lanes=3, seed=0)
    size = len(pickle.dumps(sampler))
    sampler.seek(10**12 - 2)
    index = reference.chunks(0, [10**9] * 1000, 8, 3)
    assert take(sampler, 3) == [index(0, 10**12 - 2), index(0, 10**12 - 1)]
    assert len(pickle.dumps(sampler)) < size + 2000


@pytest.mark.parametrize(("name", "options"), [("window", {"window": 3}), ("lanes", {"lanes": 2}), ("sizes", {})])
def test_a_state_of_other_chunks_is_refused(name, options):
    state = gs.ChunkSampler([5, 6] if options else [6, 5], seed=0).state_dict()
    with pytest.raises(ValueError, match=f"{name} is .* in the state"):
        gs.ChunkSampler([5, 6], seed=0, **options).load_state_dict(state)


def test_a_dataset_that_has_grown_is_refused():
    sampler = gs.ChunkSampler.even(items := [0] * 9, 4, seed=0)
    items.append(0)
    with pytest.raises(ValueError, match="had 9 items and now has 10"):
        list(sampler)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"sizes\[1\] must be at least 0", lambda: gs.ChunkSampler([5, -1])),
        (r"sizes\[0\] must be an integer", lambda: gs.ChunkSampler(np.array([5.0]))),
        (r"sizes\[0\] must be an integer or a dataset", lambda: gs.ChunkSampler(["a.parquet"])),
        ("sizes must be a list", lambda: gs.ChunkSampler(5)),
        (r"len\(sizes\) must be at least 1", lambda: gs.ChunkSampler([])),
        (r"len\(sizes\) must be at most 2\^24", lambda: gs.ChunkSampler(range(2**24 + 1))),
        (r"sum of sizes must be at most 2\^62", lambda: gs.ChunkSampler(np.array([2**62] * 4))),
        ("window must be at least 1", lambda: gs.ChunkSampler([5], window=0)),
        ("lanes must be at least 1", lambda: gs.ChunkSampler([5], lanes=0)),
        (r"lanes must be at most 2\^24", lambda: gs.ChunkSampler([5], lanes=2**24 + 1)),
        ("chunk_size must be at least 1", lambda: gs.ChunkSampler.even(5, 0)),
        (r"chunk_size must be at least 65, for at most 2\^24", lambda: gs.ChunkSampler.even(2**30 + 1, 64)),
    ],
)
def test_bad_chunks_are_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
