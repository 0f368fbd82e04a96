import collections
import itertools
import pickle

import numpy as np
import pytest
import torch

import gpusample as gs
from bench.quality import chi_square
from gpusample.compat import videocomposer, yourmt3
from gpusample.compat.dinov3 import EpochSampler, InfiniteSampler, ShardedInfiniteSampler
from support import SIGMAS, interleave, take

pytestmark = pytest.mark.filterwarnings("ignore:.*items are dropped")

SLICES = [(0, 1), (1, 2), (3, 4), (5, 2)]
ENDLESS = [InfiniteSampler, ShardedInfiniteSampler]


@pytest.mark.parametrize(("start", "step"), SLICES)
def test_unshuffled_sequences_and_lengths(start, step):
    for items, size in itertools.product([6, 7, 20], [0, 5, 6, 33]):
        sampler, expected = (
            EpochSampler(size=size, sample_count=items, start=start, step=step),
            range(start, size, step),
        )
        assert (list(sampler), len(sampler)) == ([i % items for i in expected], len(expected))
        for kind in ENDLESS:
            endless = kind(sample_count=items, start=start, step=step, advance=size)
            assert take(endless, 40) == take(itertools.cycle(range(start, items, step)), size + 40)[size:]
            with pytest.raises(TypeError):
                len(endless)


def test_an_epoch_draws_without_replacement_from_copies():
    ranks = [EpochSampler(size=25, sample_count=10, shuffle=True, start=rank, step=3) for rank in range(3)]
    whole, left_out = EpochSampler(size=25, sample_count=10, shuffle=True), collections.Counter()
    assert interleave([list(sampler) for sampler in ranks]) == list(whole)
    for epoch in range(2000):
        whole.set_epoch(epoch)
        left_out[3 - list(whole).count(0)] += 1
    hypergeometric = np.array([25 * 24 * 23, 3 * 5 * 25 * 24, 3 * 5 * 4 * 25, 5 * 4 * 3])
    assert abs(chi_square(np.array([left_out[k] for k in range(4)]), hypergeometric)) < SIGMAS


def test_only_set_epoch_changes_an_epochs_order_and_every_seed_has_its_own():
    sampler = EpochSampler(size=30, sample_count=30, shuffle=True, seed=1)
    first = list(sampler)
    sampler.load_state_dict(sampler.state_dict())
    assert first == list(sampler) == list(sampler) != list(EpochSampler(size=30, sample_count=30, shuffle=True, seed=2))
    sampler.set_epoch(1)
    assert list(sampler) != first


def test_infinite_ranks_slice_one_new_shuffle_each_pass(device):
    for start in (0, 2):
        sampler = InfiniteSampler(sample_count=20, shuffle=True, seed=4, start=start, step=3)
        expected = torch.cat([gs.Permutation(20, 4, epoch=epoch)[start::3] for epoch in range(3)]).tolist()
        assert take(sampler, len(expected)) == expected


@pytest.mark.parametrize("new", [False, True])
def test_a_sharded_rank_keeps_its_items_and_reshuffles_them(new):
    kept, patterns = [], set()
    for start in range(4):
        with pytest.warns(UserWarning, match="3 of 103 items are dropped"):
            sampler = ShardedInfiniteSampler(
                sample_count=103, shuffle=True, start=start, step=4, use_new_shuffle_tensor_slice=new
            )
        passes = np.array(take(sampler, 75)).reshape(3, 25)
        assert (np.sort(passes) == np.sort(passes[0])).all()
        kept += passes[0].tolist()
        patterns |= {tuple(np.argsort(passes[0])[np.argsort(np.argsort(later))]) for later in passes[1:]}
    assert (len(set(kept)), len(patterns)) == (100, 8)
    assert sorted(kept[:25]) != list(range(0, 100, 4))


@pytest.mark.parametrize("kind", ENDLESS)
@pytest.mark.parametrize("shuffle", [False, True])
def test_advance_is_a_skip_and_iterating_alters_nothing(kind, shuffle):
    arguments = {"sample_count": 100, "shuffle": shuffle, "start": 1, "step": 4}
    whole = take(kind(**arguments), 1100)
    for advance in (1, 24, 25, 99, 100, 101, 1013):
        sampler = kind(**arguments, advance=advance)
        assert take(sampler, 60) == whole[advance : advance + 60]
        sampler.set_epoch(3)
        assert take(sampler, 60) == whole[advance : advance + 60]


def test_a_huge_advance_replays_nothing():
    sampler = InfiniteSampler(sample_count=17 * 10**8, shuffle=True, start=3, step=8, advance=10**10)
    passes, position = divmod(10**10, 17 * 10**8 // 8)
    assert take(sampler, 1) == [gs.Permutation(17 * 10**8, epoch=passes)[3 + 8 * position]]
    assert take(ShardedInfiniteSampler(sample_count=10**12, shuffle=True, step=8, advance=10**13), 1)[0] < 10**12


@pytest.mark.parametrize("kind", ENDLESS)
def test_an_empty_slice_is_an_error(kind):
    with pytest.raises(ValueError, match="3::4 of 2 items is empty"):
        kind(sample_count=2, start=3, step=4)


@pytest.mark.parametrize("kind", ENDLESS)
def test_one_ranks_state_resumes_any_rank_but_no_other_world_size(kind):
    def make(start, step=4):
        return kind(sample_count=30, shuffle=True, start=start, step=step)

    saver, resumed = make(0), make(3)
    take(saver, 11)
    resumed.load_state_dict(saver.state_dict())
    assert take(resumed, 20) == take(make(3), 31)[11:]
    with pytest.raises(ValueError, match="num_replicas is 4 in the state but 2"):
        make(0, 2).load_state_dict(saver.state_dict())


DROP_INS = {
    "epoch": lambda: EpochSampler(size=50, sample_count=20, shuffle=True, start=5, step=2, device="cpu"),
    "infinite": lambda: InfiniteSampler(sample_count=20, shuffle=True, start=1, step=2, advance=3, device="cpu"),
    "sharded": lambda: ShardedInfiniteSampler(sample_count=20, shuffle=True, start=1, step=2, device="cpu"),
    "batches": lambda: videocomposer.BatchSampler(20, 4, 2, 1, True, 3, device="cpu"),
    "random": lambda: yourmt3.get_random_sampler(range(20), 30, seed=1, device="cpu"),
    "weighted": lambda: yourmt3.get_weighted_random_sampler([1, 2], [(0, 5), (5, 20)], seed=1, device="cpu"),
    "wrapper": lambda: yourmt3.DistributedSamplerWrapper(gs.RandomSampler(20, True, 50, seed=1), 2, 1, device="cpu"),
}


@pytest.mark.parametrize("name", DROP_INS)
@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, gs.DataLoader])
def test_every_index_drop_in_pickles_resumes_and_feeds_workers(name, loader):
    def read(sampler, count, workers):
        how = {"batch_sampler": sampler} if name == "batches" else {"sampler": sampler, "batch_size": 4}
        return torch.cat(take(loader(range(20), num_workers=workers, **how), count)).tolist()

    whole, sampler, resumed = (
        read(pickle.loads(pickle.dumps(DROP_INS[name]())), 5, 2),
        DROP_INS[name](),
        DROP_INS[name](),
    )
    start = read(sampler, 2, 0)
    resumed.load_state_dict(sampler.state_dict())
    assert start + read(resumed, 3, 0) == whole == np.ravel(take(DROP_INS[name](), 20))[:20].tolist()
