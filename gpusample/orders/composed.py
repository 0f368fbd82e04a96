"""Orders that read other orders."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from gpusample_kernels.spec import MASK64, Span

from .base import Batches, Fields, Kernels, Lookup, NumberedOrder, Order, ragged


class Derived(Order):
    """An order whose items are those of `source`."""

    def __init__(self, source: Order, note: str, *others: Order) -> None:
        self.source, self._note, self.parts, self.lanes = source, note, (source, *others), source.lanes
        self.length, self.bound, self.dataset_size = source.length, source.bound, source.dataset_size
        self.numbered, self.yields, self.decoded_at_once = source.numbered, source.yields, source.decoded_at_once
        self.sequence_length, self.reweights = source.sequence_length, source.reweights
        self.has_kernels = any(part.has_kernels for part in self.parts)
        self.threadsafe = all(part.threadsafe for part in self.parts)
        self.random = any(part.random for part in self.parts)

    @functools.cached_property
    def description(self) -> str:  # type: ignore[override]
        return self.source.description + self._note

    def length_before(self, saved: Fields) -> int | None:
        return self.source.length_before(saved)

    def _start(self, epoch: int, position: int = 0) -> tuple[int, int]:
        """The same place in the source's epochs."""
        return epoch, position

    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> Iterable[Any]:
        return self.source.decode(numbers, seed, self._start(epoch)[0], lookup)

    def description_at(self, seed: int, epoch: int, position: int) -> str:
        return self.source.description_at(seed, *self._start(epoch, position)) + self._note


class Recut(Derived):
    """The source's epochs laid end to end, and cut into epochs of `length`."""

    def __init__(self, source: Order, length: int) -> None:
        super().__init__(source, f" epoch_size={length}")
        self.length, self.joined = length, True

    def _start(self, epoch: int, position: int = 0) -> tuple[int, int]:
        epoch, position = divmod(epoch * self.length + position, self.source.length)
        return epoch & MASK64, position

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        epoch, start = self._start(epoch)
        return self.source.at(kernels, positions + start, seed, epoch)

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span) -> None:
        epoch, start = self._start(span.epoch)
        self.source.fill(kernels, out, seed, self.source.span(epoch, start + span.start, span.step))

    def hold(self, seed: int, epoch: int) -> None:
        self.source.hold(seed, self._start(epoch)[0])

    def past(self, drawn: int) -> str:
        return self.source.past(drawn)

    def restored(self, saved: Fields, drawn: int, lookup: Lookup) -> Order:
        source = self.source.restored(saved, drawn, lookup)
        return self if source is self.source else Recut(source, self.length)

    def reconcile(self, saved: Fields, mine: Fields, epoch: int, drawn: int) -> str | None:
        return self.source.reconcile(saved, mine, epoch, drawn)


class Batched(NumberedOrder):
    """Each epoch of an order of indices, cut into batches."""

    yields = "batches"

    def __init__(self, source: Order, size: int, drop_last: bool) -> None:
        self.parts, self.dataset_size, self._size = (source,), source.dataset_size, size
        self.has_kernels = source.has_kernels
        self.length = source.length // size if drop_last else -(-source.length // size)
        self.description = f"{source.description} batch_size={size} batches={self.length}"
        self.decoded_at_once = max(1, self.decoded_at_once // size)

    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> Batches:
        (source,), (later, numbers) = self.parts, np.divmod(numbers, self.length)
        counts = np.minimum(self._size, source.length - numbers * self._size)
        batch, place = ragged(counts)
        positions = (later * source.length + numbers * self._size)[batch] + place
        return Batches(lookup(source, seed, epoch, positions), counts.cumsum())


class Rearranged(Derived):
    """Each epoch of the source, read at the positions that the same epoch of `picker` gives. Their lengths agree."""

    def __init__(self, source: Order, picker: Order, note: str = "") -> None:
        super().__init__(source, note, picker)
        self.picker = picker

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        picked = self.picker.at(kernels, positions, seed, epoch)
        return self.source.at(kernels, picked + (positions - positions % self.length), seed, epoch)

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span) -> None:
        if not span.stays_below(self.length, len(out)):
            return super().fill(kernels, out, seed, span)
        picked = torch.empty(len(out), dtype=torch.int64, device=out.device)
        self.picker.fill(kernels, picked, seed, span)
        out.copy_(self.source.at(kernels, picked, seed, span.epoch))

    def restored(self, saved: Fields, drawn: int, lookup: Lookup) -> Order:
        source = self.source if self._note else self.source.restored(saved, drawn, lookup)
        return self if source is self.source else Rearranged(source, self.picker)
