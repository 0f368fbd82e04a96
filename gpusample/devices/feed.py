"""Blocks from the device to the host through a ring of pinned buffers, one block ahead."""

import functools
from collections.abc import Callable, Iterable, Iterator

import torch

from .streams import Link, Wait

FIRST_BLOCK = 1024


def block_sizes(
    first: int, total: int | None, largest: int, unit: int = 1, size: int = FIRST_BLOCK
) -> Iterator[tuple[int, int]]:
    """(first, count) of each block up to `total`, in whole units: small blocks first, for a quick start."""
    size = min(size, largest)
    while total is None or first < total:
        count = max(unit, size - size % unit)
        yield first, count if total is None else min(count, total - first)
        first, size = first + count, min(4 * size, largest)


def feed(
    link: Link, compute: Callable[..., None], blocks: Iterable[tuple[int, int]], dtype: torch.dtype = torch.int64
) -> Iterator[torch.Tensor]:
    """The blocks that `compute(out, first=first)` writes, on the host. Each is valid until the next is asked for."""
    ring: dict[int, torch.Tensor] = {}
    ahead: tuple[torch.Tensor, Wait] | None = None
    for turn, (first, count) in enumerate(blocks):
        if turn % 2 not in ring or len(ring[turn % 2]) < count:
            with torch.inference_mode(False):  # the buffer outlives whatever mode this step was called in
                ring[turn % 2] = link.buffer(count, dtype)
        host = ring[turn % 2][:count]
        ready, ahead = ahead, (host, link.send(functools.partial(compute, first=first), host))
        if ready:
            yield _arrived(*ready)
    if ahead:
        yield _arrived(*ahead)


def _arrived(host: torch.Tensor, wait: Wait) -> torch.Tensor:
    wait()
    return host


def drain(link: Link, compute: Callable[..., None], out: torch.Tensor, largest: int) -> None:
    """Fill a host tensor, which may be larger than the device's memory."""
    blocks = [(first, min(largest, len(out) - first)) for first in range(0, len(out), largest)]
    if link.reaches(out):
        wait: Wait | None = None
        try:
            for first, count in blocks:
                wait = link.send(functools.partial(compute, first=first), out[first : first + count])
        finally:  # after an error too, since the CPU may then write the same tensor
            if wait:
                wait()
    else:
        for (first, count), block in zip(blocks, feed(link, compute, blocks, out.dtype), strict=True):
            out[first : first + count].copy_(block)
