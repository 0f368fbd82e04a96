"""What both ways to pack have in common."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpusample_kernels.spec import MASK64, word

from ...basics import checks
from ...basics.arrays import as_array, on_host
from ..base import Fields, Lookup, NumberedOrder, digest

BLOCK = 2**16  # documents that are read at once, so that nothing as large as `lengths` is made. The hash depends on it
_SLOTS = 2**16  # about so many documents are looked at to decode one run of sequences


class Spans(np.ndarray):
    """One sequence. Its end may cut the last document, so it also says how long the sampler takes that one to be."""

    last_length: int | None = None  # a slice or a copy does not know

    def __array_wrap__(self, array: np.ndarray, *_: Any) -> Any:
        return np.asarray(array)[()]  # so that a sum is a plain number

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.ndarray.view, (np.asarray(self), Spans), vars(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state)


class Tally(NamedTuple):
    """What one epoch does with the documents."""

    tokens: int  # that are in some sequence
    padding: int
    cut: int  # documents of which sequences have only parts


class Lengths:
    """The documents' lengths, checked and hashed in one pass, and not copied."""

    _most: int | None = None

    def __init__(self, given: Any, most: int) -> None:
        if not hasattr(given, "__len__") or (isinstance(given, Sequence) and given and np.ndim(given[0])):
            raise TypeError("lengths must have each document's number of tokens, as [len(x) for x in documents] does")
        checks.refuse_longer("lengths", given, most)
        self.given = values = on_host(as_array("lengths", given))
        if values.ndim != 1 or values.dtype.kind not in "iuf":
            got = f"{values.dtype} of shape {values.shape}"
            raise TypeError(f"lengths must have each document's number of tokens, in one dimension, got {got}")
        self.count, self.total, hashes = checks.integer("len(lengths)", len(values), 1, most), 0, []
        factors = word(0, np.arange(min(self.count, BLOCK), dtype=np.uint64))
        for first in range(0, self.count, BLOCK):
            block = values[first : first + BLOCK]
            if not (block.min() >= 0 and (top := float(block.max())) <= 2**62) or _fractional(block):
                i = first + int(np.argmin((block >= 0) & (block <= np.float64(2**62)) & (block == np.floor(block))))
                raise ValueError(f"lengths[{i}] is {values[i]}: a length must be a whole number from 0 to 2^62")
            block = block.astype(np.int64, copy=False)
            self.total += int(block.sum()) if top < 2**46 else sum(block.tolist())
            hashes.append(np.einsum("i,i", block.view(np.uint64), factors[: len(block)]))
        checks.integer("the sum of lengths", self.total)
        self.digest = digest(np.array(hashes).view(np.int64))

    def truncated(self, most: int) -> "Lengths":
        (twin := copy.copy(self))._most = most
        return twin

    def __getitem__(self, documents: np.ndarray | slice) -> np.ndarray:
        lengths = self.given[documents].astype(np.int64, copy=False)
        return lengths if self._most is None else np.minimum(lengths, self._most)

    def blocks(self) -> Iterator[np.ndarray]:
        return (self[first : first + BLOCK] for first in range(0, self.count, BLOCK))


def _fractional(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool((values != np.floor(values)).any())


def refuse_changed(unchanged: bool) -> None:
    if not unchanged:
        raise ValueError("lengths has changed since the PackingSampler, which does not copy it, was made: pass a copy")


class Sequences(NumberedOrder):
    """Each epoch's sequences, before they are shuffled."""

    has_kernels, yields = True, "sequences"

    def __init__(self, lengths: Lengths, size: int, length: int, packing: str, shuffle: bool) -> None:
        self.lengths, self.size, self.length, self.dataset_size = lengths, size, length, lengths.count
        self.random, self.sequence_length, packing = shuffle, size, packing if shuffle else f"{packing} shuffle=False"
        self.description = f"packed size={lengths.count} sequence_length={size} {packing} lengths={lengths.digest}"
        self.decoded_at_once = max(1, _SLOTS // (64 + size * lengths.count // lengths.total))

    @abstractmethod
    def spans(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> tuple[np.ndarray, np.ndarray]:
        """Those of some sequences of one epoch, end to end, and the place in `numbers` that each belongs to."""

    @abstractmethod
    def tally(self, seed: int, lookup: Lookup) -> Tally:
        """That of epoch 0."""

    def length_before(self, saved: Fields) -> int | None:
        """A state does not say it, so the first documents are packed again, if they are the state's."""
        earlier = Lengths(self.lengths.given[: int(saved["size"])], self.lengths.count)
        return self.of(earlier).length if earlier.digest == saved.get("lengths") else None

    @abstractmethod
    def of(self, lengths: Lengths) -> "Sequences":
        """The same packing of other documents."""

    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> list[np.ndarray]:
        items: list[Any] = [None] * len(numbers)
        later, numbers = np.divmod(numbers, self.length)
        for ahead in np.unique(later).tolist():
            places = np.flatnonzero(later == ahead)
            for some in np.array_split(places, -(-len(places) // self.decoded_at_once)):
                spans, owners = self.spans(numbers[some], seed, epoch + ahead & MASK64, lookup)
                ends = np.searchsorted(owners, np.arange(len(some)), "right")
                rows, lengths, start = spans.view(Spans), self.lengths.given[spans[ends - 1, 0]].tolist(), 0
                for place, end, length in zip(some.tolist(), ends.tolist(), lengths, strict=True):
                    items[place] = rows[start:end].copy()
                    items[place].last_length, start = int(length), end
        return items
