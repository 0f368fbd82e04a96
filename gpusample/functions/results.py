"""Where a function's result is computed and lands."""

import torch

from ..basics import checks
from ..compute import dispatch
from ..devices import choice, streams
from ..devices.choice import Device, Target


def destination(
    count: int,
    bound: int,
    device: Device | None,
    dtype: torch.dtype | None,
    out: torch.Tensor | None,
    hint: torch.device | None = None,
) -> tuple[torch.Tensor, Target]:
    """The tensor for `count` indices below `bound`, and where to compute them, by torch's rules."""
    dtype = checks.index_dtype(dtype, out, bound)
    target = None if device is None else choice.target_for(device)
    if out is None:
        out = dispatch.empty(count, dtype, target.device if target else hint)
    elif out.numel() == 0:
        out.resize_(count)
    elif out.shape != (count,) or (count > 1 and out.stride(0) == 0):
        raise ValueError(f"out must be empty or hold {count} separate elements in one dimension, got {out.shape}")
    return out, target or Target(out.device)


def refuse_unseeded_capture(result: torch.Tensor, seed: int | None) -> None:
    """A seed is an argument of the launch, and a CUDA graph freezes those."""
    if seed is None and result.is_cuda and streams.capturing():
        raise RuntimeError(
            "this gpusample call has no seed=, and is being captured in a CUDA graph that would replay one result for "
            "ever: call it outside the graph, with out= a tensor that the graph reads, or pass seed= if you mean that"
        )
