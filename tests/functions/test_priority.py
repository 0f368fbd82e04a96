import copy
import io
import math
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from bench.quality import chi_square
from support import SIGMAS


def listed(draws):
    return tuple(part.tolist() for part in draws)


def filled(priorities, **options):
    sampler = gs.PrioritySampler(len(priorities), **{"seed": 1} | options)
    sampler.update(range(len(priorities)), priorities)
    return sampler


@pytest.mark.parametrize("capacity", [1, 8, 9, 700])
def test_draws_and_probabilities_are_the_formats_after_any_updates(device, capacity):
    random, priorities = np.random.default_rng(capacity), [0.0] * capacity
    sampler, drawn = gs.PrioritySampler(capacity, seed=3, device=device), 0
    for count in (1, 600, 20):
        indices, values = random.integers(capacity, size=count), 10 ** random.uniform(-15, 15, count)
        sampler.update(torch.from_numpy(indices).to(device), torch.from_numpy(values).to(device))
        for index, value in zip(indices, values.tolist(), strict=True):
            priorities[index] = value
        found = sampler.sample(count // 4)
        assert listed(found) == reference.priority_draws(3, priorities, drawn, count // 4)
        assert [(part.device, part.dtype) for part in found] == [(device, torch.int64), (device, torch.float64)]
        drawn += count // 4
    assert sampler.state_dict()["priorities"].tolist() == priorities


def test_slots_are_drawn_in_proportion_to_their_priorities():
    priorities = np.arange(100) % 7
    counts = np.bincount(filled(priorities).sample(10**5)[0], minlength=100)
    assert not counts[priorities == 0].any()
    assert chi_square(counts[priorities > 0], priorities[priorities > 0] / priorities.sum()) < SIGMAS


def test_after_a_million_updates_the_sums_are_a_fresh_builds_and_no_empty_slot_is_drawn():
    """Sums kept by adding differences drift, and then lead to empty slots (pytorch/rl#2230)."""
    random, sampler = np.random.default_rng(0), gs.PrioritySampler(5000, seed=0)
    for _ in range(1000):
        sampler.update(
            random.integers(3000, size=1000), 10 ** random.uniform(-15, 15, 1000) * (random.random(1000) < 0.8)
        )
    priorities = sampler.state_dict()["priorities"]
    fresh = gs.PrioritySampler(5000)
    fresh.load_state_dict(sampler.state_dict())
    assert sampler._tree.tolist() == fresh._tree.tolist() == np.concatenate(reference.sum_tree(priorities)).tolist()
    assert priorities[sampler.sample(10**6)[0]].min() > 0
    sampler.update(range(1, 3000), 0)
    sampler.update(0, 1e-15)
    assert listed(sampler.sample(1000)) == ([0] * 1000, [1.0] * 1000)


def test_a_target_that_rounds_up_to_the_total_reaches_no_empty_slot(kernels, device):
    """A root above its leaves' sum stands for that rounding, which is too rare to meet."""
    tree = torch.tensor([0, 1, 0, 1, 0, 0, 5], dtype=torch.float64, device=device)
    out, status = torch.empty(99, dtype=torch.int64, device=device), torch.zeros(4, dtype=torch.int64, device=device)
    kernels.priority_draws(out, tree.new_empty(99), tree, status, 6, 0)
    assert set(out.tolist()) == {1, 3}


@pytest.mark.parametrize(
    ("indices", "priorities"),
    [
        ([2, 0], [3, 1]),
        (list(torch.tensor([2, 0])), list(torch.tensor([3.0, 1.0], requires_grad=True))),
        (np.array([2, 0], ">u2"), np.float16([3, 1])),
        (torch.tensor([2, 9, 0], dtype=torch.int32)[::2], torch.tensor([[3.0], [1.0]], requires_grad=True)),
        (torch.tensor([[2, 2], [0, 2]]), torch.tensor([[9, 8], [1, 3]]).bfloat16()),
    ],
)
def test_updates_take_what_a_training_loop_has(device, indices, priorities):
    sampler = gs.PrioritySampler(4, device=device)
    sampler.update([], [])
    sampler.update(range(3), torch.tensor(0.5, device=device))
    sampler.update(indices, priorities)
    assert sampler.state_dict()["priorities"].tolist() == [1, 0.5, 3, 0]


@pytest.mark.parametrize(
    ("error", "message", "index", "priority"),
    [
        (IndexError, r"indices\[300\] is 5, and the slots are 0 to 4", 5, 1.0),
        (IndexError, r"indices\[300\] is -1", -1, 1.0),
        (ValueError, r"priorities\[300\] is -2.0", 0, -2.0),
        (ValueError, r"priorities\[300\] is nan", 0, math.nan),
        (ValueError, r"priorities\[300\] is inf", 0, math.inf),
        (ValueError, r"priorities\[300\] is 1e\+300: a priority must be from 0 to 2\^990", 0, 1e300),
    ],
)
def test_a_bad_update_changes_nothing_and_is_reported_once(device, error, message, index, priority):
    sampler, reached = filled([1, 2, 0, 3, 4], device=device), []
    with pytest.raises(error, match=message):
        sampler.update([2] * 300 + [index, 77], [5.0] * 300 + [priority, 1])
        sampler.update([9], [1])
        reached.append(True)
        sampler.load_state_dict(filled([1, 2, 0, 3, 4]).state_dict())
        sampler.state_dict()
    assert bool(reached) == (device.type == "cuda")
    sampler.check()
    assert listed(sampler.sample(50)) == listed(filled([1, 2, 0, 3, 4]).sample(50))


def test_sampling_when_all_are_zero_is_reported_and_counts_no_draw(device):
    sampler = filled([0, -0.0], device=device)
    with pytest.raises(RuntimeError, match="all priorities were 0"):
        assert sampler.sample(3)[1].isnan().all() and device.type == "cuda"
        sampler.check()
    assert sampler.state_dict()["draws"] == 0


def test_a_state_resumes_exactly_on_either_device(device):
    for old, new in [(device, "cpu"), ("cpu", device)]:
        first, second, file = filled(np.arange(99) / 7, device=old), gs.PrioritySampler(99, device=new), io.BytesIO()
        first.sample(11)
        torch.save(state := first.state_dict(), file)
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        for sampler in (first, second):
            sampler.update([5], [100])
        assert listed(first.sample(40)) == listed(second.sample(40)) and state["priorities"][5] == 5 / 7


def test_a_state_of_format_1_goes_on():
    sampler = gs.PrioritySampler(4)
    sampler.load_state_dict(
        {"format": 1, "seed": 2**63, "draws": 5, "priorities": torch.tensor([1.0, 0, 2, 5]).double()}
    )
    assert listed(sampler.sample(20)) == reference.priority_draws(2**63, [1, 0, 2, 5], 5, 20)


def test_a_new_seed_applies_from_the_next_draw(device):
    sampler = filled([1, 0, 2, 5], device=device)
    sampler.sample(5)
    sampler.seed = 2**63
    with pytest.raises(ValueError, match="seed"):
        sampler.seed = -1
    assert listed(sampler.sample(20)) == reference.priority_draws(2**63, [1, 0, 2, 5], 5, 20)
    assert sampler.seed == sampler.state_dict()["seed"] == 2**63


def test_a_copy_has_priorities_and_draws_of_its_own():
    sampler = filled([1, 2, 3])
    twins = [copy.copy(sampler), copy.deepcopy(sampler), pickle.loads(pickle.dumps(sampler))]
    expected = listed(sampler.sample(20))
    sampler.update(0, 50)
    assert [listed(twin.sample(20)) for twin in twins] == [expected] * 3


class Drawing:
    def __init__(self):
        self.sampler = filled([1, 2])

    def __getitem__(self, index):
        with pytest.warns(UserWarning, match="copy in a DataLoader's worker"):
            return self.sampler.sample(1)[0]


def test_a_mask_is_never_silently_read_as_indices():
    sampler = gs.PrioritySampler(300)
    with pytest.raises(TypeError, match="For a mask, pass"):
        sampler.update(torch.tensor([1, 0, 1], dtype=torch.uint8), 1.0)
    with pytest.raises(TypeError, match="For a mask, pass"):
        sampler.update([True, False], 1.0)
    with pytest.raises(ValueError, match=r"priorities\[1\] is masked"):
        sampler.update([0, 1], np.ma.array([1.0, 2.0], mask=[0, 1]))
    with warnings.catch_warnings(action="error"):
        sampler.update(torch.tensor([1, 0, 2], dtype=torch.int8), 1.0)


def test_drawing_in_a_worker_warns():
    assert len(list(torch.utils.data.DataLoader(Drawing(), sampler=[0], num_workers=1))) == 1


@pytest.mark.parametrize(
    ("message", "change"),
    [
        (r"shape \(2,\), and capacity is 3", {"priorities": torch.ones(2)}),
        (r"\[1\] is nan", {"priorities": torch.tensor([1, math.nan, 1])}),
        (r"state\['draws'\] must be at least 0", {"draws": -1}),
        ("upgrade", {"format": 2}),
        ("unknown keys 'epoch'", {"epoch": 0}),
    ],
)
def test_a_damaged_state_changes_nothing(message, change):
    sampler = filled([1, 2, 3])
    with pytest.raises(ValueError, match=message):
        sampler.load_state_dict(filled([9, 9, 9], seed=2).state_dict() | change)
    assert listed(sampler.sample(20)) == listed(filled([1, 2, 3]).sample(20))


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("capacity must be at least 1", lambda: gs.PrioritySampler(0)),
        (r"capacity must be at most 2\^31 - 1", lambda: gs.PrioritySampler(2**31)),
        ("device must be the CPU or a CUDA device", lambda: gs.PrioritySampler(1, device="meta")),
        ("count must be at least 0", lambda: filled([1]).sample(-1)),
        ("indices must be integers other than uint8, got torch.bool", lambda: filled([1]).update([True], [1])),
        ("indices must be integers other than uint8, got torch.float", lambda: filled([1]).update([0.0], [1])),
        ("priorities must be a tensor, an array or a list", lambda: filled([1]).update([0], [None])),
        (r"got shape \(2, 2\) for indices of \(2,\)", lambda: filled([1]).update([0, 0], torch.ones(2, 2))),
        (r"got shape \(1,\) for indices of \(2,\)", lambda: filled([1]).update([0, 0], [1])),
    ],
)
def test_bad_arguments_are_refused(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_draws_are_possible_ones_while_another_thread_updates():
    sampler, done, slots = gs.PrioritySampler(4096, seed=1), threading.Event(), np.arange(0, 4096, 2)
    sampler.update(slots, 1.0)

    def update():
        random = np.random.default_rng(0)
        while not done.is_set():
            sampler.update(slots, random.lognormal(0, 9, len(slots)))

    (thread := threading.Thread(target=update)).start()
    try:
        drawn, shares = map(torch.cat, zip(*(sampler.sample(256) for _ in range(1000)), strict=True))
    finally:
        done.set()
        thread.join()
    assert not (drawn % 2).any() and ((shares > 0) & (shares <= 1)).all()


def test_the_smallest_positive_priority_and_the_total_are_the_current_ones(device):
    sampler = gs.PrioritySampler(99, device=device)
    total = sampler.total
    assert (sampler.smallest.item(), total.item()) == (torch.inf, 0)
    sampler.update([3, 50, 98], [5.0, 0.25, 2.0])
    assert (sampler.smallest.item(), sampler.total.item(), total.item()) == (0.25, 7.25, 0)
    sampler.update([50], 0.0)
    assert (sampler.smallest.item(), sampler.smallest.device) == (2, device)


class Replay(torch.utils.data.Dataset):
    def __init__(self):
        self.sampler = gs.PrioritySampler(9)
        self.sampler.update([1], 1.0)

    def __getitem__(self, _):
        with pytest.warns(UserWarning, match="worker"):
            return self.sampler.sample(1)[0]


@pytest.mark.slow
def test_a_copy_in_a_spawned_worker_warns_too():
    loader = torch.utils.data.DataLoader(Replay(), None, sampler=[0], num_workers=1, multiprocessing_context="spawn")
    assert [batch.tolist() for batch in loader] == [[1]]


def test_the_largest_priority_is_the_current_one(device):
    sampler = gs.PrioritySampler(99, device=device)
    sampler.update([3, 98], [5.0, 2.0])
    sampler.update([3], [1.0])
    sampler.update([7], sampler.largest)
    assert (sampler.largest.device, sampler.state_dict()["priorities"][7]) == (device, 2)
