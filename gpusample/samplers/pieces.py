"""Turns a shard's blocks into what iterations hand out. A piece is a short run of items that knows its length."""

import array
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch

from ..basics import tracers
from ..compute import dispatch
from ..devices import streams
from ..devices.choice import CPU, ON_CPU, Target
from .schedule import Schedule
from .shard import Shard

Output = Literal["list", "numpy", "tensor"]

PIECE = 2048  # indices that become lists at once: few enough that their Python ints stay in the cache


def as_indices(items: list[Any]) -> torch.Tensor:
    try:
        return torch.from_numpy(np.fromiter(map(operator.index, items), np.int64, len(items)))
    except TypeError:
        other = next(item for item in items if not isinstance(item, int))
        raise TypeError(f"an array or tensor needs a sampler of integers, and this one gave {other!r:.60}") from None


def _decoded(schedule: Schedule, shard: Shard, numbers: np.ndarray) -> list[Any]:
    return shard.decode(numbers, schedule.target(shard.order)) if shard.order.numbered else numbers.tolist()


def objects(schedule: Schedule, shard: Shard, first: int, count: int) -> list[Any]:
    """Some of a shard's items, as a loop would get them."""
    return _decoded(schedule, shard, shard.numbers(first, count, schedule.target(shard.order)))


def flattened(shard: Shard, first: int, count: int, target: Target, landing: torch.device) -> torch.Tensor:
    """The same as one tensor, with batches end to end."""
    numbers = shard.numbers(first, count, target if shard.order.families else ON_CPU)
    if members := shard.order.members(numbers, shard.epoch):
        return shard.indices_of(members, target, landing)
    items = shard.decode(numbers, target)
    indices = [index for item in items for index in (item if isinstance(item, list) else [item])]
    return streams.moved(as_indices(indices), landing)


def _blocks(
    schedule: Schedule, shard: Shard, total: int | None, landing: torch.device, unit: int
) -> Iterator[torch.Tensor]:
    return dispatch.blocks(shard.job, total, schedule.target(shard.order, landing), landing, schedule.block_size, unit)


def _index_blocks(
    schedule: Schedule, shard: Shard, total: int | None, landing: torch.device, unit: int
) -> Iterator[torch.Tensor]:
    tracers.refuse_recording()
    if not shard.order.numbered:
        return _blocks(schedule, shard, total, landing, unit)
    blocks = _blocks(schedule, shard, total, CPU, unit)
    return (streams.moved(as_indices(_decoded(schedule, shard, block.numpy())), landing) for block in blocks)


def of_samples(schedule: Schedule, shard: Shard, total: int | None) -> Iterator[Iterable[Any]]:
    numbered = shard.order.numbered
    size = shard.order.decoded_at_once if numbered else 4 * PIECE
    for block in _blocks(schedule, shard, total, CPU, 1):
        values = block.numpy()
        for first in range(0, len(values), size):
            if numbered:
                yield _decoded(schedule, shard, values[first : first + size])
            else:  # each int is made when asked for, which beats a list. Only a reversed array knows its length
                yield reversed(array.array("q", values[first : first + size][::-1].tobytes()))


def _cut(values: np.ndarray, schedule: Schedule, shard: Shard, size: int, output: Output) -> list[Any]:
    """Batches are copies: a view would carry its whole block to a worker."""
    starts = range(0, len(values), size)
    if output != "list":
        batches = [values[first : first + size].copy() for first in starts]
        return batches if output == "numpy" else [torch.from_numpy(batch) for batch in batches]
    if len(values) % size == 0 and not shard.order.numbered:
        return values.reshape(-1, size).tolist()
    return [_decoded(schedule, shard, values[first : first + size]) for first in starts]


def of_batches(
    schedule: Schedule, shard: Shard, total: int | None, size: int, output: Output
) -> Iterator[Iterable[Any]]:
    """On the host. The first piece is one batch, for a quick start."""
    piece = size
    for block in (_blocks if output == "list" else _index_blocks)(schedule, shard, total, CPU, size):
        values = block.numpy()
        while len(values):
            yield _cut(values[:piece], schedule, shard, size, output)
            values, piece = values[piece:], max(1, PIECE // size) * size


def tensors(
    schedule: Schedule,
    shard: Shard,
    total: int | None,
    size: int,
    device: torch.device,
    companions: Iterable[torch.Tensor] = (),
) -> Iterator[torch.Tensor]:
    """Batches one by one, as views of blocks on a device."""
    for block in _index_blocks(schedule, shard, total, device, size):
        yield from streams.cut_for_any_stream(block, size, companions)
