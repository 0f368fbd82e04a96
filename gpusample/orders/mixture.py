"""Sources mixed in exact shares."""

import itertools

import torch

from gpusample_kernels import spec
from gpusample_kernels.spec import WINDOW_BITS, Span

from ..basics import checks, seeds
from ..devices.tables import Table
from .base import KernelOrder, Kernels, table_of
from .weights import whole_numbers

_LARGEST_TOTAL = 2**63  # the kernels add two remainders of a node's total in 64 bits


def _node(left: int, right: int, left_child: int) -> tuple[int, ...]:
    light, total = min(left, right), left + right
    if total > _LARGEST_TOTAL:
        light, total = (2 * light * _LARGEST_TOTAL + total) // (2 * total), _LARGEST_TOTAL
    return light, total, (light << 64) // total, left_child + (right < left), 0


class MixtureOrder(KernelOrder):
    """A balanced tree deals positions to the sources, and each source is read through its own endless shuffle."""

    families = ("mixture",)
    _table: Table

    def __init__(self, sizes: list[int], weights: list[float] | list[int], length: int | None) -> None:
        *starts, self.bound = itertools.accumulate(sizes, initial=0)
        self.dataset_size = self.bound
        self.length = self.bound if length is None else length
        self.sizes, self.weights = sizes, whole_numbers(weights)
        sources = [i for i, weight in enumerate(self.weights) if weight]
        for i in sources:
            if not sizes[i]:
                raise ValueError(f"sizes[{i}] is 0, but weights[{i}] is {weights[i]}: give an empty source weight 0")
        sums = [0] * len(sources) + [self.weights[i] for i in sources]
        nodes: list[tuple[int, ...]] = [(0,) * 5] * len(sources)
        for node in range(len(sources) - 1, 0, -1):
            left, right = sums[2 * node], sums[2 * node + 1]
            sums[node], nodes[node] = left + right, _node(left, right, 2 * node)
        leaves = [(starts[i], sizes[i], *spec.network(sizes[i], 0)[2:]) for i in sources]
        self._table, digest = table_of(nodes + leaves)
        self.description = f"mixture size={self.bound} num_samples={self.length} weights={digest}"

    def fill(
        self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: torch.Tensor | None = None
    ) -> None:
        last = span.epoch * self.length + (span.start + (len(out) - 1) * span.step if positions is None else 0)
        checks.integer("a mixture's epoch * num_samples + position", last)
        key, window = seeds.key(b"window", seed), 1 << WINDOW_BITS
        windows = spec.network(window, key), spec.network(self.length % window or window, key)
        keys = seeds.key(b"tree", seed), seeds.key(b"source", seed)
        kernels.mixture(out, self._table.on(out.device), span, *windows, *keys, positions)
