"""Any finite sampler, read by position or shared among ranks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..basics import checks
from ..basics.distributed import has_process_group, shared_seed
from ..devices.choice import Device
from ..orders.base import Lookup, NumberedOrder, Order
from ..orders.composed import Rearranged
from ..orders.permutation import SliceOrder
from ..reading.ranks import Ranks
from ..reading.schedule import Schedule, schedule_of
from ..reading.shard import Shard
from ..samplers.attributes import argument
from ..samplers.base import Sampler
from ..samplers.iteration import refuse_override

LISTED = 2**22  # an epoch up to this long is computed at once; a longer one an item at a time


def _length(sampler: Any) -> int:
    """A sampler's length before any sharding of its own."""
    length = schedule_of(sampler).length if isinstance(sampler, Sampler) else None
    try:
        return len(sampler) if length is None else length
    except TypeError:
        raise TypeError(f"sampler must be finite, and {type(sampler).__name__} has no len()") from None


class _WholeEpoch:
    """A gpusample sampler's current epoch for all ranks together, fixed now."""

    def __init__(self, schedule: Schedule) -> None:
        epoch = schedule.current().epoch
        order = schedule.order.snapshot(schedule.seed, epoch)
        self._schedule, self._shard = schedule, Shard(order, schedule.seed, order.length, epoch, 0)

    def items(self, first: int, count: int) -> list[Any]:
        return list(self._shard.items(first, count, self._schedule.target(self._shard.order)))

    def __getitem__(self, position: int) -> Any:
        return self.items(range(self._shard.order.length)[position], 1)[0]


class DatasetFromSampler(torch.utils.data.Dataset[Any]):
    """A sampler's output as a dataset, fixed at the first access.

    Args:
        sampler: Any finite sampler. A gpusample sampler is read unsharded.

    Example:
        >>> yourmt3.DatasetFromSampler([50, 20, 90])[1]
        20
    """

    def __init__(self, sampler: Any) -> None:
        if isinstance(sampler, Sampler):
            refuse_override(sampler)
        self.sampler = sampler
        self.sampler_list: Any = None

    def __getitem__(self, index: int) -> Any:
        if self.sampler_list is None and isinstance(self.sampler, Sampler):
            epoch = _WholeEpoch(schedule_of(self.sampler))
            self.sampler_list = epoch.items(0, len(self)) if len(self) <= LISTED else epoch
        elif self.sampler_list is None:
            self.sampler_list = list(self.sampler)
        return self.sampler_list[index]

    def __len__(self) -> int:
        return _length(self.sampler)


class _Foreign(NumberedOrder):
    """What a sampler that is not gpusample's yielded in one iteration."""

    random = False

    def __init__(self, length: int, items: list[Any]) -> None:
        self.length, self._items, self.description = length, items, f"foreign size={length}"

    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> Iterable[Any]:
        return [self._items[number] for number in numbers.tolist()]


class _Wrapped(Rearranged):
    """A sampler's items through a shuffle. Each iteration reads the sampler as it is then."""

    def __init__(self, sampler: Any, source: Order, shuffle: bool) -> None:
        size, self._sampler, self._shuffle = source.length, sampler, shuffle
        super().__init__(source, SliceOrder("", size, size, inner=shuffle), f" reshuffle={shuffle}")

    def snapshot(self, seed: int, epoch: int) -> Order:
        if isinstance(self._sampler, Sampler):
            source = schedule_of(self._sampler).order.snapshot(seed, epoch)
        else:
            if hasattr(self._sampler, "set_epoch"):
                self._sampler.set_epoch(epoch)
            items = list(self._sampler)
            source = _Foreign(len(items), items)
        if source.length != self.length:
            raise ValueError(f"sampler yielded {source.length} items, but its len() was {self.length}")
        fixed = _Wrapped(self._sampler, source, self._shuffle)
        fixed.description = self.description
        return fixed

    def description_at(self, seed: int, epoch: int, position: int) -> str:
        """Saved states name the inner weights at construction, whatever `set_weights` has done since."""
        return super().description_at(seed, epoch, position) if self.numbered else self.description


class DistributedSamplerWrapper(Sampler):
    """Shards any finite sampler's output, and pads it.

    A gpusample sampler is read unsharded. If it has no seed, rank 0's is broadcast here, so every rank must
    construct the wrapper. Any other sampler is listed each epoch, and must give the same list on every rank.

    Args:
        sampler: The sampler to shard.
        num_replicas: The number of ranks. By default, the world size.
        rank: This process's rank. By default, its rank in the world.
        shuffle: Shuffle the sampler's output again.
        device: Where to compute.

    Example:
        >>> list(yourmt3.DistributedSamplerWrapper([50, 20, 90], num_replicas=2, rank=1, shuffle=False))
        [20, 50]
    """

    sampler, dataset = argument("sampler"), argument("sampler")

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
        size, shuffle = _length(sampler), checks.flag("shuffle", shuffle)
        inner = schedule_of(sampler) if isinstance(sampler, Sampler) else None
        seed = shared_seed(inner.seed if inner.seeded else None, inner.seed) if inner else 0
        order = _Wrapped(sampler, inner.order if inner else _Foreign(size, []), shuffle)
        schedule = Schedule(order, Ranks(rank, num_replicas), seed=seed, device=device)
        schedule.seeded = not inner or inner.seeded or has_process_group()
        super().__init__(schedule)
        self.__dict__["shuffle"] = shuffle

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)
