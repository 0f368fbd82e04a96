"""The weighted sampler."""

from typing import Any, Self, Unpack

import numpy as np
import torch

from ..basics import checks
from ..compute.weights import weighted_order
from ..devices import choice
from ..devices.choice import ON_CPU
from ..orders.base import Order
from ..orders.weighted import MOST_SORTED, RangeOrder
from ..orders.weights import as_weights, powers, source_weights
from .base import AllOptions, OptionsAndRanks, Sampler


def _classes(labels: Any) -> tuple[Any, np.ndarray]:
    """Each label's class, numbered from 0, and the size of each class."""
    values: Any = labels.detach() if isinstance(labels, torch.Tensor) else np.asarray(labels)
    if values.ndim != 1 or not len(values):
        raise ValueError(f"labels must have one dimension and not be empty, got shape {tuple(values.shape)}")
    try:
        if (missing := values != values).any():
            raise ValueError(f"labels[{int((missing * 1).argmax())}] is NaN: every item needs a class")
        if isinstance(values, torch.Tensor):
            values = values.cpu() if len(values) > MOST_SORTED else values
            _, classes, counts = values.unique(return_inverse=True, return_counts=True)
            return classes, counts.cpu().numpy()
        return np.unique(values, return_inverse=True, return_counts=True)[1:]
    except TypeError as error:
        raise TypeError(f"labels must be all numbers or all strings, with none missing: {error}") from None


class WeightedRandomSampler(Sampler):
    """Draws in proportion to up to 2^31 `weights`, which are read once, on the device that holds them.

    `num_samples` counts all ranks together. It defaults to the number of weights, or without replacement to the
    number of positive ones. The other arguments are those of the base class.
    """

    _sizes: list[int] | None = None  # set if the weights are those of ranges

    def __init__(
        self,
        weights: Any,
        num_samples: int | None = None,
        replacement: bool = True,
        generator: torch.Generator | None = None,
        **common: Unpack[OptionsAndRanks],
    ) -> None:
        self.replacement = checks.flag("replacement", replacement)
        self._requested = None if num_samples is None else checks.integer("num_samples", num_samples)
        super().__init__(self._order_for(weights), generator=generator, **common)

    def _order_for(self, weights: Any) -> Order:
        if self._sizes is not None:
            return RangeOrder(self._sizes, source_weights(weights, len(self._sizes)), self._requested)
        values = as_weights(weights)
        place = choice.beside(values.device) or ON_CPU
        return weighted_order(values, self.replacement, self._requested, place, keep=True)

    @classmethod
    def balanced(
        cls,
        labels: Any,
        alpha: float = 0.0,
        num_samples: int | None = None,
        replacement: bool = True,
        **common: Unpack[AllOptions],
    ) -> Self:
        """Give each class a share that follows its count to the power `alpha`: 0 is equal shares, 1 is uniform."""
        classes, counts = _classes(labels)
        each = torch.from_numpy(powers(counts, checks.real("alpha", alpha) - 1))
        weights = each.to(classes.device)[classes] if isinstance(classes, torch.Tensor) else each.numpy()[classes]
        return cls(weights, num_samples, replacement, **common)

    @classmethod
    def from_ranges(
        cls,
        sizes: Any,
        weights: Any,
        num_samples: int | None = None,
        replacement: bool = True,
        **common: Unpack[AllOptions],
    ) -> Self:
        """Give every item of range j the weight `weights[j]`. Memory follows the number of ranges, not of items."""
        if not checks.flag("replacement", replacement):
            raise ValueError("from_ranges needs replacement=True: for exact passes over sources, use MixtureSampler")
        self = cls.__new__(cls)
        self._sizes = checks.sizes_of(sizes)
        WeightedRandomSampler.__init__(self, weights, num_samples, **common)
        return self

    def set_weights(self, weights: Any) -> None:
        """Use new weights, the same on every rank, from the next iteration on.

        To resume, set the weights that were in use and then load the state.
        """
        if self._endless:
            raise ValueError("set_weights acts on the next iteration, and an endless sampler has none: use epoch_size")
        order = self._order_for(weights)
        if order.bound != self._order.bound:
            raise ValueError(f"weights has {order.bound} items, but this sampler has {self._order.bound}")
        self._order = order
