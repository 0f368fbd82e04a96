"""Permutations and weighted draws, as one tensor."""

from typing import Any

import torch

from ..basics import checks, seeds, tracers
from ..compute.dispatch import Job
from ..compute.weights import draws_by_row, weighted_order
from ..devices.choice import Device
from ..orders.base import Order
from ..orders.permutation import SliceOrder
from ..orders.weights import as_weights
from . import operators
from .permutation import permutation_job
from .results import destination, fill, refuse_unseeded_capture


def randperm(
    n: int,
    *,
    rows: int | None = None,
    count: int | None = None,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    layout: torch.layout | None = torch.strided,
    requires_grad: bool = False,
    pin_memory: bool = False,
) -> torch.Tensor:
    """A random permutation of 0 to n - 1, the same on every device.

    Args:
        n: The number of items.
        rows: Give a matrix of this many independent permutations. Row i is `Permutation(n, seed, epoch=i)`.
        count: Give only the first so many indices of each. The time follows the result's size, whatever n is.
        seed: An integer from 0 to 2^64 - 1. It gives the same result on every device and in every release.
        generator: Gives the seed, and is advanced. With neither, torch's global CPU generator does, on any device.
        device: Where it is computed and lands. By default that of `out` or `generator`, else torch's default.
        dtype: Any that holds every index exactly. By default, torch.int64.
        out: The tensor to resize and fill. One on the CPU, with a CUDA `device`, may exceed the GPU's memory.
        layout: Must be torch.strided.
        requires_grad: Let autograd record operations on the result, which must then have a floating dtype.
        pin_memory: Put the result in pinned host memory, wherever it is computed.

    Returns:
        A vector of the indices, or with `rows` a matrix.

    Example:
        >>> gpusample.randperm(5, seed=7)
        tensor([1, 0, 2, 4, 3])
        >>> gpusample.randperm(5, rows=2, count=3, seed=7)
        tensor([[1, 0, 2],
                [2, 3, 4]])
    """
    if layout is not torch.strided and layout is not None:
        raise ValueError(f"layout must be torch.strided, got {layout}")
    if requires_grad and not (
        (kind := getattr(out, "dtype", dtype) or torch.int64).is_floating_point or kind.is_complex
    ):
        raise TypeError(f"requires_grad=True needs a floating dtype, got {kind}")
    if tracers.active():
        hint = None if generator is None else getattr(generator, "device", None)
        n, place = operators.whole(n), operators.placing(device, dtype, out, hint)
        rows, count = None if rows is None else operators.whole(rows), n if count is None else operators.whole(count)
        drawn = _traced_randperm(*operators.seed_of(seed, generator), n, rows, count, *place)
        out = operators.delivered(drawn.cpu().pin_memory() if pin_memory else drawn, out)
    else:
        out = _randperm(seed, n, rows, count, dtype, device, generator, out, pin_memory)
    return out.requires_grad_() if requires_grad else out


def _randperm(
    seed: int | None,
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
    count = n if count is None else checks.integer("count", count, 0, n)
    shape = (count,) if rows is None else (checks.integer("rows", rows, 0, checks.MAX_ITEMS // (count or 1)), count)
    out, target = destination(shape, n, device, dtype, out, getattr(generator, "device", None), pinned)
    refuse_unseeded_capture(out, seed)
    seed = seeds.resolve(None, generator) if seed is None else seed
    return fill(permutation_job(n, seed) if rows is None else _epochs(SliceOrder("", count, n, n), seed), out, target)


def _epochs(order: Order, seed: int) -> Job:
    """An order's epochs, end to end."""
    return Job.of(order, lambda kernels, out, first: order.fill(kernels, out, seed, order.span(0, first, 1)))


_traced_randperm = operators.operator(
    "randperm",
    "SymInt n, SymInt? rows, SymInt count, ScalarType dtype, str device",
    _randperm,
    lambda n, rows, count, dtype, device: torch.empty(
        (count,) if rows is None else (rows, count), dtype=dtype, device=device
    ),
)


def multinomial(
    weights: Any = None,
    num_samples: int | None = None,
    replacement: bool = False,
    *,
    input: Any = None,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Indices drawn in proportion to weights, the same on every device.

    Args:
        weights: Up to 2^31 finite numbers, none negative: a list, an array, a pandas column or a tensor. Of a
            matrix, each row is drawn from on its own.
        num_samples: How many to draw. The first k do not depend on it.
        replacement: Whether an index may be drawn again.
        input: torch's name for `weights`.
        seed: An integer from 0 to 2^64 - 1. It gives the same result on every device and in every release.
        generator: Gives the seed, and is advanced. With neither, torch's global CPU generator does, on any device.
        device: Where they are computed and land. By default that of `out`, `weights` or `generator`.
        dtype: Any that holds every index exactly. By default, torch.int64.
        out: The tensor to resize and fill.

    Returns:
        The indices in the order drawn: a vector, or for a matrix one row for each of its rows.

    Example:
        >>> sorted(gpusample.multinomial([0.1, 0.0, 0.9], 2, seed=7).tolist())
        [0, 2]
        >>> gpusample.multinomial([[0, 1, 0], [0, 0, 5]], 1)
        tensor([[1],
                [2]])
    """
    if (weights is None) == (input is None):
        raise TypeError("multinomial needs the weights once: as its first argument, as weights= or as input=")
    weights = input if weights is None else weights
    if not tracers.active():
        return _multinomial(seed, weights, num_samples, replacement, dtype, device, generator, out)
    values = weights.detach() if isinstance(weights, torch.Tensor) else torch.as_tensor(weights, dtype=torch.float64)
    place, num_samples = operators.placing(device, dtype, out, values.device), operators.whole(num_samples)
    drawn = _traced_multinomial(*operators.seed_of(seed, generator), values, num_samples, replacement, *place)
    return operators.delivered(drawn, out)


def _multinomial(
    seed: int | None,
    weights: Any,
    num_samples: int | None,
    replacement: bool,
    dtype: torch.dtype | None,
    device: Device | None,
    generator: torch.Generator | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    seed = seeds.check(seed, generator)
    count, replacement = checks.integer("num_samples", num_samples), checks.flag("replacement", replacement)
    hint = weights.device if isinstance(weights, torch.Tensor) else getattr(generator, "device", None)
    values = as_weights(weights, matrix=True)
    out, target = destination((*values.shape[:-1], count), values.shape[-1], device, dtype, out, hint)
    refuse_unseeded_capture(out, seed)
    if values.ndim == 2:
        seed = seeds.resolve(seed, generator)
        return out.copy_(draws_by_row(values, count, replacement, seed, target)) if len(values) else out
    order = weighted_order(values, replacement, count, target)
    return fill(_epochs(order, seeds.resolve(seed, generator)), out, target)


_traced_multinomial = operators.operator(
    "multinomial",
    "Tensor weights, SymInt count, bool replacement, ScalarType dtype, str device",
    _multinomial,
    lambda weights, count, replacement, dtype, device: torch.empty(
        (*weights.shape[:-1], count), dtype=dtype, device=device
    ),
)
