"""Where a sampler computes, and where its tensors land."""

from typing import Any

import torch

from ..devices import choice
from ..devices.choice import CPU, ON_CPU, Device, Target
from ..orders.base import Order

# "auto" leaves a shorter epoch on the CPU. Beside an H100, a loop over a shuffle was slower with the GPU at every size
# that was timed, up to 10^7, and 10^8 indices reached the host as a tensor 1.6 times as fast.
GPU_WORTH = 2**24


class Placement:
    """A sampler's `device` argument. Once it has found its GPU, it stays there."""

    def __init__(self, device: Device | None) -> None:
        self._named = None if device is None or device == "auto" else choice.named(device)
        self._found: torch.device | None = None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_found": None}  # another process has another GPU

    def landing(self) -> torch.device:
        if self._named is None:
            return CPU
        self._found = self._found or choice.target_for(self._named).device
        return self._found

    def target(self, order: Order, landing: torch.device = CPU) -> Target:
        """Where to compute an order's samples, which are wanted on `landing`. "auto" never starts CUDA."""
        if order.numbered and not order.has_kernels:  # its items are on the host
            return ON_CPU
        if self._named is not None:
            return ON_CPU if self._named.type == "cuda" and choice.cuda_obstacle() else Target(self.landing())
        if not torch.cuda.is_initialized():
            return ON_CPU
        if target := choice.beside(landing if landing.type == "cuda" else order.home):
            return target
        if order.length < GPU_WORTH or choice.mode() == "cpu":
            return ON_CPU
        self._found = self._found or choice.gpu_in_use()
        return Target(self._found, automatic=True) if self._found else ON_CPU
