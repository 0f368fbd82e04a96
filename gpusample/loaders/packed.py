"""The dataset that turns a `PackingSampler`'s spans into tokens."""

from typing import Any

import numpy as np
import torch

from ..basics import checks
from ..basics.arrays import as_array, on_host

IGNORED = -100  # the label that torch's cross-entropy leaves out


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
        self.pad_id = checks.integer("pad_id", pad_id, -checks.MAX_ITEMS)

    def __len__(self) -> int:
        return len(self.documents)

    def _tokens(self, number: int, start: int, stop: int, last: bool) -> np.ndarray:
        """Only a sequence's end cuts a document, so unless this span is `last` no token may follow it."""
        document, name = self.documents[number], f"documents[{number}]"
        if hasattr(document, "keys"):
            raise TypeError(f"{name} has the fields {list(document.keys())}: pass the column that holds the tokens")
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
                "sampler=gpusample.PackingSampler(...)"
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
