"""Runs work on a device's kernels once they have passed their self-check, and on the CPU when they cannot."""

import functools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from ..devices import choice
from ..devices.choice import CPU, Kernels, Place
from ..devices.feed import drain, feed, schedule
from ..devices.streams import link
from . import selfcheck

Result = TypeVar("Result")

CPU_BLOCK = 2**15  # a sampler's block stays in the second-level cache
GPU_BLOCK = 2**20
BULK_BLOCK = 2**22  # the piece of a bulk call that is staged, or that runs between two chances for Ctrl-C
THREAD_WORTH = 2**18  # fewer indices than this take less time than starting a thread


class Job(NamedTuple):
    """A sequence that can be computed anywhere: `fill(kernels, out, first)` writes its items from `first` on."""

    family: str
    fill: Callable[..., None]
    threadsafe: bool = True


class Engine(NamedTuple):
    kernels: Kernels
    device: torch.device
    triton: bool


_warned: set[str] = set()


def _warn_once(cause: str) -> None:
    if cause not in _warned:
        _warned.add(cause)
        warnings.warn(f"gpusample computes the same indices on the CPU, because {cause}", RuntimeWarning, stacklevel=2)


@functools.cache
def cpu_engine() -> Engine:
    return Engine(choice.cpu_kernels(), CPU, False)


@functools.cache
def _fault(device: torch.device, family: str) -> str | None:
    """What keeps a family of Triton kernels from working on a device, if anything does."""
    try:
        kernels = choice.triton_kernels(device)
    except Exception as error:
        return f"Triton cannot be loaded: {error}"
    if family != "feed" and (fault := _fault(device, "feed")):
        return fault
    try:
        selfcheck.verify(kernels, device, family)
    except Exception as error:
        return f"the self-check of {family!r} failed on {device}: {type(error).__name__}: {error}"
    return None


def engine(device: torch.device, family: str) -> Engine:
    forced = choice.mode() == "triton"
    if device.type != "cuda":
        if not forced:
            return cpu_engine()
        device = choice.automatic()
    if fault := _fault(device, family):
        if forced:
            raise RuntimeError(f"GPUSAMPLE_BACKEND=triton never falls back, and {fault}")
        _warn_once(fault)
        return cpu_engine()
    return Engine(choice.triton_kernels(device), device, True)


def _survive(error: RuntimeError, place: Place) -> None:
    """Return if `error` says that a GPU we chose is full. Otherwise raise it."""
    full = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
    if not (full and place.chosen and place.device.type == "cuda") or choice.mode() == "triton":
        raise error
    _warn_once(f"{place.device} is out of memory")


def run(family: str, place: Place, work: Callable[[Engine], Result]) -> Result:
    try:
        return work(engine(place.device, family))
    except RuntimeError as error:
        _survive(error, place)
    return work(cpu_engine())


def empty(count: int, dtype: torch.dtype, device: torch.device | None) -> torch.Tensor:
    """A new result, on torch's default device if none is given."""
    if count >= 2**22 and (device or torch.get_default_device()).type == "cpu":
        # NumPy asks for huge pages. Faulting in small ones takes longer than computing the indices.
        return torch.from_numpy(np.empty(count, np.int64 if dtype is torch.int64 else np.int32))
    return torch.empty(count, dtype=dtype, device=device)


def _on_threads(job: Job, kernels: Kernels, out: torch.Tensor, first: int) -> None:
    count = out.shape[0]
    worth = out.numel() // THREAD_WORTH
    if worth < 2 or not job.threadsafe:
        job.fill(kernels, out, first)
        return
    threads = min(torch.get_num_threads(), worth)
    size = min(BULK_BLOCK, -(-count // threads))
    starts = range(0, count, size)

    def piece(start: int) -> None:
        job.fill(kernels, out[start : start + size], first + start)

    if threads == 1:
        for start in starts:
            piece(start)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(piece, starts))


def _fill(job: Job, out: torch.Tensor, first: int, engine: Engine) -> None:
    if engine.triton and out.is_cpu and out.ndim == 1:
        offset = first
        drain(link(engine.device), lambda out, first: job.fill(engine.kernels, out, offset + first), out, BULK_BLOCK)
    elif out.device != engine.device or not out.is_contiguous():
        for start in range(0, len(out), BULK_BLOCK):
            part = out[start : start + BULK_BLOCK]
            staged = torch.empty(part.shape, dtype=out.dtype, device=engine.device)
            _fill(job, staged, first + start, engine)
            part.copy_(staged)
    elif engine.triton:
        job.fill(engine.kernels, out, first)
    else:
        _on_threads(job, engine.kernels, out, first)


def fill(job: Job, out: torch.Tensor, place: Place, first: int = 0) -> torch.Tensor:
    """Compute at `place` into `out`, wherever that is."""
    if out.numel() and not out.is_meta:
        run(job.family, place, functools.partial(_fill, job, out, first))
    return out


def blocks(
    job: Job, total: int | None, place: Place, landing: torch.device, block_size: int | None = None, unit: int = 1
) -> Iterator[torch.Tensor]:
    """The job's first `total` items, in blocks of whole units. A host block is valid until the next is asked for."""
    if total == 0:
        return
    done, chosen = 0, engine(place.device, job.family)
    if chosen.triton and landing.type == "cpu":
        try:
            plan = schedule(0, total, block_size or GPU_BLOCK, unit)
            for block in feed(link(chosen.device), functools.partial(job.fill, chosen.kernels), plan):
                done += len(block)
                yield block
            return
        except RuntimeError as error:
            _survive(error, place)
        place = Place(CPU)
    job = job._replace(threadsafe=False)  # a sampler starts no threads
    for first, count in schedule(done, total, block_size or (CPU_BLOCK if landing == CPU else GPU_BLOCK), unit):
        yield fill(job, torch.empty(count, dtype=torch.int64, device=landing), place, first)
