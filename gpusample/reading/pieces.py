"""Turns a shard's blocks into what iterations hand out. A piece is a short run of items that knows its length."""

import array
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch

from ..basics import tracers
from ..compute import dispatch
from ..devices import streams
from ..devices.choice import CPU
from ..orders.base import Batches
from .schedule import Schedule
from .shard import Shard

Output = Literal["list", "numpy", "tensor"]

PIECE = 2048  # indices that become lists at once: few enough that their Python ints stay in the cache


def as_indices(items: Iterable[Any], device: torch.device, flatten: bool = False) -> torch.Tensor:
    """With `flatten`, batches are laid end to end."""
    if flatten and isinstance(items, Batches):
        return items.indices
    items = [one for item in items for one in (item if flatten and isinstance(item, list) else [item])]
    try:
        return streams.moved(torch.from_numpy(np.fromiter(map(operator.index, items), np.int64, len(items))), device)
    except TypeError:
        other = next(item for item in items if not isinstance(item, int))
        raise TypeError(f"an array or tensor needs a sampler of integers, and this one gave {other!r:.60}") from None


def _decoded(schedule: Schedule, shard: Shard, numbers: np.ndarray) -> list[Any]:
    return list(shard.decode(numbers, schedule.target(shard.order))) if shard.order.numbered else numbers.tolist()


def _blocks(
    schedule: Schedule, shard: Shard, total: int | None, landing: torch.device, unit: int
) -> Iterator[torch.Tensor]:
    return dispatch.blocks(shard.job, total, schedule.target(shard.order, landing), landing, schedule.block_size, unit)


def index_blocks(
    schedule: Schedule, shard: Shard, total: int | None, landing: torch.device, unit: int
) -> Iterator[torch.Tensor]:
    tracers.refuse_recording()
    if not shard.order.numbered:
        return _blocks(schedule, shard, total, landing, unit)
    blocks = _blocks(schedule, shard, total, CPU, unit)
    return (as_indices(_decoded(schedule, shard, block.numpy()), landing) for block in blocks)


def of_samples(schedule: Schedule, shard: Shard, total: int | None, first: int | None) -> Iterator[Iterable[Any]]:
    """The first piece has at most `first` samples, if that is given, so that the reader learns when those are gone."""
    numbered = shard.order.numbered
    size = shard.order.decoded_at_once if numbered else 4 * PIECE
    for block in _blocks(schedule, shard, total, CPU, 1):
        values = block.numpy()
        while len(values):
            piece, values, first = values[: first or size], values[first or size :], None
            if numbered:
                yield _decoded(schedule, shard, piece)
            else:  # quicker than a list. It is reversed twice, since only that iterator reports its length
                yield reversed(array.array("q", piece[::-1].tobytes()))


def _cut(values: np.ndarray, schedule: Schedule, shard: Shard, size: int, output: Output) -> list[Any]:
    """Batches are copies: a view would carry its whole block to a worker."""
    starts = range(0, len(values), size)
    if output != "list":
        batches = [values[first : first + size].copy() for first in starts]
        return batches if output == "numpy" else [torch.from_numpy(batch) for batch in batches]
    if len(values) % size == 0 and not shard.order.numbered:
        return values.reshape(-1, size).tolist()
    items = _decoded(schedule, shard, values)
    return [items[first : first + size] for first in starts]


def of_batches(
    schedule: Schedule, shard: Shard, total: int | None, size: int, output: Output
) -> Iterator[Iterable[Any]]:
    """On the host. The first piece is one batch, for a quick start."""
    piece = size
    for block in (_blocks if output == "list" else index_blocks)(schedule, shard, total, CPU, size):
        values = block.numpy()
        while len(values):
            yield _cut(values[:piece], schedule, shard, size, output)
            values, piece = values[piece:], max(1, min(PIECE, shard.order.decoded_at_once) // size) * size


def parts(
    schedule: Schedule, shard: Shard, total: int | None, size: int, device: torch.device
) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Each batch as a tensor on a device that holds its indices, their start in that, and their number."""
    cut = streams.cut_for_any_stream if device.type == "cuda" else _split
    blocks = index_blocks(schedule, shard, total, device, size)
    return itertools.chain.from_iterable(map(cut, blocks, itertools.repeat(size)))


def _split(block: torch.Tensor, size: int) -> Iterator[tuple[torch.Tensor, int, int]]:
    sizes = [size] * (block.shape[0] // size) + [block.shape[0] % size] * (block.shape[0] % size > 0)
    return zip(block.unsafe_split_with_sizes(sizes), itertools.repeat(0), sizes)  # views that autograd does not track
