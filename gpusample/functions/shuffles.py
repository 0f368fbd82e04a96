"""Permutations, as one tensor."""

from typing import Any

import numpy as np
import torch

from gpusample_kernels.spec import Counter, Network

from ..basics import checks, seeds, tracers
from ..compute import dispatch
from ..compute.dispatch import Job
from ..devices.choice import Device, Target
from ..orders.base import Kernels
from ..orders.permutation import network
from . import operators
from .results import apart_from, counter_for, delivered, destination, integers_for, require_signed


def randperm(
    n: Any,
    *,
    rows: int | None = None,
    count: int | None = None,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    counter: int | torch.Tensor = 0,
    non_blocking: bool = False,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    layout: torch.layout | None = torch.strided,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> torch.Tensor:
    """A random permutation of 0 to n - 1, the same on every device.

    Args:
        n: The number of items. With `count` it may be a vector, which has a number for each row of the result. A row
            with fewer items than `count` ends in -1s.
        rows: Give a matrix of this many independent permutations. Row i is `Permutation(n, seed, epoch=i)`.
        count: Give only the first so many indices of each. The time follows the result's size, whatever n is.
        seed: An integer from 0 to 2^64 - 1. It gives the same result on every device and in every release.
        generator: Gives the seed, and is advanced. With neither, torch's global CPU generator does, on any device.
        counter: With `seed`, each value fixes another result, such as one for each step. It is an int, or an
            int64 tensor with no dimensions on the result's device, which a CUDA graph reads anew at each replay.
            For a matrix it may be a vector, whose entry alone then fixes each row, wherever that is in the batch.
        non_blocking: Never wait for the GPU. A bad number in a vector `n` then trips an assertion there.
        device: Where it is computed and lands. By default that of `out`, `n` or `generator`, else torch's default.
        dtype: Any that holds every index exactly. By default, torch.int64.
        out: The tensor to resize and fill. One on the CPU, with a CUDA `device`, may exceed the GPU's memory.
        layout: Must be torch.strided.
        requires_grad: Let autograd record operations on the result, which must then have a floating dtype.
        pin_memory: Put the result in pinned host memory, wherever it is computed.

    Returns:
        A vector of the indices, or with `rows` or a vector `n` a matrix.

    Example:
        >>> gpusample.randperm(5, seed=7)
        tensor([1, 0, 2, 4, 3])
        >>> gpusample.randperm(5, rows=2, count=3, seed=7)
        tensor([[1, 0, 2],
                [2, 3, 4]])
        >>> gpusample.randperm([1, 0], count=2)
        tensor([[ 0, -1],
                [-1, -1]])
    """
    if layout is not torch.strided and layout is not None:
        raise ValueError(f"layout must be torch.strided, got {layout}")
    if requires_grad:
        kind = getattr(out, "dtype", dtype) or torch.int64
        if not (kind.is_floating_point or kind.is_complex):
            raise TypeError(f"requires_grad=True needs a floating dtype, got {kind}")
    non_blocking, sizes = non_blocking is not False and checks.flag("non_blocking", non_blocking), None
    if type(n) is not int and _is_vector(n, rows, count):
        sizes, n = n, 0
    hint = sizes.device if isinstance(sizes, torch.Tensor) else getattr(generator, "device", None)
    if tracers.active():
        arguments = *operators.tensors(sizes), *map(operators.whole, (n, rows, n if count is None else count))
        place, waits = operators.placing(device, dtype, out, hint), sizes is not None and not non_blocking
        out = _traced_randperm(seed, generator, counter, waits, *arguments, non_blocking, *place, out=out)
        out = out.cpu().pin_memory() if pin_memory else out
        return out.requires_grad_() if requires_grad else out
    n, seed, given = checks.integer("n", n), seeds.check(seed, generator), out is not None or pin_memory
    if sizes is not None:
        rows = len(sizes := integers_for("n", sizes, 1, None))
        require_signed(checks.index_dtype(dtype, out, 0))
    count = n if count is None else checks.integer("count", count, 0, n if sizes is None else checks.MAX_ITEMS)
    shape = (count,) if rows is None else (checks.integer("rows", rows, 0, checks.MAX_ITEMS // (count or 1)), count)
    if out is not None:
        sizes, counter = apart_from(out, sizes, counter)
    out, target = destination(shape, n, device, dtype, out, hint, pin_memory)
    if type(counter) is not int or counter:
        counter = counter_for(counter, out, target, None if rows is None else shape[0])
    seed = seeds.for_result(out, generator) if seed is None else seed
    if sizes is not None:
        out = delivered(_sized(sizes, out, seed, counter, target, non_blocking), out, given) if rows else out
    elif rows is None and (block := dispatch.ready("block", out, target)):
        block(out, network(n, seed), counter, 0, 1)
    else:
        dispatch.fill(_job(network(n, seed), counter, None if rows is None else count), out, target)
    return out.requires_grad_() if requires_grad else out


def _is_vector(n: Any, rows: int | None, count: int | None) -> bool:
    if not isinstance(n, (list, tuple, range)) and getattr(n, "ndim", 0) == 0:
        return False
    if count is not None and rows is None and getattr(n, "ndim", 1) == 1:
        return True
    if isinstance(n, torch.Tensor) and n.numel() == 1:  # which is an integer to torch
        return False
    got = f"shape {tuple(np.shape(n))}, count={count} and rows={rows}"
    raise TypeError(f"n must be an integer, or else a vector of them, with count= and without rows=, got {got}")


def _job(net: Network, counter: Counter, width: int | None) -> Job:
    def write(kernels: Kernels, part: torch.Tensor, first: int) -> None:
        if width is None:
            kernels.block(part, net, counter, first, 1)
        else:
            kernels.row_permutations(part, net, dispatch.brought(counter, part.device), first, width)

    return Job(write)


def _sized(
    sizes: torch.Tensor, like: torch.Tensor, seed: int, counter: Counter, target: Target, non_blocking: bool
) -> Any:
    if like.is_meta:
        return like
    most, key = min(checks.exact_below("dtype", like.dtype), checks.MAX_ITEMS), seeds.key(b"sizes", seed)
    waits = not (like.is_cuda and (non_blocking or tracers.capturing()))
    drawn, good = dispatch.call("sized_permutations", target, waits, sizes, max(like.shape[1], 1), most, key, counter)
    if not good:
        row = int(((sizes < 0) | (sizes > most)).byte().argmax())
        checks.index_dtype(like.dtype, None, checks.integer(f"n[{row}]", sizes[row].item()))
        raise ValueError("n changed while it was being read: pass a copy of it")
    return drawn


_traced_randperm = operators.operator(
    "randperm",
    "Tensor? sizes, SymInt n, SymInt? rows, SymInt count, bool non_blocking",
    lambda sizes, n, rows, count, non_blocking, **rest: randperm(
        n if sizes is None else sizes, rows=rows, count=count, non_blocking=non_blocking, **rest
    ),
    lambda sizes, n, rows, count, _: (*(sizes.shape if sizes is not None else () if rows is None else (rows,)), count),
)
