"""The mixture sampler."""

from collections.abc import Sequence
from typing import Any

import torch

from ..basics import checks
from ..devices.choice import Device
from ..orders.mixture import MixtureOrder
from ..orders.weights import powers, source_weights
from .base import Sampler, with_common_arguments
from .ranks import Ranks
from .schedule import Schedule


def _shares(sizes: list[int], weights: Any, alpha: float | None) -> list[float] | list[int]:
    if weights is not None:
        if alpha is not None:
            raise ValueError(f"got both weights and alpha={alpha}: give only one")
        return source_weights(weights, len(sizes))
    if alpha is None or checks.real("alpha", alpha) == 1:
        return sizes
    raised = iter(powers([size for size in sizes if size], float(alpha)).tolist())
    return [next(raised) if size else 0.0 for size in sizes]


@with_common_arguments
class MixtureSampler(Sampler):
    """Indices into sources laid end to end, in exact shares. A source repeats nothing until it is used up.

    Args:
        sizes: A list of sizes or datasets, or a `ConcatDataset`.
        weights: Each source's share. By default, shares follow size.
        alpha: In place of `weights`, let shares follow size to this power.
        num_samples: The samples in an epoch, counting all ranks. By default, the total size.
        (common)

    Example:
        >>> sampler = gpusample.MixtureSampler([1000, 10], [3, 1], num_samples=40, seed=7)
        >>> sorted(index for index in sampler if index >= 1000) == list(range(1000, 1010))
        True
    """

    def __init__(
        self,
        sizes: Any,
        weights: Any = None,
        *,
        alpha: float | None = None,
        num_samples: int | None = None,
        seed: int | None = None,
        generator: torch.Generator | None = None,
        rank: int | None = None,
        num_replicas: int | None = None,
        group: Any = None,
        drop_last: bool = False,
        pad: bool = True,
        endless: bool = False,
        epoch_size: int | None = None,
        device: Device | None = "auto",
        block_size: int | None = None,
    ) -> None:
        sizes = checks.sizes_of(sizes)
        length = None if num_samples is None else checks.integer("num_samples", num_samples)
        self._mixture = order = MixtureOrder(sizes, _shares(sizes, weights, alpha), length)
        schedule = Schedule(
            order, Ranks(rank, num_replicas, group), seed=seed, generator=generator, drop_last=drop_last, pad=pad,
            endless=endless, epoch_size=epoch_size, device=device, block_size=block_size,
        )  # fmt: skip
        super().__init__(schedule)

    def summary(self, names: Sequence[str] | None = None) -> str:
        """Describe the mixture.

        Args:
            names: A name for each source. By default, its number.

        Returns:
            A table with each source's size and share, and its samples and passes in an epoch of all ranks.
        """
        order = self._mixture
        if names is not None and len(names) != len(order.sizes):
            raise ValueError(f"got {len(names)} names for {len(order.sizes)} sources")
        total, length = sum(order.weights), self._schedule.order.length
        rows = [("source", "size", "share", "samples/epoch", "passes/epoch")]
        for i, (size, weight) in enumerate(zip(order.sizes, order.weights, strict=True)):
            samples = length * weight / total
            amount = f"{samples:,.0f}" if samples >= 100 else f"{samples:.3g}"
            passes = f"{samples / (size or 1):.4g}"
            rows.append(
                (str(i if names is None else names[i]), f"{size:,}", f"{100 * weight / total:.4g}%", amount, passes)
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
