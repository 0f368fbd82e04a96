"""The sampler that packs documents into sequences."""

from typing import Any

from ..basics import checks
from ..compute.dispatch import lookup_on_cpu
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
        shuffle: With False, every epoch is packed the same and no token is left out, as evaluation needs.
        truncate: With `whole`, drop the end of a document that is longer than a sequence.
        (common)

    Example:
        >>> sampler = gpusample.PackingSampler([3, 6, 1], 4, whole=True, seed=7)
        >>> sorted(spans.tolist() for spans in sampler)
        [[[0, 0, 3], [2, 0, 1]], [[1, 0, 4]], [[1, 4, 6]]]
    """

    sequence_length, whole, overlap = argument("sequence_length"), argument("whole"), argument("overlap")
    truncate = argument("truncate")

    def __init__(
        self,
        lengths: Any,
        sequence_length: int,
        *,
        whole: bool = False,
        overlap: int = 0,
        shuffle: bool = True,
        truncate: bool = False,
        **common: Any,
    ) -> None:
        self.whole, self.overlap = checks.flag("whole", whole), checks.integer("overlap", overlap)
        size = checks.integer("sequence_length", sequence_length, 1, MOST_TOKENS if whole else checks.MAX_ITEMS)
        self.sequence_length = size
        if self.overlap >= size:
            raise ValueError(f"overlap must be below sequence_length={size}, got {overlap}")
        if whole and overlap:
            raise ValueError(f"got both whole=True and overlap={overlap}: whole documents share no tokens")
        self.truncate, shuffle = checks.flag("truncate", truncate), checks.flag("shuffle", shuffle)
        if truncate and not whole:
            raise ValueError("truncate=True needs whole=True: without that, every sequence's end cuts a document")
        checked = Lengths(lengths, buckets.MOST_ITEMS if whole else MOST_DOCUMENTS)
        if not checked.total:
            raise ValueError("lengths are all 0: there is nothing to pack")
        self._sequences: Sequences = (
            BestFit(checked, size, shuffle, truncate) if whole else CutLine(checked, size, self.overlap, shuffle)
        )
        count = self._sequences.length
        order = Rearranged(self._sequences, SliceOrder("", count, count, count)) if shuffle else self._sequences
        super().__init__(schedule_from(order, common))

    def summary(self) -> str:
        """Describe the first pass through the documents, for all ranks together.

        Returns:
            A line with the sequences, the share of them that is not padding, the documents cut and the tokens left out.

        Example:
            >>> gpusample.PackingSampler([3, 6], 4, whole=True, truncate=True, seed=7).summary()
            '2 sequences of 4 tokens, 87.50% full; 1 of 2 documents cut; 2 of 9 tokens left out'
        """
        sequences, lengths = self._sequences, self._sequences.lengths
        tokens, padding, cut = sequences.tally(self.seed, lookup_on_cpu)
        fill = 1 - padding / (sequences.length * sequences.size)
        return (
            f"{sequences.length:,} sequences of {sequences.size:,} tokens, "
            f"{fill:.2%} full; {cut:,} of {lengths.count:,} documents cut; "
            f"{lengths.total - tokens:,} of {lengths.total:,} tokens left out"
        )
