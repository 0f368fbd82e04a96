import itertools
import json
import sys
import types

import numpy as np
import pytest
import torch

import gpusample as gs
from bench.quality import chi_square
from gpusample.compat import yourmt3
from gpusample.compat.yourmt3 import DatasetFromSampler, DistributedSamplerWrapper
from support import SAMPLERS, SIGMAS, interleave, take

RANGES = [(0, 100), (100, 200), (200, 1000)]


def test_the_random_sampler_is_successive_shuffles_and_lists_nothing():
    drawn = list(yourmt3.get_random_sampler(range(10), 25))
    assert [len(set(drawn[i : i + 10])) for i in (0, 10, 20)] == [10, 10, 5]
    assert len(take(yourmt3.get_random_sampler(range(10**12), 10**13), 3)) == 3


def test_an_items_weight_falls_with_its_datasets_size():
    drawn = yourmt3.get_weighted_random_sampler([1, 1, 1], RANGES, 100_000, seed=0).indices()
    assert abs(chi_square(np.bincount(drawn // 100), np.array([0.9] * 2 + [0.2] * 8))) < SIGMAS


def test_one_dataset_is_uniform_whatever_its_weight():
    drawn = yourmt3.get_weighted_random_sampler([0], [(0, 10)], 10_000, seed=0).indices()
    assert abs(chi_square(np.bincount(drawn, minlength=10))) < SIGMAS


def test_without_replacement_no_item_repeats():
    assert sorted(yourmt3.get_weighted_random_sampler(np.ones(3), RANGES, replacement=False)) == list(range(1000))


def test_ranges_of_a_trillion_items_start_at_once():
    sampler = yourmt3.get_weighted_random_sampler([0, 1], [(0, 10**11), (10**11, 10**12)])
    assert len(sampler) == 10**12
    assert min(take(sampler, 100)) >= 10**11


@pytest.mark.parametrize("seed", [None, 3])
def test_each_call_and_epoch_differs_and_follows_the_seed(seed):
    def draw():
        torch.manual_seed(0)
        samplers = yourmt3.get_list_of_weighted_random_samplers(3, [1, 2, 3], RANGES, 20, seed=seed)
        return [tuple(sampler) for sampler in samplers for _ in range(2)]

    assert draw() == draw()
    assert len(set(draw())) == 6


@pytest.mark.parametrize("world", [1, 3, 7, 9])
def test_unshuffled_the_wrapper_pads_as_torch_does_even_at_one_index_a_rank(world):
    inner = [50, 20, 90, 10, 30, 70, 40]
    for rank in range(world):
        wrapper = DistributedSamplerWrapper(inner, world, rank, shuffle=False)
        expected = [inner[i] for i in torch.utils.data.DistributedSampler(inner, world, rank, False)]
        assert (wrapper.indices().tolist(), list(wrapper), len(wrapper)) == (expected, expected, len(expected))


def test_the_wrapper_reshuffles_any_output_and_passes_set_epoch_on():
    inner = torch.utils.data.DistributedSampler(range(40), 2, 0)
    ranks = [DistributedSamplerWrapper(inner, 2, rank) for rank in range(2)]
    for wrapper in ranks:
        wrapper.set_epoch(5)
    assert inner.epoch == 5
    together = interleave([list(wrapper) for wrapper in ranks])
    assert sorted(together) == sorted(inner)
    assert together != list(inner)
    assert sorted(DistributedSamplerWrapper(torch.utils.data.BatchSampler(range(5), 2, False))) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("kind", SAMPLERS)
@pytest.mark.parametrize("listed", [0, 2**22])
def test_a_gpusample_sampler_is_read_unsharded(monkeypatch, kind, listed):
    monkeypatch.setattr("gpusample.compat._wrapper.LISTED", listed)
    whole, inner = SAMPLERS[kind](seed=1), SAMPLERS[kind](seed=1, rank=1, num_replicas=5)
    assert list(DatasetFromSampler(inner)) == list(whole)
    expected = list(whole)
    for shuffle, arrange in [(False, list), (True, sorted)]:
        ranks = [DistributedSamplerWrapper(inner, 3, rank, shuffle) for rank in range(3)]
        for wrapper in ranks:
            wrapper.set_epoch(1)
        assert arrange(interleave([list(wrapper) for wrapper in ranks])) == arrange(expected)


def test_a_foreign_samplers_epoch_advances_with_no_set_epoch():
    inner = torch.utils.data.DistributedSampler(range(9), 1, 0)
    wrapper = DistributedSamplerWrapper(inner, shuffle=False)
    assert [(list(wrapper) == list(inner), inner.epoch) for _ in range(3)] == [(True, 0), (True, 1), (True, 2)]


@pytest.mark.parametrize("source", [[50, 20, 90], ["a", "b", "c"], gs.WeightedRandomSampler([0] * 9 + [1], 3, seed=1)])
def test_a_wrapper_wrapped_again_gives_items_and_not_positions(source):
    items, inner = list(source), DistributedSamplerWrapper(source, shuffle=False)
    assert list(DatasetFromSampler(inner)) == list(DistributedSamplerWrapper(inner, shuffle=False)) == items
    assert sorted(DistributedSamplerWrapper(DistributedSamplerWrapper(source))) == sorted(items)


def test_a_huge_gpusample_sampler_is_not_listed():
    inner = gs.RandomSampler(10**12, seed=1)
    assert (len(DatasetFromSampler(inner)), DatasetFromSampler(inner)[-1]) == (10**12, gs.Permutation(10**12, 1)[-1])
    assert len(set(take(DistributedSamplerWrapper(inner, 8, 3), 50))) == 50


def test_a_dataset_from_a_sampler_is_fixed_at_the_first_access():
    dataset = DatasetFromSampler(torch.utils.data.RandomSampler(range(30)))
    assert list(dataset) == list(dataset)
    assert sorted(dataset) == list(range(len(dataset)))


PRESETS = {
    "piano": {"dataset_name": "maps", "train_split": "train"},
    "inline": {"dataset_name": "own", "train_split": {"7": {"id": "x"}}},
}
FILES = json.dumps({"0": {"id": "Fauré"}, "1": {"id": "b"}}, ensure_ascii=False, indent=1)


def merged(home, content=None, names=("piano", "inline", "piano"), **more):
    (home / "yourmt3_indexes").mkdir(exist_ok=True)
    if content != "missing":
        (home / "yourmt3_indexes/maps_train_file_list.json").write_bytes(FILES.encode() if content is None else content)
    return yourmt3.create_merged_train_dataset_info({"presets": names, **more}, home, presets=PRESETS)


@pytest.mark.parametrize(
    "content", [None, FILES.encode("utf-8-sig"), FILES.replace("\n", "\r\n\r\n").encode(), FILES.encode("utf-16")]
)
def test_file_lists_are_laid_end_to_end(tmp_path, content, capsys):
    assert merged(tmp_path, content, weights=[0.1, 0.004, 0.2]) == {
        "n_datasets": 3,
        "n_notes_per_dataset": None,
        "n_files_per_dataset": [2, 1, 2],
        "dataset_names": ["maps", "own", "maps"],
        "data_split_names": ["piano", "inline", "piano"],
        "index_ranges": [(0, 2), (2, 3), (3, 5)],
        "dataset_weights": [0.1, 0.004, 0.2],
        "merged_file_list": {i: {"id": name} for i, name in enumerate(["Fauré", "b", "x", "Fauré", "b"])},
    }
    assert merged(tmp_path, content)["dataset_weights"].tolist() == [1, 1, 1]
    assert not capsys.readouterr().out


def test_presets_and_the_folder_default_to_the_callers_config(tmp_path, monkeypatch):
    expected = merged(tmp_path, names=["piano"], weights=[1])
    with pytest.raises(ValueError, match="pass data_home="):
        yourmt3.create_merged_train_dataset_info({"presets": ["piano"]})
    monkeypatch.setitem(
        sys.modules, "config.config", types.SimpleNamespace(shared_cfg={"PATH": {"data_home": tmp_path}})
    )
    monkeypatch.setitem(sys.modules, "config.data_presets", types.SimpleNamespace(data_preset_single_cfg=PRESETS))
    assert yourmt3.create_merged_train_dataset_info({"presets": ["piano"], "weights": [1]}) == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [("missing", "no such file"), (b"", "empty"), (b'{"0": ', "not valid JSON"), (b"[1]", "entries")],
)
def test_a_bad_file_list_is_named_with_the_cause(tmp_path, content, cause):
    with pytest.raises(ValueError, match=f"maps_train_file_list.json.*{cause}"):
        merged(tmp_path, content)


def test_bad_arguments_are_errors_rather_than_assertions(tmp_path):
    for message, call in [
        ("1 weights for 3 presets", lambda: merged(tmp_path, weights=[1])),
        ("'harp' is unknown", lambda: merged(tmp_path, names=["harp"])),
        ("not a folder", lambda: yourmt3.create_merged_train_dataset_info({}, tmp_path / "no", presets={})),
        (r"weights\[1\]", lambda: yourmt3.get_weighted_random_sampler([1, -1, 1], RANGES)),
        ("2 weights for 3", lambda: yourmt3.get_weighted_random_sampler([1, 1], RANGES)),
        ("must start at 5", lambda: yourmt3.get_weighted_random_sampler([1, 1], [(0, 5), (6, 9)])),
        ("num_samplers", lambda: yourmt3.get_list_of_weighted_random_samplers(0, [1], [(0, 5)])),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="finite"):
        DistributedSamplerWrapper(gs.RandomSampler(5, endless=True))


def test_a_discount_takes_one_from_each_count_in_turn():
    for counts in np.random.default_rng(0).integers(1, 9, (30, 5)):
        expected, turns = counts.copy(), itertools.cycle(range(5))
        for target in range(counts.sum() - 1, 4, -1):
            expected[next(i for i in turns if expected[i] > 1)] -= 1
            assert yourmt3.discount_to_target(counts, target).tolist() == expected.tolist()


def test_a_shortfall_goes_to_the_first_count_and_an_impossible_target_warns():
    assert [yourmt3.discount_to_target(np.array([3, 2]), target).tolist() for target in (5, 9)] == [[3, 2], [7, 2]]
    with pytest.warns(UserWarning, match="below 1"):
        assert yourmt3.discount_to_target(np.array([3, 2, 9]), 2).tolist() == [1, 1, 1]
