"""Shuffles, plain sequences, and strided slices of either."""

import functools

import torch

from gpusample_kernels import spec
from gpusample_kernels.spec import IDENTITY, MASK64, Network, Slice, Span

from ..basics import seeds
from .base import KernelOrder, Kernels, Positions


@functools.lru_cache(256)  # a loop asks for the same one at each block, or each counter
def network(size: int, seed: int) -> Network:
    """The network behind `Permutation(size, seed)`."""
    return spec.network(size, seeds.key(b"permutation", seed, size))


class SliceOrder(KernelOrder):
    """outer(start + step * inner(x)) % modulus, for x below `size`, pass after pass, cut at `length`.

    `outer` permutes that many items, and is the identity if 0. Each pass reshuffles `inner` if that is set, and
    otherwise `outer`. An epoch starts a new pass.
    """

    def __init__(
        self,
        description: str,
        length: int,
        size: int,
        outer: int = 0,
        inner: bool = False,
        start: int = 0,
        step: int = 1,
        modulus: int = 0,
        dataset_size: int | None = None,
    ) -> None:
        self.description, self.length, self.dataset_size = description, length, dataset_size
        self.bound = modulus or outer or max(0, start + step * (size - 1) + 1)
        self.random = bool(outer or inner)
        self.is_one_shuffle = length == size == outer and not (inner or modulus or start) and step == 1
        self._outer, self._inner = outer, inner
        self._cut = Slice(size, -(-length // max(size, 1)), start, step, modulus)

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: Positions = None) -> None:
        size, passes, start, step, modulus = self._cut
        outer = network(self._outer, seed) if self._outer else IDENTITY
        plain = self._outer and not self._inner and not modulus and positions is None
        if plain and span.stays_below(min(size, self.length), len(out)):
            kernels.block(out, outer, span.epoch * passes & MASK64, start + step * span.start, step * span.step)
        else:
            inner = spec.network(size, seeds.key(b"slice", seed, size, start, step)) if self._inner else IDENTITY
            kernels.strided(out, span, self._cut, inner, outer, positions)
