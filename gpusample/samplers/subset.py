"""A shuffle of given indices."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..functions.split import PartIndices, safe_sizes
from ..functions.stable import StablePart
from ..orders.composed import Rearranged
from ..orders.permutation import SliceOrder
from ..orders.subset import ComputedIndices, SpacedIndices, given_indices
from .attributes import argument
from .base import Sampler, schedule_from, with_common_arguments


class _Indices(Sequence[int]):
    """In torch `sampler.indices` is the list given, and here it is a method. This is both."""

    def __init__(self, given: Any, method: Callable[..., torch.Tensor]) -> None:
        self._given, self._method = given, method

    def __len__(self) -> int:
        return len(self._given)

    def __getitem__(self, position: Any) -> Any:
        return self._given[position]

    def __eq__(self, other: Any) -> Any:
        return self._given == other

    def __call__(self, *arguments: Any, **keywords: Any) -> torch.Tensor:
        return self._method(*arguments, **keywords)


@with_common_arguments
class SubsetRandomSampler(Sampler):
    """A new shuffle of the given indices each epoch.

    Args:
        indices: Integers from 0 up, which are read once: a list, an array or a tensor. A `range`, or the `indices`
            of a part from `random_split`, takes no memory.
        (common)

    Example:
        >>> sorted(gpusample.SubsetRandomSampler([50, 20, 90], seed=7))
        [20, 50, 90]
    """

    indices = argument(
        "indices", read=lambda self: _Indices(self._given, super().indices), doc="Those given, and `Sampler.indices`."
    )

    def __init__(self, indices: Any, generator: torch.Generator | None = None, **common: Any) -> None:
        self._given = indices = indices._given if isinstance(indices, _Indices) else indices
        if isinstance(indices, PartIndices) and isinstance(indices.permutation, StablePart):
            source: Any = ComputedIndices(indices.take, len(indices), indices.permutation.n, repr(indices))
        elif isinstance(indices, PartIndices):
            source = SpacedIndices(indices.places, indices.permutation.n, indices.permutation.seed)
        else:
            source = given_indices(self._given)
        order = Rearranged(source, SliceOrder("", source.length, source.length, source.length))
        super().__init__(schedule_from(order, common, generator=generator))
        self._schedule.safe_sizes = safe_sizes(indices)
