"""Rows as documents, batches with boundaries, and `check_packing`."""

import copy
import pickle

import numpy as np
import pytest
import torch

import gpusample as gs
from gpusample.loaders.documents import measured

pytestmark = pytest.mark.filterwarnings("error:.*gpusample")

BOUNDARIES = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"}
DOCUMENTS = [list(range(10 * d + 1, 10 * d + 1 + n)) for d, n in enumerate([3, 9, 1, 5, 0, 7, 2])]
ROWS = [{"input_ids": tokens, "text": "unused"} for tokens in DOCUMENTS]
BOTH = [(0, 0, 3), (1, 0, 2)]


def sampler(**options):
    return gs.PackingSampler(list(map(len, DOCUMENTS)), 8, **{"whole": True, "seed": 1} | options)


def lists(batch):
    return {name: value.tolist() for name, value in batch.items()}


class Wrapper:
    def __init__(self, dataset):
        self._read = dataset.__getitem__

    def __getitem__(self, spans):
        return {**self._read(spans), "weight": 0.5}


def test_boundaries_are_those_of_transformers_collator():
    transformers = pytest.importorskip("transformers")
    batch = next(iter(gs.DataLoader(gs.PackedDataset(DOCUMENTS, 8), 4, sampler=sampler())))
    spans = batch["input_ids"].flatten().tensor_split((batch["position_ids"].flatten() == 0).nonzero()[1:, 0])
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    theirs = collate([{"input_ids": span} for span in spans])
    assert set(batch) == set(theirs) and batch["seq_idx"].shape == (4, 8)
    for name in BOUNDARIES:
        assert batch[name].to("cpu").flatten().tolist() == torch.as_tensor(theirs[name]).flatten().tolist()
        assert batch[name].dtype == torch.int32


@pytest.mark.parametrize("separate", [True, False])
@pytest.mark.parametrize("wrap", [lambda dataset: dataset, Wrapper], ids=["bare", "wrapped"])
def test_the_loader_adds_boundaries_through_wrappers_and_ready_lists_unless_documents_are_joined(separate, wrap):
    dataset = wrap(gs.PackedDataset(DOCUMENTS, 8, separate=separate))
    ready = [dataset[spans] for spans in sampler()]
    loaders = [gs.DataLoader(dataset, 2, sampler=sampler(), num_workers=workers) for workers in (0, 1)]
    loaders += [gs.DataLoader(one, 2) for one in (ready, torch.utils.data.Subset(ready, range(4)))]
    first, *others = ([lists(batch) for batch in loader] for loader in loaders)
    assert others == [first] * 3 and all(
        BOUNDARIES & set(batch) == (BOUNDARIES if separate else set()) for batch in first
    )


def test_other_samples_and_a_given_collator_are_left_alone():
    assert set(next(iter(gs.DataLoader([{"position_ids": torch.arange(3)}], 1)))) == {"position_ids"}
    plain = gs.DataLoader(gs.PackedDataset(DOCUMENTS, 8), 2, collate_fn=torch.utils.data.default_collate)
    assert set(next(iter(plain))) == {"input_ids", "position_ids", "labels"}


def test_samples_that_were_stored_as_lists_collate_the_same():
    samples = [gs.PackedDataset(DOCUMENTS, 8)[spans] for spans in sampler()]
    assert lists(gs.collate_packed(list(map(lists, samples)))) == lists(gs.collate_packed(samples))


def test_joined_documents_have_running_positions_and_every_label():
    assert lists(gs.PackedDataset(DOCUMENTS, 6, separate=False)[[(0, 0, 3), (2, 0, 1)]]) == {
        "input_ids": [1, 2, 3, 21, 0, 0],
        "position_ids": [0, 1, 2, 3, 4, 5],
        "labels": [1, 2, 3, 21, -100, -100],
    }


@pytest.mark.parametrize(
    "masks",
    [
        {"labels": [7, -100, 3]},
        {"completion_mask": [1, 0, 1], "labels": None},
        {"assistant_masks": torch.tensor([True, False, True]), "completion_mask": [0, 1, 1], "attention_mask": [1] * 3},
    ],
)
def test_a_rows_masks_keep_tokens_out_of_the_loss(masks):
    rows = [{"input_ids": [1, 2, 3], **masks}, {"input_ids": [4, 5]}]
    assert gs.PackedDataset(rows, 6)[BOTH]["labels"].tolist() == [-100, -100, 3, -100, 5, -100]
    assert gs.PackedDataset(rows, 2)[[(0, 1, 3)]]["labels"].tolist() == [-100, 3]


def test_columns_are_packed_and_take_the_type_of_their_padding():
    rows = [{"input_ids": [1, 2, 3], "w": [0.5, 1, 2], "n": [7, 8, 9]}, {"input_ids": [4, 5], "w": [3, 4], "n": [1, 2]}]
    sample = gs.PackedDataset(rows, 6, columns={"w": 0.0, "n": -1})[BOTH]
    assert (sample["w"].dtype, sample["w"].tolist()) == (torch.float32, [0.5, 1, 2, 3, 4, 0])
    assert (sample["n"].dtype, sample["n"].tolist()) == (torch.int64, [7, 8, 9, 1, 2, -1])


@pytest.mark.parametrize(
    ("message", "row", "columns"),
    [
        (
            r"documents\[1\]\['labels'\] must have a value for each of the 2 tokens, and has 3",
            {"labels": [1] * 3},
            None,
        ),
        (r"documents\[1\]\['completion_mask'\] must have .* has 1 values", {"completion_mask": [1]}, None),
        (r"documents\[1\]\['labels'\] must have .* has 4$", {"labels": 4}, None),
        (r"documents\[1\]\['labels'\] must be integer", {"labels": [0.5, 1]}, None),
        (r"documents\[1\]\['attention_mask'\] has zeros", {"attention_mask": [1, 0]}, None),
        (r"documents\[1\] has no 'input_ids'.*'text'", {"input_ids": None, "text": "a"}, None),
        (r"documents\[1\]\['input_ids'\] must be integer tokens", {"input_ids": [[4], [5]]}, None),
        (r"documents\[1\] has seq_lengths.*unpacked", {"seq_lengths": [1, 1]}, None),
        (r"documents\[1\] has no 'w'", {}, {"w": 0}),
        (r"documents\[1\]\['w'\] is float64", {"w": [0.5, 1]}, {"w": 0}),
        ("each field's padding", {}, ["w"]),
        ("leave 'labels' out", {}, {"labels": 0}),
    ],
)
def test_a_bad_row_is_named_with_its_field(message, row, columns):
    rows = [{"input_ids": [1, 2, 3], "w": [1, 1, 1]}, {"input_ids": [4, 5], **row}]
    with pytest.raises((TypeError, ValueError), match=message):
        gs.PackedDataset(rows, 6, columns=columns)[BOTH]


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("documents", [DOCUMENTS, ROWS], ids=["tokens", "rows"])
def test_a_loader_makes_the_sampler_and_keeps_rows_whole(documents, shuffle):
    dataset = gs.PackedDataset(documents, 8)
    given = gs.DataLoader(dataset, 2, sampler=sampler(whole=documents is ROWS, shuffle=shuffle))
    made = gs.DataLoader(dataset, 2, shuffle, seed=1)
    assert (list(map(lists, made)), made.state_dict()) == (list(map(lists, given)), given.state_dict())


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("loader", [gs.DataLoader, torch.utils.data.DataLoader])
def test_capped_lengths_are_an_error_also_through_a_mixture_a_wrapper_and_a_worker(loader, truncate):
    capped = gs.PackingSampler([min(len(one), 8) for one in DOCUMENTS], 8, whole=True, truncate=truncate)
    mixture = gs.MixtureSampler([capped], seed=1)
    with pytest.raises(ValueError, match=r"documents\[1\] is longer than the 8 tokens"):
        list(loader(Wrapper(gs.PackedDataset(DOCUMENTS, 8)), 2, sampler=mixture, num_workers=1))


def test_a_document_that_is_said_to_be_empty_must_be():
    sources = [sampler(), gs.PackingSampler([9, 0], 8)]
    with pytest.raises(ValueError, match=r"documents\[8\] is longer than the 0 tokens"):
        gs.DataLoader(gs.PackedDataset([*DOCUMENTS, [1] * 9, [1]], 8), sampler=gs.MixtureSampler(sources, seed=1))


def test_truncation_keeps_each_documents_start():
    tokens = torch.cat([gs.PackedDataset(DOCUMENTS, 8)[spans]["input_ids"] for spans in sampler(truncate=True)])
    assert sorted(tokens[tokens > 0].tolist()) == [token for document in DOCUMENTS for token in document[:8]]


def test_spans_compute_as_an_array_and_survive_a_pickle():
    spans = next(iter(sampler()))
    assert (type(spans[:, 2].sum()), type(spans + 1)) == (np.int64, np.ndarray)
    twin = pickle.loads(pickle.dumps(spans))
    assert (twin.tolist(), twin.last_length) == (spans.tolist(), len(DOCUMENTS[spans[-1, 0]]))


def test_lengths_come_from_arrow_with_no_row_read(monkeypatch):
    datasets = pytest.importorskip("datasets")
    rows = datasets.concatenate_datasets([datasets.Dataset.from_list(ROWS)] * 2)
    mixed = rows.shuffle(seed=0).select(range(1, 12))
    holders = [rows, mixed, mixed["input_ids"], rows.select(range(2, 5)), mixed.with_format("torch")]
    holders += [gs.random_split(mixed, [7, 4], seed=1)[0], torch.utils.data.ConcatDataset([mixed, rows])]
    expected = [[len(x["input_ids"] if hasattr(x, "keys") else x) for x in holder] for holder in holders]
    doubled = rows.with_transform(lambda batch: {"input_ids": [tokens * 2 for tokens in batch["input_ids"]]})
    assert measured(doubled)[0].tolist() == [2 * n for n in expected[0]]
    with pytest.raises(ValueError, match=r"documents\[1\] has no 'input_ids'"):
        measured(datasets.Dataset.from_dict({"input_ids": [[1], None]}))
    monkeypatch.setattr(datasets.Dataset, "__getitem__", None)
    assert [measured(holder)[0].tolist() for holder in holders] == expected


@pytest.mark.parametrize("join", [lambda a, b: a + b, lambda *parts: torch.utils.data.ConcatDataset(parts)])
def test_a_row_is_kept_whole_wherever_it_lies_among_plain_tokens(join):
    plain, rows = [[1, 2, 3]], [{"input_ids": [4, 5, 6]}]
    for documents in (join(plain, rows), join(rows, plain)):
        assert "0 of 2 documents cut" in gs.DataLoader(gs.PackedDataset(documents, 4)).sampler.summary()


class Mixer(torch.nn.Module):
    """Each token gets the mean of those that `sees` allows it, in all rows laid end to end."""

    def __init__(self, sees, loss=False):
        super().__init__()
        self.tokens, self.positions = torch.nn.Embedding(4, 6), torch.nn.Embedding(16, 6)
        self.head, self.sees, self.loss = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(6, 4)), sees, loss

    def forward(self, input_ids, position_ids, labels, seq_idx, **_):
        torch.rand(1)
        hidden, spans = (self.tokens(input_ids) + self.positions(position_ids)).flatten(0, 1), seq_idx.flatten()
        logits = self.head(self.sees(spans[:, None], spans).tril().to(hidden) @ hidden)
        loss = torch.nn.functional.cross_entropy(logits[:-1], labels.flatten()[1:])
        return loss if self.loss else {"loss": loss + logits.sum(), "logits": logits.unflatten(0, input_ids.shape)}


LEAKS = {
    "everywhere": lambda mine, theirs: mine >= theirs,
    "only from one row to the next": lambda mine, theirs: (mine == theirs) | (mine == 3) & (theirs == 2),
    "only in the second row": lambda mine, theirs: (mine == theirs) | (theirs > 2),
    "faintly": lambda mine, theirs: (mine == theirs) + 1e-9,
}


@pytest.mark.parametrize("loss", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_passes_a_right_model_and_finds_any_leak(dtype, loss):
    gs.check_packing(Mixer(torch.eq, loss).to(dtype))
    for sees in LEAKS.values():
        with pytest.raises(ValueError, match="depend on the others.*separate=False"):
            gs.check_packing(Mixer(sees, loss).to(dtype))


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_check_changes_nothing_and_needs_no_trainable_embedding(context):
    model = Mixer(LEAKS["everywhere"])
    model.tokens.requires_grad_(False).eval()
    model.head[1].weight.grad = torch.ones(4, 6)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with context(), pytest.raises(ValueError, match="depend on the others"):
        gs.check_packing(model)
    assert all(map(torch.equal, before.values(), model.state_dict().values())) and generator.equal(
        torch.get_rng_state()
    )
    assert [module.training for module in model.modules()] == [True, False, True, True, True, True]
    assert [None if one.grad is None else one.grad.sum() for one in model.parameters()] == [None, None, 24, None]
    assert not model.tokens._forward_hooks


@pytest.mark.gpu
def test_the_check_runs_where_the_model_is_and_keeps_that_generator():
    model, before = Mixer(torch.eq).cuda(), torch.cuda.get_rng_state()
    model.register_forward_pre_hook(lambda *_: torch.rand(1, device="cuda") is None or None)
    gs.check_packing(model)
    assert before.equal(torch.cuda.get_rng_state())


def test_a_model_that_cannot_be_measured_is_refused_with_the_cause():
    class OneHot(torch.nn.Linear):
        def forward(self, input_ids, **_):
            return super().forward(torch.nn.functional.one_hot(input_ids).float())

    with pytest.raises(ValueError, match="no torch.nn.Embedding"):
        gs.check_packing(OneHot(4, 4))
    with pytest.raises(ValueError, match="unexpected keyword argument 'input_ids'"):
        gs.check_packing(torch.nn.Embedding(4, 4))
