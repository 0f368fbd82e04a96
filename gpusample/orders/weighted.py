"""Weighted draws: with replacement by item or by range, and without."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusample_kernels.spec import MASK64, Span, WeightsChanged

from ..basics import checks, seeds
from ..basics.checks import InvalidInput
from ..basics.tracers import refuse_capture, refuse_reading
from ..devices.errors import Unusable
from ..devices.tables import Table
from .base import KernelOrder, Kernels, Order, Positions, digest
from .weights import summarise, whole_numbers


def _unchanged(result: torch.Tensor, good: bool) -> torch.Tensor:
    """What a kernel made of weights that were good when they were checked."""
    if not good:
        raise WeightsChanged
    return result


def too_many_to_sort(count: int) -> Unusable:
    return Unusable(f"CUDA sorts at most 2^31 - 1 items, and there are {count} weights")


class AliasOrder(KernelOrder):
    """Independent draws from an integer alias table."""

    SCRATCH = 24  # bytes an item while a GPU builds the table: itself and two running sums
    _table: Table

    def __init__(self, kernels: Kernels, weights: torch.Tensor, length: int | None) -> None:
        summary = summarise(kernels, weights)
        self.bound = self.dataset_size = len(weights)
        self.length = self.bound if length is None else length
        self.description = f"alias size={self.bound} num_samples={self.length} weights={summary.digest:016x}"
        self._table = Table(_unchanged(*kernels.alias_table(weights)))

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: Positions = None) -> None:
        kernels.alias_draws(out, self._table.on(out.device), seeds.key(b"alias", seed), span, positions)


class RangeOrder(KernelOrder):
    """Independent draws from ranges laid end to end. Every item of a range has that range's weight."""

    _table: Table

    def __init__(self, sizes: list[int], weights: list[float], length: int | None) -> None:
        masses = [size * weight for size, weight in zip(sizes, whole_numbers(weights), strict=True)]
        *earlier, total = itertools.accumulate(masses, initial=0)
        if not total:
            raise InvalidInput("every range with a positive weight is empty: there is nothing to draw")
        *starts, self.bound = itertools.accumulate(sizes, initial=0)
        self.dataset_size = self.bound
        rows = zip(earlier, starts, sizes, masses, strict=True)
        words = np.array([((mass << 63) // total, start, size) for mass, start, size, own in rows if own], np.int64)
        self._table = Table(torch.from_numpy(words))
        self.length = self.bound if length is None else length
        self.description = f"ranges size={self.bound} num_samples={self.length} weights={digest(words)}"

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: Positions = None) -> None:
        kernels.range_draws(out, self._table.on(out.device), seeds.key(b"ranges", seed), span, positions)


class _Winners(NamedTuple):
    seed: int
    epochs: range
    table: Table  # those epochs, end to end

    def covers(self, epochs: range) -> bool:
        return epochs[0] in self.epochs and epochs[-1] in self.epochs


class RaceOrder(Order):
    """Successive draws without replacement. An epoch is computed whole, and the newest one is kept."""

    SCRATCH = 48  # bytes an item on a GPU: the keys, and the stable sort's input, output and buffers
    _table: Table
    threadsafe, needs_host = False, True

    def __init__(self, kernels: Kernels, weights: torch.Tensor, length: int | None) -> None:
        self._summary = summarise(kernels, weights)
        self.bound = self.dataset_size = len(weights)
        positives = self._summary.positives
        self.length = positives if length is None else length
        if self.length > positives:
            raise InvalidInput(
                f"num_samples is {length}, but only {positives} weights are positive: "
                "draw fewer, or pass replacement=True"
            )
        self.description = f"race size={self.bound} num_samples={self.length} weights={self._summary.digest:016x}"
        self._table = Table(weights)
        self._newest: _Winners | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_newest": None}

    @property
    def gpu_bytes(self) -> int:
        return self._table.nbytes + self.SCRATCH * self.bound

    def leave_gpu(self) -> None:
        if self._newest and self._newest.table.home.type == "cuda":
            self._newest = None
        super().leave_gpu()

    def _winners(self, kernels: Kernels, device: torch.device, seed: int, epochs: range) -> torch.Tensor:
        """The draws of some epochs end to end, and perhaps of later ones."""
        kept = self._newest
        if not (kept and (kept.seed, kept.table.home) == (seed, device) and kept.covers(epochs)):
            if device.type == "cuda":
                if self.bound > checks.MOST_SORTED:
                    raise too_many_to_sort(self.bound)
                refuse_capture("a sampler must first draw this epoch", "Make the same call once before the capture")
            kept = self._newest = None  # free the last epoch before making the next
            weights, key = self._table.on(device), seeds.key(b"race", seed)
            race = functools.partial(kernels.race, weights, self.length, key, summary=self._summary)
            races = [_unchanged(*race(epoch & MASK64)) for epoch in epochs]
            kept = self._newest = _Winners(seed, epochs, Table(torch.cat(races) if races[1:] else races[0]))
        winners, skipped = kept.table.on(device), epochs[0] - kept.epochs[0]
        return winners[skipped * self.length :] if skipped else winners

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        refuse_reading(positions)
        first, last = (extreme // self.length for extreme in torch.stack(positions.aminmax()).tolist())
        winners = self._winners(kernels, positions.device, seed, range(epoch + first, epoch + last + 1))
        return winners[positions - first * self.length]

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span) -> None:
        for part, inside in span.by_epoch(len(out)):
            winners = self._winners(kernels, out.device, seed, range(inside.epoch, inside.epoch + 1))
            values = winners[inside.start : self.length : span.step][: part.stop - part.start]
            if out.is_cpu:  # torch's copy would start threads
                out.numpy()[part] = values.numpy()
            else:
                out[part] = values
