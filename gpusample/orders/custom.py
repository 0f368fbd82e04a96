"""An order that a user's function, list or sampler gives."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch

from gpusample_kernels.spec import MASK64

from ..basics import checks, generators, relay, seeds
from .base import Lookup, NumberedOrder
from .listing import Listing
from .subset import refuse_index

MOST_LISTED = 2**31
_AHEAD = 2**14  # positions that an iteration may have read beyond its state, whose listings are kept

# How samplers name their number of ranks and their rank.
_WORLDS = ("num_replicas", "world_size", "num_processes", "num_shards", "_num_replicas", "_world_size")
_RANKS = ("rank", "global_rank", "local_rank", "process_index", "shard_id", "_rank")


def layers(source: Any) -> list[Any]:
    """A source, and the samplers that it wraps."""
    found = [source]
    for layer in found:
        inner = (getattr(layer, name, None) for name in ("sampler", "batch_sampler"))
        found += [one for one in inner if isinstance(one, Iterable) and not any(one is seen for seen in found)]
    return found


def _refuse_sharded(source: Any) -> None:
    for layer in layers(source):
        for name in _WORLDS if any(hasattr(layer, rank) for rank in _RANKS) else ():
            if isinstance(world := getattr(layer, name, None), int) and world > 1:
                raise ValueError(
                    f"source shards itself: its {type(layer).__name__} has {name}={world}. CustomSampler would shard "
                    f"it again, and most of the data would be lost. Build it for one rank, with {name}=1 and rank 0"
                )


def _len(source: Any) -> int | None:
    try:
        return checks.integer("len(source)", len(source), 0, MOST_LISTED)
    except (TypeError, NotImplementedError):
        return None


def is_fixed(source: Any) -> bool:
    return isinstance(source, Sequence | np.ndarray | torch.Tensor)


class CustomOrder(NumberedOrder):
    """Lists its source once for each epoch. `seed` serves to learn the length of one that has no len()."""

    _limit = checks.MAX_ITEMS  # the size of the dataset, once a loader has said it
    _batches = False  # whether that loader takes each item for a batch
    _running: tuple[tuple[int, int], Listing] | None = None  # kept, so that an epoch cannot change while it is read

    def __init__(self, source: Any, seed: int) -> None:
        if isinstance(source, Iterator) and not isinstance(source, Sized | torch.utils.data.Sampler):
            raise TypeError("source is an iterator, which gives only one epoch: pass a function that makes it")
        if isinstance(source, str | bytes) or not (isinstance(source, Iterable) or callable(source)):
            raise TypeError(f"source must be a function of (seed, epoch), a list or a sampler, got {source!r:.60}")
        _refuse_sharded(source)
        self._source, self.random = source, not is_fixed(source)
        self._kept: dict[tuple[int, int], Listing] = {}
        if (length := _len(source) if isinstance(source, Iterable) else None) is None:
            self._kept[seed, 0] = first = self._list(seed, 0)
            length = first.count
        self.length, self.description = length, f"custom size={length}"
        self.decoded_at_once = max(1, min(length, self.decoded_at_once))

    def _list(self, seed: int, epoch: int) -> Listing:
        source = self._source
        _refuse_sharded(source)  # again, since some look their ranks up late
        with generators.borrowed(), relay.muted():
            generators.seed_all(seeds.key(b"custom", seed, epoch))
            if isinstance(source, Iterable):
                for layer in reversed(layers(source)):  # torch's BatchSampler does not pass it on
                    if hasattr(layer, "set_epoch"):
                        layer.set_epoch(epoch)
            elif not isinstance(source := source(seed, epoch), Iterable):
                raise TypeError(f"source(seed, epoch) must return indices or batches of them, got {source!r:.60}")
            else:
                _refuse_sharded(source)
            length = _len(source)
            return Listing(source, length if length is None else max(length, getattr(self, "length", 0)))

    def listing(self, seed: int, epoch: int) -> Listing:
        if self._running and self._running[0] == (seed, epoch):
            return self._running[1]
        listing = self._kept.pop((seed, epoch), None) or self._list(seed, epoch)
        if listing.count != self.length:
            raise ValueError(
                f"source changed its length: it had {self.length} items, by its len() or its first epoch, and gave "
                f"{'at least ' * (listing.count > self.length)}{listing.count} for epoch {epoch}. Ranks and states "
                "need one length: cut or repeat each epoch to it, or make a new CustomSampler for each length"
            )
        self._kept[seed, epoch] = listing
        if len(self._kept) > 2 + _AHEAD // max(self.length, 1):
            del self._kept[next(iter(self._kept))]
        return listing

    @contextlib.contextmanager
    def afresh(self) -> Iterator[None]:
        """Forget what was listed, unless the block raises."""
        old, self._kept, self._running = (self._kept, self._running), {}, None
        try:
            yield
        except BaseException:
            self._kept, self._running = old
            raise

    def hold(self, seed: int, epoch: int) -> None:
        self._running = (seed, epoch), self.listing(seed, epoch)

    def confine(self, size: int, batches: bool = False) -> None:
        self._limit, self._batches = size, batches

    def gives_batches(self) -> bool:
        return self._running is not None and self._running[1].has_batches

    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> Iterable[Any]:
        items = []
        for run in np.split(numbers, np.flatnonzero(np.diff(numbers // max(self.length, 1))) + 1):
            if len(run):
                listing = self.listing(seed, (epoch + int(run[0]) // self.length) & MASK64)
                refuse_index(max(listing.highest, listing.of_batches.highest if self._batches else -1), self._limit)
                items += listing.pick(run % self.length)
        return items

    def description_at(self, seed: int, epoch: int, position: int) -> str:
        return f"{self.description} items={self.listing(seed, epoch & MASK64).digest}"
