"""One rank's part of an epoch."""

from dataclasses import dataclass

import torch

from gpusample_kernels.spec import MASK64, Span

from ..compute.dispatch import Job
from ..orders.base import Kernels, Order


@dataclass(frozen=True)
class Share:
    """Positions position + rank, position + rank + world, ... of one epoch, `count` of them.

    The order's own epochs are laid end to end and cut into epochs of `length`. An endless epoch has neither a
    length nor a count, and starts where the order's epoch of that number does.
    """

    order: Order
    seed: int
    length: int | None
    epoch: int
    position: int
    rank: int
    world: int
    count: int | None

    @property
    def job(self) -> Job:
        return Job.of(self.order, self._fill)

    def _fill(self, kernels: Kernels, out: torch.Tensor, first: int) -> None:
        position = self.position + self.rank + first * self.world
        last = position + (len(out) - 1) * self.world
        if self.length is not None and last >= self.length:  # at most a rank's last sample is padding
            self._read(kernels, out[:-1], position)
            padding = out.new_empty(1)  # the end of `out` may be unaligned, and would need another variant compiled
            self._read(kernels, padding, last % self.length)
            out[-1:] = padding
        else:
            self._read(kernels, out, position)

    def _read(self, kernels: Kernels, out: torch.Tensor, position: int) -> None:
        if len(out):
            natural = self.order.length
            epoch, start = divmod(self.epoch * (self.length or natural) + position, natural)
            self.order.fill(kernels, out, self.seed, Span(epoch & MASK64, start, self.world, natural))
