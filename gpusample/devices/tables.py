"""Tables that orders read on any device."""

from typing import Any

import torch

from ..basics.tracers import refuse_capture
from . import forks, streams
from .choice import CPU


def _ready(tensor: torch.Tensor) -> torch.Tensor:
    """Wait once for the stream that made a tensor, so that any other may read it."""
    if tensor.is_cuda:
        refuse_capture("a sampler must first make a table", "Make the same call once before the capture")
        torch.cuda.current_stream(tensor.device).synchronize()
        forks.protect(tensor)
    return tensor


class Table:
    """A tensor that never changes, and may be read on any device and stream. It is copied once to each device."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.home, self.nbytes = tensor.device, tensor.nbytes
        self._copies = {self.home: _ready(tensor)}

    def on(self, device: torch.device) -> torch.Tensor:
        if device not in self._copies:
            if self.home.type == "cuda":
                forks.refuse_parents_weights()
            self._copies[device] = _ready(streams.moved(self._copies[self.home], device))
        tensor = self._copies[device]
        if tensor.is_cuda:
            streams.lend(tensor)
        return tensor

    def leave_gpu(self) -> None:
        """Keep one copy, on the host."""
        self._copies, self.home = {CPU: self.on(CPU)}, CPU

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (streams.moved(self._copies.get(CPU, self._copies[self.home]), CPU),)
