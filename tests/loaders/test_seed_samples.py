import random

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from gpusample.compat import dinov3
from support import interleave, take


def draws():
    return torch.rand(1).item(), np.random.randn(), random.gauss()


class Augmented:
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index, *draws()


class InBatches(Augmented):
    __getitem__ = None

    def __getitems__(self, indices):
        return [(index, *draws()) for index in indices]


def loader(size=4, dataset=None, **options):
    options = options if options.keys() & {"sampler", "batch_sampler"} else {"shuffle": True, "seed": 1} | options
    return gs.DataLoader(dataset or Augmented(), size, collate_fn=list, seed_samples=True, **options)


def samples(batches):
    return [sample for batch in batches for sample in batch]


def stated(seed, epoch, position, place=0):
    key = reference.sample_key(seed, epoch, position, place)
    of_torch = torch.rand(1, generator=torch.Generator().manual_seed(key)).item()
    return of_torch, np.random.RandomState(key >> 32).randn(), random.Random(key).gauss()


def epoch(number):
    return [(index, *stated(1, number, p)) for p, index in enumerate(gs.Permutation(24, 1, epoch=number))]


def test_the_key_is_a_known_answer():
    assert reference.sample_key(2**63, 2, 5, 1) == 10176980002869032113


@pytest.mark.parametrize("dataset", [Augmented(), InBatches()], ids=["getitem", "getitems"])
@pytest.mark.parametrize(
    ("size", "options"),
    [(1, {}), (7, {}), (5, {"num_workers": 2}), (3, {"num_workers": 1, "persistent_workers": True})],
)
def test_a_samples_draws_follow_from_the_seed_the_epoch_and_its_position(dataset, size, options):
    batches = loader(size, dataset, **options)
    assert [samples(batches), samples(batches)] == [epoch(0), epoch(1)]
    assert batches.dataset is dataset


def test_they_survive_a_resume_on_other_ranks_a_seek_and_no_batching():
    before = [loader(2, rank=rank, num_replicas=3) for rank in range(3)]
    seen = interleave([samples(take(one, 2)) for one in before])
    after = [loader(5, rank=rank, num_replicas=2, seed=9) for rank in range(2)]
    for one in after:
        one.load_state_dict(before[0].state_dict())
    assert seen + interleave(map(samples, after)) == epoch(0)
    iterator = iter(single := loader(None))
    take(iterator, 2)
    single.sampler.seek(20)
    assert list(map(tuple, iterator)) == epoch(0)[20:]


def test_two_draws_of_one_item_differ_and_so_do_the_three_generators():
    class Uniform(Augmented):
        def __getitem__(self, index):
            return torch.randint(2**32, ()).item(), np.random.randint(2**32), random.getrandbits(32)

    assert len(set(samples(samples(loader(dataset=Uniform(), sampler=gs.CustomSampler([3] * 50)))))) == 150


def test_a_batch_that_is_one_position_has_a_key_for_each_place():
    batches = gs.CustomSampler([[5, 5], [2], [7, 8, 9]], seed=1, rank=0, num_replicas=2)
    places = [(5, 0, 0), (5, 0, 1), (7, 2, 0), (8, 2, 1), (9, 2, 2)]
    assert samples(loader(1, batch_sampler=batches)) == [(i, *stated(1, 0, *place)) for i, *place in places]


def test_drop_ins_that_belong_to_one_rank_do_not_share_their_draws():
    ranks = [dinov3.InfiniteSampler(sample_count=24, seed=1, start=rank, step=2) for rank in range(2)]
    seen = interleave([samples(take(loader(sampler=sampler), 2)) for sampler in ranks])
    assert seen == [(position, *stated(1, 0, position)) for position in range(16)]


@pytest.mark.parametrize("bits", [np.random.MT19937, np.random.PCG64])
def test_the_models_own_draws_are_untouched_even_by_an_error(bits):
    def between(batches):
        torch.manual_seed(0), np.random.set_bit_generator(bits(0)), random.seed(0)
        iterator, found = iter(batches), []
        for _ in range(5):
            try:
                next(iterator)
            except KeyError:
                found.append("error")
            found.append(draws())
        return found

    class Failing(Augmented):
        def __getitem__(self, index):
            return draws(), dict.fromkeys(range(1, 24))[index]

    try:
        plain = gs.DataLoader(dict.fromkeys(range(1, 25), 0), 4)
        assert between(loader(dataset=Failing(), shuffle=False)) == between(plain)
        assert samples(loader()) == samples(loader(num_workers=1)) == epoch(0)
    finally:
        np.random.set_bit_generator(np.random.MT19937())


def test_a_random_collate_fn_is_the_same_with_workers():
    def run(workers):
        return list(gs.DataLoader(range(8), 4, num_workers=workers, collate_fn=lambda _: draws(), seed_samples=True))

    assert run(0) == run(2)
    assert len(set(run(0))) == 2


def test_a_worker_finds_the_users_dataset_in_its_info():
    class Opened(Augmented):
        def __getitem__(self, index):
            return self.handle

    def start(number):
        torch.utils.data.get_worker_info().dataset.handle = number

    assert samples(loader(12, Opened(), num_workers=2, worker_init_fn=start)) == [0] * 12 + [1] * 12


def test_a_split_is_fetched_with_the_same_keys():
    part = gs.random_split(InBatches(), [20, 4], seed=2)[1]
    assert samples(loader(3, part, shuffle=False)) == [(i, *stated(1, 0, p)) for p, i in enumerate(part.indices)]


def test_a_generator_seeds_the_samples_of_a_loader_that_does_not_shuffle():
    runs = [loader(shuffle=False, seed=None, generator=torch.Generator().manual_seed(seed)) for seed in (0, 0, 1)]
    first, same, other = map(samples, runs)
    assert first == same != other


def test_a_getitems_that_joins_its_samples_is_refused():
    class Joined(Augmented):
        def __getitems__(self, indices):
            return {"x": torch.tensor(indices)}

    with pytest.raises(TypeError, match="seed_samples=True.*Return a list"):
        next(iter(loader(dataset=Joined())))
