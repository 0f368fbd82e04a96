"""The weighted sampler."""

from typing import Any, Self

import numpy as np
import torch

from ..basics import checks
from ..basics.labels import classes_of
from ..compute.weights import weighted_order
from ..devices import choice
from ..devices.choice import ON_CPU
from ..orders.base import Order
from ..orders.weighted import RangeOrder
from ..orders.weights import as_weights, powers, source_weights
from .attributes import Fixed
from .base import Sampler, schedule_from, with_common_arguments


@with_common_arguments
class WeightedRandomSampler(Sampler):
    """Draws in proportion to weights, which are read once, on the device that holds them.

    Args:
        weights: Up to 2^31 finite numbers, none negative: a list, an array, a pandas column or a tensor.
        num_samples: The samples in an epoch, counting all ranks. By default the number of weights, or without
            replacement the number of positive ones.
        replacement: If False, no item repeats within an epoch.
        (common)

    Example:
        >>> set(gpusample.WeightedRandomSampler([0.0, 1.0, 3.0], 100, seed=7))
        {1, 2}
    """

    weights = Fixed("The weights are read once, into a table. To change them, call set_weights(weights)")
    _sizes: list[int] | None = None  # set if the weights are those of ranges

    def __init__(
        self,
        weights: Any,
        num_samples: int | None = None,
        replacement: bool = True,
        generator: torch.Generator | None = None,
        **common: Any,
    ) -> None:
        self.replacement = checks.flag("replacement", replacement)
        self._requested = None if num_samples is None else checks.integer("num_samples", num_samples)
        order = self._order_for(weights)
        super().__init__(schedule_from(order, common, generator=generator))

    def _order_for(self, weights: Any) -> Order:
        if self._sizes is not None:
            return RangeOrder(self._sizes, source_weights(weights, len(self._sizes)), self._requested)
        values = as_weights(weights)
        place = choice.beside(values.device) or ON_CPU
        return weighted_order(values, self.replacement, self._requested, place, keep=True)

    @classmethod
    @with_common_arguments
    def balanced(
        cls, labels: Any, alpha: float = 0.0, num_samples: int | None = None, replacement: bool = True, **common: Any
    ) -> Self:
        """Draw classes equally often, however rare they are.

        Args:
            labels: Each item's class: all numbers or all strings.
            alpha: A class's share follows its count to this power: 0 is equal shares, and 1 is uniform draws.
            num_samples: The samples in an epoch, counting all ranks. By default, the number of labels.
            replacement: If False, no item repeats within an epoch.
            (common)

        Returns:
            The sampler.

        Example:
            >>> sampler = gpusample.WeightedRandomSampler.balanced(["cat"] * 999 + ["owl"], seed=7)
            >>> 450 < list(sampler).count(999) < 550
            True
        """
        checks.refuse_longer("labels", labels, checks.MAX_WEIGHTS)
        classes, counts = classes_of("labels", labels)
        each = torch.from_numpy(powers(counts, checks.real("alpha", alpha) - 1))
        if not replacement and num_samples is None and alpha != 1 and np.ptp(counts):
            raise ValueError(
                "balanced() with replacement=False would draw every item once, so the classes would keep their shares. "
                f"Pass replacement=True, or a num_samples such as {counts.min()}"
            )
        weights = each.to(classes.device)[classes] if isinstance(classes, torch.Tensor) else each.numpy()[classes]
        return cls(weights, num_samples, replacement, **common)

    @classmethod
    @with_common_arguments
    def from_ranges(
        cls, sizes: Any, weights: Any, num_samples: int | None = None, replacement: bool = True, **common: Any
    ) -> Self:
        """Draw from ranges of items that share a weight. Memory follows the number of ranges, not of items.

        Args:
            sizes: The size of each range, laid end to end: a list of sizes or datasets, or a `ConcatDataset`.
            weights: The weight of every single item of each range.
            num_samples: The samples in an epoch, counting all ranks. By default, the total size.
            replacement: Must be True.
            (common)

        Returns:
            The sampler.

        Example:
            >>> sampler = gpusample.WeightedRandomSampler.from_ranges([10**12, 2], [0, 1], 50, seed=7)
            >>> sorted(set(sampler))
            [1000000000000, 1000000000001]
        """
        if not checks.flag("replacement", replacement):
            raise ValueError("from_ranges needs replacement=True: for exact passes over sources, use MixtureSampler")
        self = cls.__new__(cls)
        self._sizes = checks.sizes_of(sizes)
        WeightedRandomSampler.__init__(self, weights, num_samples, **common)
        return self

    def set_weights(self, weights: Any) -> None:
        """Use new weights, the same on every rank, from the next iteration on.

        To resume, set the weights that were in use and then load the state.

        Args:
            weights: As many as before.
        """
        if self._schedule.endless:
            raise ValueError("set_weights acts on the next iteration, and an endless sampler has none: use epoch_size")
        order = self._order_for(weights)
        if order.bound != self._schedule.order.bound:
            raise ValueError(f"weights has {order.bound} items, but this sampler has {self._schedule.order.bound}")
        self._schedule.set_order(order)
