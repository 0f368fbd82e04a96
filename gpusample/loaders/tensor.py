"""Batches of tensors that are already on their device."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..samplers.attributes import Fixed, Setting
from ..samplers.base import Sampler, SharesState
from ..samplers.batch import BatchSampler
from ..samplers.reader import Reader
from .arguments import SizeCheck, choose_sampler
from .delivery import Delivery


def _checked(tensors: Sequence[Any]) -> tuple[torch.Tensor, ...]:
    if not tensors:
        raise ValueError("tensors is empty: give at least one")
    for i, tensor in enumerate(tensors):
        if not isinstance(tensor, torch.Tensor) or tensor.ndim == 0:
            raise TypeError(f"tensors[{i}] must be a tensor with at least one dimension, got {tensor!r:.60}")
        if len(tensor) != len(tensors[0]):
            raise ValueError(f"tensors[{i}] has {len(tensor)} rows, but tensors[0] has {len(tensors[0])}")
        if tensor.device != tensors[0].device:
            raise ValueError(f"tensors[{i}] is on {tensor.device}, but tensors[0] is on {tensors[0].device}")
    return tuple(tensors)


class _Gather:
    """A `Supply`."""

    usable, skipped = True, False

    def __init__(self, tensors: tuple[torch.Tensor, ...], batches: Iterator[torch.Tensor]) -> None:
        self._tensors, self._batches = tensors, batches

    def __next__(self) -> tuple[torch.Tensor, ...]:
        self.usable = False  # until the end: after any error, such as a full GPU, the same batch is gathered anew
        indices = next(self._batches)
        batch = tuple([tensor.index_select(0, indices) for tensor in self._tensors])
        self.usable = True
        return batch

    def close(self) -> None:
        self._batches = iter(())


def _of_batches(name: str) -> Setting:
    return Setting(
        lambda self: getattr(self._source, name),
        lambda self, value: setattr(self._source, name, value),
        getattr(BatchSampler, name).__doc__,
    )


class TensorLoader(SharesState):
    """Yields a tuple with the same rows of each tensor. Indices are made and rows gathered on the tensors' device.

    It shards itself, shuffled or not, and resumes exactly.

    Args:
        tensors: One or more, on one device, with as many rows each.
        batch_size: The rows in each of this rank's batches.
        sampler: A gpusample sampler.
        shuffle: Shuffle anew each epoch. It cannot go with a sampler.
        drop_last: Leave out a short last batch.
        seed: Seeds the shuffle. On several ranks it is needed.

    Example:
        >>> loader = gpusample.TensorLoader(torch.ones(5, 3), torch.arange(5), batch_size=4)
        >>> [(tuple(x.shape), y.tolist()) for x, y in loader]
        [((4, 3), [0, 1, 2, 3]), ((1, 3), [4])]
    """

    sampler, batch_size, drop_last = _of_batches("sampler"), _of_batches("batch_size"), _of_batches("drop_last")
    shuffle = Fixed("Make a new one with shuffle=")

    def __init__(
        self,
        *tensors: torch.Tensor,
        batch_size: int,
        sampler: Sampler | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        self.tensors, self._check_size = _checked(tensors), SizeCheck()
        self._source = BatchSampler(choose_sampler(len(tensors[0]), sampler, shuffle, seed), batch_size, drop_last)
        self._reader()

    def _reader(self) -> Reader:
        reader, first = Reader(self._source, self), _checked(self.tensors)[0]
        if (bound := reader.schedule.order.bound) > len(first):
            raise ValueError(f"sampler draws from {bound} items, but the tensors have {len(first)} rows")
        self._check_size(reader, first)
        return reader

    def __len__(self) -> int:
        return len(self._source)

    def _supply(self, reader: Reader) -> _Gather:
        tensors = tuple(self.tensors)
        return _Gather(tensors, reader.items(tensors[0].device, tensors))

    def __iter__(self) -> Iterator[tuple[torch.Tensor, ...]]:
        return Delivery(self._reader(), self._supply, self)
