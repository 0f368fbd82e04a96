"""Where a function's result is computed and lands."""

import math
from typing import Any

import torch

from gpusample_kernels.spec import Counter

from ..basics import arrays, checks, memory, tracers
from ..compute import dispatch
from ..devices import choice, streams
from ..devices.choice import Device, Target

_is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]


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
    dtype = torch.int64 if dtype is None and out is None else checks.index_dtype(dtype, out, bound)
    target = None if device is None else choice.target_for(device)
    if out is not None:
        memory.require("out", out, write=True)
        torch.autograd.graph.increment_version(out)  # or autograd would use the new indices as if they were the old
    if out is None and pinned:
        streams.refuse_crossing()
        out = torch.empty(shape, dtype=dtype, device=choice.CPU, pin_memory=True)
    elif out is None and shape and math.prod(shape) < memory.HUGE_FROM:
        out = torch.empty(*shape, dtype=dtype, device=target.device if target else hint)
    elif out is None:
        out = memory.empty(shape, dtype, target.device if target else hint)
    elif pinned and not out.is_pinned():
        raise ValueError("got pin_memory=True and an out that is not pinned: give only one")
    elif out.shape != shape:
        if shape[1:] and not out.is_contiguous():  # resizing would write between its elements
            raise ValueError(f"out is a strided view of shape {tuple(out.shape)}, and the result has shape {shape}")
        count, storage = math.prod(shape), out.untyped_storage()
        if storage.nbytes() < (out.storage_offset() + count) * out.itemsize and not storage.resizable():
            raise ValueError(f"out must hold {count} elements, and has {out.numel()} in memory that cannot grow")
        out.resize_(shape)  # which would raise that only after changing the shape
    elif not out.is_contiguous() and any(size > 1 and not out.stride(i) for i, size in enumerate(shape)):
        raise ValueError(f"out must hold {out.numel()} separate elements, and is an expanded view of one")
    return out, target or (choice.ON_CPU if out.is_cpu else Target(out.device))


def apart_from(out: Any, *inputs: Any) -> list[Any]:
    """The inputs, with a copy for any tensor in the memory of `out`, which is about to be resized and written."""
    tensors = torch.Tensor if isinstance(out, torch.Tensor) else ()
    return [x.clone() if isinstance(x, tensors) and _is_alias(out, x) else x for x in inputs]


def integers_for(name: str, given: Any, ndim: int, rows: int | None) -> torch.Tensor:
    """A contiguous int64 vector or matrix, with an entry or a row for each of so many rows."""
    checks.integers(name, values := arrays.as_tensor(name, given))
    if ndim == 2 and (values.dtype is torch.uint8 or getattr(given, "layout", torch.strided) is not torch.strided):
        raise TypeError(f"{name} must list indices, and is a sparse matrix or a mask: pass (indices, starts, sizes)")
    if values.ndim != ndim or (rows is not None and values.shape[0] != rows):
        kind, part = ("vector", "a number") if ndim == 1 else ("matrix", "a row")
        each = "" if rows is None else f" with {part} for each of the {rows} rows"
        raise ValueError(f"{name} must be a {kind}{each}, got shape {tuple(values.shape)}")
    return values.long().contiguous()


def counter_for(
    counter: Any, result: torch.Tensor, target: Target, rows: int | None = None, shifted: bool = True
) -> Counter:
    """A checked int, or a tensor that the host never reads. If the result has `rows`, it may be a vector.

    A single counter is `shifted` if it must leave 32 bits for the row's number.
    """
    if isinstance(counter, list | tuple | range) or getattr(counter, "ndim", 0) > 0:
        if rows is None:
            raise TypeError("counter must be an integer or an int64 tensor with no dimensions: this result has no rows")
        vector = integers_for("counter", counter, 1, rows)
        if getattr(counter, "itemsize", 8) < 8:
            raise TypeError(f"counter must be int64, since adding step * 2^32 does nothing to {counter.dtype}")
        counter = vector if isinstance(counter, torch.Tensor) else dispatch.brought(vector, result.device, True)
    if isinstance(counter, torch.Tensor):
        if counter.dtype is not torch.int64:
            raise TypeError(f"counter must be an integer, or an int64 tensor with no dimensions, got {counter.dtype}")
        if counter.device != result.device:
            raise ValueError(f"counter is on {counter.device}: put it with the result, on {result.device}")
        if counter.is_meta:
            return 0
        memory.require("counter", counter)
        if tracers.capturing() and counter.get_device() != torch.cuda.current_device():
            cause = f"counter is on {counter.device}, where no replay would read it"
            tracers.refuse_capture(cause, "Put it, and the call's other tensors, on the graph's GPU")
        if counter.ndim:
            return dispatch.brought(counter, target.device, True) if result.is_cuda else counter
        if counter.is_cuda and (counter := streams.moved(counter, target.device)).is_cuda:
            return counter
    most = checks.MAX_ROW_COUNTER if rows is not None and shifted else checks.MAX_ITEMS
    return checks.integer("counter", counter, 0, most)


def require_signed(dtype: torch.dtype) -> None:
    if not dtype.is_signed:
        raise checks.InvalidInput(f"the result's dtype is {dtype}, which cannot hold the -1 that ends a short row")


def delivered(drawn: torch.Tensor, result: torch.Tensor, given: bool) -> torch.Tensor:
    """What a kernel drew, as the result. It is copied only if the caller has `given` that tensor, or it is unlike."""
    if not given and drawn.dtype is result.dtype and drawn.device == result.device and drawn.shape == result.shape:
        return drawn
    if drawn.is_cuda != result.is_cuda:
        streams.refuse_crossing()
    return result.copy_(drawn[..., : result.shape[-1]])
