"""Mixtures whose weights change, whose plan is edited at a resume, and whose sources are samplers."""

import functools
import math
import warnings

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from support import SIGMAS, take

SIZES, WEIGHTS, STAGES = [9000, 700, 3000], [5, 1, 0], {3000: [1, 1, 1], 7000: [0, 1, 4], 12_000: [3, 0, 1]}


def make(sizes=SIZES, weights=WEIGHTS, stages=STAGES, num_samples=10_000, **common):
    return gs.MixtureSampler(sizes, weights, stages=stages, num_samples=num_samples, seed=3, **common)


def counts_of(indices, sizes=SIZES):
    return np.bincount(
        np.searchsorted(np.cumsum(sizes), np.asarray(indices), side="right"), minlength=len(sizes)
    ).tolist()


def state_at(sampler, position, epoch=0):
    sampler.set_epoch(epoch)
    sampler.seek(position)
    return sampler.state_dict()


def test_stages_are_the_formats(device):
    found = make(endless=True, rank=0, num_replicas=97).indices(0, 200, device=device)
    index = reference.mixture(3, SIZES, WEIGHTS, 10_000, STAGES.items())
    assert found.tolist() == reference.read(index, 10_000, 0, 0, 97, 200)


def test_a_stage_starts_at_the_next_edge_of_a_window_and_moves_nothing_earlier():
    staged, plain = (make(stages=stages, endless=True).indices(0, 20_000) for stages in (STAGES, None))
    assert staged[:3072].equal(plain[:3072])
    for start, end, weights in [(3072, 7168, [1, 1, 1]), (7168, 12_048, [0, 1, 4]), (12_048, 20_000, [3, 0, 1])]:
        expected = (end - start) * np.array(weights) / sum(weights)
        assert np.abs(counts_of(staged[start:end]) - expected).max() <= 2 * (1 + math.log2(3))


def test_no_source_repeats_before_it_is_used_up():
    indices = make(endless=True).indices(0, 30_000).numpy()
    for end in [epoch * 10_000 + min(10_000, edge) for epoch in range(3) for edge in range(1024, 11_024, 1024)]:
        assert all(np.ptp(own) <= 1 for own in np.split(np.bincount(indices[:end], minlength=12_700), [9000, 9700]))


def test_stages_that_change_nothing_are_no_stages():
    same = make(weights=[1, 1, 1], stages={0: [10, 2, 0], 5000: [2.5, 0.5, 0]})
    assert (list(same), same.state_dict()) == (list(plain := make(stages=None)), plain.state_dict())


def test_a_stage_that_another_hides_warns():
    with pytest.warns(UserWarning, match=r"stages\[100\] gets no samples, because stages\[200\].*not steps"):
        sampler = make(stages={100: [1, 0, 0], 200: [0, 0, 1]})
    assert list(sampler) == list(make(stages={1024: [0, 0, 1]}))


@pytest.mark.parametrize("pattern", ["random", "periodic", "anneal"])
def test_a_thousand_stages_leave_every_count_unbiased(pattern):
    """The periodic plan has the same remainders at each start, which would be rounded the same way every time."""
    plans = {
        "random": np.random.default_rng(0).random((1000, 4)) * [1, 1, 0.01, 1e-4],
        "periodic": np.tile([[3, 7, 0, 0], [0, 0, 3, 7], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]], (200, 1)),
        "anneal": np.linspace([1, 1, 0.01, 1e-4], [3, 1, 0.02, 2e-4], 1000),
    }
    plan, errors = plans[pattern], []
    sampler = gs.MixtureSampler([10**9] * 4, stages={1024 * i: weights for i, weights in enumerate(plan)})
    sampler.seek(1024 * 1000)
    for sampler.seed in range(60):
        errors.append(sampler.counts() - 1024 * (plan / plan.sum(1, keepdims=True)).sum(0))
    assert (np.abs(np.mean(errors, 0)) < SIGMAS * np.std(errors, 0) / math.sqrt(60)).all()
    assert np.std(errors, 0).max() < math.sqrt(1000)


@pytest.mark.parametrize("options", [{}, {"endless": True}, {"epoch_size": 1500}])
@pytest.mark.parametrize("position", [0, 1, 1024, 3071, 3073, 9999, 10_000, 12_049, 25_000])
def test_counts_are_those_of_all_ranks_so_far(options, position):
    sampler = make(rank=1, num_replicas=4, **options)
    length = 10**9 if "endless" in options else options.get("epoch_size", 10_000)
    state_at(sampler, position % length, position // length)
    assert sampler.counts() == counts_of(make(endless=True).indices(0, position))


def test_counts_follow_what_a_loader_has_delivered():
    loader = gs.DataLoader(range(12_700), 50, sampler=(sampler := make()), num_workers=1)
    seen = torch.cat(take(loader, 70))
    assert sampler.counts() == counts_of(seen)


APPENDED = {"sizes": [*SIZES, 55], "weights": [*WEIGHTS, 0]}
CUTS = [{}, {"endless": True}, {"epoch_size": 5000}]
EDITS = {
    "a new stage at the position": {"stages": STAGES | {4000: [0, 0, 1]}},
    "another future": {"stages": {3000: [1, 1, 1], 9000: [7, 1, 1]}},
    "the past in other words": {"stages": {2049: [2, 2, 2]}},
    "a source": APPENDED | {"stages": {3000: [1, 1, 1, 0], 4000: [1, 1, 1, 9]}},
    "a sampler": {
        "sizes": [*SIZES, gs.ChunkSampler([9, 9], seed=1)],
        "weights": [*WEIGHTS, 0],
        "stages": {3000: [1, 1, 1, 0], 4000: [1, 1, 1, 9]},
    },
    "more samples": {"num_samples": 10**12},
}


@pytest.mark.parametrize("options", CUTS)
@pytest.mark.parametrize("edit", EDITS)
def test_a_state_loads_if_only_the_future_differs(edit, options):
    old, new = make(**options), make(**EDITS[edit], **options)
    seen = take(old, 4000)
    new.load_state_dict(old.state_dict())
    assert seen + take(new, 96) == take(make(**EDITS[edit], **options), 4096)


@pytest.mark.parametrize("old", CUTS)
@pytest.mark.parametrize("new", CUTS)
def test_how_epochs_are_cut_may_change_in_the_first_one_only(old, new):
    (sampler := make(**new)).load_state_dict(state_at(make(**old), 4000))
    assert take(sampler, 500) == take(make(), 4500)[4000:]
    if old != new:
        with pytest.raises(ValueError, match="(endless|epoch_size) is .* in the state"):
            sampler.load_state_dict(state_at(make(**old), 5, epoch=1))


def test_num_samples_may_change_up_to_the_edge_of_the_last_whole_window():
    make(num_samples=10**5).load_state_dict(state_at(make(), 9216))
    with pytest.raises(ValueError, match="num_samples is 10000 in the state"):
        make(num_samples=10**5).load_state_dict(state_at(make(), 9217))


def test_fewer_samples_warn_because_the_attribute_counts_one_ranks():
    state = state_at(old := make(rank=0, num_replicas=2), 4000)
    with pytest.warns(UserWarning, match="num_samples=5000, and its state had 10000"):
        make(num_samples=old.num_samples).load_state_dict(state)


@pytest.mark.parametrize("position", [0, 5, 2048])
def test_until_a_stage_has_begun_the_state_is_that_of_a_plain_mixture(position):
    state = state_at(gs.MixtureSampler(SIZES, WEIGHTS, seed=3), position)
    assert state == state_at(make(num_samples=None), position)
    new = make(**APPENDED, stages={position: [0, 0, 0, 1]}, num_samples=None)
    new.load_state_dict(state)
    assert new.state_dict()["position"] == position and min(list(new)[1024:]) == 12_700


def test_a_source_is_appended_to_shares_that_alpha_gave():
    state, sizes = state_at(old := gs.MixtureSampler(SIZES, alpha=0.7, seed=3), 2000), [*SIZES, 55]
    with pytest.raises(ValueError, match="stage at 0 has other weights.*a 0 for each source that you append"):
        gs.MixtureSampler(sizes, alpha=0.7).load_state_dict(state)
    new = gs.MixtureSampler(sizes, [*old.weights, 0], stages={2000: [1, 1, 1, 1]})
    new.load_state_dict(state)
    assert take(new, 48) == take(old, 48)


@pytest.mark.parametrize(
    ("message", "point", "edit"),
    [
        (r"stages\[3000\] had other weights", (3073,), {"stages": {3000: [1, 1, 2]}}),
        (r"stages\[7000\] had other weights", (0, 1), {"stages": STAGES | {7000: [1, 1, 2]}}),
        (r"stages\[1000\] starts at 1024, and was not there", (1025,), {"stages": STAGES | {1000: [1, 1, 2]}}),
        (r"stages\[5000\] starts at 5120, and was not there", (9000,), {"stages": STAGES | {5000: [1, 1, 2]}}),
        ("a stage from 3072 on, which stages lacks", (9000,), {"stages": {7000: [0, 1, 4]}}),
        ("a stage from 3072 on, which stages lacks", (3073,), {"stages": None}),
        ("the stage at 0 has other weights", (9000,), {"weights": [5, 2, 0]}),
        ("sources of other sizes", (5,), {"sizes": [9000, 701, 3000]}),
        ("sources of other sizes", (5,), APPENDED | {"sizes": [8, 700, 3000, 55], "stages": None}),
        ("3000 items from index 9700, where source 2 here has 3001", (9000,), {"sizes": [9000, 700, 3001]}),
        ("source 1 is a sampler here", (5,), {"sizes": [9000, gs.SequentialSampler(700), 3000]}),
        ("source 1 had another sampler", (9000,), {"sizes": [9000, gs.SequentialSampler(700), 3000]}),
        ("num_samples is 10000 in the state.*first epoch", (0, 1), {"num_samples": 10_240}),
        ("num_samples is 10000 in the state.*first epoch", (0, 1), {"num_samples": 2048}),
        ("num_samples is 10000 in the state.*last stretch", (9217,), {"num_samples": 20_000}),
        ("num_samples is 10000 in the state", (4097,), {"num_samples": 5000}),
    ],
)
def test_a_change_to_the_past_is_refused_by_name(message, point, edit):
    sampler = make(**edit)
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict(state_at(make(), *point))
    assert sampler.state_dict() == make(**edit).state_dict()


def test_a_stage_of_one_sample_at_the_end_of_an_epoch_is_in_the_state():
    state = state_at(make(stages={1024: [0, 0, 1]}, num_samples=1025), 1025)
    with pytest.raises(ValueError, match="a stage from 1024 on"):
        make(stages=None, num_samples=1025).load_state_dict(state)


def test_the_summary_shows_the_stages():
    assert gs.MixtureSampler([4096, 512], [1, 0], stages={2000: [1, 1]}).summary(["web", "books"]) == (
        "samples 0 to 2,048\n"
        "source   size  share  samples  passes\n"
        "web     4,096   100%    2,048     0.5\n"
        "books     512     0%        0       0\n\n"
        "samples 2,048 to 4,608, and the same shares after that\n"
        "source   size  share  samples  passes\n"
        "web     4,096    50%    1,280  0.3125\n"
        "books     512    50%    1,280     2.5"
    )


@pytest.mark.parametrize(
    ("message", "stages"),
    [
        ("a position in stages must be at least 0, got -1", {-1: [1, 1, 0]}),
        ("a position in stages must be an integer, got 0.5", {0.5: [1, 1, 0]}),
        (r"a position in stages must be at most 2\^62", {2**63: [1, 1, 0]}),
        (r"stages\[5\]: got 2 weights for 3 sizes", {5: [1, 1]}),
        (r"stages\[5\]: weights are all zero", {5: [0, 0, 0]}),
        (r"stages\[5\]: weights\[1\] is nan", {5: [1, math.nan, 0]}),
        (r"sizes\[2\] is 0, but stages\[5\]\[2\] is 1", {5: [1, 1, 1]}),
        ("stages must be a dict", [(5, [1, 1, 0])]),
    ],
)
def test_bad_stages_are_refused(message, stages):
    with pytest.raises((TypeError, ValueError), match=message):
        make([5, 5, 0], stages=stages)


def test_too_many_stages_are_refused():
    with pytest.raises(ValueError, match=r"stages times sources must be at most 2\^24"):
        gs.MixtureSampler([1] * 2**14, stages=dict.fromkeys(range(1025)))


def test_each_kind_of_sampler_is_read_through_its_own_order(device):
    def derived(first):
        return reference.key("nested", 3, first)

    sources = [
        gs.ChunkSampler([40, 0, 25, 35], window=2, seed=8, rank=1, num_replicas=2),
        50,
        gs.WeightedRandomSampler([1, 0, 3], 500, endless=True),
        gs.MixtureSampler([gs.SequentialSampler(20), 30], [1, 2], stages={100: [1, 0]}, epoch_size=7),
        gs.WeightedRandomSampler([1] * 99 + [0], replacement=False, seed=9),
    ]
    inner = reference.mixture(derived(153), [20, 30], [1, 2], 50, [(100, [1, 0])], {0: (20, lambda _, place: place)})
    nested = {
        0: (100, reference.chunks(8, [40, 25, 35], 2, 1)),
        2: (500, reference.alias(derived(150), [1, 0, 3])),
        3: (50, inner),
        4: (99, reference.race(9, [1] * 99 + [0])),
    }
    index = reference.mixture(3, [100, 50, 3, 50, 100], [100, 50, 500, 50, 99], 799, [(1500, [1] * 5)], nested)
    sampler = gs.MixtureSampler(sources, stages={1500: [1] * 5}, seed=3, endless=True, rank=0, num_replicas=9)
    assert sampler.indices(0, 280, device=device).tolist() == reference.read(index, 799, 0, 0, 9, 280)


def test_a_plain_shuffle_as_a_source_is_its_size():
    sampler = make([gs.RandomSampler(9000, seed=1), gs.DistributedSampler(range(700), 2, 0), 3000])
    assert (list(sampler), sampler.state_dict()) == (list(plain := make()), plain.state_dict())


@pytest.mark.parametrize(("size", "window"), [(1024, 1), (512, 2), (128, 8), (2000, 2)])
@pytest.mark.parametrize("weight", [1, 99])
def test_a_chunked_source_decodes_each_chunk_once_with_room_for_three_windows(size, window, weight):
    sources = [gs.ChunkSampler([size] * 64, window=window), 10**9]
    indices = gs.MixtureSampler(sources, [weight, 1], num_samples=60 * size, seed=0).indices().numpy()
    chunks, read = indices[indices < 64 * size] // size, functools.lru_cache(3 * window)(lambda chunk: None)
    list(map(read, chunks.tolist()))
    assert read.cache_info().misses == len(set(chunks)) and len(set(indices)) == len(indices)


def test_a_source_that_has_been_read_is_refused():
    take(source := gs.ChunkSampler([5, 5], seed=0), 3)
    with pytest.raises(ValueError, match=r"sizes\[0\] is not at its start"):
        gs.MixtureSampler([source, 3])


class EvenSampler(gs.RandomSampler):
    def __iter__(self):
        return (index for index in super().__iter__() if index % 2 == 0)


@pytest.mark.parametrize(
    "source", [gs.SubsetRandomSampler([5, 1]), torch.utils.data.WeightedRandomSampler([1, 2], 2), EvenSampler(8)]
)
def test_a_source_of_which_only_the_len_could_be_used_is_refused(source):
    with pytest.raises(TypeError, match=r"sizes\[0\] is a \w+Sampler, of which a mixture could use only the len"):
        gs.MixtureSampler([source, 3], seed=0)


def test_samplers_that_are_in_no_list_or_dict_are_not_taken_for_their_sizes():
    sources = {"a": gs.WeightedRandomSampler([1, 0]), "b": gs.SequentialSampler(4)}
    for given in (sources.values(), pytest.importorskip("pandas").Series(sources)):
        with pytest.raises(TypeError, match="of samplers.*pass a list or a dict"):
            gs.MixtureSampler(given, seed=0)


def test_a_source_with_lanes_of_its_own_warns():
    with pytest.warns(UserWarning, match=r"lanes of sizes\[0\] do not keep to their ranks"):
        assert sorted(gs.MixtureSampler([gs.ChunkSampler([1, 1], lanes=2), 3], seed=0)) == list(range(5))


def test_new_weights_for_a_source_are_refused():
    sampler = gs.MixtureSampler([source := gs.WeightedRandomSampler([1, 0]), 3], seed=0)
    with warnings.catch_warnings(action="error"):
        list(sampler)
    source.set_weights([0, 1])
    with pytest.raises(ValueError, match=r"sizes\[0\] has been given new weights"):
        list(sampler)


def test_a_state_of_another_seed_for_a_source_is_refused():
    first, second = (gs.MixtureSampler([3, gs.ChunkSampler([4, 4], seed=seed)], seed=0) for seed in (1, 2))
    with pytest.raises(ValueError, match="source 1 had another sampler or seed"):
        second.load_state_dict(first.state_dict())
