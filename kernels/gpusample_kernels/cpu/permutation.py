"""Permutations: blocks, arbitrary positions, the inverse, and strided slices."""

from typing import Any

import torch
from llvmlite.binding import get_host_cpu_features
from numba import uint32, uint64

from ..spec import MASK64, Counter, Network, Slice, Span
from ._jit import NO_BUFFER, Buffer, buffer, helper, kernel, load, store
from ._vectors import Vector, any_of, arange, minimum, mulhi, narrow, read, where, widen, write
from .bits import divide, locate, round_hash, word
from .small import SMALL, write_small

# A round is one long chain of dependent steps, so it takes a wide vector to keep the processor busy: on a Zen 3 a pair
# of rounds cost 0.63 ns an index at a width of 16, 0.41 at 32 and 0.29 at 64. Narrower kernels compile faster.
# With AVX-512's 32 registers, 128 took 0.74 ns an index on a Zen 5 where 64 took 1.08. With AVX2 they spill: on a
# Zen 1 they took 8.9 ns where 64 took 7.5.
BLOCK_WIDTH = 128 if get_host_cpu_features().get("avx512f") else 64
WIDTH = 32
MOST_MOVES = 2**16  # a larger table of first moves would leave the cache

Shape = tuple[Vector, int, Vector, Vector, Vector]  # a Network, or its fields with a value for each element


@helper
def _split(x: Vector, low_bits: Vector) -> tuple[Vector, Vector]:
    return narrow(x) & narrow((uint64(1) << low_bits) - uint64(1)), narrow(x >> low_bits)


@helper
def _move(low: Vector, net: Shape, tweak: Vector, pair: int) -> Vector:
    """How far the first round of a pair moves `high`."""
    return mulhi(round_hash(low, narrow(tweak) ^ uint32(word(~net[1], uint64(pair)))), narrow(net[3]))


@helper
def _pair(move: Vector, low: Vector, high: Vector, net: Shape, tweak: Vector, pair: int) -> tuple[Vector, Vector]:
    _, key, low_bits, rows, _ = net
    mask, shift = narrow((uint64(1) << low_bits) - uint64(1)), narrow(uint64(32) - low_bits)
    high = minimum(high + move, high + move - narrow(rows))
    hashed = round_hash(high, narrow(tweak >> uint64(32)) ^ uint32(word(~key, uint64(pair)) >> uint64(32)))
    return (low + (hashed >> shift)) & mask, high


@helper
def _forwards(low: Vector, high: Vector, net: Shape, tweak: Vector, first: int = 0) -> tuple[Vector, Vector]:
    pair, pairs = uint32(first), narrow(net[4])
    while any_of(pair < pairs):
        new_low, new_high = _pair(_move(low, net, tweak, pair), low, high, net, tweak, pair)
        low, high = where(pair < pairs, new_low, low), where(pair < pairs, new_high, high)
        pair = uint32(pair + 1)
    return low, high


@helper
def _backwards(low: Vector, high: Vector, net: Network, tweak: int) -> tuple[Vector, Vector]:
    mask, shift = (uint64(1) << net.low_bits) - uint64(1), uint64(32) - net.low_bits
    for done in range(net.pairs):
        keys = word(~net.key, net.pairs - done - uint64(1)) ^ tweak
        low = (low - (round_hash(high, keys >> uint64(32)) >> shift)) & mask
        moved = high - mulhi(round_hash(low, keys), net.rows)
        high = minimum(moved, moved + net.rows)
    return low, high


def _walker(rounds: Any) -> Any:
    @helper
    def walk(low: Vector, high: Vector, net: Shape, tweak: Vector) -> Vector:
        """Take what came out of the network through it again, until all of it is below its size."""
        size, _, low_bits, _, _ = net
        last_low, last_high = _split(size - uint64(1), low_bits)
        while any_of(high >= last_high):  # rare and cheap to test: earlier rows lie inside
            outside = high + ((last_low - low) >> 31) > last_high
            if not any_of(outside):
                break
            new_low, new_high = rounds(low, high, net, tweak)
            low, high = where(outside, new_low, low), where(outside, new_high, high)
        return (widen(high) << low_bits) | widen(low)

    return walk


_walk, _walk_back = _walker(_forwards), _walker(_backwards)


@helper
def permute(x: Vector, net: Shape, tweak: Vector) -> Vector:
    """Every x must be below the network's size."""
    low, high = _split(x, net[2])
    low, high = _forwards(low, high, net, tweak)
    return _walk(low, high, net, tweak)


@helper
def write_block(out: Buffer, net: Network, tweak: int, start: int, step: int, moves: Buffer = NO_BUFFER) -> None:
    """`low` repeats itself every 2^low_bits places. Given room for that many `moves`, the first round is looked up."""
    count, mask = out[1], (uint64(1) << net.low_bits) - uint64(1)
    low_steps, high_steps = _split(arange(BLOCK_WIDTH) * step, net.low_bits)
    for first in range(uint64(0), count, uint64(BLOCK_WIDTH)):
        position, kept = start + first * step, uint64(moves[0]) + (first & mask) * uint64(4)
        low = low_steps + (position & mask)
        low, high = low & mask, high_steps + (position >> net.low_bits) + (low >> net.low_bits)
        move = read(kept, low) if 0 < moves[1] <= first else _move(low, net, tweak, 0)
        if first < moves[1]:
            write(kept, move)
        low, high = _pair(move, low, high, net, tweak, 0)
        low, high = _forwards(low, high, net, tweak, 1)
        if first + uint64(BLOCK_WIDTH) > count:  # a spare element may be outside the permutation, and walk for ever
            spare = narrow(arange(BLOCK_WIDTH)) >= count - first
            low, high = where(spare, 0, low), where(spare, 0, high)
        store(out, first, _walk(low, high, net, tweak), BLOCK_WIDTH)


@kernel
def _block_kernel(out: Buffer, moves: Buffer, net: Network, pass_: int, start: int, step: int) -> None:
    write_block(out, net, word(net.key, pass_), start, step, moves)


def block(out: torch.Tensor, net: Network, counter: Counter, start: int, step: int) -> None:
    """out[i] = the index at position start + i * step of pass `counter`. `step` may be negative."""
    target, period, pass_ = buffer(out), 1 << net.low_bits, int(counter) & MASK64
    if net.size <= SMALL:
        return write_small(target, net, pass_, start, step & MASK64, MASK64)
    repeats = BLOCK_WIDTH <= period <= MOST_MOVES and target[1] >= max(2 * period, 2**14)
    moves = torch.empty(period, dtype=torch.int32, device="cpu") if repeats else None
    _block_kernel(target, buffer(moves), net, pass_, start, step & MASK64)


@kernel
def _lookup_kernel(out: Buffer, values: Buffer, net: Network, pass_: int, inverse: int) -> None:
    tweak = word(net.key, pass_)
    for first in range(uint64(0), out[1], uint64(WIDTH)):
        low, high = _split(load(values, first, arange(WIDTH), WIDTH), net.low_bits)
        low, high = _backwards(low, high, net, tweak) if inverse else _forwards(low, high, net, tweak)
        store(out, first, _walk_back(low, high, net, tweak) if inverse else _walk(low, high, net, tweak), WIDTH)


def lookup(out: torch.Tensor, values: torch.Tensor, net: Network, pass_: int, inverse: bool) -> None:
    """The index at each position in `values` or, with `inverse`, the position of each index. All are in range."""
    _lookup_kernel(buffer(out), buffer(values), net, pass_, inverse)


@kernel
def _strided_kernel(out: Buffer, positions: Buffer, span: Span, cut: Slice, inner: Network, outer: Network) -> None:
    for first in range(uint64(0), out[1], uint64(WIDTH)):
        epoch, position = locate(span, positions, first, arange(WIDTH), WIDTH)
        pass_, x = divide(position, cut.size)
        pass_ = pass_ + epoch * cut.passes
        if inner.size:
            x = permute(x, inner, word(inner.key, pass_))
            pass_ = pass_ & 0
        x = cut.start + x * cut.step
        if outer.size:
            x = permute(x, outer, word(outer.key, pass_))
        if cut.modulus:
            x = divide(x, cut.modulus)[1]
        store(out, first, x, WIDTH)


@kernel
def _blocks_kernel(out: Buffer, span: Span, net: Network) -> None:
    """Consecutive places of short epochs, each the start of one pass."""
    done = uint64(0)
    while done < out[1]:
        epochs, position = divmod(span.start + done, span.length)
        count = min(out[1] - done, span.length - position)
        part = out[0] + done * out[2], count, out[2]
        write_block(part, net, word(net.key, span.epoch + epochs), position, uint64(1))
        done += count


def strided(
    out: torch.Tensor, span: Span, cut: Slice, inner: Network, outer: Network, positions: torch.Tensor | None = None
) -> None:
    """The strided-slice shuffle that `Slice` describes, at each place of the span."""
    passes = positions is None and span.step == 1 and not inner.size and cut == (outer.size, 1, 0, 1, 0)
    spare_cells = (outer.rows << outer.low_bits) - outer.size
    if passes and outer.size <= min(SMALL, 8 * span.length - 256):  # an epoch repays a table of all cells
        epochs, start = divmod(span.start, span.length)
        write_small(buffer(out), outer, span.epoch + epochs & MASK64, start, 1, span.length)
    elif passes and span.length >= 4 * BLOCK_WIDTH and spare_cells * BLOCK_WIDTH < outer.size:  # it seldom walks
        _blocks_kernel(buffer(out), span, outer)
    else:
        _strided_kernel(buffer(out), buffer(positions), span, cut, inner, outer)
