"""Functions that return a whole result as one tensor."""

from typing import Any

import torch

from gpusample_kernels.spec import Span

from ..basics import checks, seeds
from ..compute import dispatch
from ..compute.dispatch import Job
from ..devices import choice
from ..devices.choice import Device, Kernels, Place
from ..orders.base import Order
from ..orders.permutation import network
from ..orders.weighted import AliasOrder, RaceOrder
from ..orders.weights import as_weights

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def destination(
    count: int,
    bound: int,
    device: Device | None,
    dtype: torch.dtype | None,
    out: torch.Tensor | None,
    hint: torch.device | None = None,
) -> tuple[torch.Tensor, Place]:
    """The tensor for `count` indices below `bound`, and where to compute them, by torch's rules."""
    dtype = checks.index_dtype(dtype, out, bound)
    place = None if device is None else choice.place(device)
    if out is None:
        out = dispatch.empty(count, dtype, place.device if place else hint)
    elif out.numel() == 0:
        out.resize_(count)
    elif out.shape != (count,) or (count > 1 and out.stride(0) == 0):
        raise ValueError(f"out must be empty or hold {count} separate elements in one dimension, got {out.shape}")
    return out, place or Place(out.device)


def permutation_job(n: int, seed: int, epoch: int = 0, start: int = 0, step: int = 1) -> Job:
    net = network(n, seed)
    return Job("permutation", lambda kernels, out, first: kernels.block(out, net, epoch, start + first * step, step))


def weighted_order(
    weights: torch.Tensor, replacement: bool, num_samples: int | None, place: Place, keep: bool = False
) -> Order:
    """Check the weights and prepare their draws at `place`. With `keep`, the order shares no memory with them."""
    kind = AliasOrder if replacement else RaceOrder
    copy = keep and not replacement  # an alias table does not refer to its weights
    return dispatch.run(
        kind.family, place, lambda engine: kind(engine.kernels, weights.to(engine.device, copy=copy), num_samples)
    )


def randperm(
    n: int,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """A random permutation of 0 to n - 1, the same on every device.

    It is computed and lands on `device`, else that of `out` or `generator`, else torch's default. A CPU `out` with a
    CUDA `device` is filled block by block, so it may be larger than the GPU's memory.
    """
    n = checks.integer("n", n)
    out, place = destination(n, n, device, dtype, out, getattr(generator, "device", None))
    return dispatch.fill(permutation_job(n, seeds.resolve(seed, generator)), out, place)


def multinomial(
    weights: Any,
    num_samples: int,
    replacement: bool = False,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Indices drawn in proportion to up to 2^31 `weights`, the same on every device.

    Without replacement they come in the order drawn, and the first k do not depend on `num_samples`.
    """
    count, replacement = checks.integer("num_samples", num_samples), checks.flag("replacement", replacement)
    hint = weights.device if isinstance(weights, torch.Tensor) else getattr(generator, "device", None)
    values = as_weights(weights)
    out, place = destination(count, len(values), device, dtype, out, hint)
    order = weighted_order(values, replacement, count, place)
    seed = seeds.resolve(seed, generator)

    def fill(kernels: Kernels, out: torch.Tensor, first: int) -> None:
        order.fill(kernels, out, seed, Span(0, first, 1, count))

    return dispatch.fill(Job(order.family, fill, order.threadsafe), out, place)


def _as_words(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix of integers with the same bits, one row for each row. It is a view wherever rows are contiguous."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    rows = tensor.view(_WORDS[tensor.element_size()]).reshape(len(tensor), -1)
    return rows if rows.shape[1] == 1 or rows.stride(1) == 1 else rows.contiguous()


def shuffle_slice(
    tensor: torch.Tensor,
    start: int = 0,
    step: int = 1,
    *,
    seed: int | None = None,
    generator: torch.Generator | None = None,
) -> torch.Tensor:
    """The rows of `tensor[start::step]` in the order of `randperm`, gathered in one pass with no index tensor."""
    if not isinstance(tensor, torch.Tensor) or tensor.ndim == 0 or tensor.layout != torch.strided:
        raise TypeError(f"tensor must be a dense tensor with at least one dimension, got {tensor!r:.80}")
    rows = tensor[checks.integer("start", start, -checks.MAX_ITEMS) :: checks.integer("step", step, 1)]
    seed = seeds.resolve(seed, generator)
    if rows.requires_grad or rows.is_quantized or not rows.numel() or rows.device.type not in ("cpu", "cuda"):
        return rows.index_select(0, randperm(len(rows), seed=seed, device=rows.device))
    out = torch.empty(rows.shape, dtype=rows.dtype, device=rows.device)
    source, net = _as_words(rows.resolve_conj().resolve_neg()), network(len(rows), seed)

    def gather(engine: dispatch.Engine) -> None:
        near = source if source.device == engine.device else source.contiguous().to(engine.device)
        job = Job("rows", lambda kernels, out, first: kernels.shuffle_rows(out, near, net, first))
        dispatch.fill(job, _as_words(out), Place(engine.device))

    dispatch.run("rows", Place(rows.device), gather)
    return out
