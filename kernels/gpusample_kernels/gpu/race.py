"""Weighted draws without replacement: every item gets a key, and the smallest keys win."""

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import SAMPLE_STRIDE, Summary, cutoff_rank
from ._jit import blocks, kernel, lanes, launch, share, store, u64
from .bits import divide, philox
from .weights import load_weights, split_float

FRACTION = tl.constexpr(spec.FRACTION)
ONE = tl.constexpr(spec.ONE)
SQRT_HALF = tl.constexpr(spec.SQRT_HALF)
LN2 = tl.constexpr(spec.LN2)
LOG_TERMS = tl.constexpr(spec.LOG_TERMS)
NEVER = tl.constexpr(2**63 - 1)  # the key of a zero weight

BLOCK = 512
MOST_KEYS = 2**26  # of a matrix that are held at once
FEW = 8  # winners that are picked one by one, where more are sorted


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


@triton.jit
def _keys(weights: tl.tensor, key: tl.tensor, items: tl.tensor, epochs: tl.tensor) -> tl.tensor:
    """exponential / weight, as a float with one more bit of exponent, read as an integer."""
    mantissa, exponent = split_float(weights)
    bits, _ = philox(u64(key), items, epochs)
    quotient = _exponential(bits) / tl.maximum(mantissa.to(tl.int64), 1).to(tl.float64)
    keys = (quotient.to(tl.int64, bitcast=True) >> 1) + ((2047 - exponent.to(tl.int64)) << 51)
    return tl.where(weights == 0, NEVER, keys)


@kernel
def _keys_kernel(
    keys_ptr: tl.tensor, weights_ptr: tl.tensor, count: tl.uint64, key: tl.uint64, epoch: tl.uint64, BLOCK: tl.constexpr
) -> None:
    first, mine = share(count, BLOCK)
    weights, items = load_weights(weights_ptr, first, mine, BLOCK), first + u64(tl.arange(0, BLOCK))
    store(keys_ptr, first, mine, _keys(weights, key, items, tl.zeros_like(items) + u64(epoch)), BLOCK)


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


@kernel
def _row_keys_kernel(
    keys_ptr: tl.tensor, weights_ptr: tl.tensor, firsts_ptr: tl.tensor,
    count: tl.uint64, start: tl.uint64, size: tl.uint64, key: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    rows, items = divide(u64(start) + first + lanes(mine, BLOCK), u64(size))
    keys = _keys(load_weights(weights_ptr, u64(start) + first, mine, BLOCK), key, items, rows)
    store(keys_ptr, first, mine, tl.where(items == u64(tl.load(firsts_ptr + rows.to(tl.int64))), -1, keys), BLOCK)


def race_rows(weights: torch.Tensor, firsts: torch.Tensor, count: int, key: int) -> torch.Tensor:
    """For each row, its item in `firsts` and then the winners among the others. One with too few ends in -1."""
    out, size = torch.empty(len(weights), count, dtype=torch.int64, device=weights.device), weights.shape[1]
    for top in range(0, len(out), step := max(1, MOST_KEYS // size)):
        part = out[top : top + step]
        keys = torch.empty(len(part), size, dtype=torch.int64, device=out.device)
        arguments = keys.numel(), top * size, size, key, BLOCK
        launch(_row_keys_kernel, blocks(keys.numel(), BLOCK), keys, weights, firsts, *arguments)
        if count > FEW:  # topk would be quicker, and leaves the order of ties open
            keys, order = keys.sort(stable=True)
            last, part[:] = keys[:, count - 1], order[:, :count]
        for column in range(count if count <= FEW else 0):
            last, part[:, column] = keys.min(1)
            keys.scatter_(1, part[:, column, None], NEVER.value)
        part[:, -1].masked_fill_(last == NEVER.value, -1)
    return out
