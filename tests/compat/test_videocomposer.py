import itertools
import json
import pickle

import fsspec
import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from bench.quality import chi_square
from gpusample.compat import _groups
from gpusample.compat.videocomposer import BatchSampler, GroupSampler, ImgGroupSampler
from support import SIGMAS, interleave, take


def flat(sampler, batches):
    return [item for batch in take(sampler, batches) for item in batch]


def test_unshuffled_batches_wrap_round_the_residue_class():
    for size, batch, world in itertools.product([4, 8, 13], [1, 4, 20], [1, 3]):
        for rank in range(world):
            sampler = BatchSampler(size, batch, world, rank)
            assert flat(sampler, 7) == take(itertools.cycle(range(rank, size, world)), 7 * batch)
            assert sampler.samples_per_rank == -(-size // (world * batch)) * batch


@pytest.mark.parametrize(("size", "batch"), [(8, 4), (7, 4), (7, 21)])
def test_every_pass_is_whole_and_newly_shuffled(size, batch):
    passes = np.array(flat(BatchSampler(2 * size, batch, 2, 1, True, 5), 4 * size)).reshape(-1, size)
    assert (np.sort(passes) == np.arange(1, 2 * size, 2)).all()
    assert len(set(map(tuple, passes))) > len(passes) * 0.8


def test_seed_zero_is_a_seed_and_none_is_random():
    def first(seed):
        return take(BatchSampler(99, 20, shuffle=True, seed=seed), 1)

    assert first(0) == first(0)
    assert first(None) != first(None)


def test_an_empty_shard_is_an_error():
    with pytest.raises(ValueError, match="empty"):
        BatchSampler(2, 4, 4, 3)


GROUPS = {"chats: été:400": ["a.txt", "été.txt"], "rain:100": ["c.txt"], "off:0": []}


def clean(text):
    return text.encode()


def write(folder, groups=GROUPS, lines=6, save=clean):
    (folder / "groups").mkdir(parents=True, exist_ok=True)
    for name in itertools.chain(*groups.values()):
        (folder / "groups" / name).write_bytes(save("".join(f"{name},{i},café, crème\n" for i in range(lines))))
    entries = json.dumps([{name: files} for name, files in groups.items()], ensure_ascii=False, indent=1)
    (folder / "groups.json").write_bytes(save(entries + "\n"))
    return folder / "groups.json"


def test_records_split_at_every_comma_or_the_first(tmp_path):
    path = write(tmp_path, {"one:1": ["a.txt"]}, lines=1)
    assert take(GroupSampler(path, 1), 1) == [[["a.txt", "0", "café", " crème"]]]
    assert take(ImgGroupSampler(str(path), 2), 1) == [[["a.txt", "0,café, crème"]] * 2]


def test_a_batch_is_distinct_lines_of_a_file_picked_by_scale_to_the_alpha(tmp_path):
    batches = take(GroupSampler(write(tmp_path), 4, alpha=0.5), 3000)
    assert all(len({record[0] for record in batch}) == 1 and len(set(map(tuple, batch))) == 4 for batch in batches)
    first = np.unique([batch[0][0] + batch[0][1] for batch in batches], return_counts=True)[1]
    assert abs(chi_square(first)) < SIGMAS  # sqrt(400) / 2 files = sqrt(100)


def test_a_large_batch_draws_from_just_enough_files(tmp_path):
    batches = take(GroupSampler(write(tmp_path), 10), 100)
    assert {len(batch) for batch in batches} == {10}
    assert {len({record[0] for record in batch}) for batch in batches} == {1, 2}


def test_a_batch_is_the_one_that_the_format_defines(tmp_path):
    sampler = ImgGroupSampler(write(tmp_path, {"a:1": ["a.txt", "b.txt"], "c:3": ["c.txt"]}), 10, alpha=1, seed=5)
    for number, batch in enumerate(take(sampler, 20)):
        lines = []
        for pick in range(2):
            group, file = (reference.key(purpose, 5, number, pick) / 2**64 for purpose in ("group", "file"))
            name = "c.txt" if group >= 0.25 else "a.txt" if file < 0.5 else "b.txt"
            lines += [[name, f"{i},café, crème"] for i in range(6)]
        assert batch == [lines[reference.permutation(12, 5, number, x)] for x in range(10)]


def test_ranks_get_their_own_batches_and_resume_on_any_world_size(tmp_path):
    path = write(tmp_path)
    whole, ranks = take(GroupSampler(path, 3), 12), [GroupSampler(path, 3, rank=r, num_replicas=2) for r in range(2)]
    assert interleave([take(sampler, 4) for sampler in ranks]) == whole[:8]
    resumed = GroupSampler(path, 3, seed=1)
    resumed.load_state_dict(ranks[1].state_dict())
    assert take(resumed, 4) == whole[8:]
    assert whole[0::2] != whole[1::2]


class Echo:
    def __getitem__(self, record):
        return record


def test_it_pickles_and_feeds_workers(tmp_path):
    sampler = ImgGroupSampler(write(tmp_path), 3, device="cpu")
    take(sampler, 2)
    loader = torch.utils.data.DataLoader(
        Echo(), batch_sampler=pickle.loads(pickle.dumps(sampler)), num_workers=2, collate_fn=list
    )
    assert take(loader, 5) == take(sampler, 5)


def test_files_are_cached_until_the_next_update(tmp_path):
    iterator = iter(GroupSampler(write(tmp_path, {"old:1": ["a.txt"]}), 1, update_interval=3))
    next(iterator)
    (tmp_path / "groups/a.txt").unlink()
    write(tmp_path, {"new:1": ["b.txt"]})
    assert [record[0] for record in flat(iterator, 4)] == ["a.txt", "a.txt", "b.txt", "b.txt"]


def test_an_update_reads_a_list_file_again(tmp_path):
    iterator = iter(GroupSampler(write(tmp_path, {"old:1": ["a.txt"]}), 1, update_interval=2))
    next(iterator)
    (tmp_path / "groups/a.txt").write_text("fresh")
    assert [record[0] for record in flat(iterator, 2)] == ["a.txt", "fresh"]


def test_ranks_resume_at_their_own_next_batch_behind_workers(tmp_path):
    path = write(tmp_path)
    whole, first = take(GroupSampler(path, 3), 11), GroupSampler(path, 3)
    take(first, 5)
    sampler = GroupSampler(path, 3, rank=1, num_replicas=2)
    loader = gs.DataLoader(Echo(), batch_sampler=sampler, num_workers=1, collate_fn=list)
    loader.load_state_dict(first.state_dict())
    assert (take(loader, 3), loader.state_dict()["position"]) == (whole[6::2], 11)


def test_the_cache_is_bounded_and_changes_no_batch(tmp_path, monkeypatch):
    path = write(tmp_path, {f"g{i}:1": [f"{i}.txt"] for i in range(30)})
    expected, sampler = take(GroupSampler(path, 2), 200), GroupSampler(path, 2)
    monkeypatch.setattr(_groups, "CACHE_BYTES", 1000)
    assert take(sampler, 200) == expected
    assert 500 < sum(lines.size for lines in sampler._order._cache.values()) <= 1000


@pytest.mark.parametrize("cut", [0, 14, 30, None])
def test_a_half_written_group_file_keeps_the_last_good_one(tmp_path, cut):
    path = write(tmp_path)
    expected, iterator = take(GroupSampler(path, 2), 5), iter(GroupSampler(path, 2, update_interval=2))
    first = next(iterator)
    path.unlink() if cut is None else path.write_bytes(path.read_bytes()[:cut])
    with pytest.warns(UserWarning, match="last good groups.*groups.json"):
        assert [first, *take(iterator, 4)] == expected


SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n \t\r\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "padded": lambda text: text.replace("\n", " \n  ").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.mark.filterwarnings("ignore:.*windows-1252")
@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_people_save_them_read_as_clean_ones(tmp_path, form):
    expected = take(GroupSampler(write(tmp_path / "clean"), 6), 20)
    assert take(GroupSampler(write(tmp_path / "saved", save=SAVED_AS[form]), 6), 20) == expected


def test_a_list_file_that_changes_is_read_again_at_the_next_update(tmp_path):
    iterator = iter(ImgGroupSampler(write(tmp_path, {"a:1": ["a.txt"]}, lines=10_000), 1, update_interval=2))
    assert next(iterator)[0][1].endswith("café, crème")
    (tmp_path / "groups/a.txt").write_text("new,record")
    assert next(iterator)[0][1].endswith("café, crème")
    assert next(iterator) == [["new", "record"]]


@pytest.mark.parametrize("folder", ["a::b", "file:a", "data:a", "[a] *"])
def test_a_local_path_is_taken_literally(tmp_path, monkeypatch, folder):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / folder)
    assert take(GroupSampler(f"{folder}/groups.json", 3), 9) == take(GroupSampler(write(tmp_path / "plain"), 3), 9)


def test_remote_paths_go_through_fsspec(tmp_path):
    path = write(tmp_path)
    fsspec.filesystem("memory").put(str(tmp_path), "/gpusample-test", recursive=True)
    assert take(GroupSampler("memory://gpusample-test/groups.json", 3), 9) == take(GroupSampler(path, 3), 9)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("groups.json", None, "no such file"),
        ("groups.json", b" \n", "empty"),
        ("groups.json", b"[\n{", "line 2: is not valid JSON"),
        ("groups.json", b"[]", "no group"),
        ("groups.json", b'{"a:1": []}', "list of groups"),
        ("groups.json", b'[{"a:1": ["a.txt"]}, {"b": ["a.txt"]}]', "group 2 needs a positive scale"),
        ("groups.json", b'[{"a:-1": ["a.txt"]}]', "positive scale"),
        ("groups.json", b'[{"a:1": []}]', "file names"),
        ("groups.json", b'[{"a:1": "a.txt"}]', "file names"),
        ("groups.json", b'[{"a:1": ["a.txt"], "b:1": ["a.txt"]}]', "must look like"),
        ("groups/a.txt", None, "no such file"),
        ("groups/a.txt", b"", "empty"),
        ("groups/a.txt", b"\n \r\n\xc2\xa0\n", "empty"),
        ("groups/a.txt", b"a\n\x00\x01", "line 2: has a zero byte"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    path = write(tmp_path, {"a:1": ["a.txt"]})
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises((OSError, ValueError), match=f"{name}.*{cause}"):
        take(GroupSampler(path, 2), 1)
