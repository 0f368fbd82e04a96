"""Each rule for epochs in docs/loops.md, and the saved state."""

import copy
import io
import itertools
import json
import warnings

import pytest
import torch

import gpusample as gs
from gpusample.reading.ranks import Ranks
from stacks import point
from support import ROOT, SAMPLERS, WEIGHTS, take

N = 20


def make(**common):
    return gs.RandomSampler(N, seed=1, **common)


def epoch(number):
    return list(gs.Permutation(N, 1, epoch=number))


def saved(number, position):
    return make().state_dict() | {"epoch": number, "position": position}


def test_a_finished_iteration_leads_to_the_next_epoch():
    sampler = make()
    assert [list(sampler), take(sampler, N), list(sampler)] == [epoch(0), epoch(1), epoch(2)]


@pytest.mark.filterwarnings("ignore:.*same shuffled epoch")
def test_with_set_epoch_a_finished_iteration_leads_to_the_epoch_last_set():
    sampler = make()
    sampler.set_epoch(4)
    assert list(sampler) == list(sampler) == epoch(4)
    iterator = iter(sampler)
    first = next(iterator)
    sampler.set_epoch(2)
    assert [first, *iterator] == epoch(4)
    assert list(sampler) == list(sampler) == epoch(2)


@pytest.mark.parametrize("endless", [False, True])
def test_a_loop_that_is_left_from_a_loaded_place_is_replayed_once_and_a_stream_never(endless):
    sampler = make(endless=endless)
    sampler.seek(3)
    expected = [epoch(0)[3:5], epoch(0)[5:7], epoch(0)[7:9]] if endless else [epoch(0)[3:5]] * 2 + [epoch(1)[:2]]
    assert [take(sampler, 2) for _ in range(3)] == expected


def test_assigning_the_epoch_sets_it():
    sampler = make()
    sampler.epoch = 5
    assert (sampler.epoch, list(sampler)) == (5, epoch(5))


def test_a_load_gives_an_unseeded_sampler_the_seed_that_ranks_need(monkeypatch):
    sampler = gs.RandomSampler(N)
    monkeypatch.setattr(Ranks, "resolve", lambda self, iterating=False: (1, 2))
    with pytest.raises(ValueError, match="no seed"):
        list(sampler)
    sampler.load_state_dict(saved(3, 4))
    assert list(sampler) == epoch(3)[5::2]


def test_padding_is_counted_from_where_a_run_resumes():
    samplers = [make(rank=rank, num_replicas=4) for rank in range(4)]
    assert [sampler.num_padded for sampler in samplers] == [0, 0, 0, 0]
    for sampler in samplers:
        sampler.load_state_dict(saved(0, 6))
    assert [sampler.num_padded for sampler in samplers] == [0, 0, 1, 1]
    assert [list(sampler)[-1] for sampler in samplers] == epoch(0)[-2:] + epoch(0)[:2]


def test_breaking_out_of_every_epoch_is_quiet_with_set_epoch():
    sampler = make()
    with warnings.catch_warnings(action="error"):
        for number in range(5):
            sampler.set_epoch(number)
            assert take(sampler, 3) == epoch(number)[:3]


@pytest.mark.parametrize(
    ("position", "asked", "first", "second"),
    [
        (7, None, epoch(3)[7:], epoch(4)),
        (N, None, epoch(4), epoch(5)),
        (7, 3, epoch(3)[7:], epoch(3)),
        (N, 3, [], epoch(3)),
        (7, 5, epoch(5), epoch(5)),
        (N, 4, epoch(4), epoch(4)),
        (7, 0, epoch(3)[7:], epoch(4)),
        (N, 0, epoch(4), epoch(5)),
    ],
)
@pytest.mark.parametrize("load_first", [False, True])
def test_a_load_meets_set_epoch(position, asked, first, second, load_first):
    sampler = make()
    calls = [lambda: sampler.load_state_dict(saved(3, position)), lambda: asked is None or sampler.set_epoch(asked)]
    for call in calls if load_first else reversed(calls):
        call()
    assert point(sampler) == ((asked, 0) if asked and asked > 3 else (3, position))
    assert (list(sampler), list(sampler)) == (first, second)


def test_set_epoch_counts_only_if_no_sample_was_drawn_since():
    sampler = make()
    sampler.set_epoch(9)
    take(sampler, 2)
    sampler.load_state_dict(saved(3, 7))
    assert list(sampler) == epoch(3)[7:]


def test_a_peek_after_a_load_loses_nothing():
    sampler = make()
    sampler.load_state_dict(saved(3, 7))
    take(sampler, 2)
    sampler.set_epoch(3)
    assert point(sampler) == (3, 7)
    assert list(sampler) == epoch(3)[7:]


def test_a_load_is_spent_once_its_epoch_is_over_or_left():
    for leave in (list, lambda sampler: (sampler.set_epoch(4), take(sampler, 2))):
        sampler = make()
        sampler.load_state_dict(saved(3, 7))
        leave(sampler)
        sampler.set_epoch(1)
        assert list(sampler) == epoch(1)


@pytest.mark.parametrize(("loaded", "position", "first"), [(4, 7, 4), (4, N, 5), (1, 7, 1)])
def test_a_count_of_epochs_that_starts_below_the_loaded_one_goes_on_from_it(loaded, position, first):
    sampler = make()
    sampler.load_state_dict(saved(loaded, position))
    for count in range(7):
        sampler.set_epoch(count)
        assert list(sampler) == epoch(first + count)[0 if count else position % N :]


def test_any_other_number_and_any_load_end_that_count():
    for end in (lambda s: (s.set_epoch(9), list(s)), lambda s: (s.set_epoch(1), s.load_state_dict(saved(1, 0)))):
        sampler = make()
        sampler.load_state_dict(saved(4, 7))
        sampler.set_epoch(0)
        list(sampler)
        end(sampler)
        sampler.set_epoch(1)
        assert list(sampler) == epoch(1)


def test_a_count_that_skips_a_number_is_taken_literally():
    sampler = make()
    sampler.load_state_dict(saved(4, 7))
    sampler.set_epoch(0)
    list(sampler)
    sampler.set_epoch(2)
    assert list(sampler) == epoch(2)


@pytest.mark.parametrize(
    ("outer", "inner", "reached"), [(4, 1, (0, 4)), (4, 3, (1, 3)), (4, 5, (1, 5)), (1, 2, (0, 2))]
)
def test_an_iterator_that_is_held_has_been_left_unless_the_next_takes_only_one_batch(outer, inner, reached):
    take(loop := iter(sampler := make()), outer)
    for _ in itertools.islice(sampler, inner):
        pass
    assert (point(sampler), point(loop)) == (reached, (0, outer))


def test_a_shifted_count_outlasts_a_seek_but_not_the_loaded_epochs_own_number():
    sampler = make()
    sampler.load_state_dict(saved(1, 7))
    sampler.set_epoch(0)
    take(sampler, 2)
    twin = copy.copy(sampler)
    twin.set_epoch(1)
    assert list(twin) == epoch(1)[7:]
    sampler.seek(9)
    assert list(sampler) == epoch(1)[9:]
    sampler.set_epoch(1)
    assert list(sampler) == epoch(2)


def test_an_older_iteration_that_ends_has_moved_last():
    take(older := iter(sampler := make()), N)
    take(newer := iter(sampler), 1)
    assert (sampler.epoch, list(older), point(sampler), point(newer)) == (1, [], (0, N), (1, 1))


def test_a_loop_that_is_sent_to_the_end_of_an_earlier_epoch_goes_on_with_the_next():
    (sampler := make()).set_epoch(3)
    take(loop := iter(sampler), 5)
    sampler.load_state_dict(saved(1, N))
    assert list(loop) == epoch(2)


def test_one_step_of_a_newly_set_epoch_is_no_look():
    take(loop := iter(sampler := make()), 4)
    sampler.set_epoch(5)
    for _ in sampler:
        break
    assert (point(sampler), point(loop)) == ((5, 1), (0, 4))


def test_seek_acts_as_a_load_of_the_current_epoch():
    sampler = make()
    list(sampler)
    sampler.seek(5)
    assert (list(sampler), list(sampler)) == (epoch(1)[5:], epoch(2))
    sampler.seek(N)
    assert list(sampler) == epoch(4)


def test_iter_binds_nothing_until_the_first_next():
    sampler = make()
    unused, iterator = iter(sampler), iter(sampler)
    sampler.load_state_dict(saved(2, 4))
    assert point(unused) == (2, 4)
    assert list(iterator) == epoch(2)[4:]


@pytest.mark.filterwarnings("ignore:.*side by side")
def test_the_state_follows_the_iterator_that_moved_last_and_each_has_its_own():
    sampler = make(rank=1, num_replicas=3)
    older, newer = iter(sampler), iter(sampler)
    take(older, 4), take(newer, 1)  # on several ranks, the first loop that is left is replayed
    take(older, 1)
    assert (point(sampler), point(newer), point(older)) == ((0, 15), (0, 3), (0, 15))


def test_a_running_iterator_can_load():
    iterator = iter(make())
    take(iterator, 3)
    iterator.load_state_dict(saved(2, 4))
    assert list(iterator) == epoch(2)[4:]


def test_an_endless_state_counts_on():
    sampler, resumed = make(endless=True), make(endless=True)
    take(sampler, 45)
    resumed.load_state_dict(sampler.state_dict())
    resumed.set_epoch(0)
    assert take(resumed, 15) == epoch(2)[5:]


@pytest.mark.parametrize("kind", SAMPLERS)
def test_a_state_survives_json_and_torch_save(kind):
    sampler = SAMPLERS[kind](seed=2**64 - 1)
    take(sampler, 4)
    state, file = sampler.state_dict(), io.BytesIO()
    torch.save(state, file)
    assert list(state) == ["format", "order", "seed", "epoch", "position"]
    assert state is not sampler.state_dict()
    assert json.loads(json.dumps(state)) == torch.load(io.BytesIO(file.getvalue()), weights_only=True) == state


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2, "more": 1}, "format 2"),
        ({"format": "1"}, "format"),
        ({"position": N + 1}, "position"),
        ({"position": -1}, "position"),
        ({"epoch": 1.5}, "epoch"),
        ({"seed": None}, "seed"),
        ({"order": None}, "order"),
        ({"order": ""}, "kind"),
        ({"extra": 1}, "extra"),
        ({"position": ...}, "lacks 'position'"),
        (gs.RandomSampler(21).state_dict(), "size is 21 in the state but 20 here"),
        (gs.RandomSampler(N, epoch_size=5).state_dict(), "epoch_size is 5"),
        (gs.RandomSampler(N, shuffle=False).state_dict(), "kind is sequence"),
    ],
)
def test_a_refused_state_names_the_cause_and_changes_nothing(change, message):
    sampler = make()
    sampler.load_state_dict(saved(3, 7))
    bad = {key: value for key, value in (saved(5, 2) | {"seed": 8} | change).items() if value is not ...}
    with pytest.raises((TypeError, ValueError), match=message):
        sampler.load_state_dict(bad)
    assert list(sampler) == epoch(3)[7:]


@pytest.mark.parametrize(
    "build",
    [
        gs.WeightedRandomSampler,
        lambda weights: gs.WeightedRandomSampler(weights, replacement=False),
        lambda weights: gs.WeightedRandomSampler.from_ranges([5] * len(weights), weights),
        lambda weights: gs.MixtureSampler([5] * len(weights), weights),
    ],
)
def test_a_state_of_other_weights_is_refused(build):
    with pytest.raises(ValueError, match="weights is"):
        build(WEIGHTS).load_state_dict(build(WEIGHTS[::-1]).state_dict())


@pytest.mark.parametrize(
    "saved", json.loads((ROOT / "tests/data/states-format-1.json").read_text()), ids=lambda s: s["sampler"]
)
def test_states_saved_in_format_1_resume_with_the_same_samples(saved):
    """Never regenerate this file: it stands for the checkpoints that users have."""
    from gpusample.compat import dinov3, videocomposer, yourmt3

    names = {"gs": gs, "dinov3": dinov3, "videocomposer": videocomposer, "yourmt3": yourmt3}
    sampler = eval(saved["sampler"], names)
    sampler.load_state_dict(saved["state"])
    found = take(sampler, len(saved["next"]))
    assert json.loads(json.dumps(found, default=lambda spans: spans.tolist())) == saved["next"]
