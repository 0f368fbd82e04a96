"""One table of a device's Triton kernels. Each must give its known answers just before its first use there."""

import importlib
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from ..basics import tracers
from ..devices import errors, streams
from ..devices.choice import CPU
from ..devices.errors import Unusable
from ..devices.feed import feed
from ..orders.base import Kernels
from . import trials

OLDEST_TRITON = (3, 4)


def triton_kernels(device: torch.device) -> Kernels:
    """Unchecked."""
    if device.type == "cpu":  # only under GPUSAMPLE_BACKEND=triton
        os.environ.setdefault("TRITON_INTERPRET", "1")
    version = importlib.import_module("triton").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TRITON:
        raise ImportError(f"it is {version}, and the kernels need 3.4 or later, which comes with torch 2.8")
    return importlib.import_module("gpusample_kernels.gpu")


def verify_feed(device: torch.device) -> None:
    def count_up(out: torch.Tensor, first: int) -> None:
        torch.arange(first, first + len(out), out=out, device=out.device)

    size, turns = 2**14, 5
    blocks = feed(streams.link(device), count_up, ((i * size, size) for i in range(turns)))
    if not torch.cat([block.clone() for block in blocks]).equal(torch.arange(size * turns, device=CPU)):
        raise trials.WrongAnswer("blocks reached the host damaged")


class CheckedKernels:
    """Has the functions of `gpusample_kernels.gpu`. Asking for one that cannot be trusted raises `Unusable`.

    One that has passed its check becomes a plain attribute, so that nothing stands between a caller and its launch.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._feed_passed = device, False
        self._faults: dict[str, str] = {}  # each kernel's lasting fault; one that may pass is not kept
        try:
            self._kernels = triton_kernels(device)
        except Exception as error:
            self._faults = dict.fromkeys([*trials.TRIALS, "feed"], f"Triton cannot be loaded: {error}")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in trials.TRIALS:
            raise AttributeError(name)
        self._check(name, lambda: trials.verify(self._kernels, self._device, name))
        setattr(self, name, function := getattr(self._kernels, name))
        return function

    def _check(self, name: str, verify: Callable[[], None]) -> None:
        if name in self._faults:
            raise Unusable(self._faults[name])
        if tracers.capturing():
            raise Unusable(f"the self-check of {name!r} cannot run while a CUDA graph is being captured")
        try:
            with streams.syncs_allowed(self._device):
                verify()
        except Exception as error:
            if errors.is_passing(error):
                cause = "it is out of memory" if errors.is_out_of_memory(error) else str(error) or repr(error)
                raise Unusable(f"the self-check must wait for the next call on {self._device}: {cause}") from None
            errors.raise_if_poisoned(error, self._device)
            self._faults[name] = f"the self-check of {name!r} failed on {self._device}: {type(error).__name__}: {error}"
            raise Unusable(self._faults[name]) from None

    def link(self) -> streams.Link:
        """The way to the host."""
        if tracers.capturing():
            raise Unusable("the host cannot wait for indices while a CUDA graph is being captured")
        if not self._feed_passed:
            self._check("feed", lambda: verify_feed(self._device))
            self._feed_passed = True
        return streams.link(self._device)
