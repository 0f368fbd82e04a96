"""Batches by group, by length or by a budget of tokens."""

from numbers import Integral
from typing import Any, Self

import numpy as np

from ..basics import callers, checks, tracers
from ..basics.text import aligned
from ..compute.dispatch import lookup
from ..devices.choice import CPU
from ..orders import buckets
from ..orders.grouped import GroupedOrder
from .attributes import argument
from .base import Sampler, schedule_from, with_common_arguments


@with_common_arguments
class GroupedBatchSampler(Sampler):
    """Batches whose items are of one group. Give it to a loader as `batch_sampler=`.

    Every item comes once an epoch, in batches that are made anew each time. Their number never changes. The ranks take
    whole batches in turn, so `len`, `seek`, `epoch_size`, padding and the state all count batches.

    Args:
        groups: Each item's group, such as an aspect ratio or a source: a number, a string, or a row of numbers.
        batch_size: The items in a batch. Each group's last may be shorter.
        drop_last: Leave out those short batches, and an epoch's last step if some rank would lack a batch.
        together: Keep this many like batches next to each other. Make it a multiple of the world size.
        (common)

    Example:
        >>> list(gpusample.GroupedBatchSampler(["wide", "tall", "wide", "tall", "wide"], 2, seed=7))
        [[1, 3], [4], [2, 0]]
    """

    _size: int | None
    batch_size = argument("batch_size")  # never set: Lightning would take this for a BatchSampler, and rebuild it
    max_tokens, together = argument("max_tokens"), argument("together")
    drop_last = argument("drop_last", read=lambda self: self._schedule.drop_last)

    def __init__(
        self, groups: Any, batch_size: int, drop_last: bool = False, *, together: int = 1, **common: Any
    ) -> None:
        self._size = checks.integer("batch_size", batch_size, 1, buckets.MOST_ITEMS)
        self.max_tokens = None
        self._build(buckets.by_group(groups, self._size), together, common | {"drop_last": drop_last})

    @classmethod
    @with_common_arguments
    def by_length(
        cls,
        lengths: Any,
        batch_size: int | None = None,
        *,
        max_tokens: float | None = None,
        together: int = 1,
        **common: Any,
    ) -> Self:
        """Batches of items of like lengths, which need little padding. Give either limit, or both.

        Args:
            lengths: Each item's length, in tokens, seconds or any other unit.
            batch_size: The most items in a batch.
            max_tokens: The most that a batch's size times its longest length may be.
            drop_last: Leave out an epoch's last step if some rank would lack a batch and, unless there is a
                `max_tokens`, the one short batch.
            together: Keep this many like batches next to each other. Make it a multiple of the world size.
            (common)

        Returns:
            The sampler.

        Example:
            >>> sampler = gpusample.GroupedBatchSampler.by_length([8, 2] * 4 + [2] * 4, max_tokens=16, seed=7)
            >>> sorted(map(len, sampler))
            [2, 2, 8]
        """
        if batch_size is None and max_tokens is None:
            raise ValueError("by_length needs a limit: give batch_size, max_tokens or both")
        if max_tokens is not None:
            max_tokens = int(max_tokens) if isinstance(max_tokens, Integral) else checks.real("max_tokens", max_tokens)
            if max_tokens <= 0:
                raise ValueError(f"max_tokens must be above 0, got {max_tokens}")
        self = cls.__new__(cls)
        self._size = None if batch_size is None else checks.integer("batch_size", batch_size, 1, buckets.MOST_ITEMS)
        self.max_tokens = max_tokens
        self._build(buckets.by_length(lengths, self._size, max_tokens), together, common)
        return self

    def _build(self, sorted_: buckets.Buckets, together: int, common: dict[str, Any]) -> None:
        self.together = checks.integer("together", together, 1)
        whole = checks.flag("drop_last", common.get("drop_last", False)) and self.max_tokens is None
        self._grouped = order = GroupedOrder(sorted_, whole, self.together)
        if len(lost := np.flatnonzero(order.counts == 0)):
            callers.warn(
                f"drop_last=True leaves out {np.diff(sorted_.edges)[lost].sum()} items in every epoch, from item "
                f"{sorted_.items[sorted_.edges[lost[0]]]} on, because there are fewer than batch_size={self._size} of "
                "their kind. Pass drop_last=False, or make the batches smaller or the groups larger"
            )
        Sampler.__init__(self, schedule_from(order, common))

    @tracers.uncompiled
    def summary(self) -> str:
        """Describe one pass through the items, before the ranks share it.

        Returns:
            The numbers of items and batches, and the batches' sizes. With lengths, also the padded tokens over the real
            ones and, with `max_tokens`, the real tokens over the budget. Those two are the current epoch's.
        """
        order, schedule = self._grouped, self._schedule
        places, ends = order.places(np.arange(order.length))
        sizes, lengths = np.diff(ends, prepend=0), order.buckets.lengths
        rows = [("items", f"{len(places):,}"), ("groups" if lengths is None else "buckets", f"{len(order.counts):,}")]
        if left_out := len(order.buckets.items) - len(places):
            rows.insert(1, ("left out", f"{left_out:,}"))
        rows.append(("batches", f"{order.length:,}"))
        if order.length:
            rows.append(("batch size", f"{sizes.min():,} to {sizes.max():,}, mean {sizes.mean():,.1f}"))
        if order.length and lengths is not None:
            listed = range(len(places))  # only the last bucket can be cut short
            lengths = lengths[lookup(schedule.target(order), CPU, order.shuffle, self.seed, self.epoch, listed).numpy()]
            real, padded = lengths.sum(dtype=np.float64), (sizes * np.maximum.reduceat(lengths, ends - sizes)).sum()
            rows.append(("padded / real tokens", f"{padded / real if real else 1:.3f}"))
            if self.max_tokens:
                rows.append(("real tokens / budget", f"{real / order.length / self.max_tokens:.3f}"))
        return aligned(rows)
