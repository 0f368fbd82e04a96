"""Names, `reweight`, `counts`, `locate` and `skip`."""

import copy
import json
import random
import warnings

import numpy as np
import pytest
import torch

import gpusample as gs
from stacks import FORKING, STACKS, flat, point
from support import interleave, take

pytestmark = pytest.mark.filterwarnings("error:.*gpusample")

SIZES = {"web": 9000, "code, new": 4000, "books": 500}


def named(sizes=SIZES, weights=None, **options):
    return gs.MixtureSampler(sizes, weights or {"code, new": 3, "web": 7}, **{"seed": 1} | options)


def plain(stages, **options):
    return gs.MixtureSampler(list(SIZES.values()), [7, 3, 0], stages=stages, seed=1, **options)


def test_names_change_no_index_and_one_that_is_left_out_has_0():
    mixture, numbered = named(stages={2048: {"books": 1}}), plain({2048: [0, 0, 1]})
    assert take(mixture, 3000) == take(numbered, 3000)
    assert (mixture.names, numbered.names, mixture.consumed) == (tuple(SIZES), None, 3000)
    assert mixture.counts() == dict(zip(SIZES, numbered.counts(), strict=True))
    assert mixture.summary() == numbered.summary(list(SIZES))
    for old, new in [(mixture, plain({2048: [0, 0, 1]})), (numbered, named(stages={2048: {"books": 1}}))]:
        new.load_state_dict(old.state_dict())
        assert take(new, 9) == numbered.indices(3000, 9, epoch=0).tolist()


def test_swapped_and_unknown_names_are_refused():
    state = named({"a": 9, "b": 9}, [1, 1]).state_dict()
    named({"a": 9, "b": 9, "c": 1}, {"b": 1, "a": 1}).load_state_dict(state)
    with pytest.raises(ValueError, match="source 0 is 'a' in the state but 'b' here"):
        named({"b": 9, "a": 9}, [1, 1]).load_state_dict(state)
    for call in (lambda w: named(weights=w), lambda w: named(stages={5: w}), named().reweight):
        with pytest.raises(ValueError, match="'wbe' is no source. The sources are 'web', "):
            call({"wbe": 1})


def test_a_series_is_matched_by_its_labels():
    pandas = pytest.importorskip("pandas")
    weights = pandas.Series({"books": 0, "code, new": 3, "web": 7})
    for sizes in (SIZES, pandas.Series(SIZES)):
        assert gs.MixtureSampler(sizes, weights).weights == (7, 3, 0)
    with pytest.raises(ValueError, match="0 is no source"):
        gs.MixtureSampler(SIZES, weights.reset_index(drop=True))
    assert gs.MixtureSampler([5, 5, 5], weights.reset_index(drop=True)).weights == (0, 3, 7)
    assert gs.MixtureSampler([5, 5], pandas.Series([1, 9]).sort_values(ascending=False)).weights == (1, 9)
    with pytest.raises(ValueError, match=r"'books' is no source.*weights.tolist\(\)"):
        gs.MixtureSampler([5, 5, 5], weights)


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("cut", [{}, {"endless": True}, {"epoch_size": 5000}], ids=str)
def test_a_running_loop_takes_new_weights_and_a_restart_needs_only_the_state(stack, cut):
    mixture = named(**cut)
    iterator = iter(loop := STACKS[stack](mixture, 500))
    steps = 500 if stack == "sampler" else 1
    seen = flat(take(iterator, 2 * steps))
    assert mixture.reweight({"books": 1, "web": 1}) == 1024
    state = json.loads(json.dumps(loop.state_dict()))
    seen += flat(take(iterator, 4 * steps))
    assert seen == take(plain({1000: [1, 0, 1]}), 3000)
    ranks = [named(seed=9, rank=rank, num_replicas=2, **cut) for rank in range(2)]
    for sampler in ranks:
        sampler.load_state_dict(state)
    assert interleave([take(sampler, 1000) for sampler in ranks]) == seen[1000:]


def test_a_roll_back_forgets_later_reweights_and_planned_stages_still_come():
    mixture = named(stages={2048: {"web": 1}, 4096: {"code, new": 1}})
    start, iterator = mixture.state_dict(), iter(mixture)
    seen = take(iterator, 2000)
    twin = copy.copy(mixture)
    assert mixture.reweight([1, 1, 1]) == mixture.reweight({"books": 1}) == 2048
    assert seen + take(iterator, 3000) == take(plain({2048: [0, 0, 1], 4096: [0, 1, 0]}), 5000)
    mixture.load_state_dict(start)
    assert (
        take(iterator, 5000) == take(plain({2048: [1, 0, 0], 4096: [0, 1, 0]}), 5000) == twin.indices(0, 5000).tolist()
    )
    assert "reweights" not in mixture.state_dict()["order"]


def test_a_reweighted_run_takes_a_new_source_by_name():
    take(old := named(endless=True), 20_000)
    start = old.reweight({"web": 0.1, "books": 0.7})
    new = named(SIZES | {"maths": 99}, endless=True)
    new.load_state_dict(old.state_dict())
    iterator = iter(new)
    assert take(iterator, 2000) == old.indices(20_000, 2000).tolist() and start < 22_000
    later = new.reweight({"maths": 1})
    assert new.counts(later + 500) == old.counts(later) | {"maths": 500}


@pytest.mark.parametrize("source", [lambda: gs.PackingSampler([50] * 9, 8), lambda: gs.GroupedBatchSampler([0] * 9, 2)])
def test_packed_and_batched_sources_are_steered_alike(source):
    mixture = gs.MixtureSampler({"a": source(), "b": source()}, {"a": 1}, num_samples=4096, seed=1)
    iterator = iter(mixture)
    take(iterator, 5)
    mixture.reweight({"b": 1})
    mixture.skip(1018)
    assert [int(mixture.locate(np.ravel(item)[0])[0]) for item in take(iterator, 3)] == [0, 1, 1]
    assert mixture.counts() == {"a": 1024, "b": 2}


@pytest.mark.parametrize("damage", ["5:", "5:0,0", "x:1", "5:1,-1", "5:1,1,1,1"])
def test_damaged_reweights_are_refused_and_change_nothing(damage):
    state = (mixture := named()).state_dict()
    with pytest.raises(ValueError, match=r"state\['order'\]"):
        mixture.load_state_dict(state | {"order": f"{state['order']} reweights={damage}"})
    assert mixture.state_dict() == state


def test_indices_are_traced_to_their_sources():
    mixture = gs.MixtureSampler([3, 0, 2, 0], [1, 0, 1, 0])
    assert [part.tolist() for part in mixture.locate([[0, 2], [3, 4]])] == [[[0, 0], [2, 2]], [[0, 2], [0, 1]]]
    assert tuple(map(int, mixture.locate(4))) == (2, 1)
    with pytest.raises(IndexError, match="at most 4, got 5"):
        mixture.locate(torch.tensor([5]))


@pytest.mark.parametrize("stack", [stack for stack in STACKS if stack not in FORKING[1:]])
@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"endless": True}, {"epoch_size": 16}], ids=str)
def test_skipping_reaches_the_place_that_reading_would(stack, options):
    def make():
        return STACKS[stack](gs.RandomSampler(23, seed=1, rank=1, num_replicas=2, **options), 5)

    def for_ever(loop):
        while True:
            for _ in loop:
                yield point(loop)

    places = take(for_ever(make()), 9 if stack in FORKING else 30)
    for first, second in [(0, 1), (1, 1), (2, 1), (3, 3), (1, len(places) - 1)]:
        (loop := make()).skip(first)
        loop.skip(second)
        assert point(loop) == places[first + second - 1]


def test_a_loop_that_sets_its_epochs_goes_on_from_the_one_that_it_skipped_to():
    sampler, seen = gs.RandomSampler(10, seed=1), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for index in sampler:
            seen.append(index)
            if len(seen) == 2:
                sampler.skip(23)
    epochs = [list(gs.Permutation(10, 1, epoch=epoch)) for epoch in range(4)]
    assert seen == epochs[0][:2] + epochs[2][5:] + epochs[3]


def test_skipping_knows_of_short_batches_and_of_empty_epochs():
    (loader := gs.DataLoader(range(10**12 + 1), 10, drop_last=True)).skip(10**15 + 1)
    assert point(loader) == (10**4, 10)
    with pytest.raises(ValueError, match="nothing to skip"):
        gs.DataLoader(range(3), 4, drop_last=True).skip(1)


def test_a_stage_that_misses_the_epoch_warns_and_an_edit_in_place_is_refused():
    with pytest.warns(UserWarning, match=r"stages\[7200\].*Give it position 7168"):
        gs.MixtureSampler([8000, 8000], [1, 0], stages={7200: [0, 1]}, num_samples=8000)
    with pytest.raises(AttributeError, match="Call reweight"):
        plain({2048: [1, 1, 1]}).stages[2048][0] = 5


@pytest.mark.parametrize("kind", [gs.MixtureSampler, gs.ChunkSampler])
def test_one_dataset_is_not_taken_for_a_list_of_them(kind):
    with pytest.raises(TypeError, match=r"as \[dataset\]"):
        kind(torch.utils.data.TensorDataset(torch.ones(9, 3), torch.ones(9)))


def test_after_a_break_and_a_reweight_the_next_loop_goes_on():
    seen = take(mixture := named(endless=True), 1000)
    mixture.reweight({"books": 1})
    assert seen + take(mixture, 1000) == take(plain({1000: [0, 0, 1]}), 2000)


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_loader_that_would_save_a_state_from_before_the_reweight_refuses_it():
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    iterator = iter(kind(range(13_500), 8, sampler=(mixture := named()), num_workers=1))
    next(iterator)
    with pytest.raises(RuntimeError, match="from before this call.*gpusample.DataLoader"):
        mixture.reweight({"books": 1})


@pytest.mark.parametrize("lanes", [{}, {"lanes": 2, "workers": 2, "global_batch_size": 8}], ids=["plain", "laned"])
@pytest.mark.parametrize("seed", range(6))
def test_a_loop_that_is_reweighted_often_gives_what_the_same_stages_do_and_deals_only_the_newest(lanes, seed):
    pick, stages, seen = random.Random(seed), {9000: [1, 1, 0], 30_000: [0, 2, 1]}, []
    batches = iter(gs.BatchSampler(mixture := plain(dict(stages), endless=True, **lanes), 700))
    for _ in range(25):
        seen += flat(take(batches, pick.randint(1, 4)))
        weights = [pick.randint(0, 2), 1, pick.randint(0, 1)]
        stages[mixture.reweight(weights)] = weights
    seen += next(batches)
    assert len(mixture._mixture._newest.stages) <= 3 < len(mixture._mixture.stages)
    with warnings.catch_warnings(action="ignore"):  # of stages that a later one hides
        whole = plain(stages, endless=True, **lanes)
    assert seen == whole.indices(0, len(seen)).tolist() and mixture.counts() == whole.counts(len(seen))


def test_a_reweight_at_an_earlier_place_forgets_the_later_ones():
    mixture = gs.MixtureSampler([9000, 9000], [1, 1], endless=True, seed=1)
    for position, weights in ((4096, [1, 0]), (1024, [0, 1])):
        mixture.seek(position)
        mixture.reweight(weights)
    (resumed := gs.MixtureSampler([9000, 9000], [1, 1], endless=True)).load_state_dict(mixture.state_dict())
    assert mixture.counts(at=8192) == resumed.counts(at=8192) == [512, 7680]
