"""The dataset that turns a `PackingSampler`'s spans into tokens."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from ..basics import callers, checks
from ..basics.arrays import as_array, on_host
from ..orders.base import Order

IGNORED = -100  # the label that torch's cross-entropy leaves out
_BOUNDARIES = {"position_ids"}  # what shows where each document starts. A collator may well mask more labels


class PackedDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Maps a `PackingSampler`'s sample to `input_ids`, `position_ids` and `labels`, as Transformers reads them.

    Positions count from 0 in each span. The labels are the tokens, with -100 at each span's first one and on padding.

    Args:
        documents: `documents[d]` is the tokens of document d, as anything that can be sliced: a list, an array, a
            tensor or bytes. For a mixture, give a `ConcatDataset` of the sources' documents.
        sequence_length: The sampler's.
        pad_id: The token that fills the end of a sequence that is not full.

    Example:
        >>> sample = gpusample.PackedDataset([[5, 6, 7], [8]], 4)[[(0, 1, 3), (1, 0, 1)]]
        >>> [values.tolist() for values in sample.values()]
        [[6, 7, 8, 0], [0, 1, 0, 0], [-100, 7, -100, -100]]
    """

    def __init__(self, documents: Any, sequence_length: int, pad_id: int = 0) -> None:
        self.documents, self.sequence_length = documents, checks.integer("sequence_length", sequence_length, 1)
        self.pad_id = checks.integer("pad_id", pad_id)

    def __len__(self) -> int:
        return len(self.documents)

    def _tokens(self, number: int, start: int, stop: int, last: bool) -> np.ndarray:
        """Only a sequence's end cuts a document, so unless this span is `last` no token may follow it."""
        document, name = self.documents[number], f"documents[{number}]"
        if hasattr(document, "keys"):
            raise TypeError(f"{name} has the fields {list(document.keys())}: pass the column that holds the tokens")
        if isinstance(document, Number):
            raise TypeError(f"{name} must be one document's tokens, and is {document!r:.60}")
        part = document[start : stop + (not last)]
        tokens = on_host(as_array(name, memoryview(part) if isinstance(part, bytes) else part))
        if tokens.ndim != 1 or (len(tokens) and tokens.dtype.kind not in "iu"):
            raise TypeError(f"{name} must be integer tokens in one dimension, got {part!r:.60}")
        if len(tokens) != stop - start:
            raise ValueError(
                f"{name} is {'shorter' if len(tokens) < stop - start else 'longer'} than the sampler was told: it "
                f"asks for tokens {start} to {stop}. Its lengths must be those of these documents, special tokens "
                f"included, and its sequence_length must be {self.sequence_length}"
            )
        return tokens

    def __getitem__(self, spans: Any) -> dict[str, torch.Tensor]:
        spans, size = np.asarray(spans), self.sequence_length
        if spans.ndim != 2 or spans.shape[1] != 3:
            raise TypeError(
                f"a PackedDataset takes rows of (document, start, stop), and got {spans!s:.60}: give the loader "
                "sampler=gpusample.PackingSampler(...), or to evaluate pass [dataset[spans] for spans in sampler]"
            )
        if (total := (spans[:, 2] - spans[:, 1]).sum()) > size:
            raise ValueError(f"got {total} tokens for a sequence of {size}: pass the sampler's sequence_length")
        (tokens, positions, labels), end = np.empty((3, size), np.int64), 0
        for number, start, stop in spans.tolist():
            first, end = end, end + stop - start
            tokens[first:end] = labels[first:end] = self._tokens(number, start, stop, end == size)
            positions[first:end], labels[first] = np.arange(end - first), IGNORED
        tokens[end:], positions[end:], labels[end:] = self.pad_id, np.arange(size - end), IGNORED
        fields = {"input_ids": tokens, "position_ids": positions, "labels": labels}
        return {name: torch.from_numpy(values) for name, values in fields.items()}


def refuse_unsuited(order: Order, dataset: Any) -> None:
    """A dataset of the user's own may read spans too."""
    if not order.yields.startswith("sequences"):
        return
    if isinstance(dataset, PackedDataset) and order.yields != f"sequences of {dataset.sequence_length} tokens":
        raise ValueError(f"the sampler gives {order.yields}, but dataset has sequence_length={dataset.sequence_length}")
    if isinstance(dataset, list | ConcatDataset | Subset) or hasattr(dataset, "column_names"):
        raise TypeError(
            f"the sampler gives spans of documents, which a {type(dataset).__name__} cannot read. Pass "
            "gpusample.PackedDataset(documents, sequence_length), with any ConcatDataset or Subset inside it"
        )


class CheckedCollator:
    """Warns if a collator that was written for single documents undoes the packing."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate, self._checked = collate, False

    def __call__(self, samples: Any) -> Any:
        batch = self.collate(samples)
        if not self._checked and hasattr(batch, "keys") and isinstance(samples, list):
            self._checked = True
            given = {name: torch.cat([one[name] for one in samples]) for name in _BOUNDARIES & samples[0].keys()}
            kept = {name: torch.as_tensor(batch[name]).flatten() for name in given.keys() & batch.keys()}
            faults = [f"changes {name}" for name in kept if not kept[name].equal(given[name])]
            if getattr(batch.get("attention_mask"), "ndim", 0) == 2:
                faults.append("adds an attention_mask")
            if faults:
                callers.warn(
                    f"the collator {' and '.join(faults)}, so the model may not keep apart the documents that "
                    "gpusample packed. Use none, or transformers.default_data_collator"
                )
        return batch
