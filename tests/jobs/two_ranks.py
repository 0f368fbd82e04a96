"""Checks that need a real process group."""

import itertools
import pickle

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from checks import gathered, run

import gpusample as gs
from gpusample.compat import dinov3, videocomposer, yourmt3

early, unseeded = gs.RandomSampler(10, seed=1), gs.RandomSampler(10)
dist.init_process_group("gloo")
RANK = dist.get_rank()
torch.manual_seed(RANK)


def check_ranks_are_resolved_late():
    assert (early.rank, early.num_replicas, len(early)) == (RANK, 2, 5)
    assert list(early) == gs.randperm(10, seed=1)[RANK::2].tolist()
    assert torch.cat(list(gs.DataLoader(range(6), 2))).tolist() == list(range(RANK, 6, 2))
    assert next(iter(gs.TensorLoader(torch.arange(6), batch_size=3)))[0].tolist() == list(range(RANK, 6, 2))


def check_an_unseeded_sampler_asks_for_a_seed():
    with pytest.raises(ValueError, match="seed="):
        list(unseeded)


def check_ranks_outside_the_group_read_the_same_data():
    own = [dist.new_group([rank]) for rank in range(2)][RANK]
    sampler = gs.RandomSampler(10, seed=1, group=own)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) == gs.randperm(10, seed=1).tolist()
    sampler.check_ranks_agree()


def check_a_foreign_sampler_and_a_split_agree_though_the_global_generators_differ():
    loader = gs.DataLoader(range(10), 2, sampler=gs.CustomSampler(torch.utils.data.RandomSampler(range(10)), seed=1))
    assert sorted(itertools.chain(*gathered(torch.cat(list(loader)).tolist()))) == list(range(10))
    loader.sampler.check_ranks_agree()
    assert len(list(gs.DataLoader(range(10), num_replicas=1))) == 10
    with pytest.raises(ValueError, match="seed="):
        gs.random_split(range(10), [5, 5])


def check_disagreement_is_named():
    later = gs.RandomSampler(10, seed=1)
    later.set_epoch(RANK)
    for name, sampler in [
        ("seed is 0 on rank 0 but 1 on rank 1", gs.RandomSampler(10, seed=RANK)),
        ("size is 10 on rank 0 but 11", gs.RandomSampler(10 + RANK, seed=0)),
        ("disagree: weights is", gs.WeightedRandomSampler([1, 2 + RANK], seed=0)),
        ("disagree: epoch is", later),
    ]:
        with pytest.raises(ValueError, match=name):
            sampler.check_ranks_agree()


def check_drop_ins_share_one_random_seed():
    for sampler in (
        yourmt3.get_random_sampler(range(10), 10),
        yourmt3.get_weighted_random_sampler([1, 2], [(0, 4), (4, 10)], replacement=False),
        yourmt3.DistributedSamplerWrapper(gs.RandomSampler(10)),
    ):
        assert sorted(itertools.chain(*gathered(list(sampler)))) == list(range(10))
    assert len(set(gathered(videocomposer.BatchSampler(10, 2, shuffle=True).seed))) == 1
    assert next(iter(videocomposer.BatchSampler(10, 2, rank=0))) == [0, 2]
    assert next(iter(dinov3.InfiniteSampler(sample_count=10))) == RANK


def check_a_drop_in_cannot_be_sharded_again():
    loader = torch.utils.data.DataLoader(range(48), 4, sampler=dinov3.InfiniteSampler(sample_count=48))
    with pytest.raises(RuntimeError, match="prepare_loader"):
        next(iter(Accelerator(cpu=True).prepare(loader)))


run(globals())
