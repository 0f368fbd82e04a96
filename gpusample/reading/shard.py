"""One rank's part of an epoch."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from ..basics.tracers import uncompiled
from ..compute import dispatch
from ..compute.dispatch import Job
from ..devices.choice import CPU, ON_CPU, Target
from ..orders.base import Kernels, Order

Remainder = Literal["drop", "pad", "uneven"]  # what becomes of an epoch's end, if the ranks do not divide it


@dataclass(slots=True)
class Shard:
    """Positions position + rank, position + rank + world, ... of one epoch. An endless one has no length."""

    order: Order
    seed: int
    length: int | None
    epoch: int
    position: int
    rank: int = 0
    world: int = 1
    remainder: Remainder = "uneven"

    def count_of(self, rank: int) -> int | None:
        if self.length is None:
            return None
        left = self.length - self.position
        if self.remainder == "drop":
            return left // self.world
        return len(range(0 if self.remainder == "pad" else rank, left, self.world))

    @property
    def count(self) -> int | None:
        """This rank's samples."""
        return self.count_of(self.rank)

    @property
    def padded(self) -> int:
        """How many of them repeat earlier ones."""
        count = self.count
        return int(bool(count and self.length and self.position + self.rank + (count - 1) * self.world >= self.length))

    def after(self, samples: int) -> "Shard":
        """What is left when each rank has taken that many."""
        position = self.position + samples * self.world
        return replace(self, position=position if self.length is None else min(position, self.length))

    @property
    def job(self) -> Job:
        return Job(self.write, self.order)

    @uncompiled
    def write(self, kernels: Kernels, out: torch.Tensor, first: int) -> None:
        """This rank's samples from the `first` on."""
        order, position = self.order, self.position + self.rank + first * self.world
        last = position + (out.shape[0] - 1) * self.world
        if self.length is not None and last >= self.length:  # at most a rank's last sample is padding
            padding = out.new_empty(1)  # the end of `out` may be unaligned, and would need another variant compiled
            order.fill(kernels, padding, self.seed, order.span(self.epoch, last % self.length, 1))
            out[-1:], out = padding, out[:-1]
        if out.shape[0]:
            order.fill(kernels, out, self.seed, order.span(self.epoch, position, self.world))

    @uncompiled
    def decode(self, numbers: np.ndarray, target: Target, landing: torch.device = CPU) -> Iterable[Any]:
        """The items behind what `write` gave. `target` is where to compute any that need kernels."""
        return self.order.decode(numbers, self.seed, self.epoch, functools.partial(dispatch.lookup, target, landing))

    def items(self, first: int, count: int, target: Target, landing: torch.device = CPU) -> Iterable[Any]:
        """Some of this rank's, as a loop would get them."""
        numbers = torch.empty(count, dtype=torch.int64, device=CPU)
        dispatch.fill(self.job, numbers, target if self.order.has_kernels else ON_CPU, first)
        return self.decode(numbers.numpy(), target, landing)
