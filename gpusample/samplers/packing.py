"""The sampler that packs documents into sequences."""

from typing import Any

import torch

from ..basics import checks
from ..devices.choice import Device
from ..orders import buckets
from ..orders.composed import Rearranged
from ..orders.packing.base import Lengths, Sequences
from ..orders.packing.line import MOST_DOCUMENTS, CutLine
from ..orders.packing.whole import MOST_TOKENS, BestFit
from ..orders.permutation import SliceOrder
from .attributes import argument
from .base import Sampler, schedule_from, with_common_arguments


@with_common_arguments
class PackingSampler(Sampler):
    """Packs documents into sequences, anew each epoch. Give it to a loader as `sampler=`, with a `PackedDataset`.

    A sample is one sequence: an int64 array with a row (document, start, stop) for each span of tokens in it. `len`,
    `seek`, `epoch_size` and the state count sequences, and every epoch has as many.

    Args:
        lengths: Each document's number of tokens. An array or a memory map is not copied, and must not change.
        sequence_length: The tokens in a sequence.
        whole: Cut only the documents that are longer than a sequence, and leave some room for padding. Otherwise
            documents are cut wherever a sequence ends, and every sequence is full.
        overlap: The tokens that each sequence shares with the next one on the line of documents. Not with `whole`.
        (common)

    Example:
        >>> sampler = gpusample.PackingSampler([3, 6, 1], 4, whole=True, seed=7)
        >>> sorted(spans.tolist() for spans in sampler)
        [[[0, 0, 3], [2, 0, 1]], [[1, 0, 4]], [[1, 4, 6]]]
    """

    sequence_length, whole, overlap = argument("sequence_length"), argument("whole"), argument("overlap")

    def __init__(
        self,
        lengths: Any,
        sequence_length: int,
        *,
        whole: bool = False,
        overlap: int = 0,
        seed: int | None = None,
        generator: torch.Generator | None = None,
        rank: int | None = None,
        num_replicas: int | None = None,
        group: Any = None,
        drop_last: bool = False,
        pad: bool = True,
        endless: bool = False,
        epoch_size: int | None = None,
        device: Device | None = "auto",
        block_size: int | None = None,
    ) -> None:
        self.whole, self.overlap = checks.flag("whole", whole), checks.integer("overlap", overlap)
        size = checks.integer("sequence_length", sequence_length, 1, MOST_TOKENS if whole else checks.MAX_ITEMS)
        self.sequence_length = size
        if self.overlap >= size:
            raise ValueError(f"overlap must be below sequence_length={size}, got {overlap}")
        if whole and overlap:
            raise ValueError(f"got both whole=True and overlap={overlap}: whole documents share no tokens")
        checked = Lengths(lengths, buckets.MOST_ITEMS if whole else MOST_DOCUMENTS)
        line: Sequences = BestFit(checked, size) if whole else CutLine(checked, size, self.overlap)
        order = Rearranged(line, SliceOrder("", line.length, line.length, line.length))
        super().__init__(schedule_from(order, locals()))
