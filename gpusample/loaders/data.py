"""torch's DataLoader, with an exact state."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch

from ..basics import checks, seeds
from ..diagnostics import loops, trainers
from ..functions.split import safe_sizes
from ..reading.cursor import batching_of
from ..reading.reader import Reader
from ..reading.schedule import sampler_of, schedule_of
from ..samplers.attributes import Fixed, Setting, argument
from ..samplers.base import Sampler, SharesState
from . import seeding
from .arguments import SamplerArguments, check_size, checked_batches, checked_sampler, choose_batches, choose_sampler
from .boundaries import Collator, is_ready_list
from .delivery import Delivery
from .packed import PackedDataset, refuse_unread
from .workers import IndexFeed, TorchSupply

Item = TypeVar("Item", covariant=True)

_ANY_ORDER = "in_order=False delivers batches in any order, so no position describes what was seen"


def _as_batch(item: Any) -> Any:
    if not isinstance(item, list | tuple):
        raise TypeError(f"batch_sampler must give batches, and gave {item!r:.60}: pass it as sampler= instead")
    return item


def _of_batches(name: str) -> Setting:
    """As in torch, a loader that was given a batch sampler has no batch size of its own."""
    return Fixed(
        f"Assign loader.batch_sampler.{name}",
        lambda self: vars(self)[name] if vars(self)["batch_size"] is None else getattr(self.batch_sampler, name),
    )


class DataLoader(SharesState, torch.utils.data.DataLoader[Item]):
    """torch's `DataLoader`, whose state counts delivered batches, whatever its workers have prefetched.

    It shards itself, shuffled or not. Workers start at the first `next`, so `set_epoch` and `load_state_dict` may
    come after `iter`.

    Args:
        dataset: Anything that can be indexed. An `IterableDataset` is refused.
        batch_size: The samples in each of this rank's batches, or None to leave them single.
        shuffle: Shuffle anew each epoch. It cannot go with a sampler.
        sampler: A gpusample sampler, or one of torch's five, which is replaced by the matching one here.
        batch_sampler: A `BatchSampler` of one, a `GroupedBatchSampler`, or a `CustomSampler` of batches. It takes the
            place of `batch_size`, `shuffle`, `sampler` and `drop_last`.
        num_workers: The processes that load batches. With 0, this one does.
        collate_fn: Makes a batch from a list of samples. By default torch's, or for packed ones `collate_packed`.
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
        rank: This process's rank. By default, its rank in `group`.
        num_replicas: The number of ranks that share an epoch. By default, the size of `group`; 1 reads everything.
        group: The process group, or `DeviceMesh` of one dimension, that shares an epoch. By default the whole world.
        pad: If the ranks do not divide an epoch, repeat its start, so that all get as many samples. Like the four
            above, it is for a sampler that the loader makes: a gpusample sampler takes its own.
        seed_samples: Before each sample is fetched, seed the global CPU generators of torch, NumPy and `random` from
            the sampler's seed, the epoch and the sample's position. Random augmentation then resumes exactly.

    Example:
        >>> loader = gpusample.DataLoader(range(6), batch_size=2, shuffle=True, seed=7)
        >>> [loader.state_dict()["position"] for batch in loader]
        [2, 4, 6]
    """

    _size = 0  # of the dataset, when the workers were started
    shuffle, seed_samples = argument("shuffle"), argument("seed_samples")
    batch_size, drop_last = _of_batches("batch_size"), _of_batches("drop_last")
    sampler = Fixed(
        "Assign loader.batch_sampler.sampler",
        lambda self: self._source if self.batch_sampler is None else sampler_of(self._source),
    )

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
        rank: int | None = None,
        num_replicas: int | None = None,
        group: Any = None,
        pad: bool = True,
        seed_samples: bool = False,
    ) -> None:
        if isinstance(dataset, torch.utils.data.IterableDataset):
            raise TypeError("dataset is an IterableDataset, which has no indices to resume: use torch's DataLoader")
        if not in_order:
            raise ValueError(_ANY_ORDER)
        self.seed_samples = checks.flag("seed_samples", seed_samples)
        unshuffled = not shuffle and sampler is None and batch_sampler is None
        if seed_samples and unshuffled and seed is None and generator is not None:
            seed = seeds.resolve(None, generator)  # which a sampler that does not shuffle would not ask for
        arguments = SamplerArguments(shuffle, generator, seed, rank, num_replicas, group, pad)
        # To predict, Lightning rebuilds a loader around a recorder of batches, which it must be left to iterate.
        recorded = getattr(batch_sampler, "_batch_sampler", None)
        if recorded is not None:
            source = checked_batches(recorded)
        elif batch_sampler is not None:
            source = batch_sampler = choose_batches(batch_sampler, arguments)
        elif batch_size is None and isinstance(sampler, torch.utils.data.BatchSampler):
            source = sampler = choose_batches(sampler, arguments)
        elif batch_size is not None and isinstance(sampler, Sampler) and schedule_of(sampler).order.yields == "batches":
            raise TypeError("this sampler yields batches: pass it as batch_sampler=, with no batch_size")
        else:
            source = sampler = choose_sampler(dataset, sampler, arguments)
        if generator is not None and generator.device.type != torch.get_default_device().type == "cpu":
            generator = torch.Generator().manual_seed(seeds.resolve(None, generator))  # torch seeds workers on the host
        order = schedule_of(source).order
        if collate_fn is None and (batch_size is not None or batch_sampler is not None):
            collate_fn = Collator(order.sequence_length is not None or is_ready_list(dataset))
        super().__init__(
            dataset, batch_size, False, sampler, batch_sampler, num_workers, collate_fn, pin_memory, drop_last, timeout,
            worker_init_fn, multiprocessing_context, generator, prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers, pin_memory_device=pin_memory_device,
        )  # fmt: skip
        self._source = source if batch_size is None or batch_sampler is not None else self.batch_sampler
        self._feed = IndexFeed(self._source) if recorded is None else None
        loops.watch_of(self._source).seeds_samples |= self.seed_samples
        if batch_sampler is not None:
            vars(self)["sampler"] = sampler_of(self._source)  # where trainers learn that the loader shards itself
        self._check()
        refuse_unread(order, dataset)
        if (safe := safe_sizes(dataset.documents if isinstance(dataset, PackedDataset) else dataset)) is not None:
            schedule_of(source).safe_sizes = safe

    def _check(self) -> None:
        check_size(self._source, self.dataset, self.batch_sampler is sampler_of(self._source))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("batch_size", "drop_last") and "_source" in self.__dict__:
            raise ValueError(f"{name} cannot be assigned, as in torch: assign loader.batch_sampler.{name}")
        if name == "in_order" and not value:
            raise ValueError(_ANY_ORDER)
        super().__setattr__(name, value)

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._feed is None else self._feed

    def _requests(self, reader: Reader, items: Iterable[Any]) -> Iterator[Any]:
        """What the dataset is asked for."""
        if self._auto_collation and not reader.batched:
            items = map(_as_batch, items)
        return seeding.tickets(reader, items, self._auto_collation) if self.seed_samples else iter(items)

    def _get_iterator(self) -> Any:
        if not self.seed_samples:
            return super()._get_iterator()
        twin, seeded = copy.copy(self), seeding.Seeded(self)
        vars(twin).update(dataset=seeded, collate_fn=seeding.unchanged, worker_init_fn=seeded.start_worker)
        return torch.utils.data.DataLoader._get_iterator(twin)

    def _supply(self, reader: Reader) -> TorchSupply:
        if reader.schedule.endless:
            trainers.refuse_read_ahead()
        assert self._feed is not None
        return TorchSupply(self, self._feed, self._requests(reader, reader.items()))

    def _recorded(self) -> Iterator[Any]:
        if not self.seed_samples:
            return super().__iter__()
        recorder: Any = self.batch_sampler
        twin, feed = copy.copy(self), IndexFeed(self._source)
        twin._feed, feed.indices = feed, seeding.tickets(Reader(self._source), recorder, True)
        return torch.utils.data.DataLoader.__iter__(twin)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._feed is None:
            return self._recorded()
        if isinstance(self._source, torch.utils.data.BatchSampler):
            checked_sampler(self._source.sampler)  # which may have been assigned since, like its batch size
            batching_of(self._source)
        self._check()
        if self.persistent_workers and self._size != (size := self._schedule.coming_order().bound):
            self._size, self._iterator = size, None  # their copies of the dataset lack its new items
        return Delivery(self._source, self._supply, self)
