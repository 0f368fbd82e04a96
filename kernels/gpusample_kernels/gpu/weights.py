"""Reading weights of 16, 32 or 64 bits, and the one pass that checks, counts and hashes them."""

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import MASK64, Summary
from ._jit import blocks, kernel, launch, share, u32, u64
from .bits import word

INFINITY = tl.constexpr(spec.INFINITY)

BAD_WEIGHTS = tl.constexpr(
    "gpusample.multinomial got a weight that is negative, infinite or NaN, or too few positive ones. Call it outside "
    "any CUDA graph and without non_blocking=True to learn which"
)

BLOCK = 1024


@triton.jit
def load_floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """As float64 if they are, and otherwise as float32: most cards are slow at float64. Masked ones are 0."""
    if pointers.dtype.element_ty == tl.bfloat16:  # by hand, since the interpreter gets it wrong
        values = (u32(tl.load(pointers.to(tl.pointer_type(tl.uint16)), mask, 0)) << 16).to(tl.float32, bitcast=True)
    elif pointers.dtype.element_ty == tl.float16:
        values = tl.load(pointers, mask, 0.0).to(tl.float32)
    else:
        values = tl.load(pointers, mask, 0.0)
    return values


@triton.jit
def load_bits(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The bits of those floats, with -0.0 as 0.0. They are in the order of the weights, and bad ones come last."""
    values = load_floats(pointers, mask)
    if values.dtype == tl.float64:
        bits = values.to(tl.uint64, bitcast=True)
        bits = tl.where(bits << 1 == 0, 0, bits)
    else:
        bits = (values + 0.0).to(tl.uint32, bitcast=True)
    return bits


@triton.jit
def widened(bits: tl.tensor) -> tl.tensor:
    """The same weights as the bits of float64."""
    if bits.dtype == tl.uint32:
        bits = bits.to(tl.float32, bitcast=True).to(tl.float64).to(tl.uint64, bitcast=True)
    return bits


@triton.jit
def is_bad(bits: tl.tensor) -> tl.tensor:
    return widened(bits) >= tl.full([], INFINITY, tl.uint64)


@triton.jit
def split_float(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The mantissa with its leading bit, and the exponent, of a float of either width."""
    FRACTION: tl.constexpr = 52 if bits.dtype == tl.uint64 else 23
    exponent = tl.maximum(bits >> FRACTION, tl.full([], 1, bits.dtype))
    return bits - ((exponent - 1) << FRACTION), exponent


@triton.jit
def report(parts_ptr: tl.tensor, row: tl.constexpr, value: tl.tensor) -> None:
    """Write this program's part of a reduction. With no atomics, nothing must be zeroed first."""
    tl.store(parts_ptr + row * tl.num_programs(0) + tl.program_id(0), value.to(tl.int64))


@kernel
def _summary_kernel(parts_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, BLOCK: tl.constexpr) -> None:
    first, mine = share(count, BLOCK)
    bits = widened(load_bits(weights_ptr + first.to(tl.int64) + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < mine))
    infinity = tl.full([], INFINITY, tl.uint64)
    hashes = word(bits, first + u64(tl.arange(0, BLOCK)))
    report(parts_ptr, 0, tl.sum((bits != 0).to(tl.int32)))
    report(parts_ptr, 1, tl.min(tl.where(bits != 0, tl.minimum(bits, infinity), infinity)))
    report(parts_ptr, 2, tl.max(tl.minimum(bits, infinity)))
    report(parts_ptr, 3, tl.sum(tl.where(bits != 0, hashes, tl.zeros_like(bits))))


def summarise(weights: torch.Tensor) -> Summary:
    parts = weights.new_empty(4, blocks(len(weights), BLOCK), dtype=torch.int64)
    launch(_summary_kernel, parts.shape[1], parts, weights, len(weights), BLOCK)
    found = torch.stack([parts[0].sum(), parts[1].min(), parts[2].max(), parts[3].sum()])
    return Summary(*(value & MASK64 for value in found.tolist()))
