"""Weighted draws: with replacement by item or by range, and without."""

import itertools
from typing import Any

import torch

from gpusample_kernels.spec import MASK64, Span

from ..basics import seeds
from ..devices.errors import Unusable
from ..devices.tables import Table
from .base import Kernels, Order, table_of
from .weights import summarise, whole_numbers

MOST_SORTED = 2**31 - 1  # items, in CUDA's sort and unique


class AliasOrder(Order):
    """Independent draws from an integer alias table."""

    family = "alias"
    SCRATCH = 24  # bytes an item while a GPU builds the table: itself and two running sums
    _table: Table

    def __init__(self, kernels: Kernels, weights: torch.Tensor, length: int | None) -> None:
        summary = summarise(kernels, weights)
        self.bound = len(weights)
        self.length = self.bound if length is None else length
        self.description = f"alias size={self.bound} num_samples={self.length} weights={summary.digest:016x}"
        self._table = Table(kernels.alias_table(weights, summary))

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span) -> None:
        kernels.alias_draws(out, self._table.on(out.device), seeds.key(b"alias", seed), span)


class RangeOrder(Order):
    """Independent draws from ranges laid end to end. Every item of a range has that range's weight."""

    family = "ranges"
    _table: Table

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
    SCRATCH = 48  # bytes an item on a GPU: the keys, and the stable sort's input, output and buffers
    _table: Table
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
        self._table = Table(weights)
        self._newest: dict[tuple[int, int, torch.device], Table] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_newest": {}}

    @property
    def gpu_bytes(self) -> int:
        return self._table.nbytes + self.SCRATCH * self.bound

    def leave_gpu(self) -> None:
        self._newest = {key: winners for key, winners in self._newest.items() if winners.home.type != "cuda"}
        super().leave_gpu()

    def _winners(self, kernels: Kernels, device: torch.device, seed: int, epoch: int) -> torch.Tensor:
        winners = self._newest.get((seed, epoch, device))
        if winners is None:
            if device.type == "cuda" and self.bound > MOST_SORTED:
                raise Unusable(f"CUDA sorts at most 2^31 - 1 items, and there are {self.bound} weights")
            self._newest = {}  # free the last epoch before making the next
            weights, key = self._table.on(device), seeds.key(b"race", seed)
            winners = Table(kernels.race(weights, self._summary, key, epoch, self.length))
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
