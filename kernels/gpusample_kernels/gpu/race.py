"""Weighted draws without replacement: every item gets a key, and the smallest keys win."""

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import SAMPLE_STRIDE, Summary, cutoff_rank
from ._jit import blocks, kernel, launch, share, store, u64
from .bits import philox
from .weights import load_weights, split_float

FRACTION = tl.constexpr(spec.FRACTION)
ONE = tl.constexpr(spec.ONE)
SQRT_HALF = tl.constexpr(spec.SQRT_HALF)
LN2 = tl.constexpr(spec.LN2)
LOG_TERMS = tl.constexpr(spec.LOG_TERMS)
NEVER = tl.constexpr(2**63 - 1)  # the key of a zero weight

BLOCK = 512


@triton.jit
def _exponential(bits: tl.tensor) -> tl.tensor:
    """-ln of a uniform draw, from the basic IEEE operations alone, which give the same bits everywhere."""
    uniform = ((bits >> 11) | 1).to(tl.float64) * tl.full([], 2.0**-53, tl.float64)
    moved = uniform.to(tl.int64, bitcast=True) + (ONE - SQRT_HALF)
    halvings = (1023 - (moved >> 52)).to(tl.float64)
    mantissa = ((moved & FRACTION) + SQRT_HALF).to(tl.float64, bitcast=True)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    square = s * s
    series = tl.zeros_like(s)
    for term in tl.static_range(LOG_TERMS - 1, -1, -1):
        series = series * square + tl.full([], 2.0 / (2 * term + 1), tl.float64)
    return halvings * tl.full([], LN2, tl.float64) - s * series


@kernel
def _keys_kernel(
    keys_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, key: tl.uint64, epoch: tl.uint64, BLOCK: tl.constexpr
) -> None:
    """exponential / weight, as a float with one more bit of exponent, read as an integer."""
    first, mine = share(count, BLOCK)
    weights, items = load_weights(weights_ptr, first, mine, BLOCK), first + u64(tl.arange(0, BLOCK))
    mantissa, exponent = split_float(weights)
    bits, _ = philox(u64(key), items, tl.zeros_like(items) + u64(epoch))
    quotient = _exponential(bits) / tl.maximum(mantissa.to(tl.int64), 1).to(tl.float64)
    keys = (quotient.to(tl.int64, bitcast=True) >> 1) + ((2047 - exponent.to(tl.int64)) << 51)
    store(keys_ptr, first, mine, tl.where(weights == 0, NEVER, keys), BLOCK)


def race(weights: torch.Tensor, summary: Summary, key: int, epoch: int, winners: int) -> torch.Tensor:
    """The first `winners` items, in order. There are at least that many positive weights."""
    keys = torch.empty_like(weights, dtype=torch.int64)
    launch(_keys_kernel, blocks(len(keys), BLOCK), keys, weights, len(keys), key, epoch, BLOCK)
    rank = cutoff_rank(winners)
    if 2 * rank * SAMPLE_STRIDE < len(keys):  # a filter pays only where it drops most items
        survivors = (keys <= keys[::SAMPLE_STRIDE].sort().values[rank]).nonzero().view(-1)
        if len(survivors) >= winners:
            return survivors[keys[survivors].argsort(stable=True)[:winners]]
    order = keys.argsort(stable=True)
    return order if winners == len(order) else order[:winners].clone()
