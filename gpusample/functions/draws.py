"""Functions that return a whole result as one tensor."""

from typing import Any

import torch

from gpusample_kernels.spec import Span

from ..basics import checks, memory, seeds, tracers
from ..compute import dispatch
from ..compute.dispatch import Job
from ..compute.engines import Engine
from ..compute.weights import weighted_order
from ..devices.choice import Device, Target
from ..orders.base import Kernels
from ..orders.permutation import network
from ..orders.weights import as_weights
from . import operators
from .permutation import permutation_job, traced_block
from .results import destination, fill, refuse_unseeded_capture

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def randperm(
    n: int,
    *,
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
        seed: An integer from 0 to 2^64 - 1. It gives the same result on every device and in every release.
        generator: Gives the seed, and is advanced. With neither, torch's global generator does.
        device: Where it is computed and lands. By default that of `out` or `generator`, else torch's default.
        dtype: Any that holds every index exactly. By default, torch.int64.
        out: The tensor to resize and fill. One on the CPU, with a CUDA `device`, may exceed the GPU's memory.
        layout: Must be torch.strided.
        requires_grad: Let autograd record operations on the result, which must then have a floating dtype.
        pin_memory: Put the result in pinned host memory, wherever it is computed.

    Returns:
        A vector of the n indices.

    Example:
        >>> gpusample.randperm(5, seed=7)
        tensor([1, 0, 2, 4, 3])
    """
    if layout is not torch.strided and layout is not None:
        raise ValueError(f"layout must be torch.strided, got {layout}")
    if requires_grad and not (
        (kind := getattr(out, "dtype", dtype) or torch.int64).is_floating_point or kind.is_complex
    ):
        raise TypeError(f"requires_grad=True needs a floating dtype, got {kind}")
    hint = None if generator is None else getattr(generator, "device", None)
    if tracers.active():
        n = operators.whole(n)
        drawn = traced_block(
            *operators.seed_of(seed, generator), n, 0, 0, n, 1, *operators.placing(device, dtype, out, hint)
        )
        out = operators.delivered(drawn.cpu().pin_memory() if pin_memory else drawn, out)
    else:
        n, seed = checks.integer("n", n), seeds.check(seed, generator)
        out, target = destination(n, n, device, dtype, out, hint, pin_memory)
        refuse_unseeded_capture(out, seed)
        fill(permutation_job(n, seeds.resolve(None, generator) if seed is None else seed), out, target)
    return out.requires_grad_() if requires_grad else out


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
        weights: Up to 2^31 finite numbers, none negative: a list, an array, a pandas column or a tensor.
        num_samples: How many to draw. The first k do not depend on it.
        replacement: Whether an index may be drawn again.
        input: torch's name for `weights`.
        seed: An integer from 0 to 2^64 - 1. It gives the same result on every device and in every release.
        generator: Gives the seed, and is advanced. With neither, torch's global generator does.
        device: Where they are computed and land. By default that of `out`, `weights` or `generator`.
        dtype: Any that holds every index exactly. By default, torch.int64.
        out: The tensor to resize and fill.

    Returns:
        A vector of the indices, in the order drawn.

    Example:
        >>> sorted(gpusample.multinomial([0.1, 0.0, 0.9], 2, seed=7).tolist())
        [0, 2]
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
    values = as_weights(weights)
    out, target = destination(count, len(values), device, dtype, out, hint)
    refuse_unseeded_capture(out, seed)
    order = weighted_order(values, replacement, count, target)
    seed = seeds.resolve(seed, generator)

    def write(kernels: Kernels, out: torch.Tensor, first: int) -> None:
        order.fill(kernels, out, seed, Span(0, first, 1, count))

    return fill(Job.of(order, write), out, target)


_traced_multinomial = operators.operator(
    "multinomial",
    "Tensor weights, SymInt count, bool replacement, ScalarType dtype, str device",
    _multinomial,
    lambda weights, count, replacement, dtype, device: torch.empty(count, dtype=dtype, device=device),
)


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
    """The rows of `tensor[start::step]` in the order of `randperm`, gathered in one pass with no index tensor.

    Args:
        tensor: A dense tensor with at least one dimension.
        start: The first row of the slice.
        step: The slice's step.
        seed: An integer from 0 to 2^64 - 1. It gives the same result on every device and in every release.
        generator: Gives the seed, and is advanced. With neither, torch's global generator does.

    Returns:
        A new tensor on the same device.

    Example:
        >>> gpusample.shuffle_slice(torch.arange(10), start=1, step=2, seed=7)
        tensor([3, 1, 5, 9, 7])
    """
    if not isinstance(tensor, torch.Tensor) or tensor.ndim == 0 or tensor.layout != torch.strided:
        raise TypeError(f"tensor must be a dense tensor with at least one dimension, got {tensor!r:.80}")
    if tracers.active():
        rows = tensor[start::step]
        return rows.index_select(0, randperm(rows.shape[0], seed=seed, generator=generator, device=rows.device))
    memory.require("tensor", tensor)
    rows = tensor[checks.integer("start", start, -checks.MAX_ITEMS) :: checks.integer("step", step, 1)]
    refuse_unseeded_capture(rows, seed)
    seed = seeds.resolve(seed, generator)
    if rows.requires_grad or rows.is_quantized or not rows.numel() or rows.device.type not in ("cpu", "cuda"):
        return rows.index_select(0, randperm(len(rows), seed=seed, device=rows.device))
    out = torch.empty(rows.shape, dtype=rows.dtype, device=rows.device)
    source, net = _as_words(rows.resolve_conj().resolve_neg()), network(len(rows), seed)

    def gather(engine: Engine) -> None:
        reachable = source if source.device == engine.device else source.contiguous().to(engine.device)
        job = Job(("rows",), lambda kernels, out, first: kernels.shuffle_rows(out, reachable, net, first))
        dispatch.write_with(job, _as_words(out), 0, engine)

    dispatch.run(("rows",), Target(rows.device), gather)
    return out
