"""Permutations, as one tensor."""

from typing import Any

import numpy as np
import torch

from ..basics import checks, seeds, tracers
from ..compute import dispatch
from ..compute.dispatch import Job
from ..devices.choice import Device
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
    if requires_grad and not (
        (kind := getattr(out, "dtype", dtype) or torch.int64).is_floating_point or kind.is_complex
    ):
        raise TypeError(f"requires_grad=True needs a floating dtype, got {kind}")
    if type(non_blocking) is not bool:
        non_blocking = checks.flag("non_blocking", non_blocking)
    by_size = type(n) is not int and _is_vector(n, rows, count)
    if tracers.active():
        source = n if by_size and isinstance(n, torch.Tensor) else generator
        place = operators.placing(device, dtype, out, None if source is None else getattr(source, "device", None))
        if by_size:
            arguments = torch.as_tensor(n), operators.whole(count), non_blocking, *place
            drawn = _traced_sized(seed, generator, counter, not non_blocking, *arguments)
        else:
            n, rows = operators.whole(n), None if rows is None else operators.whole(rows)
            count = n if count is None else operators.whole(count)
            drawn = _traced_randperm(seed, generator, counter, False, n, rows, count, *place)
        out = operators.delivered(drawn.cpu().pin_memory() if pin_memory else drawn, out)
    elif by_size:
        out = _sized(seed, counter, n, count, non_blocking, dtype, device, generator, out, pin_memory)
    else:
        out = _randperm(seed, counter, n, rows, count, dtype, device, generator, out, pin_memory)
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


def _randperm(
    seed: int | None,
    counter: Any,
    n: int,
    rows: int | None,
    count: int | None,
    dtype: torch.dtype | None,
    device: Device | None,
    generator: torch.Generator | None = None,
    out: torch.Tensor | None = None,
    pinned: bool = False,
) -> torch.Tensor:
    n, seed = checks.integer("n", n), seeds.check(seed, generator)
    if type(count) is not int or not 0 <= count <= n:
        count = n if count is None else checks.integer("count", count, 0, n)
    shape = (count,) if rows is None else (checks.integer("rows", rows, 0, checks.MAX_ITEMS // (count or 1)), count)
    if out is not None:
        (counter,) = apart_from(out, counter)
    out, target = destination(shape, n, device, dtype, out, getattr(generator, "device", None), pinned)
    if type(counter) is not int or counter:
        counter = counter_for(counter, out, target, None if rows is None else shape[0])
    net = network(n, seeds.for_result(out, generator) if seed is None else seed)
    if rows is None and (block := dispatch.ready("block", out, target)):
        block(out, net, counter, 0, 1)
        return out

    def write(kernels: Kernels, part: torch.Tensor, first: int) -> None:
        if rows is None:
            kernels.block(part, net, counter, first, 1)
        else:
            kernels.row_permutations(part, net, dispatch.brought(counter, part.device), first, count)

    return dispatch.fill(Job(write), out, target)


def _sized(
    seed: int | None,
    counter: Any,
    n: Any,
    count: int | None,
    non_blocking: bool,
    dtype: torch.dtype | None,
    device: Device | None,
    generator: torch.Generator | None = None,
    out: torch.Tensor | None = None,
    pinned: bool = False,
) -> torch.Tensor:
    seed, sizes = seeds.check(seed, generator), integers_for("n", n, 1, None)
    count = checks.integer("count", count, 0, checks.MAX_ITEMS // (len(sizes) or 1))
    require_signed(kind := checks.index_dtype(dtype, out, 0))
    hint = n.device if isinstance(n, torch.Tensor) else getattr(generator, "device", None)
    sizes, counter = apart_from(out, sizes, counter)
    result, target = destination((len(sizes), count), 0, device, dtype, out, hint, pinned)
    counter = counter_for(counter, result, target, len(sizes))
    most = min(checks.exact_below("dtype", kind), checks.MAX_ITEMS)
    key = seeds.key(b"sizes", seeds.for_result(result, generator) if seed is None else seed)
    if not len(sizes) or result.is_meta:
        return result
    waits = not (result.is_cuda and (non_blocking or tracers.capturing()))
    drawn, good = dispatch.call("sized_permutations", target, waits, sizes, max(count, 1), most, key, counter)
    if not good:
        row = int(((sizes < 0) | (sizes > most)).byte().argmax())
        checks.index_dtype(dtype, out, checks.integer(f"n[{row}]", sizes[row].item()))
        raise ValueError("n changed while it was being read: pass a copy of it")
    return delivered(drawn, result, out is not None or pinned)


_traced_randperm = operators.operator(
    "randperm",
    "SymInt n, SymInt? rows, SymInt count, ScalarType dtype, str device",
    _randperm,
    lambda n, rows, count, dtype, device: torch.empty(
        (count,) if rows is None else (rows, count), dtype=dtype, device=device
    ),
)
_traced_sized = operators.operator(
    "randperm_sized",
    "Tensor sizes, SymInt count, bool non_blocking, ScalarType dtype, str device",
    _sized,
    lambda sizes, count, _, dtype, device: torch.empty((sizes.shape[0], count), dtype=dtype, device=device),
)
