"""A permutation as an object that can be read anywhere."""

from collections.abc import Iterator
from typing import Any, overload

import numpy as np
import torch

from ..basics import arrays, checks, memory, tracers
from ..compute import dispatch
from ..compute.dispatch import Job
from ..devices.choice import CPU, ON_CPU, Device, Target
from ..orders.base import Kernels
from ..orders.permutation import network
from . import operators
from .results import destination


class Permutation:
    """A shuffle of 0 to n - 1 that stores nothing: any part of it is computed on demand.

    `p[i]` is an int and `p[a:b:c]` a tensor. `p[:]` equals `randperm(n, seed=seed)` in epoch 0.

    Args:
        n: The number of items, up to 2^62.
        seed: An integer from 0 to 2^64 - 1.
        epoch: Each epoch is another shuffle.

    Example:
        >>> p = gpusample.Permutation(10**12, seed=7)
        >>> p.inverse(p[5:8])
        tensor([5, 6, 7])
    """

    def __init__(self, n: int, seed: int = 0, *, epoch: int = 0) -> None:
        self.n = checks.integer("n", n)
        self.seed = checks.integer("seed", seed, 0, checks.MAX_SEED)
        self.epoch = checks.integer("epoch", epoch)

    def __len__(self) -> int:
        return self.n

    def __repr__(self) -> str:
        return f"Permutation({self.n}, seed={self.seed}, epoch={self.epoch})"

    def __contains__(self, index: Any) -> bool:
        try:
            whole = int(index)
        except (TypeError, ValueError, OverflowError):
            return False
        return 0 <= whole < self.n and bool(whole == index)

    def __iter__(self) -> Iterator[int]:
        for block in dispatch.blocks(self._job(0, 1), self.n, ON_CPU, CPU):
            yield from block.tolist()

    @overload
    def __getitem__(self, position: int) -> int: ...

    @overload
    def __getitem__(self, position: slice) -> torch.Tensor: ...

    def __getitem__(self, position: int | slice) -> int | torch.Tensor:
        if isinstance(position, slice):
            positions = range(self.n)[position]
            return self.block(max(positions.start, 0), len(positions), positions.step if len(positions) > 1 else 1)
        position = checks.integer("position", position, -self.n, self.n - 1, IndexError)
        return int(self.block(position % self.n, 1, device=CPU))

    def block(
        self,
        start: int,
        count: int,
        step: int = 1,
        *,
        device: Device | None = None,
        dtype: torch.dtype | None = None,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The indices at evenly spaced positions.

        Args:
            start: The first position.
            count: How many.
            step: The distance between two. It may be negative.
            device: Where they are computed and land. By default that of `out`, else torch's default.
            dtype: Any that holds every index exactly. By default, torch.int64.
            out: The tensor to fill: one of that size, or an empty one.

        Returns:
            A vector of `count` indices.
        """
        if tracers.active():
            arguments = self.n, *map(operators.whole, (start, count, step)), *operators.placing(device, dtype, out)
            return _traced_block(self.seed, None, self.epoch, False, *arguments, out=out)
        count, step = checks.integer("count", count), checks.integer("step", step, -checks.MAX_ITEMS)
        if step == 0:
            raise ValueError("step must not be 0")
        start = checks.integer("start", start, 0, self.n - (count > 0), IndexError)
        if count:
            checks.integer("start + (count - 1) * step", start + (count - 1) * step, 0, self.n - 1, IndexError)
        if isinstance(out, torch.Tensor) and out.numel() and out.shape != (count,):
            raise ValueError(f"out must be empty or hold {count} elements in one dimension, got {out.shape}")
        return dispatch.fill(self._job(start, step), *destination((count,), self.n, device, dtype, out))

    def _job(self, start: int, step: int) -> Job:
        net, epoch = network(self.n, self.seed), self.epoch

        def write(kernels: Kernels, out: torch.Tensor, first: int) -> None:
            kernels.block(out, net, epoch, start + first * step, step)

        return Job(write)

    def take(self, positions: torch.Tensor | np.ndarray) -> torch.Tensor:
        """The indices at any positions.

        Args:
            positions: A tensor or NumPy array of integers from 0 to n - 1, of any shape.

        Returns:
            An int64 tensor of the same shape and device.
        """
        return self._lookup("positions", positions, inverse=False)

    def inverse(self, indices: torch.Tensor | np.ndarray) -> torch.Tensor:
        """The positions of any indices.

        Args:
            indices: A tensor or NumPy array of integers from 0 to n - 1, of any shape.

        Returns:
            An int64 tensor of the same shape and device.
        """
        return self._lookup("indices", indices, inverse=True)

    def _lookup(self, name: str, values: torch.Tensor | np.ndarray, inverse: bool) -> torch.Tensor:
        if not isinstance(values, (torch.Tensor, np.ndarray)):
            raise TypeError(f"{name} must be a tensor or a NumPy array, got {type(values).__name__}")
        if tracers.active():
            place = operators.placing(None, None, None, (values := torch.as_tensor(values)).device)
            return _traced_lookup(self.seed, None, self.epoch, True, values, self.n, inverse, *place)
        values = arrays.as_tensor(name, values) if isinstance(values, np.ndarray) else values
        memory.require(name, values)
        checks.integers(name, values)
        flat = values.to(torch.int64, copy=True).reshape(-1)  # one that changed after its check could loop for ever
        if flat.is_cuda and self.n and tracers.capturing():
            given, flat = flat, flat.clamp(0, self.n - 1)
            message = f"gpusample.Permutation got {name} that are not from 0 to {self.n - 1}"
            torch._assert_async((given == flat).all(), message)
        elif len(flat):
            tracers.refuse_reading(flat)
            for extreme in torch.stack(flat.aminmax()).tolist():
                checks.integer(name, extreme, 0, self.n - 1, IndexError)
        net = network(self.n, self.seed)

        def write(kernels: Kernels, out: torch.Tensor, first: int) -> None:
            kernels.lookup(out, flat[first : first + len(out)].to(out.device), net, self.epoch, inverse)

        return dispatch.fill(Job(write), memory.empty(values.shape, torch.int64, flat.device), Target(flat.device))


_traced_block = operators.operator(
    "permutation_block",
    "SymInt n, SymInt start, SymInt count, SymInt step",
    lambda n, *places, seed, counter, **rest: Permutation(n, seed, epoch=counter).block(*places, **rest),
    lambda n, start, count, step: (count,),
)
_traced_lookup = operators.operator(
    "permutation_lookup",
    "Tensor values, SymInt n, bool inverse",
    lambda x, n, inverse, seed, counter, **_: Permutation(n, seed, epoch=counter)._lookup("values", x, inverse),
    lambda values, *_: values.shape,
)
