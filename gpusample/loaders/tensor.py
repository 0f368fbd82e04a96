"""Batches of tensors that are already on their device."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from ..basics import memory
from ..devices.choice import CPU
from ..diagnostics import trainers
from ..diagnostics.loops import watch_of
from ..reading.reader import Reader
from ..samplers.attributes import Fixed, Ignored, Setting
from ..samplers.base import SharesState
from ..samplers.batch import BatchSampler
from .arguments import SamplerArguments, SizeCheck, choose_sampler
from .delivery import Delivery

Tensors = tuple[torch.Tensor, ...] | dict[Any, torch.Tensor]

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}  # torch gathers only these


class _OddArray:
    """An array that no tensor can view, for its byte order or its strides. A copy would miss later changes to it."""

    device = CPU

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.dtype, self.shape = array, array.dtype.newbyteorder("="), array.shape

    def __len__(self) -> int:
        return len(self._array)

    def index_select(self, dim: int, indices: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._array[indices.numpy()].astype(self.dtype, "C"))


def _as_tensor(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "biufc":
        odd = not value.dtype.isnative or any(stride < 0 or stride % value.itemsize for stride in value.strides)
        value = _OddArray(value) if odd and value.ndim else memory.to_be_read(value)
    if isinstance(value, _OddArray):
        return value
    if isinstance(value, Subset):
        raise TypeError(f"{name} is a Subset: pass its dataset, and sampler=SubsetRandomSampler(subset.indices)")
    if not isinstance(value, torch.Tensor) or value.ndim == 0:
        raise TypeError(f"{name} must be a tensor or an array of numbers, with rows, got {value!r:.60}")
    if value.layout is torch.strided and not value.is_nested and type(value) in (torch.Tensor, torch.nn.Parameter):
        memory.require(name, value)
    return value


def _unpacked(arguments: tuple[Any, ...]) -> Any:
    only = arguments[0] if len(arguments) == 1 else None
    if not isinstance(only, TensorDataset):
        return only if isinstance(only, Mapping) else arguments
    if type(only).__getitem__ is not TensorDataset.__getitem__:
        raise TypeError(f"{type(only).__name__} overrides __getitem__, which would be bypassed: use a DataLoader")
    return only.tensors


def _checked(given: Any) -> Tensors:
    """Arrays become tensors on the same memory."""
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
    tensors = {key: _as_tensor(f"tensors[{key!r}]", value) for key, value in pairs}
    if not tensors:
        raise ValueError("tensors is empty: give at least one")
    name, first = next(iter(tensors.items()))
    for key, tensor in tensors.items():
        if len(tensor) != len(first):
            raise ValueError(f"tensors[{key!r}] has {len(tensor)} rows, but tensors[{name!r}] has {len(first)}")
        if tensor.device != first.device:
            raise ValueError(f"tensors[{key!r}] is on {tensor.device}, but tensors[{name!r}] is on {first.device}")
    return tensors if isinstance(given, Mapping) else tuple(tensors.values())


def _values(tensors: Tensors) -> tuple[torch.Tensor, ...]:
    return tuple(tensors.values()) if isinstance(tensors, dict) else tensors


def _rows(tensor: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    if signed := _SIGNED.get(tensor.dtype):
        return tensor.view(signed).index_select(0, indices).view(tensor.dtype)
    return tensor.index_select(0, indices)


class _Gather:
    """A `Supply`."""

    usable, skipped = True, False

    def __init__(self, tensors: Tensors, reader: Reader) -> None:
        self._tensors, self._keys = _values(tensors), tuple(tensors) if isinstance(tensors, dict) else None
        self._batches = reader.items(self._tensors[0].device, self._tensors)

    def __next__(self) -> Tensors:
        self.usable = False  # until the end: after any error, such as a full GPU, the same batch is gathered anew
        indices = next(self._batches)
        rows = [_rows(tensor, indices) for tensor in self._tensors]
        self.usable = True
        return tuple(rows) if self._keys is None else dict(zip(self._keys, rows, strict=True))

    def close(self) -> None:
        self._batches = iter(())


def _of_batches(name: str) -> Setting:
    return Setting(
        lambda self: getattr(self._source, name),
        lambda self, value: setattr(self._source, name, value),
        getattr(BatchSampler, name).__doc__,
    )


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

    sampler, batch_size, drop_last = _of_batches("sampler"), _of_batches("batch_size"), _of_batches("drop_last")
    shuffle = Fixed("Make a new one with shuffle=")
    epoch, seed, rank, num_replicas, pad = (Ignored("That is set in its sampler") for _ in range(5))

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
        self.tensors, self._check_size = _checked(_unpacked(tensors)), SizeCheck()
        arguments = SamplerArguments(shuffle, None, seed, rank, num_replicas, group, pad)
        sampler = choose_sampler(len(_values(self.tensors)[0]), sampler, arguments)
        self._source = BatchSampler(sampler, batch_size, drop_last)
        self._check()

    def _check(self) -> None:
        order, first = self._schedule.order, _values(_checked(self.tensors))[0]
        order.confine(len(first))
        if order.bound > len(first):
            raise ValueError(f"sampler draws from {order.bound} items, but the tensors have {len(first)} rows")
        self._check_size(self._source, first)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `isinstance` asks for this, and that is all that `accelerator.prepare` does with an unknown loader.
        if message := trainers.passed_over():
            watch_of(self._source).warn(message)
        return type(self)

    def __len__(self) -> int:
        return len(self._source)

    def _supply(self, reader: Reader) -> _Gather:
        return _Gather(_checked(self.tensors), reader)

    def __iter__(self) -> Iterator[Any]:
        self._check()
        return Delivery(self._source, self._supply, self)
