"""Batches of tensors that are already on their device."""

from collections.abc import Iterator

import torch

from ..devices import streams
from ..samplers.base import OnSampler, Sampler
from ..samplers.batch import BatchSampler
from .choice import choose_sampler


class TensorLoader(OnSampler):
    """Yields a tuple with the same rows of each tensor. Indices are made and rows gathered on the tensors' device.

    It shards itself, shuffled or not, and resumes exactly.
    """

    def __init__(
        self,
        *tensors: torch.Tensor,
        batch_size: int,
        sampler: Sampler | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
    ) -> None:
        if not tensors:
            raise ValueError("tensors is empty: give at least one")
        for i, tensor in enumerate(tensors):
            if not isinstance(tensor, torch.Tensor) or tensor.ndim == 0:
                raise TypeError(f"tensors[{i}] must be a tensor with at least one dimension, got {tensor!r:.60}")
            if len(tensor) != len(tensors[0]):
                raise ValueError(f"tensors[{i}] has {len(tensor)} rows, but tensors[0] has {len(tensors[0])}")
            if tensor.device != tensors[0].device:
                raise ValueError(f"tensors[{i}] is on {tensor.device}, but tensors[0] is on {tensors[0].device}")
        self.tensors, rows = tensors, len(tensors[0])
        self.sampler = self._source = choose_sampler(rows, sampler, shuffle, seed)
        if self.sampler._order.bound > rows:
            raise ValueError(f"sampler draws from {self.sampler._order.bound} items, but the tensors have {rows} rows")
        self._batches = BatchSampler(self.sampler, batch_size, drop_last)
        self.batch_size, self.drop_last = self._batches.batch_size, self._batches.drop_last

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, ...]]:
        cursor, size = self._batches._begin(), self.batch_size
        for block in self.sampler._blocks(cursor.share, self.tensors[0].device, size):
            for indices in streams.cut_for_any_stream(block, size, self.tensors):
                batch = tuple([tensor.index_select(0, indices) for tensor in self.tensors])
                cursor.handed += 1
                yield batch
