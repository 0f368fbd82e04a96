"""Batches of tensors that are already on their device."""

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import TensorDataset

from ..basics import tracers
from ..diagnostics import trainers
from ..diagnostics.loops import watch_of
from ..reading import steps
from ..reading.cursor import Batching
from ..reading.reader import Reader
from ..samplers.attributes import argument, forwarded
from ..samplers.base import SharesState
from ..samplers.batch import BatchSampler
from .arguments import SamplerArguments, check_size, choose_sampler
from .delivery import Delivery, Supply
from .rows import Rows


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    only = arguments[0] if len(arguments) == 1 else None
    if not isinstance(only, TensorDataset):
        return only if isinstance(only, Mapping) else arguments
    if type(only).__getitem__ is not TensorDataset.__getitem__:
        raise TypeError(f"{type(only).__name__} overrides __getitem__, which would be bypassed: use a DataLoader")
    return only.tensors


class _Gathered(itertools.starmap, Supply):
    """The batches of `Rows.gather`."""


class TensorLoader(SharesState):
    """Yields the same rows of each tensor. Indices are made and rows gathered on the tensors' device.

    It shards itself, shuffled or not, and resumes exactly.

    Args:
        tensors: Tensors or NumPy arrays, on one device, with as many rows each; or one dict or `TensorDataset` of
            them. A batch is a tuple of tensors, or for a dict a dict.
        batch_size: The rows in each of this rank's batches.
        sampler: A gpusample sampler, or one of torch's five, which is replaced by the matching one here.
        shuffle: Shuffle anew each epoch. It cannot go with a sampler.
        drop_last: Leave out a short last batch.
        seed: Seeds the shuffle. On several ranks it is needed.
        rank: This process's rank. By default, its rank in `group`.
        num_replicas: The number of ranks that share an epoch. By default, the size of `group`; 1 reads everything.
        group: The process group, or `DeviceMesh` of one dimension, that shares an epoch. By default the whole world.
        pad: If the ranks do not divide an epoch, repeat its start, so that all get as many samples. Like the four
            above, it is for a sampler that the loader makes: a gpusample sampler takes its own.

    Example:
        >>> loader = gpusample.TensorLoader(torch.ones(5, 3), torch.arange(5), batch_size=4)
        >>> [(tuple(x.shape), y.tolist()) for x, y in loader]
        [((4, 3), [0, 1, 2, 3]), ((1, 3), [4])]
    """

    sampler = forwarded("_source", "sampler", "Assigning another takes effect at the next loop.")
    batch_size = forwarded("_source", "batch_size", "The rows in a batch. Assigning it takes effect at the next batch.")
    drop_last = forwarded("_source", "drop_last", "Whether to leave out a short last batch. It too may be assigned.")
    shuffle = argument("shuffle")

    def __init__(
        self,
        *tensors: Any,
        batch_size: int,
        sampler: Any = None,
        shuffle: bool = False,
        drop_last: bool = False,
        seed: int | None = None,
        rank: int | None = None,
        num_replicas: int | None = None,
        group: Any = None,
        pad: bool = True,
    ) -> None:
        self._rows = Rows(_unpacked(tensors))
        self.tensors: Any = self._rows.as_given()
        arguments = SamplerArguments(shuffle, None, seed, rank, num_replicas, group, pad)
        sampler = choose_sampler(self._rows.checked_length(), sampler, arguments)
        self._source = BatchSampler(sampler, batch_size, drop_last)
        self._check()

    def _check(self) -> None:
        """`tensors` may have been assigned or edited."""
        given, rows, named = self.tensors, self._rows, isinstance(self.tensors, Mapping)
        same = len(given) == len(rows.tensors) and (tuple(given) if named else None) == rows.keys
        if not (same and all(map(operator.is_, given.values() if named else given, rows.tensors))):
            self._rows = rows = Rows(given)
        order, rows.bound = self._source.sampler._schedule.order, 0
        if order.bound > (length := rows.checked_length()):
            order.confine(length)  # whose error is clearer, if a user gave the indices
            raise ValueError(f"sampler draws from {order.bound} items, but the tensors have {length} rows")
        rows.bound = order.bound
        check_size(self._source, rows.tensors[0])

    @tracers.uncompiled
    def batch(self, step: int | torch.Tensor) -> Any:
        """The batch that this rank's loops would get at a step of the run. It does not move the state.

        Steps assume whole epochs from epoch 0 on, and the same ranks and batch size throughout.

        Args:
            step: Counts from 0, through all epochs. It is an int, or an int64 tensor with no dimensions on the
                tensors' device, which a CUDA graph reads anew at each replay. With a tensor the call never waits,
                and all batches must have one size: pass `drop_last=True`, or an endless sampler.

        Returns:
            A tuple of tensors, or for a dict a dict.

        Example:
            >>> gpusample.TensorLoader(torch.arange(5), batch_size=2).batch(4)
            (tensor([2, 3]),)
        """
        self._check()
        batching = Batching(self._source.batch_size, self._source.drop_last)
        indices = steps.indices_at(self._source.sampler._schedule, batching, step, self._rows.device)
        return self._rows.gather(indices, 0, indices.shape[0])

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` asks for this, and that is all that `accelerator.prepare` does with an unknown loader.
        if message := trainers.passed_over():
            watch_of(self._source).warn(message)
        return type(self)

    def __len__(self) -> int:
        return len(self._source)

    def _supply(self, reader: Reader) -> _Gathered:
        return _Gathered(self._rows.gather, reader.parts(self._rows.device))

    def __iter__(self) -> Iterator[Any]:
        self._check()
        return Delivery(self._source, self._supply, self)
