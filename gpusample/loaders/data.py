"""torch's DataLoader, with an exact state."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from ..samplers import ranks
from ..samplers.base import OnSampler, Sampler
from ..samplers.batch import BatchSampler
from ..samplers.share import Share
from .choice import choose_sampler


class _Plan:
    """What torch's iterator reads: the current iteration's indices. Reading ahead here moves no state."""

    share: Share

    def __init__(self, source: Sampler | BatchSampler) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(self.source._pieces(self.share))

    def __len__(self) -> int:
        return len(self.source)


def _own(batches: Any) -> BatchSampler:
    if type(batches) is torch.utils.data.BatchSampler:
        return BatchSampler(choose_sampler(0, batches.sampler, None, None), batches.batch_size, batches.drop_last)
    if not isinstance(batches, BatchSampler):
        raise TypeError(
            f"batch_sampler must be a gpusample.BatchSampler, got {type(batches).__module__}.{type(batches).__name__}: "
            "no other can be resumed exactly"
        )
    return batches


class DataLoader(OnSampler, torch.utils.data.DataLoader[Any]):
    """torch's `DataLoader`, whose state counts delivered batches, whatever its workers have prefetched.

    It shards itself, shuffled or not. `seed` seeds the sampler that `shuffle=True` makes. Workers start at the first
    `next`, so `set_epoch` and `load_state_dict` may come after `iter`. The other arguments are torch's.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        *args: Any,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset):
            raise TypeError("dataset is an IterableDataset, which has no indices to resume: use torch's DataLoader")
        if kwargs.get("in_order") is False:
            raise ValueError("in_order=False delivers batches in any order, so no position describes what was seen")
        # To predict, Lightning rebuilds a loader around a recorder of batches, which it must be left to iterate.
        recorded = getattr(batch_sampler, "_batch_sampler", None)
        source: Sampler | BatchSampler
        if batch_sampler is not None:
            source = _own(batch_sampler if recorded is None else recorded)
            choose_sampler(dataset, source.sampler, shuffle, seed if recorded is None else None)
        elif batch_size is None and isinstance(sampler, torch.utils.data.BatchSampler):
            source = _own(sampler)  # the dataset takes a whole batch of indices
            choose_sampler(dataset, source.sampler, shuffle, seed)
        else:
            source = sampler = choose_sampler(dataset, sampler, shuffle, seed, kwargs.get("generator"))
        super().__init__(dataset, batch_size, False, sampler, batch_sampler, *args, **kwargs)
        if isinstance(source, Sampler) and batch_size is not None:
            source = BatchSampler(source, batch_size, self.drop_last)
        self._source = source if isinstance(source, Sampler) else source.sampler
        self._plan = _Plan(source) if recorded is None else None
        if batch_sampler is not None:
            vars(self)["sampler"] = self._source  # trainers look here to learn that the loader shards itself

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._plan is None else self._plan

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._plan is None:
            yield from super().__iter__()
            return
        if self._source._endless and ranks.called_from("_PrefetchDataFetcher."):
            raise RuntimeError(
                "Lightning reads one batch ahead of a loader with no len(), and each resume would lose it: "
                "give the sampler epoch_size= instead of endless=True"
            )
        cursor = self._plan.source._begin()
        self._plan.share = cursor.share
        for batch in super().__iter__():
            cursor.handed += 1
            yield batch
