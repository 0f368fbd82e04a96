"""Two ranks that disagree are told so, and two that differ on purpose are not."""

import contextlib
import copy
import itertools
import multiprocessing
import os
import pickle
import tempfile

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from checks import gathered, heard, run

import gpusample as gs


def complaints(loop):
    """Of a loop whose ranks meet after their first step, as they do in training."""
    iterator = iter(loop)
    next(iterator)
    dist.barrier()
    try:
        list(iterator)
    except RuntimeError as error:
        return [str(error)]
    return []


def check_the_rank_that_finds_any_disagreement_raises():
    for cause, loop in [
        ("seed=1", gs.RandomSampler(10, seed=RANK)),
        ("seed=", gs.DataLoader(range(10), 2, shuffle=True, generator=torch.Generator().manual_seed(RANK))),
        ("seed=1", torch.utils.data.DataLoader(range(10), 2, sampler=gs.RandomSampler(10, seed=RANK), num_workers=1)),
        ("seed=1", gs.DistributedSampler(10, 2, RANK, seed=RANK)),
        ("seed=1", gs.RandomSampler(10, seed=RANK, group=dist.new_group([0, 1]))),
        ("seed=1", gs.DataLoader(range(10), 5, shuffle=True, seed=RANK)),  # an epoch of one batch
        ("size=11", gs.DataLoader(range(10 + RANK))),
        ("weights=", gs.WeightedRandomSampler([1, 2 + RANK], 9, seed=0)),
        ("items=", gs.CustomSampler(lambda *_: np.random.default_rng(RANK).permutation(10), seed=0)),
        ("indices=", gs.SubsetRandomSampler(range(RANK, 10, 2), seed=0)),
    ]:
        (message,) = sum(gathered(complaints(loop)), [])  # noqa: RUF017
        assert "disagree" in message and cause in message, message


def check_weights_that_differ_in_a_later_epoch_are_found():
    sampler = gs.WeightedRandomSampler([1, 2], 8, seed=0)
    assert complaints(sampler) + complaints(sampler) == []
    if RANK:
        sampler.set_weights([2, 1])
    assert sorted(map(len, gathered(complaints(sampler)))) == [0, 1]


def check_the_later_rank_raises_at_its_second_draw_and_the_earlier_never_waits():
    sampler = gs.RandomSampler(10, seed=RANK, endless=True)
    for turn in range(2):
        with pytest.raises(RuntimeError, match="disagree") if turn == RANK == 1 else contextlib.nullcontext():
            list(itertools.islice(sampler, 2 * (turn == RANK)))
        dist.barrier()


def check_a_peek_at_a_sampler_from_the_same_lines_hides_no_disagreement():
    for seed in [*range(1 - RANK), 5 + RANK]:
        sampler = gs.RandomSampler(10, seed=seed)
        next(iter(sampler))
    assert sorted(map(len, gathered(complaints(sampler)))) == [0, 1]


def check_ranks_that_see_a_dataset_grow_differently_are_stopped():
    sampler = gs.RandomSampler(data := list(range(10)), seed=1)
    assert not complaints(sampler)
    data += [10, 11] * RANK
    assert sorted(map(len, gathered(complaints(sampler)))) == [0, 1]


def check_peeks_looks_and_warm_ups_are_no_disagreement():
    samplers = [gs.WeightedRandomSampler([1, 2], 20, seed=seed) for seed in range(3)]  # made by the same lines
    if RANK == 0:
        next(iter(samplers[2]))
    assert complaints(samplers[0]) == []
    for sampler, looks in ((samplers[1], RANK == 0), (samplers[2], True)):
        list(itertools.islice(sampler, 3 * looks))
        sampler.set_weights([2, 1])
        assert complaints(sampler) == []


def check_one_ranks_own_state_is_refused_on_another_and_keys_with_the_rank_keep_each():
    def own(seed):
        loader = gs.TensorLoader(torch.arange(8), batch_size=2, shuffle=True, seed=seed, num_replicas=1)
        return {"replay": gs.PrioritySampler(4, seed=seed), "ppo": loader}

    saved = own(7 + RANK)
    saved["replay"].update([RANK], [1.0])
    for name, thing in own(7 + RANK).items():
        with pytest.raises(ValueError, match=f"another rank's.*build it with seed={8 - RANK}"):
            thing.load_state_dict(theirs := gathered(saved[name].state_dict())[1 - RANK])
        own(8 - RANK)[name].load_state_dict(theirs)
    with tempfile.TemporaryDirectory() as folder:
        folder, loaded = gathered(folder)[0], own(7 + RANK)
        dcp.save({f"{name}/{RANK}": thing for name, thing in saved.items()}, checkpoint_id=folder)
        dcp.load({f"{name}/{RANK}": thing for name, thing in loaded.items()}, checkpoint_id=folder)
        dist.barrier()
    assert loaded["replay"].sample(1)[0].tolist() == [RANK] and loaded["ppo"].state_dict()["seed"] == 7 + RANK


def check_a_split_that_differs_warns():
    with heard() as messages:
        gs.random_split(10, [5, 5], seed=0)
        gs.random_split(10, [5, 5], seed=RANK)
    assert sum(gathered(len(messages))) >= 1 and len(messages) <= 1


def check_ranks_that_differ_on_purpose_are_left_alone():
    own = [dist.new_group([rank]) for rank in range(2)][RANK]
    assert complaints(gs.RandomSampler(10, seed=RANK, num_replicas=1)) == []
    assert complaints(gs.RandomSampler(10 + RANK, seed=RANK, group=own)) == []
    assert complaints(gs.SequentialSampler(10, seed=RANK)) == []


def check_extra_samplers_another_order_of_use_copies_and_loads_are_no_disagreement():
    if RANK == 0:
        list(gs.RandomSampler(10, seed=5))
    samplers = [gs.RandomSampler(10, seed=seed) for seed in (1, 2)]
    samplers += [copy.deepcopy(samplers[0]) for _ in range(2)]
    samplers[2].seed, samplers[3].seed = 3, 4
    assert [complaints(sampler) for sampler in samplers[:: 1 - 2 * RANK]] == [[]] * 4
    sampler = gs.RandomSampler(10, seed=RANK)
    if RANK == 0:
        next(iter(sampler))
    sampler.load_state_dict(samplers[1].state_dict() | {"position": 0})
    assert complaints(sampler) == []


def read_elsewhere(pickled):
    os.environ.pop("WORLD_SIZE")
    return list(pickle.loads(pickled))


def check_a_copy_keeps_its_rank_or_says_that_it_cannot():
    plain, grouped = gs.SequentialSampler(6), gs.SequentialSampler(6, group=dist.new_group([0, 1]))
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        assert pool.apply(read_elsewhere, (pickle.dumps(plain),)) == list(range(RANK, 6, 2))
    assert list(copy.deepcopy(copy.deepcopy(grouped))) == list(gathered(plain)[1 - RANK]) == list(range(RANK, 6, 2))
    with pytest.raises(RuntimeError, match=f"copied from rank {1 - RANK} to rank {RANK}"):
        list(gathered(grouped)[1 - RANK])


def check_ranks_that_reweight_differently_raise():
    def errors(*weights):
        mixture, found = gs.MixtureSampler([9000, 9000], seed=0), []
        for step, _ in zip(range(3), gs.BatchSampler(mixture, 2000), strict=False):
            dist.barrier()
            try:
                if step == 1 and weights[RANK]:
                    mixture.reweight(weights[RANK])
                mixture.state_dict()
            except RuntimeError as error:
                found.append("reweighted" in str(error))
        return gathered(any(found))

    assert errors([1, 2], [2, 4]) == [False, False]
    assert sorted(errors([1, 2], [2, 1])) == [False, True]
    assert errors([1, 2], None) == [False, True]


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK = dist.get_rank()
    run(globals())
