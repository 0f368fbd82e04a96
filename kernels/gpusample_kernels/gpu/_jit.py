"""Declares and launches Triton kernels."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, with no `tl.uint64` argument specialised: a new size, seed or position never recompiles.

    The interpreter ignores annotations, so a kernel still casts each such argument with `u64`.
    """
    scalars = [name for name, kind in function.__annotations__.items() if kind is tl.uint64]
    return triton.jit(function, do_not_specialize=scalars)


def launch(function: Any, programs: int, first: torch.Tensor, *arguments: Any, num_warps: int = 4) -> None:
    """Run on the device of the first argument. A multiply and an add are never fused: that would change bits."""
    if programs:
        with torch.cuda.device(first.device) if first.is_cuda else contextlib.nullcontext():
            function[(programs,)](first, *arguments, num_warps=num_warps, enable_fp_fusion=False)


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
def lanes(size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """0, 1, ..., with spare lanes repeating the last: one outside a permutation could cycle for ever."""
    return u64(u32(tl.minimum(tl.arange(0, BLOCK), size - 1)))


@triton.jit
def store(out_ptr: tl.tensor, first: tl.tensor, size: tl.tensor, values: tl.tensor, BLOCK: tl.constexpr) -> None:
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
