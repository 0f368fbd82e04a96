"""The suite that every sampler passes, and what is particular to the uniform ones."""

import copy
import gc
import pickle
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gpusample as gs
from bench.quality import chi_square
from gpusample.compute import engines
from stacks import bound_of
from support import SAMPLERS, SIGMAS, WEIGHTS, interleave, take


@pytest.fixture(params=[*SAMPLERS, "shuffle in NumPy", "passes in NumPy", "subset in NumPy"])
def make(request, monkeypatch):
    kind, _, in_numpy = request.param.partition(" ")
    if in_numpy:  # as in a new process
        monkeypatch.setattr("gpusample.compute.engines._compiled", lambda: engines._PLAIN)
        monkeypatch.setattr("gpusample_kernels.plain.indices_left", 10**12)
    return lambda seed=1, **common: SAMPLERS[kind](seed=seed, **common)


def epochs(sampler, count):
    return [index for _ in range(count) for index in sampler]


def test_it_is_a_distributed_sampler_of_python_ints(make):
    sampler = make(rank=1, num_replicas=4)
    assert isinstance(sampler, torch.utils.data.DistributedSampler) and isinstance(sampler, gs.Sampler)
    assert (sampler.rank, sampler.num_replicas, sampler.num_samples, sampler.total_size) == (1, 4, 8, 32)
    assert (sampler.epoch, sampler.seed, sampler.drop_last, len(sampler)) == (0, 1, False, 8)
    assert {type(index) for index in sampler} == {int}


def test_every_backend_gives_the_same_samples(make, triton_device, monkeypatch):
    def read():
        sampler = make(rank=1, num_replicas=4, epoch_size=45, block_size=7)
        return epochs(sampler, 1), sampler.indices(device=triton_device).tolist()

    through_triton = read()
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "cpu")
    triton_device = "cpu"
    assert through_triton == read()


@pytest.mark.parametrize("world", [1, 2, 4, 7, 30, 64])
def test_ranks_pad_cut_or_leave_the_end(make, world):
    whole = list(make())

    def together(**rule):
        samplers = [make(rank=rank, num_replicas=world, **rule) for rank in range(world)]
        padded, parts = sum(sampler.num_padded for sampler in samplers), [list(sampler) for sampler in samplers]
        assert [len(part) for part in parts] == [len(sampler) for sampler in samplers]
        assert samplers[0].total_size == sum(map(len, parts))
        return interleave(parts), padded

    assert together() == ((whole * 3)[: 30 + -30 % world], -30 % world)
    assert together(pad=False) == (whole, 0)
    assert together(drop_last=True) == together(drop_last=True, pad=False) == (whole[: 30 - 30 % world], 0)


def test_endless_and_epoch_size_cut_the_same_sequence(make):
    expected, endless = epochs(make(), 5), make(endless=True)
    assert take(endless, 150) == expected == endless.indices(0, 150).tolist()
    assert epochs(make(epoch_size=7), 20) == expected[:140]
    assert epochs(make(epoch_size=70), 2) == expected[:140]
    assert interleave([take(make(endless=True, rank=r, num_replicas=4), 37) for r in range(4)]) == expected[:148]
    assert endless
    with pytest.raises(TypeError, match="endless"):
        len(endless)


def test_indices_are_the_whole_epoch_and_move_nothing(make):
    sampler, expected = make(rank=3, num_replicas=4), make(rank=3, num_replicas=4)
    sampler.set_epoch(2)
    expected.set_epoch(2)
    sampler.seek(8)
    state, whole = sampler.state_dict(), list(expected)
    assert (sampler.indices().tolist(), sampler.indices(6, 2).tolist()) == (whole, whole[6:])
    assert (sampler.state_dict(), len(sampler), list(sampler)) == (state, 8, whole[2:])
    assert make(rank=3, num_replicas=4).indices(1, 5, epoch=2).tolist() == whole[1:6]


@pytest.mark.parametrize("stop", [0, 1, 14, 15])
def test_a_run_resumes_on_other_numbers_of_ranks(make, stop):
    whole, seen, state = list(make()), [], None
    for world, steps in [(2, stop), (3, 2), (1, 30)]:
        samplers = [make(seed=9 if state else 1, rank=rank, num_replicas=world) for rank in range(world)]
        for sampler in samplers:
            sampler.load_state_dict(state or sampler.state_dict())
            sampler.set_epoch(0)
        seen += interleave([take(sampler, steps) for sampler in samplers])
        state = samplers[0].state_dict()
        assert all(sampler.state_dict() == state for sampler in samplers)
        if state["position"] == 30:
            break
    assert seen == whole + whole[: 1 if stop == 14 else 0]


def test_it_pickles_and_copies_in_mid_epoch(make):
    sampler, whole = make(), list(make())
    take(sampler, 4)
    for twin in (pickle.loads(pickle.dumps(sampler)), copy.deepcopy(sampler), copy.copy(sampler)):
        assert twin.state_dict() == sampler.state_dict()
        twin.load_state_dict(twin.state_dict())
        assert list(twin) == whole[4:]
    assert sampler.state_dict()["position"] == 4


@pytest.mark.parametrize("output", ["list", "numpy", "tensor"])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_are_fresh_and_follow_the_sampler(make, output, drop_last):
    batches = gs.BatchSampler(make(block_size=8), 4, drop_last, output=output)
    found = list(batches)
    assert {type(batch) for batch in found} == {{"list": list, "numpy": np.ndarray, "tensor": torch.Tensor}[output]}
    assert [list(batch) for batch in found] == list(torch.utils.data.BatchSampler(make(), 4, drop_last))
    assert len(batches) == len(found)
    assert batches.state_dict()["position"] == 30
    assert output != "numpy" or found[0].base is None
    assert output != "tensor" or found[0].untyped_storage().nbytes() == 4 * 8
    take(batches, 2)
    assert (batches.state_dict()["epoch"], batches.state_dict()["position"]) == (1, 8)


def test_5000_samples_cross_blocks_unchanged(make):
    whole = make(n=5000).indices().tolist()
    assert list(make(n=5000)) == list(make(n=5000, block_size=999)) == whole
    assert interleave([list(make(n=5000, rank=rank, num_replicas=3, pad=False)) for rank in range(3)]) == whole
    expected = [whole[first : first + 7] for first in range(0, 5000, 7)]
    for output in ("list", "numpy", "tensor"):
        batches = list(gs.BatchSampler(make(n=5000), 7, output=output))
        assert [list(map(int, batch)) for batch in batches] == expected
    loader = gs.TensorLoader(torch.arange(bound_of(make(n=5000))), batch_size=7, sampler=make(n=5000))
    assert [batch.tolist() for (batch,) in loader] == expected
    sampler = make(n=5000)
    for stop in (1023, 1024, 1025, 4999):
        sampler.seek(0)
        take(sampler, stop)
        sampler.load_state_dict(sampler.state_dict())
        assert take(sampler, 1) == [whole[stop]]
        sampler.set_epoch(0)


def test_5000_samples_come_through_the_feed_unchanged(triton_device, monkeypatch):
    batches = list(gs.BatchSampler(SAMPLERS["alias"](5000, seed=1, block_size=1400), 7, output="numpy"))
    monkeypatch.setenv("GPUSAMPLE_BACKEND", "cpu")
    assert np.concatenate(batches).tolist() == list(SAMPLERS["alias"](5000, seed=1))


def test_an_abandoned_iterator_is_freed_without_the_collector(make):
    gc.disable()
    try:
        sampler = make()
        iterator = iter(sampler)
        next(iterator)
        alive = [weakref.ref(iterator), weakref.ref(sampler)]
        del iterator, sampler
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


def test_threads_may_use_separate_samplers(make):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda seed: take(make(seed, endless=True, block_size=64), 3000), range(8)))
    assert found == [take(make(seed, endless=True), 3000) for seed in range(8)]


def test_a_keyword_that_no_sampler_takes_is_refused():
    with pytest.raises(TypeError, match="unexpected keyword argument 'dataset'"):
        gs.WeightedRandomSampler([1], dataset=[0])


def test_the_base_class_is_not_for_an_order_of_your_own():
    with pytest.raises(TypeError, match="derive from torch.utils.data.Sampler"):
        type("Mine", (gs.Sampler,), {})
    with pytest.raises(TypeError, match="CustomSampler"):
        gs.Sampler(range(5))


def test_epoch_zero_is_the_matching_function():
    assert list(gs.RandomSampler(37, seed=5)) == gs.randperm(37, seed=5).tolist()
    for replacement in (False, True):
        sampler = gs.WeightedRandomSampler(WEIGHTS, 30, replacement, seed=5)
        assert list(sampler) == gs.multinomial(WEIGHTS, 30, replacement, seed=5).tolist()


def test_epoch_e_is_that_permutation():
    sampler = gs.DistributedSampler(range(37))
    for epoch in (0, 1, 2**62):
        sampler.set_epoch(epoch)
        assert list(sampler) == list(gs.Permutation(37, 0, epoch=epoch))


@pytest.mark.parametrize("drop_last", [False, True])
def test_unshuffled_it_is_torchs_distributed_sampler(drop_last):
    for n in (0, 1, 2, 5, 12, 13):
        for world in (1, 2, 3, 8):
            for rank in range(world):
                ours = gs.DistributedSampler(range(n), world, rank, False, drop_last=drop_last)
                theirs = torch.utils.data.DistributedSampler(range(n), world, rank, False, drop_last=drop_last)
                assert (list(ours), len(ours), ours.total_size) == (list(theirs), len(theirs), theirs.total_size)


def test_more_samples_than_items_are_successive_shuffles():
    sampler = gs.RandomSampler(10, num_samples=25, seed=0)
    passes = [epoch[i : i + 10] for epoch in (list(sampler), list(sampler)) for i in (0, 10, 20)]
    assert [len(set(part)) for part in passes] == [10, 10, 5] * 2
    assert len({tuple(part[:5]) for part in passes}) == 6


@pytest.mark.parametrize("n", [10, 3 * 10**9, 3 * 2**60])
def test_replacement_is_uniform_and_independent(n):
    draws = gs.RandomSampler(n, True, 200_000, seed=0).indices().numpy()
    tenths = draws // (n // 10 + (n % 10 > 0))
    assert abs(chi_square(np.bincount(tenths[::2] * 10 + tenths[1::2], minlength=100))) < SIGMAS
    assert n == 10 or abs(chi_square(np.bincount(draws % 48))) < SIGMAS


def test_a_trillion_items_resume_anywhere_through_a_real_loader():
    sampler = gs.RandomSampler(10**12, seed=3)
    sampler.seek(10**12 - 6)
    batches = torch.utils.data.DataLoader(range(10**12), batch_size=4, sampler=sampler)
    assert torch.cat(take(batches, 9)).equal(gs.Permutation(10**12, 3)[-6:])


def test_iterating_runs_no_python_frame_for_each_index_and_starts_no_thread(monkeypatch):
    sampler, calls = gs.RandomSampler(2**21, seed=0, block_size=2**21), []
    take(sampler, 1)
    monkeypatch.setattr(threading.Thread, "start", None)
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        total = sum(sampler)
    finally:
        sys.setprofile(None)
    assert total == 2**20 * (2**21 - 1)
    assert calls.count("call") < 2**21 / 100


@pytest.mark.parametrize("arguments", [{"num_replicas": 2}, {"rank": 1}, {}])
def test_ranks_that_cannot_be_known_are_refused_when_iterating(monkeypatch, arguments):
    monkeypatch.setenv("WORLD_SIZE", "1" if arguments else "2")
    iterator = iter(gs.RandomSampler(9, seed=0, **arguments))
    with pytest.raises(RuntimeError, match="no process group"):
        next(iterator)
    assert len(list(gs.RandomSampler(9, num_replicas=1))) == 9
