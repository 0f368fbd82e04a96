"""The way from a caller to a kernel, on a GPU or else on the CPU.

`call` runs a kernel that makes its own result. `fill` writes a job into a given tensor, and `blocks` gives one block
after block. `ready` is the short way to a kernel that can write all of a tensor at once. `run` does any other work.
"""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from ..basics import tracers
from ..devices import choice, forks, streams
from ..devices.choice import CPU, ON_CPU, Target
from ..devices.errors import Unusable
from ..devices.feed import FIRST_BLOCK, block_sizes, drain, feed
from ..orders.base import Kernels, Order
from .engines import Engine, allow_fallback, cpu_engine, engine_for, triton_engine

Result = TypeVar("Result")

CPU_BLOCK = 2**15  # a sampler's block stays in the second-level cache
GPU_BLOCK = 2**20
RESIDENT_BLOCK = 2**16  # the first of those that stay on a GPU: an H100 made 10^5 indices as quickly as 1,000
BULK_BLOCK = 2**22  # the piece of a bulk call that is staged, or that runs between two chances for Ctrl-C
THREAD_WORTH = 2**18  # fewer indices than this take less time than starting a thread
_WRITTEN = (torch.int64, torch.int32)  # the dtypes that kernels can write


class Job(NamedTuple):
    """A sequence that can be computed anywhere: `write(kernels, out, first)` gives its items from `first` on."""

    write: Callable[..., None]
    order: Order | None = None  # the order whose tables it reads


def _engine(target: Target, order: Order | None) -> Engine:
    """The target's engine, unless the choice was ours and it would move too large a table."""
    size = order.gpu_bytes if order and target.automatic and target.device.type == "cuda" else 0
    if order and size and order.home == CPU and not choice.has_room(target.device, size):
        order.leave_gpu()
        return engine_for(CPU)
    return engine_for(target.device)


def _fall_back(error: RuntimeError, target: Target, order: Order | None = None, captured: bool = True) -> Engine:
    """The CPU's engine, if that may take over. It may not for work that a CUDA graph would have `captured`."""
    if isinstance(error, Unusable) and captured:
        tracers.refuse_capture(str(error), "Make the same call once before the capture, with its result on the GPU")
    allow_fallback(error, target)
    if order:
        order.leave_gpu()
    return cpu_engine()


def run(target: Target, work: Callable[[Engine], Result], order: Order | None = None) -> Result:
    """Do the work on the target, or else on the CPU."""
    try:
        return work(_engine(target, order))
    except RuntimeError as error:
        engine = _fall_back(error, target, order)
    return work(engine)


def call(name: str, target: Target, waits: bool, source: torch.Tensor, *arguments: Any) -> tuple[torch.Tensor, bool]:
    """What the kernel of that name makes of `source`, on the device that ran it; and whether its input was good.

    Other tensors go with `source`, and must be on its device already if that is the target.
    """
    try:
        if source.is_cuda and source.device == target.device:
            return getattr(triton_engine(target.device).kernels, name)(source, *arguments, waits)
        kernels, device, _ = engine_for(target.device)
        return getattr(kernels, name)(*(brought(one, device, not waits) for one in (source, *arguments)), waits)
    except RuntimeError as error:
        kernels = _fall_back(error, target).kernels
    return getattr(kernels, name)(*(brought(one, CPU) for one in (source, *arguments)))


def brought(argument: Any, device: torch.device, staged: bool = False) -> Any:
    """A kernel's argument, on its device if it is a tensor."""
    elsewhere = isinstance(argument, torch.Tensor) and argument.device != device
    return streams.moved(argument, device, staged) if elsewhere else argument


def ready(name: str, out: torch.Tensor, target: Target) -> Callable[..., None] | None:
    """The kernel of that name, if one call of it can write all of `out` with no check, copy or thread."""
    if out.dtype not in _WRITTEN or not out.is_contiguous():
        return None
    if out.is_cuda:
        return vars(triton_engine(out.device).kernels).get(name) if out.device == target.device else None
    small = target is ON_CPU and out.is_cpu and 0 < out.numel() < THREAD_WORTH and choice.mode() != "triton"
    return getattr(cpu_engine().kernels, name) if small else None


def _on_threads(job: Job, kernels: Kernels, out: torch.Tensor, first: int) -> None:
    count, threads = out.shape[0], min(torch.get_num_threads(), out.numel() // THREAD_WORTH)
    size = min(BULK_BLOCK, -(-count // threads))
    starts = range(0, count, size)

    def piece(start: int) -> None:
        job.write(kernels, out[start : start + size], first + start)

    if threads == 1:
        for start in starts:
            piece(start)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(piece, starts))


def write_with(job: Job, out: torch.Tensor, first: int, engine: Engine) -> None:
    """Bring an engine's result to `out`, wherever that is."""
    if engine.triton and out.is_cpu and out.ndim == 1:
        offset, kernels = first, engine.kernels
        drain(kernels.link(), lambda out, first: job.write(kernels, out, offset + first), out, BULK_BLOCK)
    elif out.device != engine.device or not out.is_contiguous():
        if out.is_cuda != (engine.device.type == "cuda"):
            streams.refuse_crossing()
        for start in range(0, len(out), BULK_BLOCK):
            part = out[start : start + BULK_BLOCK]
            staged = torch.empty(part.shape, dtype=out.dtype, device=engine.device)
            write_with(job, staged, first + start, engine)
            part.copy_(staged)
    elif engine.triton or out.numel() < 2 * THREAD_WORTH or (job.order and not job.order.threadsafe):
        job.write(engine.kernels, out, first)
    else:
        _on_threads(job, engine.kernels, out, first)


def fill(job: Job, out: torch.Tensor, target: Target, first: int = 0) -> torch.Tensor:
    """Compute on the target into `out`, which may have any dtype, shape, strides and device."""
    count, dense = out.numel(), out.is_contiguous()
    if not count or out.is_meta:
        return out
    flat = out.view(-1) if out.ndim != 1 and dense else out
    if flat.ndim != 1:
        return out.copy_(fill(job, torch.empty_like(out, memory_format=torch.contiguous_format), target, first))
    if out.dtype not in _WRITTEN:
        for start in range(0, count, BULK_BLOCK):
            part = flat[start : start + BULK_BLOCK]
            staged = torch.empty(len(part), dtype=torch.int64, device=target.device)
            part.copy_(streams.moved(fill(job, staged, target, first + start), out.device))
        return out
    if out.is_cpu and target.device.type == "cuda":
        streams.wait_until_writable(out, target.device)
    run(target, functools.partial(write_with, job, flat, first), job.order)
    return out


@tracers.uncompiled
def lookup(
    target: Target, landing: torch.device, order: Order, seed: int, epoch: int, positions: np.ndarray | range
) -> torch.Tensor:
    """An order's indices at those positions. With its first two arguments bound, it is a `Lookup`."""

    def write(kernels: Kernels, out: torch.Tensor, first: int) -> None:
        if isinstance(part := positions[first : first + len(out)], range):
            order.fill(kernels, out, seed, order.span(epoch, part.start, part.step))
        else:
            out.copy_(order.at(kernels, streams.moved(torch.from_numpy(part), out.device), seed, epoch))

    return fill(Job(write, order), torch.empty(len(positions), dtype=torch.int64, device=landing), target)


lookup_on_cpu = functools.partial(lookup, ON_CPU, CPU)


def _through_feed(job: Job, engine: Engine, sizes: Iterator[tuple[int, int]], unit: int) -> Iterator[torch.Tensor]:
    """Ends early in a forked child, which may not so much as read the ring, and when a graph capture begins."""
    size, depth = max(1, CPU_BLOCK // unit) * unit, forks.depth
    for block in feed(engine.kernels.link(), functools.partial(job.write, engine.kernels), sizes):
        values = block.numpy()
        for first in range(0, len(values), size):
            yield torch.from_numpy(values[first : first + size].copy())
            if forks.depth != depth or tracers.capturing():
                return


def blocks(
    job: Job, total: int | None, target: Target, landing: torch.device, block_size: int | None = None, unit: int = 1
) -> Iterator[torch.Tensor]:
    """The job's first `total` items on the device `landing`, in new tensors of whole units. It starts no threads."""
    if total == 0:
        return
    if landing != CPU:
        for first, count in block_sizes(0, total, block_size or GPU_BLOCK, unit, RESIDENT_BLOCK):
            yield fill(job, torch.empty(count, dtype=torch.int64, device=landing), target, first)
        return
    done = 0
    try:
        engine = _engine(target, job.order)
        if engine.triton:
            for block in _through_feed(job, engine, block_sizes(0, total, block_size or GPU_BLOCK, unit), unit):
                done += len(block)
                yield block
            if done == total:
                return
            engine = cpu_engine()
    except RuntimeError as error:
        engine = _fall_back(error, target, job.order, captured=False)
    first_block = FIRST_BLOCK * (4 if total and total <= 4 * FIRST_BLOCK else 1)  # a short epoch is one block
    for first, count in block_sizes(done, total, block_size or CPU_BLOCK, unit, first_block):
        block = torch.empty(count, dtype=torch.int64, device=CPU)
        job.write(engine.kernels, block, first)
        yield block
