"""Samplers that treat all items alike."""

import functools
from collections.abc import Sized
from typing import Any

import torch

from ..basics import checks
from ..orders.base import Order
from ..orders.permutation import SliceOrder
from ..orders.weighted import RangeOrder
from .attributes import forwarded
from .base import Sampler, schedule_from, with_common_arguments

_dataset = functools.partial(forwarded, "_schedule", "dataset", "The dataset, which may grow between epochs.")


def _order(size: int, length: int | None = None, shuffle: bool = False, replacement: bool = False) -> Order:
    length = size if length is None else length
    if length and not size:
        raise ValueError(f"num_samples is {length}, but data_source is empty")
    if replacement and not shuffle:
        raise ValueError("replacement=True draws at random, so it cannot go with shuffle=False")
    if replacement and size:
        return RangeOrder([size], [1.0], length)
    description = f"{'shuffle' if shuffle else 'sequence'} size={size} num_samples={length}"
    return SliceOrder(description, length, size, size if shuffle else 0, dataset_size=size)


@with_common_arguments
class RandomSampler(Sampler):
    """A new shuffle each epoch, or independent uniform draws. It stores nothing, whatever the size.

    Args:
        data_source: A dataset, or its size. A dataset may grow between epochs.
        replacement: Draw independently, so that items may repeat.
        num_samples: The samples in an epoch, counting all ranks. By default, the size. Above that, an epoch is
            successive shuffles.
        shuffle: If False, the items come in order.
        (common)

    Example:
        >>> sampler = gpusample.RandomSampler(5, seed=7)
        >>> list(sampler), list(sampler)
        ([1, 0, 2, 4, 3], [2, 3, 4, 1, 0])
    """

    data_source, dataset = _dataset(), _dataset()

    def __init__(
        self,
        data_source: Sized | int,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
        *,
        shuffle: bool = True,
        **common: Any,
    ) -> None:
        size = checks.size_of("data_source", data_source)
        length = None if num_samples is None else checks.integer("num_samples", num_samples)
        self.replacement, shuffle = checks.flag("replacement", replacement), checks.flag("shuffle", shuffle)
        order = functools.partial(_order, length=length, shuffle=shuffle, replacement=self.replacement)
        super().__init__(schedule_from(order(size), common, generator=generator, dataset=data_source, resized=order))


@with_common_arguments
class SequentialSampler(Sampler):
    """The items in order, shared among the ranks.

    Args:
        data_source: A dataset, or its size. A dataset may grow between epochs.
        (common)

    Example:
        >>> list(gpusample.SequentialSampler(range(5), rank=1, num_replicas=2, pad=False))
        [1, 3]
    """

    data_source, dataset = _dataset(), _dataset()

    def __init__(self, data_source: Sized | int, **common: Any) -> None:
        size = checks.size_of("data_source", data_source)
        super().__init__(schedule_from(_order(size), common, dataset=data_source, resized=_order))


@with_common_arguments
class DistributedSampler(Sampler):
    """torch's `DistributedSampler`, with its arguments and its default seed of 0, that stores nothing and resumes.

    Args:
        dataset: A dataset, or its size. A dataset may grow between epochs.
        shuffle: If False, the items come in order.
        (common)

    Example:
        >>> [list(gpusample.DistributedSampler(range(5), 2, rank, shuffle=False)) for rank in range(2)]
        [[0, 2, 4], [1, 3, 0]]
    """

    dataset = _dataset()

    def __init__(
        self,
        dataset: Sized | int,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        **common: Any,
    ) -> None:
        size = checks.size_of("dataset", dataset)
        seed = 0 if seed is None and common.get("generator") is None else seed
        common |= {"num_replicas": num_replicas, "rank": rank, "seed": seed, "drop_last": drop_last}
        order = functools.partial(_order, shuffle=checks.flag("shuffle", shuffle))
        super().__init__(schedule_from(order(size), common, dataset=dataset, resized=order))
