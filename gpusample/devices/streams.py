"""Every CUDA stream, event and pinned buffer that gpusample uses."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .choice import CPU

Wait = Callable[[], object]


class Link:
    """Computes blocks and brings them to the host. This one is for Triton on CPU tensors, where nothing is deferred."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(count, dtype=dtype, device=CPU)

    def reaches(self, host: torch.Tensor) -> bool:
        """Whether `send` can write to this tensor with no buffer in between."""
        return False

    def send(self, compute: Callable[[torch.Tensor], None], host: torch.Tensor) -> Wait:
        """Start to fill `host`. It may be read once the returned function has been called."""
        compute(host)
        return lambda: None


class CudaLink(Link):
    """Works on a side stream, so that it neither waits for the training stream nor holds it up."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.stream = torch.cuda.Stream(device, priority=-1)

    def buffer(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        with torch.cuda.device(self.device):  # pinning makes a context on the current device
            return torch.empty(count, dtype=dtype, device=CPU, pin_memory=True)

    def reaches(self, host: torch.Tensor) -> bool:
        return host.is_contiguous() and host.is_pinned()

    def send(self, compute: Callable[[torch.Tensor], None], host: torch.Tensor) -> Wait:
        # The block is made, used and freed on one stream, and torch keeps a pinned buffer until its copies end.
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            block = torch.empty(len(host), dtype=host.dtype, device=self.device)
            compute(block)
            host.copy_(block, non_blocking=True)
            return self.stream.record_event().synchronize


@functools.cache
def link(device: torch.device) -> Link:
    """One for each device: torch keeps a pool of memory for every stream."""
    return CudaLink(device) if device.type == "cuda" else Link(device)


def _finished(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
    return tensor


class Resident:
    """A table that never changes, and may be read on any device and stream. It is copied once to each device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.home = tensor.device
        self._copies = {self.home: _finished(tensor)}

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._copies:
            if self.home.type == "cuda" and not torch.cuda.is_initialized():
                raise RuntimeError("a forked process cannot read weights that are on a GPU: use spawn, or CPU weights")
            self._copies[device] = _finished(self._copies[self.home].to(device))
        tensor = self._copies[device]
        if tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(device))
        return tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, (self._copies[self.home].cpu(),)
