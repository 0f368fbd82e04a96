"""Lanes that stay with one rank and one worker."""

import functools

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from support import take

pytestmark = pytest.mark.filterwarnings("error:.*gpusample")

SIZES = np.random.default_rng(0).integers(50, 150, 400)
LAYOUT = {"lanes": 4, "workers": 4, "global_batch_size": 128}


@pytest.mark.parametrize("cut", [{}, {"endless": True}, {"epoch_size": 50}], ids=str)
@pytest.mark.parametrize(("lanes", "workers", "step"), [(1, 2, 5), (2, 3, 4), (3, 9, 30)])
def test_chunks_for_workers_are_the_formats(device, cut, lanes, workers, step):
    sizes, layout = [9, 0, 30, 1, 16, 5, 22], {"lanes": lanes, "workers": workers, "global_batch_size": step}
    sampler = gs.ChunkSampler(sizes, window=2, seed=3, device=device, **layout, **cut)
    epochs = [reference.chunks_for_workers(3, sizes, 2, lanes, workers, step, e, bool(cut)) for e in range(3)]
    assert all(sorted(epoch) == list(range(83)) for epoch in epochs)
    found = take(sampler, 249) if "endless" in cut else [index for _ in range(5) for index in sampler][:249]
    assert found == [index for epoch in epochs for index in epoch]


def test_one_worker_changes_no_order_and_no_state():
    plain, given = (gs.ChunkSampler(SIZES, lanes=4, seed=1, **more) for more in ({}, {"global_batch_size": 64}))
    assert (plain.state_dict(), list(plain)) == (given.state_dict(), list(given))


@pytest.mark.parametrize(("lanes", "workers", "step"), [(3, 1, 3), (2, 2, 6)])
def test_a_mixture_in_lanes_is_the_formats(device, lanes, workers, step):
    layout, chunks = {"lanes": lanes, "workers": workers, "global_batch_size": step}, [40, 7, 90, 63]
    sources, stages = [gs.ChunkSampler(chunks, window=2), 500], {10: [1, 3]}
    sampler = gs.MixtureSampler(sources, [2, 1], stages=stages, seed=4, endless=True, device=device, **layout)
    nested = {0: lambda seed: reference.chunks(seed, chunks, 2, lanes * workers)}
    index = reference.mixture_in_lanes(4, [200, 500], [2, 1], stages.items(), lanes, workers, step, nested)
    for start in (0, 3050, 4080, 12_270):
        assert sampler.indices(start, 40).tolist() == [index(t) for t in range(start, start + 40)]


def test_its_shares_are_exact_nothing_repeats_and_each_step_is_mixed():
    sampler = gs.MixtureSampler([10**6, 10**6], [3, 1], seed=1, endless=True, **LAYOUT)
    seen = np.array(take(sampler, 20_000))
    assert sampler.reweight([0, 1]) == 2**15
    seen = np.append(seen, sampler.indices(20_000, 20_000))
    assert len(set(seen)) == 40_000 and (seen[2**15 :] >= 10**6).all()
    for at in (5, 2**14, 20_000, 2**15, 40_000):
        assert sampler.counts(at) == np.bincount(seen[:at] // 10**6, minlength=2).tolist()
    assert sampler.counts(2**15) == [3 * 2**13, 2**13]
    assert 0.6 < (seen[: 2**15].reshape(-1, 4) // 10**6).var(1).mean() / (3 / 16) < 0.9  # 0.75 if lanes are unrelated


def test_a_stage_comes_within_a_stretch_for_any_batch_size_and_moves_nothing_earlier():
    sampler = gs.MixtureSampler([10**6] * 2, [1, 0], seed=1, endless=True, lanes=2, workers=3, global_batch_size=250)
    take(sampler, 7000)
    start = sampler.reweight([0, 1])
    later = (sampler.indices(0, 20_000) >= 10**6).numpy()
    assert 7000 <= start < 7000 + 6 * 1024 and later.argmax() == start and later[start + 750 :].all()
    for at in (1, 6100, start, start + 1, start + 400, 19_999):
        assert sampler.counts(at) == np.bincount(later[:at], minlength=2).tolist()


def test_a_mixture_in_lanes_is_refused_where_its_default_epoch_would_not_be_every_item_once():
    with pytest.raises(ValueError, match="cannot be every item once.*ChunkSampler.*num_samples=9000"):
        gs.MixtureSampler([9000], lanes=4)


def decodes(make, sizes, room, steps, start=0):
    """For each chunk that is read, with 4 ranks of 4 workers that each have a cache. An epoch counts anew."""
    total, everything = 0, []
    for rank in range(4):
        (sampler := make(rank=rank, num_replicas=4)).seek(start)
        batches = take(gs.BatchSampler(sampler, 32), steps)
        everything += [index for batch in batches for index in batch]
        for worker in range(4):
            read = functools.lru_cache(room)(lambda chunk: None)
            list(map(read, np.searchsorted(sizes.cumsum(), np.concatenate(batches[worker::4]), "right").tolist()))
            total += read.cache_info().misses
    return total / (len(everything) / sizes.mean())


@pytest.mark.parametrize(("cut", "steps", "start"), [({}, 999, 0), ({}, 999, 128 * 37), ({"endless": True}, 1000, 0)])
def test_each_worker_decodes_its_own_chunks(cut, steps, start):
    def make(**more):
        return functools.partial(gs.ChunkSampler, SIZES, window=4, seed=1, **cut, **more)

    assert decodes(make(**LAYOUT), SIZES, 4, steps, start) < 1.15 < 3.5 < decodes(make(lanes=4), SIZES, 4, steps, start)


@pytest.mark.parametrize("start", [0, 128 * 137])
def test_so_it_does_in_a_mixture(start):
    sizes = np.tile(SIZES * 10, 2)

    def make(**ranks):
        sources = [gs.ChunkSampler(half, window=2) for half in np.split(sizes, 2)]
        return gs.MixtureSampler(sources, [3, 1], seed=1, endless=True, **LAYOUT, **ranks)

    assert decodes(make, sizes, 12, 6000, start) < 1.2


@pytest.mark.parametrize(
    ("message", "options", "size", "workers"),
    [
        ("num_workers=3 does not divide", {}, 8, 3),
        ("the ranks' batches hold 4", {}, 4, 2),
        ("lanes=2, which its 4 ranks", {"rank": 0, "num_replicas": 4}, 2, 0),
        ("middle of such a batch", {"epoch_size": 50}, 8, 2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*worker processes")
def test_a_loader_whose_numbers_lose_the_gain_warns(message, options, size, workers):
    def first_batch(size, workers, **options):
        sampler = gs.ChunkSampler([9] * 9, lanes=2, workers=2, global_batch_size=8, seed=1, **options)
        sampler.set_epoch(1)
        return take(gs.DataLoader(range(81), size, sampler=sampler, num_workers=workers), 1)

    first_batch(8, 2)
    with pytest.warns(UserWarning, match=message):
        first_batch(size, workers, **options)


def test_chunks_of_a_random_split_warn_and_of_a_range_do_not():
    whole = torch.utils.data.Subset(range(99), range(90))
    assert len(list(gs.ChunkSampler.even(whole, 9, seed=1))) == 90
    part = gs.random_split(whole, [81, 9], seed=1)[0]
    for loop in (gs.ChunkSampler.even(part, 9, seed=1), gs.DataLoader(part, sampler=gs.ChunkSampler([9] * 9, seed=1))):
        with pytest.warns(UserWarning, match="a part of a split.*stable=True"):
            take(loop, 1)


@pytest.mark.parametrize("kind", [gs.ChunkSampler, gs.MixtureSampler])
@pytest.mark.parametrize(
    ("message", "layout"),
    [
        ("needs global_batch_size", {"workers": 2}),
        ("multiple of lanes=4", {"lanes": 4, "global_batch_size": 6}),
        (r"lanes \* workers must be at most", {"lanes": 2**24, "workers": 2}),
    ],
)
def test_bad_layouts_are_refused(kind, message, layout):
    with pytest.raises(ValueError, match=message):
        kind([9, 9], **layout)
