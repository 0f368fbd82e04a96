"""`PackingSampler`, `PackedDataset`, and mixtures of sequences or batches."""

import itertools
import os
import pickle

import numpy as np
import pytest
import torch

import gpusample as gs
import reference
from bench.quality import chi_square
from support import SIGMAS, interleave, take

RANDOM = np.random.default_rng(0)
LENGTHS = (RANDOM.lognormal(2, 1.2, 200).astype(int) * (RANDOM.random(200) < 0.9)).tolist()
DOCUMENTS = [range(1000 * d, 1000 * d + n) for d, n in enumerate(LENGTHS)]
MODES = [{}, {"overlap": 5}, {"whole": True}, {"whole": True, "truncate": True}]
MODES += [mode | {"shuffle": False} for mode in MODES[:3]]

pytestmark = pytest.mark.filterwarnings("error:.*gpusample")


def listed(samples):
    return [np.asarray(sample).tolist() for sample in samples]


def make(**options):
    return gs.PackingSampler(LENGTHS, 32, **{"seed": 1} | options)


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_sequences_are_the_formats(device, mode):
    sampler = make(seed=2**64 - 1, device=device, **mode)
    assert [listed(sampler) for _ in range(2)] == [
        reference.packed(2**64 - 1, LENGTHS, 32, epoch=epoch, **mode) for epoch in range(2)
    ]


@pytest.mark.parametrize("seed", range(40))
def test_so_are_those_of_awkward_lengths(seed):
    random = np.random.default_rng(seed)
    size = int(random.choice([1, 2, 7, 16]))
    kinds = random.choice([0, 0, 0, 1, 2, 3, size - 1, size, size + 1, 3 * size, 40], random.integers(1, 6))
    lengths = [*random.choice(kinds, random.choice([0, 1, 63, 64, 130])).tolist(), size]
    modes = {"overlap": int(random.integers(size))}, {"whole": True}, {"whole": True, "truncate": True}
    for mode, shuffle in itertools.product(modes, (True, False)):
        sampler = gs.PackingSampler(lengths, size, seed=seed, shuffle=shuffle, **mode)
        sequences = listed(sampler)
        assert sequences == reference.packed(seed, lengths, size, shuffle=shuffle, **mode)
        spans = [span for sequence in sequences for span in sequence]
        read = {(d, token) for d, start, stop in spans for token in range(start, stop)}
        cut = {d for d, _, _ in spans} - {d for d, start, stop in spans if stop - start == lengths[d]}
        assert shuffle or "truncate" in mode or len(read) == sum(lengths)
        assert sampler.summary() == (
            f"{len(sequences):,} sequences of {size} tokens, "
            f"{1 - (len(sequences) * size - sum(b - a for _, a, b in spans)) / len(sequences) / size:.2%} full; "
            f"{len(cut)} of {len(lengths)} documents cut; "
            f"{sum(lengths) - len(read):,} of {sum(lengths):,} tokens left out"
        )


def test_an_unshuffled_sampler_needs_no_seed_on_several_ranks_and_pads_a_small_set():
    ranks = [gs.PackingSampler([3, 2], 4, shuffle=False, rank=rank, num_replicas=2) for rank in range(2)]
    assert list(map(listed, ranks)) == [[[[0, 0, 3], [1, 0, 1]]], [[[1, 1, 2]]]]
    assert listed(gs.PackingSampler([1], 4, overlap=3, shuffle=False)) == [[[0, 0, 1]]]


@pytest.mark.parametrize("whole", [False, True])
def test_many_documents_give_each_token_once_but_for_the_lines_end(whole):
    lengths = np.random.default_rng(1).lognormal(4, 1, 2**16 + 999).astype(np.uint16)
    sampler = gs.PackingSampler(lengths, 512, whole=whole, seed=1)
    assert sampler.state_dict()["order"].endswith(reference.lengths_hash(lengths.tolist()))
    spans = np.concatenate(sequences := list(sampler))
    assert sequences[0].dtype == np.int64 and (spans[:, 2] <= lengths[spans[:, 0]]).all()
    firsts, (documents, starts, stops) = lengths.cumsum(dtype=int) - lengths, spans[np.lexsort(spans.T[::-1])].T
    assert (firsts[documents] + starts >= np.append(0, firsts[documents] + stops)[:-1]).all() and (starts < stops).all()
    assert (stops - starts).sum() == (lengths.sum() if whole else lengths.sum() // 512 * 512)
    assert (stops - starts).sum() / 512 / len(sampler) > 0.995


def test_huge_documents_are_cut_exactly():
    for whole in (False, True):
        sampler = gs.PackingSampler([2**61, 2**61 - 1], 2**20, whole=whole, seed=1)
        assert len(sampler) == 2**42 - (not whole)
        assert all(stop - start == 2**20 for (_, start, stop), *_ in take(sampler, 5))


def test_a_documents_neighbour_is_any_other_and_new_each_epoch():
    for mode in ({}, {"whole": True}):
        pairs = np.array(take(gs.PackingSampler([2] * 6, 4, seed=1, endless=True, **mode), 1500))[:, :, 0]
        counts = np.bincount(pairs @ [6, 1], minlength=36)
        assert chi_square(counts[np.arange(36) % 7 > 0]) < SIGMAS


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("cut", [{}, {"endless": True}, {"epoch_size": 150}], ids=str)
def test_a_run_resumes_on_other_ranks_however_its_epochs_are_cut(mode, cut):
    whole = make(**mode)
    expected, old = listed(whole) + listed(whole) + listed(whole), make(rank=1, num_replicas=2, **mode, **cut)
    assert listed(take(old, 10)) == expected[1:20:2]
    ranks = [make(seed=9, rank=rank, num_replicas=3, pad=False, **mode, **cut) for rank in range(3)]
    for sampler in ranks:
        sampler.load_state_dict(old.state_dict())
    end = 170 if "endless" in cut else cut.get("epoch_size", len(whole))
    assert interleave([listed(take(pickle.loads(pickle.dumps(one)), 50)) for one in ranks]) == expected[20:end]


def test_any_holder_of_the_lengths_gives_the_same_state_and_a_memory_map_is_not_copied(tmp_path):
    np.save(tmp_path / "lengths.npy", np.array(LENGTHS, ">u4"))
    forms = [np.load(tmp_path / "lengths.npy", "r"), np.repeat(LENGTHS, 2)[::2], np.array(LENGTHS, np.float32)]
    for mode, form in itertools.product(MODES, [*forms, torch.tensor(LENGTHS, dtype=torch.int16)]):
        sampler = gs.PackingSampler(form, 32, seed=1, **mode)
        assert (sampler.state_dict(), listed(sampler)) == (make(**mode).state_dict(), listed(make(**mode)))
    for whole in (False, True):
        sampler = gs.PackingSampler(lengths := np.array(LENGTHS), 32, whole=whole)
        lengths += 1
        with pytest.raises(ValueError, match="lengths has changed"):
            list(sampler)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"lengths\[1\] is -1", lambda: gs.PackingSampler([9, -1], 4)),
        (r"lengths\[2\] is 1.5", lambda: gs.PackingSampler([9, 1, 1.5], 4)),
        (r"lengths\[1\] is nan", lambda: gs.PackingSampler([9, np.nan], 4, whole=True)),
        (r"lengths\[0\] is inf", lambda: gs.PackingSampler([np.inf], 4)),
        (r"lengths\[1\] is masked", lambda: gs.PackingSampler(np.ma.array([9, 1], mask=[0, 1]), 4)),
        ("each document's number of tokens", lambda: gs.PackingSampler([[9, 1]], 4)),
        ("each document's number of tokens", lambda: gs.PackingSampler([True] * 9, 4)),
        ("the sum of lengths must be at most", lambda: gs.PackingSampler([2**62] * 4, 4)),
        (r"len\(lengths\) must be at least 1", lambda: gs.PackingSampler([], 4)),
        ("3 tokens in all.*whole=True", lambda: gs.PackingSampler([1, 2], 4)),
        ("all 0", lambda: gs.PackingSampler([0, 0], 4, whole=True)),
        ("overlap must be below sequence_length=4", lambda: gs.PackingSampler([9], 4, overlap=4)),
        ("both whole=True and overlap", lambda: gs.PackingSampler([9], 4, whole=True, overlap=1)),
        (r"sequence_length must be at most 2\^24", lambda: gs.PackingSampler([9], 2**25, whole=True)),
        (
            "lengths is .* in the state",
            lambda: make().load_state_dict(gs.PackingSampler(LENGTHS[::-1], 32).state_dict()),
        ),
        ("overlap is 1 in the state", lambda: make().load_state_dict(make(overlap=1).state_dict())),
        ("needs a sampler of integers", lambda: make().indices()),
        ("pass it as sampler=", lambda: list(gs.DataLoader(gs.PackedDataset(DOCUMENTS, 32), batch_sampler=make()))),
        ("sampler=gpusample.PackingSampler", lambda: gs.PackedDataset(DOCUMENTS, 32)[0]),
        ("truncate=True needs whole=True", lambda: make(truncate=True)),
        ("shuffle is False in the state", lambda: make().load_state_dict(make(shuffle=False).state_dict())),
        ("32 tokens for a sequence of 31", lambda: gs.PackedDataset(DOCUMENTS, 31)[next(iter(make()))]),
        ("sequence_length must be 64", lambda: [gs.PackedDataset(DOCUMENTS, 64)[spans] for spans in make()]),
        ("dataset has sequence_length=64", lambda: gs.DataLoader(gs.PackedDataset(DOCUMENTS, 64), sampler=make())),
        ("a list cannot read", lambda: gs.DataLoader(DOCUMENTS, sampler=make())),
        ("ConcatDataset or Subset inside", lambda: gs.DataLoader(gs.PackedDataset([], 32) + DOCUMENTS, sampler=make())),
        ("each document's number of tokens", lambda: gs.PackingSampler(map(len, DOCUMENTS), 4)),
        ("one document's tokens", lambda: gs.PackedDataset(np.arange(9), 4)[[(0, 0, 1)]]),
        ("must be integer tokens", lambda: gs.PackedDataset(["text"], 4)[[(0, 0, 4)]]),
        ("must be integer tokens", lambda: gs.PackedDataset([[0.5]], 4)[[(0, 0, 1)]]),
    ],
)
def test_bad_input_is_named(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(("change", "word"), [(-1, "shorter"), (1, "longer")])
def test_documents_that_differ_from_their_lengths_are_named(mode, change, word):
    dataset = gs.PackedDataset([range(n + change) for n in LENGTHS], 32)
    with pytest.raises(ValueError, match=rf"documents\[\d+\] is {word}"):
        [dataset[spans] for spans in make(**mode)]


@pytest.mark.parametrize("holder", [list, bytes, np.uint16, torch.tensor])
def test_a_sequence_has_its_tokens_positions_and_labels(holder):
    sample = gs.PackedDataset([holder([5, 6, 7]), holder([8, 9])], 6, pad_id=3)[np.array([[1, 0, 2], [0, 1, 3]])]
    assert {name: (values.dtype, values.tolist()) for name, values in sample.items()} == {
        "input_ids": (torch.int64, [8, 9, 6, 7, 3, 3]),
        "position_ids": (torch.int64, [0, 1, 0, 1, 0, 1]),
        "labels": (torch.int64, [-100, 9, -100, 7, -100, -100]),
    }


class Noisy(gs.PackedDataset):
    def __getitem__(self, spans):
        return super().__getitem__(spans) | {"noise": torch.rand(())}


@pytest.mark.parametrize("workers", [0, 2])
def test_loaders_deliver_the_sequences_and_ours_resumes_with_its_samples_seeds(workers):
    def loader():
        return gs.DataLoader(Noisy(DOCUMENTS, 32), 8, sampler=make(), num_workers=workers, seed_samples=True)

    def column(batches, name):
        return torch.cat([batch[name] for batch in batches]).tolist()

    tokens = [[token for d, start, stop in spans for token in DOCUMENTS[d][start:stop]] for spans in make()]
    theirs = torch.utils.data.DataLoader(Noisy(DOCUMENTS, 32), 8, sampler=make(), num_workers=workers)
    whole, old, new = list(loader()), loader(), loader()
    assert column(whole, "input_ids") == column(theirs, "input_ids") == tokens
    take(old, 3)
    new.load_state_dict(old.state_dict())
    assert column(new, "noise") == column(whole[3:], "noise")


def packed(lengths, **options):
    return [make(**options), gs.PackingSampler(lengths, 32, whole=True, **{"seed": 1} | options)]


SOURCES = {
    "packed": lambda **o: packed([50, 3, 20], **o),
    "packed, longer": lambda **o: packed([690, 3, 20], **o),
    "batches": lambda **o: [
        gs.GroupedBatchSampler.by_length(LENGTHS, max_tokens=300, **{"seed": 1} | o),
        gs.BatchSampler(gs.RandomSampler(11, **{"seed": 1} | o), 4),
    ],
}


def passes(source, first):
    """A source's items for ever, with its first index added."""
    while True:
        for item in listed(source):
            yield [[row[0] + first, *row[1:]] if isinstance(row, list) else row + first for row in item]


@pytest.mark.parametrize("kind", SOURCES)
def test_a_mixture_reads_each_source_pass_after_pass_in_exact_shares(device, kind, monkeypatch):
    if kind == "packed" and device.type == "cpu" and os.environ["GPUSAMPLE_BACKEND"] == "triton":
        pytest.skip("too many passes for Triton's interpreter, which runs the longer source")
    options = {"num_samples": 1100, "stages": {1024: [1, 3]}, "seed": 5}
    sizes, own = [200, 11 if kind == "batches" else 3], SOURCES[kind]()
    with monkeypatch.context() as patch:
        patch.setenv("GPUSAMPLE_BACKEND", "cpu")  # hundreds of passes, too many for Triton's interpreter
        items = [take(passes(source, first), 1200) for source, first in zip(own, (0, 200), strict=True)]
    draws = {j: (2000, lambda epoch, p, j=j: 1000 * p + 500 * j) for j in (0, 1)}
    index = reference.mixture(5, sizes, [3, 1], 1100, options["stages"].items(), draws)
    chosen = [divmod(index(e, p), 1000) for e, p in [*((0, p) for p in range(1100)), *((1, p) for p in range(50))]]
    mixture = gs.MixtureSampler(SOURCES[kind](), [3, 1], device=device, endless=True, **options)
    assert listed(take(mixture, 1150)) == [items[rest > 0][draw] for draw, rest in chosen]
    assert mixture.counts() == np.bincount([rest > 0 for _, rest in chosen]).tolist()


@pytest.mark.parametrize("kind", SOURCES)
def test_such_a_mixture_resumes_on_other_ranks_with_a_new_source(kind):
    old = gs.MixtureSampler(SOURCES[kind](seed=None), [3, 1], num_samples=3000, seed=5)
    expected = listed(take(old, 1024))
    old.seek(100)
    parts = []
    for rank in range(2):
        sources, shard = SOURCES[kind](seed=None) * 2, {"rank": rank, "num_replicas": 2, "seed": 0}
        new = gs.MixtureSampler(sources[:3], [3, 1, 0], num_samples=3000, stages={1024: [0, 0, 1]}, **shard)
        new.load_state_dict(old.state_dict())
        parts.append(listed(new))
    found = interleave(parts)
    assert found[:924] == expected[100:] and min(np.ravel(item)[0] for item in found[924:]) >= 203
    assert new.counts() == [768, 256, 1976]


def test_a_mixture_of_batches_goes_to_a_loader_as_batches():
    mixture = gs.MixtureSampler(SOURCES["batches"](), seed=1)
    batches = [batch.tolist() for batch in gs.DataLoader(range(211), batch_sampler=mixture)]
    assert sorted(itertools.chain(*batches)) == list(range(211))
    assert mixture.summary().splitlines()[2].split()[-2:] == ["3", "1"]
    with pytest.raises(TypeError, match="pass it as batch_sampler="):
        gs.DataLoader(range(211), 2, sampler=mixture)


@pytest.mark.parametrize(
    ("message", "others"),
    [
        (r"sequences of 32 tokens, but sizes\[1\] gives only a size", lambda: [5]),
        ("gives sequences of 16 tokens", lambda: [gs.PackingSampler([99], 16)]),
        ("gives batches", SOURCES["batches"]),
        ("batch the mixture", lambda: [gs.BatchSampler(make(), 2)]),
    ],
)
def test_sources_of_unlike_kinds_are_refused(message, others):
    with pytest.raises(TypeError, match=message):
        gs.MixtureSampler([make(), *others()])


def test_a_source_that_is_never_read_computes_nothing():
    unread = np.array(LENGTHS)
    mixture = gs.MixtureSampler([make(), gs.PackingSampler(unread, 32)], [1, 0], seed=1)
    unread += 1  # which a first read would notice
    assert len(list(mixture)) == 2 * len(make())


def test_the_manuals_recipe_traces_a_packed_batch_after_a_reweight():
    def build():
        return gs.MixtureSampler(SOURCES["packed"](seed=None), [3, 1], num_samples=3000, seed=5)

    mixture, seen = build(), []
    for batch in gs.BatchSampler(mixture, 100):
        seen.append(np.concatenate(batch))
        if len(seen) == 3:
            mixture.reweight([0, 1])
    (again := build()).load_state_dict(state := mixture.state_dict())
    again.set_epoch(state["epoch"])
    again.seek(20 * 100)
    spans = np.concatenate(next(iter(gs.BatchSampler(again, 100))))
    assert spans.tolist() == seen[20].tolist() and set(again.locate(spans[:, 0])[0].tolist()) == {1}


def test_a_new_seed_packs_an_epoch_anew_that_was_already_read():
    listed(sampler := make())
    sampler.seed, sampler.epoch = 2, 0
    assert listed(sampler) == listed(make(seed=2))
