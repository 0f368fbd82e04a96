"""Permutations: blocks, arbitrary positions, the inverse, and strided slices."""

import functools

import torch
import triton.language as tl

from .. import spec
from ..spec import MASK64, Counter, Network, Slice, Span, round_keys
from ._jit import as_stored, blocks, kernel, launch, offsets_below, share, store, u32, u64
from .bits import divide, locate, word
from .feistel import permute

# `block` gives a thread 16 indices, to spread the cost of its arguments. The others get 4: at 8, `strided` spills.
BLOCK = 512

# From so many indices on, `block` has programs enough for two warps in each. On an H100, a trial kernel wrote 10^9 in
# 2,604 µs with 1,024 for two warps, in 2,638 with 512 for one, and in 2,761 with 1,024 for four.
BULK = 2**23
_tweak = functools.lru_cache(256)(spec.word)  # a loop asks for the same one at each block


@kernel
def _block_kernel(
    out_ptr: tl.tensor, counter_ptr: tl.tensor, tweak: tl.uint64, count: tl.uint64, start: tl.uint64, step: tl.uint64,
    size: tl.uint64, key: tl.uint64, low_bits: tl.uint64, rows: tl.uint64, pairs: tl.uint64,
    k0: tl.uint64, k1: tl.uint64, k2: tl.uint64, k3: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    offsets = as_stored(out_ptr, BLOCK)
    net, tweak = (size, key, low_bits, rows, pairs, k0, k1, k2, k3), u64(tweak)
    if counter_ptr is not None:
        tweak = word(u64(key), u64(tl.load(counter_ptr)))
    place = u64(start) + first * u64(step)
    if (u64(size) >> 31 == 0) & (mine == BLOCK):
        store(out_ptr, first, mine, permute(u32(place) + u32(offsets) * u32(step), net, tweak), BLOCK)
    else:
        x = place + u64(u32(tl.minimum(offsets, mine - 1))) * u64(step)  # as `offsets_below` does
        store(out_ptr, first, mine, permute(x, net, tweak), BLOCK)


def block(out: torch.Tensor, net: Network, counter: Counter, start: int, step: int) -> None:
    """out[i] = the index at position start + i * step of pass `counter`. `step` may be negative."""
    count, parts = out.shape[0], (None, _tweak(net.key, counter)) if type(counter) is int else (counter, 0)
    warps = 1 if count < BULK else 2
    arguments = count, start, step & MASK64, *net, *round_keys(net.key), warps * BLOCK
    launch(_block_kernel, -(-count // (warps * BLOCK)), out, *parts, *arguments, num_warps=warps)


@kernel
def _lookup_kernel(
    out_ptr: tl.tensor, values_ptr: tl.tensor, count: tl.uint64,
    size: tl.uint64, key: tl.uint64, low_bits: tl.uint64, rows: tl.uint64, pairs: tl.uint64,
    pass_: tl.uint64, INVERSE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    x = u64(tl.load(values_ptr + (first + offsets_below(mine, BLOCK)).to(tl.int64)))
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
