"""torch's DataLoader, with an exact state."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ..basics import callers
from ..samplers.attributes import Fixed
from ..samplers.base import SharesState
from ..samplers.reader import Reader
from .arguments import SizeCheck, checked_batches, checked_sampler, choose_sampler, refuse_conflicts
from .delivery import Delivery
from .workers import Plan, TorchSupply

Item = TypeVar("Item", covariant=True)

_ANY_ORDER = "in_order=False delivers batches in any order, so no position describes what was seen"


class DataLoader(SharesState, torch.utils.data.DataLoader[Item]):
    """torch's `DataLoader`, whose state counts delivered batches, whatever its workers have prefetched.

    It shards itself, shuffled or not. Workers start at the first `next`, so `set_epoch` and `load_state_dict` may
    come after `iter`.

    Args:
        dataset: Anything that can be indexed. An `IterableDataset` is refused.
        batch_size: The samples in each of this rank's batches, or None to leave them single.
        shuffle: Shuffle anew each epoch. It cannot go with a sampler.
        sampler: A gpusample sampler.
        batch_sampler: A batch sampler of one, in place of `batch_size`, `shuffle`, `sampler` and `drop_last`.
        num_workers: The processes that load batches. With 0, this one does.
        collate_fn: Makes a batch from a list of samples.
        pin_memory: Put batches in pinned memory.
        drop_last: Leave out a short last batch.
        timeout: The seconds to wait for a worker's batch; 0 is for ever.
        worker_init_fn: Called in each worker, with its number.
        multiprocessing_context: How workers start: "fork", "forkserver" or "spawn".
        generator: Seeds the workers, and the shuffle if there is no `seed`.
        prefetch_factor: The batches that each worker loads ahead. By default, 2.
        persistent_workers: Keep the workers from one epoch to the next.
        pin_memory_device: As in torch, where it is deprecated.
        in_order: Must be True.
        seed: Seeds the shuffle. On several ranks it, or `generator`, is needed.

    Example:
        >>> loader = gpusample.DataLoader(range(6), batch_size=2, shuffle=True, seed=7)
        >>> [loader.state_dict()["position"] for batch in loader]
        [2, 4, 6]
    """

    shuffle = Fixed("Make a new one with shuffle=")

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
    ) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset):
            raise TypeError("dataset is an IterableDataset, which has no indices to resume: use torch's DataLoader")
        if not in_order:
            raise ValueError(_ANY_ORDER)
        # To predict, Lightning rebuilds a loader around a recorder of batches, which it must be left to iterate.
        recorded = getattr(batch_sampler, "_batch_sampler", None)
        if recorded is not None:
            source = checked_batches(recorded)
        elif batch_sampler is not None or (batch_size is None and isinstance(sampler, torch.utils.data.BatchSampler)):
            source = checked_batches(sampler if batch_sampler is None else batch_sampler)
            refuse_conflicts(shuffle, seed)
        else:
            source = sampler = choose_sampler(dataset, sampler, shuffle, seed, generator)
        super().__init__(
            dataset, batch_size, False, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last, timeout,
            worker_init_fn, multiprocessing_context, generator, prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers, pin_memory_device=pin_memory_device,
        )  # fmt: skip
        self._source = source if batch_size is None or batch_sampler is not None else self.batch_sampler
        self._plan, self._check_size = Plan(self._source) if recorded is None else None, SizeCheck()
        reader = Reader(self._source)
        if batch_sampler is not None:
            vars(self)["sampler"] = reader.sampler  # trainers look here to learn that the loader shards itself
        self._check_size(reader, dataset)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("batch_size", "drop_last") and "_source" in self.__dict__:
            raise ValueError(f"{name} cannot be assigned, as in torch: assign loader.batch_sampler.{name}")
        if name == "in_order" and not value:
            raise ValueError(_ANY_ORDER)
        super().__setattr__(name, value)

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._plan is None else self._plan

    def _supply(self, reader: Reader) -> TorchSupply:
        if reader.schedule.endless and callers.called_from("_PrefetchDataFetcher."):
            raise RuntimeError(
                "Lightning reads one batch ahead of a loader with no len(), and each resume would lose it: "
                "give the sampler epoch_size= instead of endless=True"
            )
        assert self._plan is not None
        return TorchSupply(self, self._plan, reader.items())

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._plan is None:
            return super().__iter__()
        if isinstance(self._source, torch.utils.data.BatchSampler):
            checked_sampler(self._source.sampler)  # which may have been assigned since
        reader = Reader(self._source, self)
        self._check_size(reader, self.dataset)
        return Delivery(reader, self._supply, self)
