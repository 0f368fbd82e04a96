"""The CUDA streams, events and pinned buffers that carry tensors between streams, and to and from the host."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from ..basics.tracers import refuse_capture
from . import forks
from .choice import CPU, has_context

Wait = Callable[[], object]

_captured: dict[int, torch.Tensor] = {}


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
            return forks.protect(torch.empty(count, dtype=dtype, device=CPU, pin_memory=True))

    def reaches(self, host: torch.Tensor) -> bool:
        return host.is_contiguous() and host.is_pinned()

    def send(self, compute: Callable[[torch.Tensor], None], host: torch.Tensor) -> Wait:
        # The block is made, used and freed on one stream, and torch keeps a pinned buffer until its copies end.
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            block = torch.empty(len(host), dtype=host.dtype, device=self.device)
            compute(block)
            host.copy_(block, non_blocking=True)
            return forks.Mark(self.stream).wait


@functools.cache
def link(device: torch.device) -> Link:
    """One for each device: torch keeps a pool of memory for every stream."""
    return CudaLink(device) if device.type == "cuda" else Link(device)


@contextlib.contextmanager
def syncs_allowed(device: torch.device) -> Iterator[None]:
    """Suspend torch's sync-debug mode, which is there to find the waits of each step, for a wait that comes once."""
    before = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if before:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if before:
            torch.cuda.set_sync_debug_mode(before)


def moved(tensor: torch.Tensor, device: torch.device, staged: bool = False) -> torch.Tensor:
    """`tensor.to(device)`, which waits only on the way to the host.

    CUDA may still stall on pageable memory, and reads pinned memory later. A copy that is `staged` avoids both.
    """
    if tensor.is_cuda == (device.type == "cuda"):
        return tensor.to(device)
    refuse_crossing()
    if staged and tensor.is_cpu:
        with torch.cuda.device(device):
            pinned = forks.protect(torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU, pin_memory=True))
            return pinned.copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device, non_blocking=tensor.is_cpu)


def refuse_crossing() -> None:
    refuse_capture("data must pass between the host and the GPU", "Keep its inputs and its result on the GPU")


def lend(table: torch.Tensor) -> None:
    """The current stream is about to read a table on a GPU, whose memory must not be reused before that.

    A graph may be replayed at any time, and does not say when it is dropped, so what it reads is never freed.
    """
    if torch.cuda.is_current_stream_capturing():
        _captured[id(table)] = table
    else:
        table.record_stream(torch.cuda.current_stream(table.device))


def wait_until_writable(host: torch.Tensor, device: torch.device) -> None:
    """A pinned tensor may still be the source or target of a copy on the caller's stream."""
    refuse_crossing()
    if torch.cuda.is_initialized() and host.is_pinned():
        for index in {device.index, torch.cuda.current_device()}:
            if has_context(index):
                forks.Mark(torch.cuda.current_stream(index)).wait()


def cut_for_any_stream(block: torch.Tensor, size: int) -> Iterator[tuple[torch.Tensor, int, int]]:
    """Cut a block that the current stream has just computed into parts: each is the block, a start and a length.

    A part is safe on the stream that is current when it is taken. The host never waits.
    """
    gpu, length, made_on = block.get_device(), block.shape[0], torch.cuda.current_stream(block.device)
    informed = {made_on.cuda_stream}
    for first in range(0, length, size):
        if torch.cuda.is_current_stream_capturing():
            remedy = "In the graph, call a TensorLoader's batch(step). Or take the batch outside, and copy it in"
            refuse_capture("every replay would get the same batch", remedy)
        if torch._C._cuda_getCurrentRawStream(gpu) not in informed:
            informed.add((stream := torch.cuda.current_stream(gpu)).cuda_stream)
            stream.wait_event(forks.Mark(made_on).event)
            forks.protect(block).record_stream(stream)
        yield block, first, min(size, length - first)
