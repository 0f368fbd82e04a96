"""What an error says about a GPU: that it is busy for now, that it cannot do this work, or that it is lost."""

import re

import torch

# After any of these, every CUDA call in the process fails.
_FATAL = re.compile(
    "illegal (memory access|instruction|address)|device-side assert|misaligned address|launch (failure|timed out)"
    "|uncorrectable|hardware stack error|invalid program counter"
)
_PASSING = re.compile("(is|during|for|stream|graph) captur|synchronizing CUDA operation")


class Unusable(RuntimeError):
    """The GPU cannot do this work, and the CPU can. The message is the cause."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocator has a class for it. The driver, pinned memory and Triton only say so."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def is_passing(error: BaseException) -> bool:
    """Whether the same work may succeed later."""
    return isinstance(error, MemoryError) or is_out_of_memory(error) or bool(_PASSING.search(str(error)))


def raise_if_poisoned(error: BaseException, device: torch.device) -> None:
    """Going on with the CPU would only hide, until the model's next step, that the process has lost CUDA."""
    if not _FATAL.search(str(error)):
        try:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            return
        except RuntimeError as second:
            error = second
    raise RuntimeError(
        f"CUDA is unusable in this process after an error on {device}, which gpusample or earlier work caused: "
        f"{error}\nRestart it. `gpusample doctor` tests the kernels alone, and GPUSAMPLE_BACKEND=cpu avoids them"
    ) from error
