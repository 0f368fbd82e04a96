"""The Feistel network.

A `net` is a tuple of a `Network`'s fields, which may have a value for each element, its key aside. Its `round_keys`
may follow them.
"""

import triton
import triton.language as tl

from .. import spec
from ._jit import u32, u64
from .bits import bit_length, word

ROUND_A = tl.constexpr(spec.ROUND_A)
ROUND_B = tl.constexpr(spec.ROUND_B)
LEAST_PAIRS = tl.constexpr(spec.LEAST_PAIRS)
ALL_ONES = tl.constexpr(spec.MASK64)


@triton.jit
def _hash(x: tl.tensor, key: tl.tensor) -> tl.tensor:
    h = x * tl.full([], ROUND_A, tl.uint32) + key
    return (h ^ (h >> 15)) * tl.full([], ROUND_B, tl.uint32)


@triton.jit
def _pair(
    low: tl.tensor, high: tl.tensor, net: tl.tuple, keys: tl.tensor, INVERSE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Two rounds: one moves `high`, the other `low`."""
    mask, shift, rows = (tl.full([], 1, tl.uint32) << u32(net[2])) - 1, 32 - u32(net[2]), u32(net[3])
    if INVERSE:
        low = (low - (_hash(high, u32(keys >> 32)) >> shift)) & mask
        high = high - tl.umulhi(_hash(low, u32(keys)), rows)
        high = tl.minimum(high, high + rows)
    else:
        high = high + tl.umulhi(_hash(low, u32(keys)), rows)
        high = tl.minimum(high, high - rows)
        low = (low + (_hash(high, u32(keys >> 32)) >> shift)) & mask
    return low, high


@triton.jit
def _keys(net: tl.tuple, pair: tl.tensor, INVERSE: tl.constexpr) -> tl.tensor:
    if INVERSE:
        pair = u64(net[4]) - 1 - pair
    return word(u64(net[1]) ^ tl.full([], ALL_ONES, tl.uint64), pair)


@triton.jit
def _rounds(x: tl.tensor, net: tl.tuple, tweak: tl.tensor, INVERSE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Once through the network. It gives the cell, and the cell's row."""
    low_bits, pairs = net[2].to(x.dtype), u64(net[4])
    low, high = u32(x) & ((tl.full([], 1, tl.uint32) << u32(low_bits)) - 1), u32(x >> low_bits)
    for fixed in tl.static_range(LEAST_PAIRS):
        if len(net) > 5 and not INVERSE:
            keys = u64(net[5 + fixed])
        else:
            keys = _keys(net, tl.full([], fixed, tl.uint64), INVERSE)
        low, high = _pair(low, high, net, keys ^ tweak, INVERSE)
    most = pairs
    if len(pairs.shape) > 0:
        most = tl.max(pairs)
    pair = tl.full([], LEAST_PAIRS, tl.uint64)
    while pair < most:
        new_low, new_high = _pair(low, high, net, _keys(net, pair, INVERSE) ^ tweak, INVERSE)
        low, high = tl.where(pair < pairs, new_low, low), tl.where(pair < pairs, new_high, high)
        pair += 1
    return (high.to(x.dtype) << low_bits) | low.to(x.dtype), high


@triton.jit
def permute(x: tl.tensor, net: tl.tuple, tweak: tl.tensor, INVERSE: tl.constexpr = False) -> tl.tensor:
    """Go through the network until the result is below its size, as every x must be. Below 2^31, x may be uint32."""
    size = net[0].to(x.dtype)
    x, high = _rounds(x, net, tweak, INVERSE)
    if len(size.shape) == 0:
        walks = tl.max(high) >= u32(size >> net[2].to(x.dtype))  # only the last row is ever outside a large network
    else:
        walks = tl.max((x >= size).to(tl.int32)) > 0
    while walks:
        x = tl.where(x >= size, _rounds(x, net, tweak, INVERSE)[0], x)
        walks = tl.max((x >= size).to(tl.int32)) > 0
    return x


@triton.jit
def network(size: tl.tensor, key: tl.tensor) -> tl.tuple:
    """The twin of `spec.shape`, for a size of at least 1 in each element."""
    low_bits = tl.maximum(bit_length(size - 1) >> 1, 2)
    pairs = u64(tl.maximum(2 + 23 // u32(low_bits), LEAST_PAIRS))
    return size, key, low_bits, tl.maximum(((size - 1) >> low_bits) + 1, 4), pairs
