"""Samplers that treat all items alike."""

from collections.abc import Sized
from typing import Unpack

import torch

from ..basics import checks
from ..orders.base import Order
from ..orders.permutation import SliceOrder
from ..orders.weighted import RangeOrder
from .base import OptionsAndGenerator, OptionsAndRanks, Sampler
from .progress import Point
from .share import Share


def _order(size: int, length: int, shuffle: bool, replacement: bool) -> Order:
    if length and not size:
        raise ValueError(f"num_samples is {length}, but data_source is empty")
    if replacement and not shuffle:
        raise ValueError("replacement=True draws at random, so it cannot go with shuffle=False")
    if replacement and size:
        return RangeOrder([size], [1.0], length)
    kind = "shuffle" if shuffle else "sequence"
    return SliceOrder(f"{kind} size={size} num_samples={length}", length, size, outer=size if shuffle else 0)


class _SizedSampler(Sampler):
    """Its size is fixed at construction, so a dataset that has grown since would silently lose its new items."""

    dataset: Sized | int  # type: ignore[assignment]

    def _my_share(self, point: Point) -> Share:
        if (size := checks.size_of("the dataset", self.dataset)) != self._order.bound:
            raise ValueError(f"the dataset had {self._order.bound} items and now has {size}: make a new sampler")
        return super()._my_share(point)


class RandomSampler(_SizedSampler):
    """A new shuffle each epoch, or with `replacement` independent uniform draws.

    `data_source` is a size or anything with a `len`. `num_samples` counts all ranks together; above the size, an
    epoch is successive shuffles. The other arguments are those of the base class.
    """

    def __init__(
        self,
        data_source: Sized | int,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        shuffle: bool = True,
        **common: Unpack[OptionsAndRanks],
    ) -> None:
        size = checks.size_of("data_source", data_source)
        length = size if num_samples is None else checks.integer("num_samples", num_samples)
        self.data_source = self.dataset = data_source
        self.replacement = checks.flag("replacement", replacement)
        order = _order(size, length, checks.flag("shuffle", shuffle), self.replacement)
        super().__init__(order, generator=generator, **common)


class DistributedSampler(_SizedSampler):
    """torch's `DistributedSampler`, with its arguments and its default seed of 0, that stores nothing and resumes."""

    def __init__(
        self,
        dataset: Sized | int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        **common: Unpack[OptionsAndGenerator],
    ) -> None:
        size, self.dataset = checks.size_of("dataset", dataset), dataset
        if seed is None and common.get("generator") is None:
            seed = 0
        order = _order(size, size, checks.flag("shuffle", shuffle), False)
        super().__init__(order, num_replicas=num_replicas, rank=rank, seed=seed, drop_last=drop_last, **common)
