"""Which device computes."""

import functools
import os
from typing import NamedTuple

import torch

from . import forks

Device = torch.device | str | int

CPU = torch.device("cpu")

# "auto" moves a table to a GPU only if, with its scratch space, it takes at most this many bytes and this share of
# the free memory. Every rank would hold a copy, in memory that the model needs.
MOST_BYTES = 2**28
MOST_OF_FREE = 1 / 16


class Target(NamedTuple):
    """The device that is to compute. If the choice was ours, a full GPU is not the caller's problem."""

    device: torch.device
    automatic: bool = False


ON_CPU = Target(CPU)


def mode() -> str:
    value = os.environ.get("GPUSAMPLE_BACKEND") or "auto"
    if value not in ("auto", "cpu", "triton"):
        raise ValueError(f"GPUSAMPLE_BACKEND must be auto, cpu or triton, got {value!r}")
    return value


def named(device: Device) -> torch.device:
    """A device that the caller named, which must exist. This does not start CUDA."""
    if device in ("cpu", CPU):
        return CPU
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
    """Why this process should not start CUDA, if there is a reason. Asking makes CUDA useless to later forks."""
    if torch.cuda.is_initialized():
        return None
    if forks.depth or torch.utils.data.get_worker_info() is not None:
        return "this is a forked or worker process"
    return None if torch.cuda.is_available() else "torch sees no CUDA device"


def has_context(index: int) -> bool:
    """Whether this process has put anything on that GPU. CUDA must have started."""
    return torch._C._cuda_hasPrimaryContext(index)  # type: ignore[attr-defined]


def _local_rank_gpu() -> int | None:
    local_rank = os.environ.get("LOCAL_RANK", "")
    return int(local_rank) % torch.cuda.device_count() if local_rank.isdigit() else None


def gpu_in_use() -> torch.device | None:
    """The GPU that this process already works on, if any. This neither starts CUDA nor calls its driver first."""
    if not torch.cuda.is_initialized():
        return None
    # GPU 0 is current in every thread that has chosen none, so being current says nothing for it.
    candidates = (torch.cuda.current_device() or None, _local_rank_gpu(), *range(torch.cuda.device_count()))
    return next((torch.device("cuda", i) for i in candidates if i is not None and has_context(i)), None)


def best_device() -> torch.device:
    """What "auto" means to a function and to the command line, which may start CUDA."""
    if mode() == "cpu" or cuda_obstacle():
        return CPU
    return gpu_in_use() or target_for("cuda").device


_named_before = functools.cache(named)


def target_for(device: Device) -> Target:
    """What a function's `device` argument asks for.

    Plain "cuda" is the current device, as in torch. While that is only the default, LOCAL_RANK decides.
    """
    if device == "auto":
        return Target(best_device(), automatic=True)
    parsed = _named_before(device) if isinstance(device, (str, torch.device)) else named(device)
    if parsed is CPU:
        return ON_CPU
    if parsed.index is None and parsed.type == "cuda":
        current = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        chosen = current or (current == 0 and torch._C._cuda_hasPrimaryContext(0))
        parsed = torch.device("cuda", current if chosen else _local_rank_gpu() or 0)
    return Target(parsed)


def beside(device: torch.device) -> Target | None:
    """What "auto" means for data that is on that device, or wanted there, if it is a usable GPU."""
    return None if device.type != "cuda" or mode() == "cpu" or cuda_obstacle() else Target(device, automatic=True)


def has_room(device: torch.device, size: int) -> bool:
    """Whether "auto" may take `size` bytes of a GPU for a table."""
    return not size or (size <= MOST_BYTES and size <= MOST_OF_FREE * torch.cuda.mem_get_info(device)[0])
