import math
import pickle
import warnings

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from bench.quality import chi_square
from gpusample import GroupedBatchSampler
from gpusample.compat.yourmt3 import DistributedSamplerWrapper
from support import SIGMAS, interleave, take

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, pytest.importorskip("hypothesis.strategies")

pytestmark = pytest.mark.filterwarnings("ignore:this GroupedBatchSampler has together")

by_length = GroupedBatchSampler.by_length
RANDOM = np.random.default_rng(0)
LENGTHS, GROUPS = np.ceil(RANDOM.lognormal(4, 0.8, 300)).astype(int), RANDOM.choice(list("abcde"), 300).tolist()
KINDS = {
    "groups": lambda **options: GroupedBatchSampler(GROUPS, 8, **{"seed": 1} | options),
    "size": lambda **options: by_length(LENGTHS, 8, **{"seed": 1} | options),
    "budget": lambda **options: by_length(LENGTHS, max_tokens=900, **{"seed": 1} | options),
}
every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def flat(batches):
    return [index for batch in batches for index in batch]


@pytest.mark.parametrize("together", [1, 4, 1000])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_the_formats(device, kind, together):
    limits = (None, 900) if kind == "budget" else (8, None)
    buckets = (
        reference.group_buckets(GROUPS, 8) if kind == "groups" else reference.length_buckets(LENGTHS.tolist(), *limits)
    )
    length, batch = reference.grouped(1, buckets, together)
    sampler, expected = (
        KINDS[kind](together=together, epoch_size=50, device=device),
        reference.read(batch, length, 0, 50, 1, 50),
    )
    sampler.set_epoch(1)
    assert list(sampler) == expected
    found = sampler.indices(7, 9, epoch=1)
    assert (found.tolist(), found.device) == (flat(expected[7:16]), device)


NUMBERS = st.integers(0, 40) | st.floats(0, 40) | st.sampled_from([0.1, 0.1 + 1e-12, 40 / 3, 1e-300])


@hypothesis.settings(max_examples=200)
@given(st.lists(NUMBERS, min_size=1, max_size=90), st.none() | st.integers(1, 9), st.sampled_from([None, 40, 99.9]))
def test_any_lengths_come_once_an_epoch_within_both_limits(lengths, size, budget):
    hypothesis.assume(size or budget)
    sampler = by_length(lengths, size, max_tokens=budget, together=3, seed=0)
    count, batch = reference.grouped(0, reference.length_buckets(lengths, size, budget), 3)
    for epoch in range(2):
        batches = list(sampler)
        assert batches == [batch(epoch, position) for position in range(count)] and len(sampler) == count
        assert sorted(flat(batches)) == list(range(len(lengths)))
        assert max(map(len, batches)) <= (size or math.inf)
        assert max(len(batch) * max(lengths[i] for i in batch) for batch in batches) <= (budget or math.inf)


def test_a_length_that_float32_rounds_down_does_not_break_the_budget():
    batches = by_length([1.0] * 50 + [1 + 1e-12] + [1.0] * 50, max_tokens=10, seed=0)
    assert max(len(batch) for batch in batches if 50 in batch) == 9


def test_each_batch_is_of_one_group_and_each_group_has_at_most_one_short_one():
    batches = list(KINDS["groups"]())
    assert all(len({GROUPS[i] for i in batch}) == 1 for batch in batches)
    short = [GROUPS[batch[0]] for batch in batches if len(batch) < 8]
    assert sorted(short) == [name for name in "abcde" if GROUPS.count(name) % 8]


def test_what_holds_the_values_and_what_groups_are_called_change_nothing():
    pandas, codes = pytest.importorskip("pandas"), [-ord(name) for name in GROUPS]
    groups = [np.array(GROUPS), pandas.Series(GROUPS, index=range(300, 0, -1)), pandas.Categorical(GROUPS), codes]
    groups += [torch.tensor(codes), np.array(codes) / 7, [(code, "x") for code in codes]]
    pairs = torch.tensor([[1, code] for code in codes])
    groups += [pairs, list(pairs), list(map(tuple, pairs)), pandas.DataFrame(pairs.numpy())]
    assert all(list(GroupedBatchSampler(one, 8, seed=1)) == list(KINDS["groups"]()) for one in groups)
    lengths = [
        LENGTHS.tolist(),
        LENGTHS.astype(">u2"),
        LENGTHS / 1,
        pandas.Series(LENGTHS),
        torch.tensor(LENGTHS).short(),
    ]
    assert all(list(by_length(one, max_tokens=900.0, seed=1)) == list(KINDS["budget"]()) for one in lengths)


@every_kind
def test_batches_are_made_anew_each_epoch(make):
    sampler = make()
    first, second = ({frozenset(batch) for batch in sampler if len(batch) > 4} for _ in range(2))
    assert len(first & second) <= 1 < len(first)


def test_over_epochs_each_pair_of_a_group_meets_equally_often_and_each_batch_comes_last():
    batches = take(GroupedBatchSampler([0] * 6, 2, seed=0, endless=True), 9000)
    assert chi_square(np.unique(np.sort(batches) @ [6, 1], return_counts=True)[1]) < SIGMAS
    last = take(GroupedBatchSampler(range(7), 1, together=3, seed=0, endless=True), 7000)[6::7]
    values, counts = np.unique(last, return_counts=True)
    assert values.tolist() == [0, 3, 6] and chi_square(counts) < SIGMAS


@every_kind
@pytest.mark.parametrize("world", [2, 7, 100])
@pytest.mark.parametrize("drop_last", [False, True])
def test_all_ranks_take_the_same_number_of_steps(make, world, drop_last):
    whole = list(make(drop_last=drop_last))
    samplers = [make(rank=rank, num_replicas=world, drop_last=drop_last) for rank in range(world)]
    parts, steps = [list(sampler) for sampler in samplers], (math.floor if drop_last else math.ceil)(len(whole) / world)
    assert {len(part) for part in parts} == {len(sampler) for sampler in samplers} == {steps}
    assert interleave(parts) == (whole * 9)[: steps * world]


@pytest.mark.parametrize("kind", ["groups", "size"])
def test_drop_last_gives_whole_batches_and_drops_other_items_each_epoch(kind):
    sampler = KINDS[kind](drop_last=True)
    batches = [batch for _ in range(12) for batch in sampler]
    assert set(map(len, batches)) == {8} and len(set(flat(batches))) == 300


@pytest.mark.parametrize(("groups", "message"), [([1, "1"], "1 and '1'.*one class"), ([1, 1.0, "a"], "two classes")])
def test_groups_whose_text_and_value_disagree_are_refused(groups, message):
    with pytest.raises(ValueError, match=message):
        gs.GroupedBatchSampler(groups, 2)
    with warnings.catch_warnings(action="error"):
        gs.GroupedBatchSampler([1, 1, "a", np.str_("a")], 2)


@pytest.mark.parametrize("stateful", [False, True])
def test_batches_that_a_loader_batches_again_warn(stateful):
    kind = torch.utils.data.DataLoader
    if stateful:
        kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    sampler, data = gs.GroupedBatchSampler([0, 1] * 4, 2, seed=0), torch.arange(8)
    with pytest.warns(UserWarning, match="batched again.*batch_sampler="):
        list(kind(data, sampler=sampler))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*batched again")
        assert len(list(kind(data, batch_sampler=sampler))) == len(list(kind(data, None, sampler=sampler))) == 4


@pytest.mark.parametrize("batcher", [gs.BatchSampler, torch.utils.data.BatchSampler])
def test_batches_that_gpusamples_loader_gets_batched_again_warn(batcher):
    batches = batcher(gs.GroupedBatchSampler([0, 1] * 4, 2, seed=0), 2, False)
    with pytest.warns(UserWarning, match="batched again"):
        list(gs.DataLoader(torch.arange(8), batch_sampler=batches))


@pytest.mark.parametrize("groups", [[2**53, 2**53 + 1, 0.5], [np.int64(2**60), np.uint64(2**60 + 1), 3]])
def test_large_groups_of_several_types_stay_apart(groups):
    assert sorted(gs.GroupedBatchSampler(groups, 9, seed=0)) == [[0], [1], [2]]


def test_a_group_that_drop_last_would_never_draw_warns():
    with pytest.warns(UserWarning, match="leaves out 2 items in every epoch, from item 4 on"):
        assert sorted(flat(GroupedBatchSampler(["a", "a", "a", "a", "b", "c"], 2, True))) == [0, 1, 2, 3]
    with pytest.warns(UserWarning, match="leaves out 1 items"):
        assert list(empty := by_length([3], 2, drop_last=True)) == [] and empty.summary().split()[-2:] == [
            "batches",
            "0",
        ]


@every_kind
def test_a_state_resumes_on_any_world_size(make):
    before = make(together=4, rank=1, num_replicas=4, seed=5)
    before.set_epoch(2)
    take(before, 3)
    after = [make(together=4, rank=rank, num_replicas=3, pad=False) for rank in range(3)]
    for sampler in after:
        sampler.load_state_dict(before.state_dict())
    whole = make(together=4, seed=5)
    whole.set_epoch(2)
    assert interleave([list(pickle.loads(pickle.dumps(sampler))) for sampler in after]) == list(whole)[12:]


def test_a_state_of_other_batches_is_refused():
    state, changed = KINDS["size"]().state_dict(), np.append(LENGTHS[1:], 1)
    for name, sampler in [("buckets", by_length(changed, 8)), ("batches", by_length(LENGTHS, 9))]:
        with pytest.raises(ValueError, match=f"{name} is .* in the state"):
            sampler.load_state_dict(state)


def test_lengths_need_little_padding_and_together_keeps_a_step_alike():
    lengths = np.ceil(RANDOM.lognormal(5, 0.9, 200_000)).clip(max=16_384)

    def waste(sampler, world):
        costs = np.array([len(batch) * lengths[batch].max() for batch in sampler])
        return np.resize(costs, (-(-len(costs) // world), world)).max(1).sum() * world / lengths.sum()

    assert waste(by_length(lengths, 32, seed=0), 1) < 1.05 < 2 < waste(by_length(lengths, 32, seed=0), 8)
    assert waste(by_length(lengths, 32, together=8, seed=0), 8) < 1.1
    assert lengths.sum() / len(by_length(lengths, max_tokens=16_384)) / 16_384 > 0.92


@pytest.mark.filterwarnings("error")
def test_zero_lengths_and_one_item_work():
    assert sorted(map(len, by_length([0] * 5, 2, max_tokens=9, seed=0))) == [1, 2, 2]
    assert sorted(flat(by_length([0, 0, -0.0], max_tokens=9, seed=0))) == [0, 1, 2]
    assert list(by_length([9], max_tokens=9, seed=0, rank=2, num_replicas=3)) == list(GroupedBatchSampler(["a"], 4))


def test_the_summary_has_the_padding_and_the_budgets_use():
    sampler = KINDS["budget"]()
    text, batches = sampler.summary(), list(sampler)
    found = {line[:20].strip(): line[20:].strip() for line in text.splitlines()}
    sizes, padded = list(map(len, batches)), sum(len(batch) * LENGTHS[batch].max() for batch in batches)
    assert found == {
        "items": "300",
        "buckets": str(len(reference.length_buckets(LENGTHS.tolist(), None, 900))),
        "batches": str(len(batches)),
        "batch size": f"{min(sizes)} to {max(sizes)}, mean {np.mean(sizes):.1f}",
        "padded / real tokens": f"{padded / LENGTHS.sum():.3f}",
        "real tokens / budget": f"{LENGTHS.sum() / len(batches) / 900:.3f}",
    }
    assert KINDS["groups"]().summary().split()[:4] == ["items", "300", "groups", "5"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["gpusample", "torchdata"])
def test_a_loader_resumes_at_its_next_batch(kind, workers):
    made = (
        gs.DataLoader
        if kind == "gpusample"
        else pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    )

    def loader():
        return made(range(300), batch_sampler=KINDS["budget"](), num_workers=workers, collate_fn=list)

    first, second, expected = loader(), loader(), list(KINDS["budget"]())
    assert take(first, 5) == expected[:5]
    second.load_state_dict(first.state_dict())
    assert (len(second), list(second)) == (len(expected), expected[5:])


def test_it_serves_torchs_loader_and_a_wrapper():
    make, expected = KINDS["size"], list(KINDS["size"]())
    assert list(torch.utils.data.DataLoader(range(300), batch_sampler=make(), collate_fn=list)) == expected
    assert list(gs.DataLoader(torch.arange(300), None, sampler=make(), collate_fn=torch.Tensor.tolist)) == expected
    assert sorted(DistributedSamplerWrapper(make())) == sorted(expected)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (
            r"lengths\[2\] is 11, which is more than max_tokens=10; 2 items",
            lambda: by_length([1, 10, 11, 12], max_tokens=10),
        ),
        (r"lengths\[0\] is 0.1.*more than max_tokens", lambda: by_length(np.float32([0.1]), max_tokens=0.1)),
        (r"lengths\[1\] is -1", lambda: by_length([1, -1], 2)),
        (r"lengths\[1\] is nan", lambda: by_length([1, math.nan], 2)),
        (r"lengths\[1\] is inf", lambda: by_length(torch.tensor([1, math.inf]), 2)),
        (r"lengths\[1\] is None", lambda: by_length([1, None], 2)),
        ("lengths must have one dimension", lambda: by_length([[1, 2], [3]], 2)),
        ("lengths must be a sequence of real numbers", lambda: by_length(["some", "text"], 2)),
        (r"len\(lengths\) must be at least 1", lambda: by_length([], 2)),
        (r"len\(lengths\) must be at most 2\^31 - 1", lambda: by_length(np.broadcast_to(1, 2**31), 2)),
        ("give batch_size, max_tokens or both", lambda: by_length([1])),
        ("max_tokens must be above 0", lambda: by_length([0], max_tokens=0)),
        ("max_tokens must be finite", lambda: by_length([0], max_tokens=math.inf)),
        ("batch_size must be at least 1", lambda: by_length([1], 0)),
        ("batch_size must be an integer", lambda: GroupedBatchSampler([1], None)),
        ("together must be at least 1", lambda: by_length([1], 1, together=0)),
        (r"groups\[1\] is None", lambda: GroupedBatchSampler(["a", None], 1)),
        (r"groups\[1\] is NaN", lambda: GroupedBatchSampler([1, math.nan], 1)),
        ("groups must be all numbers or all strings", lambda: GroupedBatchSampler([1, None], 1)),
        (r"groups\[1\] is \(2, nan\)", lambda: GroupedBatchSampler([(1, 1), (2, math.nan)], 1)),
        ("groups must be a list", lambda: GroupedBatchSampler({"a": [0]}, 1)),
        ("pass it as batch_sampler=", lambda: gs.DataLoader(range(1), sampler=by_length([1], 1))),
        ("Make a new one with batch_size=", lambda: setattr(by_length([1], 1), "batch_size", 2)),
        ("Make a new one with drop_last=", lambda: setattr(by_length([1], 1), "drop_last", True)),
    ],
)
def test_bad_arguments_are_refused(message, call):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        call()
