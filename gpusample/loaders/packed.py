"""The dataset that turns a `PackingSampler`'s spans into tokens."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from ..basics import checks
from ..orders.base import Order
from ..orders.mixture.order import MixtureOrder
from ..orders.packing.base import Sequences
from ..samplers.packing import PackingSampler
from .documents import IGNORED, Document, measured

_FIELDS = "input_ids", "position_ids", "labels"


class PackedDataset(torch.utils.data.Dataset[dict[str, torch.Tensor]]):
    """Maps a `PackingSampler`'s sample to `input_ids`, `position_ids` and `labels`, as Transformers reads them.

    Positions count from 0 in each span. The labels are -100 at each span's first token and on padding. gpusample's
    loader and Trainer make the sampler if they get none.

    Args:
        documents: `documents[d]` is the tokens of document d, as a list, an array, a tensor or bytes. Or it is a row
            with `input_ids`, as in a Hugging Face dataset, whose `labels`, `completion_mask` and `assistant_masks`
            keep tokens out of the loss. For a mixture, give a `ConcatDataset` of the sources' documents.
        sequence_length: The tokens in a sequence.
        pad_id: The token that fills the end of a sequence that is not full.
        columns: Further fields of the rows that have a number for each token, and the number that pads each.
        separate: With False the documents are plainly joined: positions run on, and first tokens are labels too.

    Example:
        >>> sample = gpusample.PackedDataset([[5, 6, 7], [8]], 4)[[(0, 1, 3), (1, 0, 1)]]
        >>> [values.tolist() for values in sample.values()]
        [[6, 7, 8, 0], [0, 1, 0, 0], [-100, 7, -100, -100]]
    """

    def __init__(
        self,
        documents: Any,
        sequence_length: int,
        pad_id: int = 0,
        *,
        columns: Mapping[str, float] | None = None,
        separate: bool = True,
    ) -> None:
        self.documents, self.sequence_length = documents, checks.integer("sequence_length", sequence_length, 1)
        self.pad_id, self.separate = checks.integer("pad_id", pad_id), checks.flag("separate", separate)
        self.columns = {} if columns is None else columns
        if not isinstance(self.columns, Mapping) or not all(isinstance(pad, Real) for pad in self.columns.values()):
            raise TypeError(f"columns must give each field's padding, as {{'weights': 0.0}} does, got {columns!r:.60}")
        if own := self.columns.keys() & {*_FIELDS, "attention_mask"}:
            raise ValueError(f"leave {own.pop()!r} out of columns: the packing decides it")

    def __len__(self) -> int:
        return len(self.documents)

    def _span(self, number: int, start: int, stop: int, length: int | None) -> dict[str, np.ndarray]:
        """`length` is the document's, as far as the sampler's is known."""
        document = Document(self.documents, number)
        tokens = document.values("input_ids", start, stop)
        surplus = len(tokens) - (stop - start) or (len(document.tokens[length - 1 : length + 1]) - 1 if length else 0)
        if surplus:
            raise ValueError(
                f"{document.name} is {'shorter' if surplus < 0 else 'longer'} than the {length or stop} tokens "
                "asked for. The sampler's lengths must be those of these documents, uncut and with special tokens, "
                f"and its sequence_length must be {self.sequence_length}. To cut long documents, pass truncate=True"
            )
        others = {name: document.values(name, start, stop, False) for name in self.columns}
        return {"input_ids": tokens, "labels": document.labels(tokens, start, stop), **others}

    def __getitem__(self, spans: Any) -> dict[str, torch.Tensor]:
        last_length, spans, size = getattr(spans, "last_length", None), np.asarray(spans), self.sequence_length
        if spans.ndim != 2 or spans.shape[1] != 3:
            raise TypeError(
                f"a PackedDataset takes rows of (document, start, stop), and got {spans!s:.60}: give the loader "
                "sampler=gpusample.PackingSampler(...). Split or join data before packing it, with no group_by_length"
            )
        if (total := (spans[:, 2] - spans[:, 1]).sum()) > size:
            raise ValueError(f"got {total} tokens for a sequence of {size}: pass the sampler's sequence_length")
        pads = {"input_ids": self.pad_id, "position_ids": 0, "labels": IGNORED, **self.columns}
        fields, positions, end = {name: np.full(size, pad) for name, pad in pads.items()}, np.arange(size), 0
        for number, start, stop in spans.tolist():
            first, end = end, end + stop - start
            for name, values in self._span(number, start, stop, last_length if end == size else stop).items():
                if name in self.columns and not np.can_cast(values.dtype, fields[name].dtype, "same_kind"):
                    raise TypeError(
                        f"documents[{number}][{name!r}] is {values.dtype}: give columns= such a padding too"
                    )
                fields[name][first:end] = values
            if self.separate:
                positions[first:end], fields["labels"][first] = np.arange(end - first), IGNORED
        positions[end:] -= end if self.separate else 0
        sample = {name: torch.from_numpy(values) for name, values in (fields | {"position_ids": positions}).items()}
        vars(sample["position_ids"])["separate"] = self.separate  # which outlasts a wrapper's copy of the dict
        return {name: values.float() if values.is_floating_point() else values for name, values in sample.items()}


def sampler_for(dataset: PackedDataset, **options: Any) -> PackingSampler:
    """Rows are examples, so if there are any, documents are kept whole. Plain tokens alone are cut anywhere."""
    lengths, whole = measured(dataset.documents)
    return PackingSampler(lengths, dataset.sequence_length, whole=whole, **options)


def refuse_unsuited(order: Order, dataset: Any) -> None:
    """A dataset of the user's own may read spans too."""
    if order.sequence_length is None:
        return
    if isinstance(dataset, PackedDataset) and order.sequence_length != dataset.sequence_length:
        raise ValueError(
            f"the sampler has {order.sequence_length}, but dataset has sequence_length={dataset.sequence_length}"
        )
    if isinstance(dataset, list | ConcatDataset | Subset) or hasattr(dataset, "column_names"):
        raise TypeError(
            f"the sampler gives spans of documents, which a {type(dataset).__name__} cannot read. Pass "
            "gpusample.PackedDataset(documents, sequence_length), with any ConcatDataset or Subset inside it"
        )


def refuse_unread(order: Order, dataset: Any, first: int = 0) -> None:
    """No span ever reaches a document of stated length 0. `first` is the number of the order's first document."""
    if isinstance(order, Sequences) and isinstance(dataset, PackedDataset):
        for number in (first + np.flatnonzero(order.lengths.given == 0)).tolist():
            if len(Document(dataset.documents, number).tokens[:1]):
                raise ValueError(f"documents[{number}] is longer than the 0 tokens that the sampler's lengths give it")
    elif order.sequence_length:
        starts = order.sources.starts if isinstance(order, MixtureOrder) else [0]
        for part, start in zip(order.parts, starts, strict=False):
            refuse_unread(part, dataset, first + start)
