"""Two ranks that disagree are told so, and two that differ on purpose are not."""

import copy
import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checks import gathered, heard, run

import gpusample as gs


def complaints(loop):
    """Of a loop whose ranks meet after their first step, as they do in training."""
    with heard() as messages:
        iterator = iter(loop)
        next(iterator)
        dist.barrier()
        list(iterator)
    return messages


def check_every_rank_is_warned_once_of_any_disagreement():
    for cause, loop in [
        ("seed=1", gs.RandomSampler(10, seed=RANK)),
        ("seed=", gs.DataLoader(range(10), 2, shuffle=True, generator=torch.Generator().manual_seed(RANK))),
        ("seed=1", gs.DistributedSampler(10, 2, RANK, seed=RANK)),
        ("seed=1", gs.RandomSampler(10, seed=RANK, group=dist.new_group([0, 1]))),
        ("size=11", gs.DataLoader(range(10 + RANK))),
        ("weights=", gs.WeightedRandomSampler([1, 2 + RANK], 9, seed=0)),
        ("items=", gs.CustomSampler(lambda *_: np.random.default_rng(RANK).permutation(10), seed=0)),
        ("indices=", gs.SubsetRandomSampler(range(RANK, 10, 2), seed=0)),
    ]:
        (message,) = complaints(loop) + complaints(loop)
        assert "disagree" in message and cause in message, message


def check_the_later_rank_is_warned_at_its_first_draw_and_the_earlier_never_waits():
    sampler = gs.RandomSampler(10, seed=RANK, endless=True)
    for turn in range(2):
        with heard() as messages:
            if turn == RANK:
                next(iter(sampler))
        assert len(messages) == (turn == RANK == 1)
        dist.barrier()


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


def check_ranks_that_reweight_differently_are_told():
    def told(*weights):
        mixture = gs.MixtureSampler([9000, 9000], seed=0)
        with heard() as messages:
            for step, _ in enumerate(gs.BatchSampler(mixture, 2000)):
                if step == 1 and weights[RANK]:
                    mixture.reweight(weights[RANK])
                dist.barrier()
                mixture.state_dict()
        return ["reweighted" in message for message in messages]

    assert told([1, 2], [2, 4]) == []
    assert told([1, 2], [2, 1]) == [True]
    assert told([1, 2], None) == [True] * RANK


if __name__ == "__main__":
    dist.init_process_group("gloo")
    RANK = dist.get_rank()
    run(globals())
