"""Reading float32 and float64 weights as float64 bits, and the one pass that checks, counts and hashes them."""

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import MASK64, Summary
from ._jit import blocks, kernel, launch, share, u64
from .bits import word

INFINITY = tl.constexpr(spec.INFINITY)
SIGN = tl.constexpr(spec.SIGN)

BLOCK = 1024


@triton.jit
def load_weights(weights_ptr: tl.tensor, first: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """`size` weights from `first` as float64 bits, with -0.0 as 0.0 and zeros in the spare lanes."""
    offsets = tl.arange(0, BLOCK)
    weights = tl.load(weights_ptr + first.to(tl.int64) + offsets, mask=offsets < size, other=0.0)
    bits = weights.to(tl.float64).to(tl.uint64, bitcast=True)
    return tl.where(bits == tl.full([], SIGN, tl.uint64), tl.zeros_like(bits), bits)


@triton.jit
def split_float(bits: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `spec.split_float`."""
    exponent = tl.maximum(bits >> 52, tl.full([], 1, tl.uint64))
    return bits - ((exponent - 1) << 52), exponent


@triton.jit
def report(parts_ptr: tl.tensor, row: tl.constexpr, value: tl.tensor) -> None:
    """Write this program's part of a reduction. The host adds the parts up: no atomics, so no order matters."""
    tl.store(parts_ptr + row * tl.num_programs(0) + tl.program_id(0), value.to(tl.int64))


def parts_for(weights: torch.Tensor, rows: int) -> torch.Tensor:
    return torch.empty(rows, blocks(len(weights), BLOCK), dtype=torch.int64, device=weights.device)


@kernel
def _summary_kernel(parts_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, BLOCK: tl.constexpr) -> None:
    first, mine = share(count, BLOCK)
    bits = load_weights(weights_ptr, first, mine, BLOCK)
    infinity = tl.full([], INFINITY, tl.uint64)
    hashes = word(bits, first + u64(tl.arange(0, BLOCK)))
    report(parts_ptr, 0, tl.sum((bits != 0).to(tl.int32)))
    report(parts_ptr, 1, tl.min(tl.where(bits != 0, tl.minimum(bits, infinity), infinity)))
    report(parts_ptr, 2, tl.max(tl.minimum(bits, infinity)))
    report(parts_ptr, 3, tl.sum(tl.where(bits != 0, hashes, tl.zeros_like(bits))))


def summarise(weights: torch.Tensor) -> Summary:
    parts = parts_for(weights, 4)
    launch(_summary_kernel, parts.shape[1], parts, weights, len(weights), BLOCK)
    found = torch.stack([parts[0].sum(), parts[1].min(), parts[2].max(), parts[3].sum()])
    return Summary(*(value & MASK64 for value in found.tolist()))
