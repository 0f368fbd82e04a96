"""Weighted draws: with replacement by item or by range, and without."""

import itertools
from typing import Any

import torch

from gpusample_kernels.spec import MASK64, Span

from ..basics import seeds
from ..devices.choice import Kernels
from ..devices.streams import Resident
from .base import Order, table_of
from .weights import summarise, whole_numbers


class AliasOrder(Order):
    """Independent draws from an integer alias table."""

    family = "alias"
    _table: Resident

    def __init__(self, kernels: Kernels, weights: torch.Tensor, length: int | None) -> None:
        summary = summarise(kernels, weights)
        self.bound = len(weights)
        self.length = self.bound if length is None else length
        self.description = f"alias size={self.bound} num_samples={self.length} weights={summary.digest:016x}"
        self._table = Resident(kernels.alias_table(weights, summary))

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span) -> None:
        kernels.alias_draws(out, self._table.on(out.device), seeds.key(b"alias", seed), span)


class RangeOrder(Order):
    """Independent draws from ranges laid end to end. Every item of a range has that range's weight."""

    family = "ranges"
    _table: Resident

    def __init__(self, sizes: list[int], weights: list[float], length: int | None) -> None:
        masses = [size * weight for size, weight in zip(sizes, whole_numbers(weights), strict=True)]
        *earlier, total = itertools.accumulate(masses, initial=0)
        if not total:
            raise ValueError("every range with a positive weight is empty: there is nothing to draw")
        *starts, self.bound = itertools.accumulate(sizes, initial=0)
        rows = zip(earlier, starts, sizes, masses, strict=True)
        self._table, digest = table_of([((mass << 63) // total, start, size) for mass, start, size, own in rows if own])
        self.length = self.bound if length is None else length
        self.description = f"ranges size={self.bound} num_samples={self.length} weights={digest}"

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span) -> None:
        kernels.range_draws(out, self._table.on(out.device), seeds.key(b"ranges", seed), span)


class RaceOrder(Order):
    """Successive draws without replacement. An epoch is computed whole, and the newest one is kept."""

    family = "race"
    _table: Resident
    threadsafe = False

    def __init__(self, kernels: Kernels, weights: torch.Tensor, length: int | None) -> None:
        self._summary = summarise(kernels, weights)
        self.bound, positives = len(weights), self._summary.positives
        self.length = positives if length is None else length
        if self.length > positives:
            raise ValueError(
                f"num_samples is {length}, but only {positives} weights are positive: "
                "draw fewer, or pass replacement=True"
            )
        self.description = f"race size={self.bound} num_samples={self.length} weights={self._summary.digest:016x}"
        self._table = Resident(weights)
        self._newest: dict[tuple[int, int, torch.device], Resident] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_newest": {}}

    def _winners(self, kernels: Kernels, device: torch.device, seed: int, epoch: int) -> torch.Tensor:
        winners = self._newest.get((seed, epoch, device))
        if winners is None:
            self._newest = {}  # free the last epoch before making the next
            weights, key = self._table.on(device), seeds.key(b"race", seed)
            winners = Resident(kernels.race(weights, self._summary, key, epoch, self.length))
            self._newest = {(seed, epoch, device): winners}
        return winners.on(device)

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span) -> None:
        done = 0
        while done < len(out):
            epochs, position = divmod(span.start + done * span.step, self.length)
            winners = self._winners(kernels, out.device, seed, (span.epoch + epochs) & MASK64)
            part = winners[position :: span.step][: len(out) - done]
            if out.is_cpu:  # torch's copy would start threads
                out.numpy()[done : done + len(part)] = part.numpy()
            else:
                out[done : done + len(part)] = part
            done += len(part)
