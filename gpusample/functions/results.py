"""Where a function's result is computed and lands."""

import math

import torch

from ..basics import checks, memory
from ..compute import dispatch
from ..compute.dispatch import Job
from ..devices import choice, streams
from ..devices.choice import Device, Target

_WRITTEN = (torch.int64, torch.int32)  # by the kernels


def destination(
    shape: tuple[int, ...],
    bound: int,
    device: Device | None,
    dtype: torch.dtype | None,
    out: torch.Tensor | None,
    hint: torch.device | None = None,
    pinned: bool = False,
) -> tuple[torch.Tensor, Target]:
    """The tensor for indices below `bound`, and where to compute them, by torch's rules."""
    dtype = checks.index_dtype(dtype, out, bound)
    target = None if device is None else choice.target_for(device)
    if out is not None:
        memory.require("out", out, write=True)
        torch.autograd.graph.increment_version(out)  # or autograd would use the new indices as if they were the old
    if out is None and pinned:
        out = torch.empty(shape, dtype=dtype, device=choice.CPU, pin_memory=True)
    elif out is None:
        out = memory.empty(shape, dtype, target.device if target else hint)
    elif pinned and not out.is_pinned():
        raise ValueError("got pin_memory=True and an out that is not pinned: give only one")
    elif out.shape != shape:
        if shape[1:] and not out.is_contiguous():  # resizing would write between its elements
            raise ValueError(f"out is a strided view of shape {tuple(out.shape)}, and the result has shape {shape}")
        count = math.prod(shape)
        if out.untyped_storage().nbytes() < (out.storage_offset() + count) * out.itemsize:
            _require_resizable(out, count)
        out.resize_(shape)
    elif not out.is_contiguous() and any(size > 1 and not out.stride(i) for i, size in enumerate(shape)):
        raise ValueError(f"out must hold {out.numel()} separate elements, and is an expanded view of one")
    return out, target or Target(out.device)


def _require_resizable(out: torch.Tensor, count: int) -> None:
    """torch would raise only after changing the shape, and leave a tensor that reaches beyond its memory."""
    if not out.untyped_storage().resizable():
        raise ValueError(f"out must hold {count} elements, and has {out.numel()} in memory that cannot grow")


def fill(job: Job, out: torch.Tensor, target: Target) -> torch.Tensor:
    """Compute into a result of any dtype."""
    if out.ndim > 1:
        whole = out if out.is_contiguous() else torch.empty(out.shape, dtype=out.dtype, device=out.device)
        fill(job, whole.view(-1), target)
        return out if whole is out else out.copy_(whole)
    if out.dtype in _WRITTEN:
        return dispatch.fill(job, out, target)
    for first in range(0, len(out), dispatch.BULK_BLOCK):
        part = out[first : first + dispatch.BULK_BLOCK]
        part.copy_(dispatch.fill(job, torch.empty(len(part), dtype=torch.int64, device=target.device), target, first))
    return out


def refuse_unseeded_capture(result: torch.Tensor, seed: int | None) -> None:
    """A seed is an argument of the launch, and a CUDA graph freezes those."""
    if seed is None and result.is_cuda and streams.capturing():
        raise RuntimeError(
            "this gpusample call has no seed=, and is being captured in a CUDA graph that would replay one result for "
            "ever: call it outside the graph, with out= a tensor that the graph reads, or pass seed= if you mean that"
        )
