import copy

import pytest
import torch

import gpusample as gs
from stacks import bound_of
from support import SAMPLERS, take

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(set_vital|pin_memory|worker processes|was built for|same shuffled epoch)"
)

DATA = range(37)
WORKERS = {"none": {}, "forked": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def lists(loader, count=None):
    return [(batch[0] if isinstance(batch, tuple) else batch).tolist() for batch in take(loader, count)]


def build(stack, workers="none", batched=False, drop_last=False, kind="shuffle", seed=1):
    sampler = SAMPLERS[kind](seed=seed)
    data = range(bound_of(sampler))
    if stack == "tensor":
        return gs.TensorLoader(torch.tensor(data), batch_size=4, sampler=sampler, drop_last=drop_last), sampler
    loader = gs.DataLoader if stack == "gpusample" else StatefulDataLoader
    if batched:
        return loader(data, batch_sampler=gs.BatchSampler(sampler, 4, drop_last), **WORKERS[workers]), sampler
    return loader(data, batch_size=4, sampler=sampler, drop_last=drop_last, **WORKERS[workers]), sampler


def expected_epochs(drop_last, kind="shuffle"):
    batches = torch.utils.data.BatchSampler(SAMPLERS[kind](seed=1), 4, drop_last)
    return [list(batches) for _ in range(3)]


STACKS = [
    (stack, workers, batched)
    for stack in ("gpusample", "torchdata")
    for workers in WORKERS
    for batched in (False, True)
]


@pytest.mark.parametrize(
    ("stack", "workers", "batched", "drop_last"),
    [
        pytest.param(*stack, drop_last, marks=[pytest.mark.slow] * (stack[1] != "none"))
        for stack in [*STACKS, ("tensor", "none", False)]
        for drop_last in (False, True)
    ],
)
def test_every_checkpoint_moment_resumes_exactly(stack, workers, batched, drop_last):
    _, first, second = expected_epochs(drop_last)
    loader, sampler = build(stack, workers, batched, drop_last)
    sampler.set_epoch(1)
    start = copy.deepcopy(loader.state_dict())
    during = [copy.deepcopy(loader.state_dict()) for _ in loader]
    after = copy.deepcopy(loader.state_dict())
    sampler.set_epoch(2)
    moments = {  # the state, the epoch that the resumed loop sets, and that epoch's batches
        "at the start": (start, 1, first),
        "mid-epoch": (during[2], 1, first[3:]),
        "at the last batch, in the same epoch": (during[-1], 1, []),
        "at the last batch, in the next": (during[-1], 2, second),
        "after the loop": (after, 2, second),
        "after the loop and set_epoch": (loader.state_dict(), 2, second),
    }
    for moment, (state, epoch, batches) in moments.items():
        for use_set_epoch in (True, False):
            resumed, sampler = build(stack, workers, batched, drop_last, seed=9)
            resumed.load_state_dict(copy.deepcopy(state))
            if use_set_epoch:
                sampler.set_epoch(epoch)
                assert lists(resumed) == batches, moment
                sampler.set_epoch(2)
                assert lists(resumed) == second, moment
            else:  # then only the stream of batches is promised
                wanted = batches if epoch == 2 else batches + second
                assert (lists(resumed) + lists(resumed))[: len(wanted)] == wanted, moment


@pytest.mark.parametrize("stack", ["gpusample", "torchdata", "tensor"])
@pytest.mark.parametrize("kind", SAMPLERS)
def test_every_sampler_resumes_twice_in_a_row(stack, kind):
    seen, state = [], None
    for count in (2, 3, None):
        loader, _ = build(stack, "forked", kind=kind, seed=9 if state else 1)
        if state:
            loader.load_state_dict(state)
        seen += lists(loader, count)
        state = loader.state_dict()
    assert seen == expected_epochs(False, kind)[0]


def test_torchdata_resumes_far_into_a_run_without_replaying():
    def make():
        return StatefulDataLoader(range(10**12), batch_size=4, sampler=gs.RandomSampler(10**12, seed=0))

    loader, resumed = make(), make()
    loader.sampler.seek(4 * 10**9)
    take(loader, 1)
    resumed.load_state_dict(loader.state_dict())
    assert lists(resumed, 1) == [gs.Permutation(10**12).block(4 * 10**9 + 4, 4).tolist()]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_peek_does_no_harm_even_if_workers_prefetch_the_whole_epoch(workers):
    loader = gs.DataLoader(range(6), 2, shuffle=True, seed=1, **WORKERS[workers])
    next(iter(loader))
    assert loader.state_dict()["position"] == 0
    assert torch.cat(list(loader)).equal(gs.randperm(6, seed=1))


@pytest.mark.parametrize("workers", WORKERS)
def test_the_loader_starts_late(workers):
    loader, _ = build("gpusample", workers)
    iterator = iter(loader)
    loader.set_epoch(2)
    assert lists(iterator) == expected_epochs(False)[2]


def test_every_way_to_give_the_loader_a_sampler_counts_delivered_samples():
    def sampler():
        return gs.RandomSampler(37, seed=1)

    order, data = gs.randperm(37, seed=1), torch.arange(37)
    for loader in (
        gs.DataLoader(data, 4, True, seed=1),
        gs.DataLoader(data, None, sampler=sampler()),
        gs.DataLoader(data, None, sampler=gs.BatchSampler(sampler(), 4, output="tensor"), num_workers=1),
        gs.DataLoader(data, batch_sampler=torch.utils.data.BatchSampler(sampler(), 4, False)),
        gs.DataLoader(data, batch_sampler=gs.BatchSampler(sampler(), 4, output="numpy"), num_workers=1),
    ):
        seen = torch.hstack(take(loader, 2))
        assert seen.equal(order[: loader.state_dict()["position"]])
        assert len(loader) == -(-37 // (len(seen) // 2))


def test_the_loader_is_seeded_by_a_generator_and_unshuffled_by_default():
    loader = gs.DataLoader(DATA, 37, True, generator=torch.Generator().manual_seed(3))
    assert next(iter(loader)).equal(gs.randperm(37, generator=torch.Generator().manual_seed(3)))
    assert lists(gs.DataLoader(range(3), 2)) == [[0, 1], [2]]
    assert gs.DataLoader(DATA, sampler=gs.RandomSampler(37, endless=True))


def test_a_batch_that_the_loop_dies_of_is_not_counted():
    loader = gs.DataLoader([0, 1, None, 3], 2)
    with pytest.raises(TypeError):
        list(loader)
    assert loader.state_dict()["position"] == 2


def test_a_seed_fixes_the_shuffle_and_a_generator_beside_it_seeds_the_workers():
    generator = torch.Generator().manual_seed(3)
    loader = gs.DataLoader(DATA, 37, True, generator=generator, seed=1)
    assert next(iter(loader)).equal(gs.randperm(37, seed=1))
    assert loader.generator is generator


@pytest.mark.parametrize("drop_last", [False, True])
def test_torchs_batch_sampler_keeps_its_drop_last(drop_last):
    batches = torch.utils.data.BatchSampler(gs.RandomSampler(5, shuffle=False), 2, drop_last)
    assert lists(gs.DataLoader(range(5), batch_sampler=batches)) == [[0, 1], [2, 3], [4]][: 3 - drop_last]


def test_the_iterator_has_a_length_and_the_loader_takes_a_type():
    class Loader(gs.DataLoader[int]):
        pass

    assert len(iter(Loader(DATA, 4))) == len(iter(gs.TensorLoader(torch.arange(37), batch_size=4))) == 10


X, S = torch.ones(3), gs.RandomSampler(3)
BAD = [
    ("IterableDataset", lambda: gs.DataLoader(torch.utils.data.ChainDataset([]))),
    ("in_order", lambda: gs.DataLoader(X, in_order=False)),
    (r"write sampler=gpusample.CustomSampler\(sampler", lambda: gs.DataLoader(X, sampler=[0, 1])),
    ("pass that as sampler=", lambda: gs.DataLoader(X, batch_sampler=S)),
    ("num_replicas=2: give", lambda: gs.DataLoader(X, sampler=S, num_replicas=2)),
    ("num_replicas=1: give", lambda: gs.TensorLoader(X, batch_size=1, sampler=S, num_replicas=1)),
    ("pad=False: give", lambda: gs.DataLoader(X, batch_sampler=gs.BatchSampler(S, 1), pad=False)),
    ("group must be", lambda: gs.DataLoader(X, group=3)),
    (r"tensors\['b'\] has 2 rows", lambda: gs.TensorLoader({"a": X, "b": X[:2]}, batch_size=1)),
    ("array of numbers", lambda: gs.TensorLoader(X.numpy().astype(str), batch_size=1)),
    ("SubsetRandomSampler", lambda: gs.TensorLoader(gs.random_split(X, [1, 2])[0], batch_size=1)),
    (r"write batch_sampler=gpusample.CustomSampler\(batch_sampler", lambda: gs.DataLoader(X, batch_sampler=[[0, 1]])),
    (
        "sampler must be a gpusample",
        lambda: gs.DataLoader(X, batch_sampler=torch.utils.data.BatchSampler([0], 1, False)),
    ),
    ("shuffle=True", lambda: gs.DataLoader(X, shuffle=True, sampler=S)),
    ("seed=1", lambda: gs.DataLoader(X, sampler=S, seed=1)),
    ("seed=1", lambda: gs.DataLoader(X, batch_sampler=gs.BatchSampler(S, 1), seed=1)),
    ("tensors is empty", lambda: gs.TensorLoader(batch_size=1)),
    (r"tensors\[1\] has 2 rows", lambda: gs.TensorLoader(X, X[:2], batch_size=1)),
    (r"tensors\[1\] is on meta", lambda: gs.TensorLoader(X, X.to("meta"), batch_size=1)),
    (r"tensors\[0\] must be a tensor", lambda: gs.TensorLoader([1], batch_size=1)),
    ("draws from 3 items", lambda: gs.TensorLoader(X[:2], batch_size=1, sampler=S)),
    ("batch_size", lambda: gs.TensorLoader(X, batch_size=0)),
]


@pytest.mark.parametrize(("message", "call"), BAD, ids=[f"{i}-{row[0]}" for i, row in enumerate(BAD)])
def test_what_cannot_be_exact_is_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_loader_with_a_generator_leaves_the_global_one_to_dropout():
    before = torch.get_rng_state()
    list(gs.DataLoader(range(9), 2, shuffle=True, seed=7, generator=torch.Generator()))
    assert torch.get_rng_state().equal(before)
