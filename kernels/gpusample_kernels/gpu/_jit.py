"""Declares and launches Triton kernels."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton
import triton.language as tl

# A multiply and an add are never fused: that would change bits. `debug` keeps assertions, and arithmetic may wrap.
OPTIONS = {"enable_fp_fusion": False, "debug": True, "sanitize_overflow": False}

_launchers: dict[Hashable, tuple[Any, Any, Any]] = {}  # each compiled variant's launcher, function and metadata


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with no `tl.uint64` argument specialised: a new size, seed or position never recompiles.

    The parameters are the pointers, then those numbers, then the constants. The interpreter ignores annotations, so a
    kernel still casts each number with `u64`.
    """
    scalars = [name for name, kind in function.__annotations__.items() if kind is tl.uint64]
    jitted = triton.jit(function, do_not_specialize=scalars)
    pointers = list(function.__annotations__).index(scalars[0])
    jitted.scalar_places = pointers, pointers + len(scalars)
    return jitted


def launch(function: Any, programs: int, *arguments: Any, num_warps: int = 4, variant: Hashable = None) -> None:
    """Run on the current stream of the first argument's device.

    Triton compiles a variant of a kernel for each dtype and alignment of its tensors, and each value of its constants.
    After a variant's first launch, this goes straight to its launcher, which spares Triton a look at every argument.
    A kernel that takes tuples must say what fixes its `variant`.
    """
    if not programs:
        return
    device = arguments[0].get_device()  # -1 for the CPU, in a test of the kernels
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return launch(function, programs, *arguments, num_warps=num_warps, variant=variant)
    if variant is None:
        pointers, constants = function.scalar_places
        variant = arguments[constants:]
        for tensor in arguments[:pointers]:
            variant += (None,) if tensor is None else (tensor.dtype, tensor.data_ptr() % 16 == 0)
    if found := _launchers.get(key := (function.fn, device, num_warps, variant)):
        run, handle, metadata = found
        stream = torch._C._cuda_getCurrentRawStream(device) if device >= 0 else 0
        return run(programs, 1, 1, stream, handle, metadata, None, None, None, *arguments)  # Triton 3.4 to 3.9
    compiled = function[programs,](*arguments, num_warps=num_warps, **OPTIONS)  # None in the interpreter
    if compiled is not None and not torch.version.hip:  # on ROCm, a variant also depends on the tensors' sizes
        _launchers[key] = compiled.run, compiled.function, compiled.packed_metadata


def counter_parts(counter: int | torch.Tensor) -> tuple[torch.Tensor | None, int]:
    """A pointer and a number, for `read_counter` or `epoch_of_row`. Beside a vector the number is 1."""
    return (None, counter) if isinstance(counter, int) else (counter, counter.ndim)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


@triton.jit
def u64(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint64)


@triton.jit
def u32(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32)


@triton.jit
def share(count: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's first element, and how many it has."""
    first = u64(tl.program_id(0)) * BLOCK
    return first, tl.minimum(u64(count) - first, BLOCK).to(tl.int32)


@triton.jit
def share_of_row(count: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row, and its first element of the `count` in that row."""
    programs = ((u64(count) + (BLOCK - 1)) // BLOCK).to(tl.int32)
    return (tl.program_id(0) // programs).to(tl.int64), (tl.program_id(0) % programs).to(tl.int64) * BLOCK


@triton.jit
def offsets_below(size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """0, 1, ..., with spare elements repeating the last: one outside a permutation could cycle for ever."""
    return u64(u32(tl.minimum(tl.arange(0, BLOCK), size - 1)))


@triton.jit
def as_stored(out_ptr: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """0 to BLOCK - 1, with 16 bytes of `out` in each column. A thread gets whole columns, so `store` moves nothing."""
    HEIGHT: tl.constexpr = 128 // out_ptr.dtype.element_ty.primitive_bitwidth
    return tl.arange(0, HEIGHT)[:, None] + HEIGHT * tl.arange(0, BLOCK // HEIGHT)[None, :]


@triton.jit
def store(out_ptr: tl.tensor, first: tl.tensor, size: tl.tensor, values: tl.tensor, BLOCK: tl.constexpr) -> None:
    if len(values.shape) == 2:
        values = tl.reshape(tl.trans(values), [BLOCK])
    offsets = tl.arange(0, BLOCK)
    pointers = out_ptr + first.to(tl.int64) + offsets
    if size == BLOCK:  # without a mask, stores are 16 bytes wide
        tl.store(pointers, values.to(out_ptr.dtype.element_ty))
    else:
        tl.store(pointers, values.to(out_ptr.dtype.element_ty), mask=offsets < size)


@triton.jit
def column(row_ptr: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """Of a row of an int64 table."""
    return u64(tl.load(row_ptr + COLUMN))


@triton.jit
def row_of(table_ptr: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    return table_ptr + rows.to(tl.int64) * COLUMNS
