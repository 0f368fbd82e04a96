"""Permutations: blocks, arbitrary positions, the inverse, and strided slices of indices or of a tensor's rows."""

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import MASK64, Network, Slice, Span
from ._jit import blocks, kernel, lanes, launch, share, store, u32, u64
from .bits import divide, locate, word

ROUND_A = tl.constexpr(spec.ROUND_A)
ROUND_B = tl.constexpr(spec.ROUND_B)
LEAST_PAIRS = tl.constexpr(spec.LEAST_PAIRS)
ALL_ONES = tl.constexpr(MASK64)

# Chosen by instruction counts and spills, not on a GPU. `block` gives a thread 16 indices, to spread the cost of the
# round keys. The others get 4: at 8, `strided` and `shuffle_rows` spill.
BLOCK = 512


@triton.jit
def _hash(x: tl.tensor, key: tl.tensor) -> tl.tensor:
    h = x * tl.full([], ROUND_A, tl.uint32) + key
    return (h ^ (h >> 15)) * tl.full([], ROUND_B, tl.uint32)


@triton.jit
def _pair(
    low: tl.tensor, high: tl.tensor, net: tl.tuple, tweak: tl.tensor, pair: tl.tensor, INVERSE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Two rounds: one moves `high`, the other `low`."""
    _, key, low_bits, rows, pairs = net
    mask, shift, rows = u32((tl.full([], 1, tl.uint64) << u64(low_bits)) - 1), 32 - u32(low_bits), u32(rows)
    stream = u64(key) ^ tl.full([], ALL_ONES, tl.uint64)
    if INVERSE:
        keys = word(stream, u64(pairs) - 1 - pair) ^ tweak
        low = (low - (_hash(high, u32(keys >> 32)) >> shift)) & mask
        high = high - tl.umulhi(_hash(low, u32(keys)), rows)
        high = tl.minimum(high, high + rows)
    else:
        keys = word(stream, pair) ^ tweak
        high = high + tl.umulhi(_hash(low, u32(keys)), rows)
        high = tl.minimum(high, high - rows)
        low = (low + (_hash(high, u32(keys >> 32)) >> shift)) & mask
    return low, high


@triton.jit
def _rounds(x: tl.tensor, net: tl.tuple, tweak: tl.tensor, INVERSE: tl.constexpr) -> tl.tensor:
    """Once through the network. Its fields may have a value for each lane, its key aside."""
    _, _, low_bits, _, pairs = net
    columns, pairs = tl.full([], 1, tl.uint64) << u64(low_bits), u64(pairs)
    low, high = u32(x) & u32(columns - 1), u32(x >> u64(low_bits))
    for fixed in tl.static_range(LEAST_PAIRS):
        low, high = _pair(low, high, net, tweak, tl.full([], fixed, tl.uint64), INVERSE)
    most = pairs
    if len(pairs.shape) > 0:
        most = tl.max(pairs)
    pair = tl.full([], LEAST_PAIRS, tl.uint64)
    while pair < most:
        new_low, new_high = _pair(low, high, net, tweak, pair, INVERSE)
        low, high = tl.where(pair < pairs, new_low, low), tl.where(pair < pairs, new_high, high)
        pair += 1
    return u64(high) * columns + u64(low)


@triton.jit
def permute(x: tl.tensor, net: tl.tuple, tweak: tl.tensor, INVERSE: tl.constexpr = False) -> tl.tensor:
    """Go through the network until the result is below its size, as every x must be."""
    size = u64(net[0])
    x = _rounds(x, net, tweak, INVERSE)
    while tl.max((x >= size).to(tl.int32)) > 0:
        x = tl.where(x >= size, _rounds(x, net, tweak, INVERSE), x)
    return x


@kernel
def _block_kernel(
    out_ptr: tl.tensor, count: tl.uint64,
    size: tl.uint64, key: tl.uint64, low_bits: tl.uint64, rows: tl.uint64, pairs: tl.uint64,
    pass_: tl.uint64, start: tl.uint64, step: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    x = (u64(start) + first * u64(step)) + lanes(mine, BLOCK) * u64(step)
    x = permute(x, (size, key, low_bits, rows, pairs), word(u64(key), u64(pass_)))
    store(out_ptr, first, mine, x, BLOCK)


def block(out: torch.Tensor, net: Network, pass_: int, start: int, step: int) -> None:
    """out[i] = the index at position start + i * step of one pass. `step` may be negative."""
    warps = 1 if out.data_ptr() % 16 else 2  # two take 7% fewer instructions, but spill without 16-byte stores
    arguments = len(out), *net, pass_, start, step & MASK64, warps * BLOCK
    launch(_block_kernel, blocks(len(out), warps * BLOCK), out, *arguments, num_warps=warps)


@kernel
def _lookup_kernel(
    out_ptr: tl.tensor, values_ptr: tl.tensor, count: tl.uint64,
    size: tl.uint64, key: tl.uint64, low_bits: tl.uint64, rows: tl.uint64, pairs: tl.uint64,
    pass_: tl.uint64, INVERSE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    x = u64(tl.load(values_ptr + (first + lanes(mine, BLOCK)).to(tl.int64)))
    x = permute(x, (size, key, low_bits, rows, pairs), word(u64(key), u64(pass_)), INVERSE)
    store(out_ptr, first, mine, x, BLOCK)


def lookup(out: torch.Tensor, values: torch.Tensor, net: Network, pass_: int, inverse: bool) -> None:
    """The index at each position in `values` or, with `inverse`, the position of each index. All are in range."""
    launch(_lookup_kernel, blocks(len(out), BLOCK), out, values, len(out), *net, pass_, inverse, BLOCK)


@kernel
def _strided_kernel(
    out_ptr: tl.tensor, positions_ptr: tl.tensor, count: tl.uint64,
    epoch: tl.uint64, start: tl.uint64, step: tl.uint64, length: tl.uint64,
    size: tl.uint64, passes: tl.uint64, offset: tl.uint64, stride: tl.uint64, modulus: tl.uint64,
    in_size: tl.uint64, in_key: tl.uint64, in_low_bits: tl.uint64, in_rows: tl.uint64, in_pairs: tl.uint64,
    out_size: tl.uint64, out_key: tl.uint64, out_low_bits: tl.uint64, out_rows: tl.uint64, out_pairs: tl.uint64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    epochs, position = locate((epoch, start, step, length), positions_ptr, first, mine, BLOCK)
    pass_, x = epochs, position
    if passes != 1:
        pass_, x = divide(position, u64(size))
        pass_ += epochs * u64(passes)
    if in_size != 0:
        x = permute(x, (in_size, in_key, in_low_bits, in_rows, in_pairs), word(u64(in_key), pass_))
        pass_ = tl.zeros_like(pass_)
    x = u64(offset) + x * u64(stride)
    if out_size != 0:
        x = permute(x, (out_size, out_key, out_low_bits, out_rows, out_pairs), word(u64(out_key), pass_))
    if modulus != 0:
        x = x % u64(modulus)
    store(out_ptr, first, mine, x, BLOCK)


def strided(
    out: torch.Tensor, span: Span, cut: Slice, inner: Network, outer: Network, positions: torch.Tensor | None = None
) -> None:
    """The strided-slice shuffle that `Slice` describes, at each place of the span."""
    launch(_strided_kernel, blocks(len(out), BLOCK), out, positions, len(out), *span, *cut, *inner, *outer, BLOCK)


@kernel
def _rows_kernel(
    out_ptr: tl.tensor, rows_ptr: tl.tensor, count: tl.uint64, width: tl.uint64, stride: tl.uint64,
    size: tl.uint64, key: tl.uint64, low_bits: tl.uint64, rows: tl.uint64, pairs: tl.uint64,
    start: tl.uint64, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, ROWS)
    places = first + lanes(mine, ROWS)
    x = permute(u64(start) + places, (size, key, low_bits, rows, pairs), word(u64(key), tl.zeros([], tl.uint64)))
    sources = rows_ptr + (x * u64(stride)).to(tl.int64)[:, None]
    targets = out_ptr + (places * u64(width)).to(tl.int64)[:, None]
    done = tl.zeros([], tl.int64)
    while done < width.to(tl.int64):
        columns = done + tl.arange(0, COLUMNS)[None, :]
        mask = (tl.arange(0, ROWS)[:, None] < mine) & (columns < width.to(tl.int64))
        tl.store(targets + columns, tl.load(sources + columns, mask=mask), mask=mask)
        done += COLUMNS


def shuffle_rows(out: torch.Tensor, rows: torch.Tensor, net: Network, start: int) -> None:
    """out[i] = rows[the index at position start + i]. Both are integer matrices whose rows are contiguous."""
    width = rows.shape[1]
    columns = spec.tile_columns(width)
    tile = BLOCK // columns
    launch(_rows_kernel, blocks(len(out), tile), out, rows, len(out), width, rows.stride(0), *net, start, tile, columns)
