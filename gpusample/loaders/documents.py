"""Documents as users hold them: plain tokens, or rows with several fields."""

import sys
from numbers import Number
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from ..basics.arrays import as_array, on_host

IGNORED = -100  # the label that torch's cross-entropy leaves out
_LOSS_MASKS = "completion_mask", "assistant_masks"  # TRL's, which have 0 for a token that is not to be predicted


class Document:
    """One document, of which only the parts that are asked for are converted. Its errors name the row and the field."""

    def __init__(self, documents: Any, number: int) -> None:
        self.name, given = f"documents[{number}]", documents[number]
        self.row = {name: given[name] for name in list(given.keys())} if hasattr(given, "keys") else None
        self.tokens = given if self.row is None else self._field("input_ids")
        if self.tokens is None or isinstance(self.tokens, Number):
            raise TypeError(f"{self.name} must be one document's tokens, and is {given!r:.60}")

    def _has(self, field: str) -> bool:
        return self.row is not None and self.row.get(field) is not None  # joined tables fill a column with None

    def _field(self, field: str) -> Any:
        if self.row is None or not self._has(field):
            fields = "only tokens" if self.row is None else [name for name in self.row if self._has(name)]
            raise ValueError(f"{self.name} has no {field!r}, which is to be packed. It has {fields}")
        return self.row[field]

    def values(self, field: str, start: int, stop: int, integers: bool = True) -> np.ndarray:
        """A part of a field that has a value for each token."""
        name = self.name if self.row is None else f"{self.name}[{field!r}]"
        whole = self.tokens if field == "input_ids" else self._field(field)
        if whole is not self.tokens and (isinstance(whole, Number) or len(whole) != len(self.tokens)):
            got = repr(whole) if isinstance(whole, Number) else f"{len(whole)} values"
            raise ValueError(f"{name} must have a value for each of the {len(self.tokens)} tokens, and has {got}")
        part = whole[start:stop]
        values = on_host(as_array(name, memoryview(part) if isinstance(part, bytes) else part))
        if values.ndim != 1 or (len(values) and values.dtype.kind not in ("iu" if integers else "biuf")):
            raise TypeError(
                f"{name} must be {'integer tokens' if integers else 'numbers'} in one dimension, got {part!r:.60}"
            )
        return values

    def labels(self, tokens: np.ndarray, start: int, stop: int) -> np.ndarray:
        """Those of a span, whose tokens have been read."""
        if self._has("attention_mask") and not self.values("attention_mask", start, stop, False).all():
            raise ValueError(
                f"{self.name}['attention_mask'] has zeros, so padding would be packed: tokenize without it"
            )
        if self._has("seq_lengths") and len(self._field("seq_lengths")) > 1:
            raise ValueError(f"{self.name} has seq_lengths, so TRL has joined several documents: pass them unpacked")
        labels = (self.values("labels", start, stop) if self._has("labels") else tokens).astype(np.int64)
        for mask in filter(self._has, _LOSS_MASKS):
            labels[self.values(mask, start, stop, False) == 0] = IGNORED
        return labels


def _is_a(documents: Any, name: str) -> bool:
    """Whether it is of that class of Hugging Face's `datasets`, which this does not import."""
    return isinstance(documents, getattr(sys.modules.get("datasets"), name, ()))


def _from_arrow(documents: Any) -> tuple[np.ndarray, bool] | None:
    """`measured` for a Hugging Face dataset, or a column of tokens from one, which has the lengths as offsets."""
    if isinstance(documents, Subset):
        found = _from_arrow(documents.dataset)
        return found and (found[0][np.asarray(documents.indices, np.int64)], found[1])
    column, has_rows = "input_ids", not _is_a(documents, "Column")
    if not has_rows:
        documents, column = documents.source, documents.column_name
    if not _is_a(documents, "Dataset") or documents.format["type"] == "custom":
        return None
    import pyarrow.compute

    if column not in documents.column_names or not hasattr(documents.data.column(column).type, "value_type"):
        return None  # reading the first row will say what is wrong
    lengths = pyarrow.compute.list_value_length(documents.data.column(column))
    if documents._indices is not None:  # after `select`, `filter` or `shuffle`
        lengths = lengths.take(documents._indices.column(0))
    return None if lengths.null_count else (lengths.to_numpy(), has_rows)


def measured(documents: Any) -> tuple[np.ndarray, bool]:
    """Each document's number of tokens, and whether any document is a row."""
    if isinstance(documents, ConcatDataset):
        parts, rows = zip(*map(measured, documents.datasets), strict=True)
        return np.concatenate(parts), any(rows)
    if found := _from_arrow(documents):
        return found
    lengths, has_rows = np.empty(len(documents), np.int64), False
    for number in range(len(documents)):
        document = Document(documents, number)
        lengths[number], has_rows = len(document.tokens), has_rows or document.row is not None
    return lengths, has_rows
