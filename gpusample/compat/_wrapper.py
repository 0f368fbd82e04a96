"""Any finite sampler, read by position or shared among ranks."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ..basics import checks
from ..compute import dispatch
from ..devices.choice import CPU, Device
from ..orders.permutation import SliceOrder
from ..samplers import ranks
from ..samplers.base import Sampler
from ..samplers.iteration import CHUNK, pieces
from ..samplers.share import Share

LISTED = 2**22  # an epoch up to this long is computed at once; a longer one an index at a time


def _length(sampler: Any) -> int:
    """A sampler's length before any sharding of its own."""
    try:
        return len(sampler) if not isinstance(sampler, Sampler) or sampler._length is None else sampler._length
    except TypeError:
        raise TypeError(f"sampler must be finite, and {type(sampler).__name__} has no len()") from None


class _Epoch:
    """One whole, unsharded epoch of a gpusample sampler, by position."""

    def __init__(self, sampler: Sampler, seed: int, epoch: int) -> None:
        self._length, self._place = _length(sampler), sampler._place()
        self._job = Share(sampler._order, seed, self._length, epoch, 0, 0, 1, self._length).job
        self._listed = self._read(0, self._length) if self._length <= LISTED else None

    def _read(self, first: int, count: int) -> np.ndarray:
        return dispatch.fill(self._job, torch.empty(count, dtype=torch.int64, device=CPU), self._place, first).numpy()

    def __getitem__(self, position: int) -> int:
        position = range(self._length)[position]
        return self._read(position, 1).item() if self._listed is None else self._listed.item(position)


class DatasetFromSampler(torch.utils.data.Dataset[Any]):
    """A sampler's output as a dataset, fixed at the first access. A gpusample sampler is read unsharded."""

    def __init__(self, sampler: Any) -> None:
        self.sampler = sampler
        self.sampler_list: Any = None

    def __getitem__(self, index: int) -> Any:
        if self.sampler_list is None:
            inner = self.sampler
            self.sampler_list = _Epoch(inner, inner.seed, inner.epoch) if isinstance(inner, Sampler) else list(inner)
        return self.sampler_list[index]

    def __len__(self) -> int:
        return _length(self.sampler)


class DistributedSamplerWrapper(Sampler):
    """Shards any finite sampler's output, reshuffled unless `shuffle=False`, and padded.

    A gpusample sampler is read unsharded. If it has no seed, rank 0's is broadcast here, so every rank must
    construct the wrapper. Any other sampler is listed each epoch, and must give the same list on every rank.
    """

    def __init__(
        self,
        sampler: Any,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        *,
        device: Device | None = "auto",
    ) -> None:
        self.sampler, self.dataset = sampler, DatasetFromSampler(sampler)
        size, shuffle, ours = _length(sampler), checks.flag("shuffle", shuffle), isinstance(sampler, Sampler)
        inner = sampler._describe(sampler._order) if ours else f"foreign size={size}"
        order = SliceOrder(f"{inner} reshuffle={shuffle}", size, size, inner=shuffle)
        order.bound = sampler._order.bound if ours else 0
        seed = 0 if not ours else sampler.seed if sampler._seeded else ranks.shared_seed(sampler.seed)
        super().__init__(order, seed=seed, device=device)
        self._ranks, self._seeded = (
            ranks.Ranks(rank, num_replicas),
            not ours or sampler._seeded or ranks.has_process_group(),
        )

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def _items(self, seed: int, epoch: int) -> Any:
        if isinstance(self.sampler, Sampler):
            return _Epoch(self.sampler, seed, epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
        items = list(self.sampler)
        if len(items) != self._length:
            raise ValueError(f"sampler yielded {len(items)} items, but its len() was {self._length}")
        return items

    def _pieces(self, share: Share) -> Iterator[Iterable[Any]]:
        items = self._items(share.seed, share.epoch)
        return pieces(super()._blocks(share, CPU), CHUNK, lambda positions: [items[i] for i in positions.tolist()])

    def _blocks(self, share: Share, landing: torch.device, unit: int = 1) -> Iterator[torch.Tensor]:
        items = self._items(share.seed, share.epoch)
        return (_gather(items, block, landing) for block in super()._blocks(share, CPU, unit))

    def indices(self, start: int = 0, count: int | None = None, *, device: Device | None = None) -> torch.Tensor:
        positions = super().indices(start, count, device=device)
        return _gather(self._items(self.seed, self.epoch), positions, positions.device)


def _gather(items: Any, positions: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.tensor([items[i] for i in positions.tolist()], dtype=torch.int64, device=device)
