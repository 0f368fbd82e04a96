"""Which kernels run a job on a device, and when the CPU takes over from a GPU."""

import functools
import sys
import warnings
from typing import NamedTuple

import torch

from gpusample_kernels import plain

from ..devices import choice, errors
from ..devices.choice import CPU, Target
from ..devices.errors import Unusable
from ..orders.base import Kernels
from .selfcheck import CheckedKernels

FALLBACK_WARNING = "gpusample computes the same indices on the CPU"

_warned: set[str] = set()


class Engine(NamedTuple):
    kernels: Kernels
    device: torch.device
    triton: bool


_PLAIN = Engine(plain, CPU, False)
_compiled = functools.cache(lambda: Engine(plain.compiled(), CPU, False))


def cpu_engine() -> Engine:
    return _compiled() if "gpusample_kernels.cpu" in sys.modules else _PLAIN


@functools.cache
def triton_engine(device: torch.device) -> Engine:
    return Engine(CheckedKernels(device), device, True)


def engine_for(device: torch.device) -> Engine:
    if device is not CPU and device.type == "cuda":  # asking for the type is slow
        return triton_engine(device)
    return triton_engine(choice.best_device()) if choice.mode() == "triton" else cpu_engine()


def allow_fallback(error: RuntimeError, target: Target) -> None:
    """Return, with one warning for each cause, if the CPU may take over after `error`. Otherwise raise."""
    if isinstance(error, Unusable):
        cause = str(error)
    elif errors.is_out_of_memory(error) and target.automatic and target.device.type == "cuda":
        cause = f"{target.device} is out of memory"
    else:
        raise error
    if choice.mode() == "triton":
        raise RuntimeError(f"GPUSAMPLE_BACKEND=triton never falls back, and {cause}") from error
    if cause not in _warned:
        warnings.warn(f"{FALLBACK_WARNING}, because {cause}", RuntimeWarning, stacklevel=2)
        _warned.add(cause)
