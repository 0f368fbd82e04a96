"""Which device computes, and with which set of kernels."""

import functools
import importlib
import os
from typing import Any, NamedTuple

import torch

from gpusample_kernels import collector_paused

Device = torch.device | str | int
Kernels = Any  # the module gpusample_kernels.cpu or its twin gpusample_kernels.gpu

CPU = torch.device("cpu")

_forked = False


class Place(NamedTuple):
    """Where work is to be done. If we chose the device, running out of its memory is not the caller's problem."""

    device: torch.device
    chosen: bool = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def mode() -> str:
    value = os.environ.get("GPUSAMPLE_BACKEND") or "auto"
    if value not in ("auto", "cpu", "triton"):
        raise ValueError(f"GPUSAMPLE_BACKEND must be auto, cpu or triton, got {value!r}")
    return value


def named(device: Device) -> torch.device:
    """A device that the caller named, which must exist. This does not initialise CUDA."""
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if parsed.type not in ("cpu", "cuda"):
            torch.empty(0, device=parsed)
    except TypeError:
        raise TypeError(f"device must be a torch.device, a string or 'auto', got {device!r}") from None
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"device={device!r} is not available: {str(error).splitlines()[0]}") from None
    if parsed.type == "cuda" and (parsed.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device={device!r} is absent: torch sees {count} CUDA devices. 'auto' uses one if it can")
    return CPU if parsed.type == "cpu" else parsed


def cuda_obstacle() -> str | None:
    """Why this process should not use CUDA unasked, if there is a reason."""
    if torch.cuda.is_initialized():
        return None
    if _forked or torch.utils.data.get_worker_info() is not None:
        return "this is a forked or worker process"
    return None if torch.cuda.is_available() else "torch sees no CUDA device"


def with_index(device: torch.device) -> torch.device:
    """Plain "cuda" as this process's own device. Without LOCAL_RANK, every rank would start on GPU 0."""
    if device.type != "cuda" or device.index is not None:
        return device
    local_rank = os.environ.get("LOCAL_RANK", "")
    if not torch.cuda.is_initialized() and local_rank.isdigit():
        return torch.device("cuda", int(local_rank) % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def automatic() -> torch.device:
    """What "auto" means here and now."""
    return CPU if mode() == "cpu" or cuda_obstacle() else with_index(torch.device("cuda"))


def near(*devices: torch.device) -> Place | None:
    """What "auto" means for data that is on these devices or wanted there: the first usable GPU among them."""
    gpu = next((device for device in devices if device.type == "cuda"), None)
    return None if gpu is None or mode() == "cpu" or cuda_obstacle() else Place(gpu, chosen=True)


def place(device: Device) -> Place:
    return Place(automatic(), chosen=True) if device == "auto" else Place(with_index(named(device)))


@functools.cache
@collector_paused()
def cpu_kernels() -> Kernels:
    return importlib.import_module("gpusample_kernels.cpu")


def triton_kernels(device: torch.device) -> Kernels:
    if device.type == "cpu":  # only under GPUSAMPLE_BACKEND=triton
        os.environ.setdefault("TRITON_INTERPRET", "1")
    return importlib.import_module("gpusample_kernels.gpu")
