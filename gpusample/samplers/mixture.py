"""The mixture sampler."""

from collections.abc import Sequence
from typing import Any, Unpack

from ..basics import checks
from ..orders.mixture import MixtureOrder
from ..orders.weights import powers, source_weights
from .base import AllOptions, Sampler


def _shares(sizes: list[int], weights: Any, alpha: float | None) -> list[float] | list[int]:
    if weights is not None:
        if alpha is not None:
            raise ValueError(f"got both weights and alpha={alpha}: give only one")
        return source_weights(weights, len(sizes))
    if alpha is None or checks.real("alpha", alpha) == 1:
        return sizes
    raised = iter(powers([size for size in sizes if size], float(alpha)).tolist())
    return [next(raised) if size else 0.0 for size in sizes]


class MixtureSampler(Sampler):
    """Indices into sources laid end to end, in exact shares. A source repeats nothing until it is used up.

    `sizes` is a list of sizes or datasets, or a `ConcatDataset`. The shares are `weights`, or follow size^`alpha`,
    or else follow size. `num_samples` counts all ranks together, and defaults to the total size. The other
    arguments are those of the base class.
    """

    _order: MixtureOrder

    def __init__(
        self,
        sizes: Any,
        weights: Any = None,
        *,
        alpha: float | None = None,
        num_samples: int | None = None,
        **common: Unpack[AllOptions],
    ) -> None:
        sizes = checks.sizes_of(sizes)
        length = None if num_samples is None else checks.integer("num_samples", num_samples)
        super().__init__(MixtureOrder(sizes, _shares(sizes, weights, alpha), length), **common)

    def summary(self, names: Sequence[str] | None = None) -> str:
        """A table with each source's share, and its samples and passes in an epoch of all ranks."""
        order = self._order
        if names is not None and len(names) != len(order.sizes):
            raise ValueError(f"got {len(names)} names for {len(order.sizes)} sources")
        total, length = sum(order.weights), self._length or order.length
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
