"""The memory that kernels get: new tensors, and the check of a user's."""

import ctypes
import functools
import math
import mmap
import sys
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
import torch

from . import tracers

_PAGE = 4096
HUGE_FROM = 2**22  # elements
_HUGE_PAGES, _LOAD_TO_READ, _LOAD_TO_WRITE = 14, 22, 23  # Linux's MADV_HUGEPAGE and MADV_POPULATE_READ and _WRITE


@functools.cache
def _madvise() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))


def _advise(address: int, size: int, advice: int) -> bool:
    """Whether this is Linux, and it took the advice for the pages of those bytes."""
    before = address % mmap.PAGESIZE
    return sys.platform == "linux" and _madvise()(address - before, before + size, advice) == 0


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None) -> torch.Tensor:
    """A new result. A large one asks Linux for huge pages: faulting in small ones takes longer than computing it."""
    out = torch.empty(shape, dtype=dtype, device=device)
    if math.prod(shape) >= HUGE_FROM and out.is_cpu:
        _advise(out.data_ptr(), out.nbytes, _HUGE_PAGES)  # a refusal costs only time
    return out


def _reachable(address: int, write: bool) -> bool:
    """Linux reports a bad address, from 5.14 on, where touching it would end us. Other systems cannot be asked."""
    advice = _LOAD_TO_WRITE if write else _LOAD_TO_READ
    return _advise(address, 1, advice) or not _advise(0, 0, advice)


def require(name: str, tensor: torch.Tensor, write: bool = False) -> None:
    """Raise unless every element of a dense tensor is in memory that can be read, or written."""
    if tensor.layout is not torch.strided or tensor.is_nested or (write and tensor.is_neg()):
        raise TypeError(f"{name} must be a plain dense tensor, and is sparse, nested, opaque or negated")
    if not (tensor.is_cpu or tensor.is_cuda) or not (count := tensor.numel()):  # torch alone touches any other
        return
    try:
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
    except RuntimeError:
        address = 0
    reach = count - 1
    if not tensor.is_contiguous():
        reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    size = tensor.element_size()
    if not address or not storage.data_ptr() or (tensor.storage_offset() + reach + 1) * size > storage.nbytes():
        raise ValueError(
            f"{name} has no memory behind it: it is fake, a wrapper such as a DTensor, or its storage was freed. "
            "Pass an ordinary tensor"
        )
    borrowed = tensor.is_cpu and not storage.resizable()  # perhaps a file's mapping
    if borrowed and (write or reach * size >= _PAGE) and not _reachable(address + (reach + 1) * size - 1, write):
        raise ValueError(f"{name} is in memory that is {'read-only, or ' * write}mapped from a file that was cut short")


def require_array(name: str, array: np.ndarray) -> None:
    if isinstance(array.base, np.memmap) and array.size:
        reach = sum((size - 1) * max(stride, 0) for size, stride in zip(array.shape, array.strides, strict=True))
        if not _reachable(array.ctypes.data + reach + array.itemsize - 1, False):
            raise ValueError(f"{name} is mapped from a file that was cut short")


def to_be_read(array: np.ndarray) -> torch.Tensor:
    """A tensor on the same memory. torch has no read-only tensors, and would warn of a read-only array."""
    if not array.flags.writeable:
        interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
        array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
    return torch.from_numpy(array)


def readable(name: str, tensor: torch.Tensor, by_host: bool = True) -> torch.Tensor:
    """The same values, dense, and on CUDA or else the CPU. It is the same memory where it can be.

    Without `by_host`, the caller will not wait for the values, and so may be captured in a CUDA graph.
    """
    if tensor.is_cuda and (by_host or tensor.layout is not torch.strided):
        tracers.refuse_capture(f"the host must read {name}")
    if tensor.is_meta:
        raise ValueError(f"{name} is on the meta device, and so has no values")
    if tensor.layout is not torch.strided:
        tensor = tensor.detach().to_dense()
    elif tensor.requires_grad or type(tensor) is not torch.Tensor:
        tensor = tensor.detach()
    require(name, tensor)
    tensor = tensor if tensor.is_cpu or tensor.is_cuda else tensor.cpu()
    return tensor.dequantize() if tensor.is_quantized else tensor.resolve_neg() if tensor.is_neg() else tensor
