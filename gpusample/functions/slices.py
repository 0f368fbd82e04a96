"""A shuffled slice of a tensor's rows."""

import torch

from ..basics import checks, memory, seeds, tracers
from ..compute import dispatch
from ..compute.dispatch import Job
from ..compute.engines import Engine
from ..devices.choice import CPU, ON_CPU, Target
from ..orders.base import Kernels
from ..orders.permutation import network
from .shuffles import randperm

_SMALL = 2**13  # up to this many elements, making indices and gathering is the quicker way
_COMMON = (torch.int64, torch.int32, torch.float32, torch.float64)  # `index_select` lacks some of the others
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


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
    """The rows of `tensor[start::step]` in the order of `randperm`, moved in one pass with no index tensor.

    Args:
        tensor: A dense tensor with at least one dimension.
        start: The first row of the slice. A negative one counts from the end.
        step: The slice's step.
        seed: An integer from 0 to 2^64 - 1. It gives the same result on every device and in every release.
        generator: Gives the seed, and is advanced. With neither, torch's global CPU generator does, on any device.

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
    if (seed := seeds.check(seed, generator)) is None:
        seed = seeds.for_result(rows, generator)
    if not (size := rows.numel()):
        return rows.clone(memory_format=torch.contiguous_format)
    count = rows.shape[0]
    net = network(count, seed)
    if rows.is_cpu and size <= _SMALL and rows.dtype in _COMMON:
        order = torch.empty(count, dtype=torch.int64, device=CPU)
        if block := dispatch.ready("block", order, ON_CPU):
            block(order, net, 0, 0, 1)
            return rows.index_select(0, order)
    if rows.requires_grad or rows.is_quantized or not (rows.is_cpu or rows.is_cuda):
        return rows.index_select(0, randperm(count, seed=seed, device=rows.device))
    out = memory.empty(rows.shape, rows.dtype, rows.device)
    source, words = _as_words(rows.resolve_conj().resolve_neg()), _as_words(out)

    def scatter(kernels: Kernels, part: torch.Tensor, first: int) -> None:
        kernels.scatter_rows(words, source[first : first + len(part)], net, first)

    def work(engine: Engine) -> None:
        reachable = source if source.device == engine.device else source.contiguous().to(engine.device)

        def gather(kernels: Kernels, part: torch.Tensor, first: int) -> None:
            kernels.shuffle_rows(part, reachable, net, first)

        dispatch.write_with(Job(scatter if out.is_cpu and not engine.triton else gather), words, 0, engine)

    dispatch.run(Target(rows.device), work)
    return out
