"""The tensors of a `TensorLoader`, and the gathering of their rows."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from ..basics import memory, tracers
from ..compute import dispatch
from ..compute.engines import Engine
from ..devices import choice, forks
from ..devices.choice import CPU, Target

Tensors = tuple[torch.Tensor, ...] | dict[Any, torch.Tensor]

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}  # torch gathers only these
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64
_KERNELS_DTYPES = {torch.bool, torch.uint8, torch.int8, *_SIGNED, *_SIGNED.values(), *_FLOATS}


class _OddArray:
    """An array that no tensor can view, for its byte order or its strides. A copy would miss later changes to it."""

    device = CPU

    def __init__(self, array: np.ndarray) -> None:
        self._array, self.dtype, self.shape = array, array.dtype.newbyteorder("="), array.shape

    def __len__(self) -> int:
        return len(self._array)

    def index_select(self, dim: int, indices: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._array[indices.numpy()].astype(self.dtype, "C"))


def _is_plain(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout is torch.strided and not value.is_nested


def _as_tensor(key: Any, value: Any) -> Any:
    if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray) and value.dtype.kind in "biufc":
        odd = not value.dtype.isnative or any(stride < 0 or stride % value.itemsize for stride in value.strides)
        value = _OddArray(value) if odd and value.ndim else memory.to_be_read(value)
    if isinstance(value, Subset):
        way = "pass its dataset, and sampler=SubsetRandomSampler(subset.indices)"
        raise TypeError(f"tensors[{key!r}] is a Subset: {way}")
    if not isinstance(value, torch.Tensor | _OddArray) or not value.shape:
        raise TypeError(f"tensors[{key!r}] must be a tensor or an array of numbers, with rows, got {value!r:.60}")
    return value


def _suits_kernel(tensor: torch.Tensor) -> bool:
    """torch gathers the others, such as those that need a gradient, or whose rows have no single stride."""
    if tensor.dtype in _KERNELS_DTYPES and tensor.numel() and not (tensor.requires_grad or tensor.is_neg()):
        with contextlib.suppress(RuntimeError):
            return tensor.view(tensor.shape[0], -1) is not None
    return False


def _selector(tensor: torch.Tensor) -> Callable[[int, torch.Tensor], torch.Tensor]:
    """Its `index_select`."""
    if signed := _SIGNED.get(tensor.dtype):
        return lambda *arguments: tensor.view(signed).index_select(*arguments).view(tensor.dtype)
    return tensor.index_select


class Rows:
    """Gathers a batch from the tensors as they are at that time. Arrays become tensors on the same memory."""

    def __init__(self, given: Any) -> None:
        pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
        self._named = {key: _as_tensor(key, value) for key, value in pairs}
        if not self._named:
            raise ValueError("tensors is empty: give at least one")
        self.keys = tuple(given) if isinstance(given, Mapping) else None
        self.tensors, self.device = tuple(self._named.values()), next(iter(self._named.values())).device
        self._plain = {f"tensors[{key!r}]": tensor for key, tensor in self._named.items() if _is_plain(tensor)}
        self.bound = 0  # every index will be below this
        self._gpu = self.device.index if self.device.type == "cuda" else None
        self._streams: set[int] = set()  # those that the allocator knows to be reading the tensors
        self._planned_for: list[Any] | None = None
        self._by_kernel: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self.as_given(),)

    def as_given(self) -> Tensors:
        return self.tensors if self.keys is None else dict(self._named)

    def checked_length(self) -> int:
        """Call before each loop. On a GPU, the memory is checked again at any batch by which it has changed."""
        name, length = next(iter(self._named)), self.tensors[0].shape[0]
        for key, tensor in self._named.items():
            if tensor.shape[0] != length:
                raise ValueError(f"tensors[{key!r}] has {len(tensor)} rows, but tensors[{name!r}] has {length}")
            if tensor.device != self.device:
                raise ValueError(f"tensors[{key!r}] is on {tensor.device}, but tensors[{name!r}] is on {self.device}")
        if self._gpu is None or self._planned_for is None:
            self._check_memory()
        return length

    def _check_memory(self) -> None:
        for name, tensor in self._plain.items():
            memory.require(name, tensor)
            if tensor.shape[0] < self.bound:
                raise ValueError(f"{name} now has {len(tensor)} rows, and the sampler draws from {self.bound}")

    def _plan(self, engine: Engine) -> None:
        """Choose the tensors that one launch gathers."""
        self._check_memory()
        usable = engine.triton and choice.mode() != "cpu"
        fits = [usable and _is_plain(x) and x.device == engine.device and _suits_kernel(x) for x in self.tensors]
        self._by_kernel = any(fits) and engine.kernels.gatherer([*itertools.compress(self.tensors, fits)])
        self._by_torch = [(place, _selector(tensor)) for place, tensor in enumerate(self.tensors) if not fits[place]]
        self._streams = set()

    def _lend(self, stream: torch.cuda.Stream) -> None:
        """The tensors may be freed before that stream has read them. A graph's inputs are its owner's to keep."""
        if not tracers.capturing():
            self._streams.add(stream.cuda_stream)
            for tensor in self._plain.values():  # through its storage, since a negated view cannot be recorded
                forks.protect(tensor.new_empty(0).set_(tensor.untyped_storage())).record_stream(stream)

    def gather(self, indices: torch.Tensor, first: int, count: int) -> Tensors:
        """The batch at indices[first : first + count], on the current stream."""
        layouts = []
        for tensor in self._plain.values() if self._by_kernel or self._gpu is not None else ():
            layouts.append((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad))
        if layouts != self._planned_for:
            dispatch.run(Target(self.device), self._plan)
            self._planned_for = layouts
        if self._gpu is not None and torch._C._cuda_getCurrentRawStream(self._gpu) not in self._streams:
            self._lend(torch.cuda.current_stream(self._gpu))
        batch = self._by_kernel(indices, first, count) if self._by_kernel else []
        if self._by_torch and count != indices.shape[0]:
            indices = indices[first : first + count]
        for place, select in self._by_torch:
            batch.insert(place, select(0, indices))
        return tuple(batch) if self.keys is None else dict(zip(self.keys, batch, strict=True))
