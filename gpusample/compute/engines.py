"""Which kernels run a job on a device, and when the CPU takes over from a GPU."""

import functools
import importlib
import os
import re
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
OLDEST_TRITON = (3, 4)

_warned: set[str] = set()


class Engine(NamedTuple):
    kernels: Kernels
    device: torch.device
    triton: bool


_PLAIN = Engine(plain, CPU, False)
_compiled = functools.cache(lambda: Engine(plain.compiled(), CPU, False))


def cpu_engine() -> Engine:
    return _compiled() if "gpusample_kernels.cpu" in sys.modules else _PLAIN


def triton_kernels(device: torch.device) -> Kernels:
    """Unchecked."""
    if device.type == "cpu":  # only under GPUSAMPLE_BACKEND=triton
        os.environ.setdefault("TRITON_INTERPRET", "1")
    version = importlib.import_module("triton").__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TRITON:
        raise ImportError(f"it is {version}, and the kernels need 3.4 or later, which comes with torch 2.8")
    return importlib.import_module("gpusample_kernels.gpu")


@functools.cache
def _checked_kernels(device: torch.device) -> CheckedKernels | str:
    try:
        return CheckedKernels(triton_kernels(device), device)
    except Exception as error:
        return f"Triton cannot be loaded: {error}"


def engine_for(device: torch.device, families: tuple[str, ...]) -> Engine:
    """Raises `Unusable` if the device is already known to fail one of the families."""
    if not families:
        return Engine(None, CPU, False)  # loading a compiler for no kernel would take most of a second
    if device is CPU or device.type != "cuda":  # asking for the type is slow
        if choice.mode() != "triton":
            return cpu_engine()
        device = choice.best_device()
    kernels = _checked_kernels(device)
    if isinstance(kernels, str):
        raise Unusable(kernels)
    if kernels.faults:
        kernels.refuse_known_faults(families)
    return Engine(kernels, device, True)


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
