"""The constants and argument types that both sets of kernels share. docs/format.md defines their use."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

MASK32 = 2**32 - 1
MASK64 = 2**64 - 1

# A pass or an epoch: a number, or an int64 tensor of one element on the kernels' device, which they read.
# Row i of a matrix has the epoch counter * 2^32 + i. There it may also be a contiguous vector of the rows' epochs.
Counter = int | torch.Tensor

# SplitMix64 (Steele, Lea and Flood 2014).
GOLDEN = 0x9E3779B97F4A7C15
MIX_A = 0xBF58476D1CE4E5B9
MIX_B = 0x94D049BB133111EB

# The multipliers of a Feistel round's hash. One alone leaves neighbouring outputs correlated.
ROUND_A = 0x21F0AAAD
ROUND_B = 0x735A2D97

# Philox4x32 (Salmon, Moraes, Dror and Shaw 2011): its multipliers and its key increments.
PHILOX_A = 0xD2511F53
PHILOX_B = 0xCD9E8D57
PHILOX_STEP_A = 0x9E3779B9
PHILOX_STEP_B = 0xBB67AE85

# The fewest pairs of rounds in any network. Three pairs fail the column test at both sizes tried, 2^16 and 2^22.
LEAST_PAIRS = 4


class Network(NamedTuple):
    """A keyed Feistel network on a rectangle of `rows` by 2^`low_bits` cells that just covers [0, size)."""

    size: int
    key: int
    low_bits: int
    rows: int
    pairs: int


# Stands for the identity where a kernel takes a network.
IDENTITY = Network(0, 0, 0, 0, 0)


def shape(size: Any, bits: Any, maximum: Any) -> tuple[Any, Any, Any]:
    """A network's low_bits, rows and pairs, where size - 1 has that many `bits`. It serves ints, arrays and Numba.

    Narrow halves mix slowly, so small sizes get more rounds.
    """
    low_bits = maximum(bits // 2, 2)
    return low_bits, maximum((size - 1 >> low_bits) + 1, 4), maximum(2 + 23 // low_bits, LEAST_PAIRS)


def network(size: int, key: int) -> Network:
    """The network that permutes [0, size)."""
    return tuple.__new__(Network, (size, key, *shape(size, (size - 1).bit_length(), max)))  # quicker than Network()


def word(key: Any, i: Any) -> Any:
    """Output i of SplitMix64 seeded with `key`. Each is an int or an array of uint64."""
    z = key + (i + 1) * GOLDEN & MASK64
    z = (z ^ z >> 30) * MIX_A & MASK64
    z = (z ^ z >> 27) * MIX_B & MASK64
    return z ^ z >> 31


@functools.lru_cache(256)
def round_keys(key: int) -> tuple[int, ...]:
    """Those of the pairs of rounds that every network has. The host works them out, rather than each GPU thread."""
    return tuple(word(key ^ MASK64, pair) for pair in range(LEAST_PAIRS))


def shapes(sizes: np.ndarray) -> np.ndarray:
    """The size, low_bits, rows and pairs of the network for each of many sizes, as the rows of a table."""
    return np.stack([sizes, *shape(sizes, np.searchsorted(1 << np.arange(63), sizes), np.maximum)], 1)


class Span(NamedTuple):
    """Evenly spaced places in epochs of `length` positions laid end to end.

    Place i is t = start + i * step, which is position t % length of epoch `epoch` + t // length.
    Every t is in [0, 2^63). A kernel that is also given `positions` takes t = positions[i] instead.
    """

    epoch: int
    start: int
    step: int
    length: int

    def stays_below(self, limit: int, count: int) -> bool:
        """Whether the first `count` places are all below `limit`."""
        return max(self.start, self.start + (count - 1) * self.step) < limit

    def by_epoch(self, count: int) -> Iterator[tuple[slice, "Span"]]:
        """The first `count` places, cut where epochs end. Each part's span starts inside its own epoch."""
        done = 0
        while done < count:
            epochs, position = divmod(self.start + done * self.step, self.length)
            end = min(count, done + len(range(position, self.length, self.step)))
            yield slice(done, end), self._replace(epoch=self.epoch + epochs & MASK64, start=position)
            done = end


class Slice(NamedTuple):
    """The map outer(start + step * inner(x)) % modulus, for x below `size`. A modulus of 0 is none.

    Position p of epoch e has x = p % size, in pass e * passes + p // size. The pass reshuffles `inner`,
    or `outer` where `inner` is the identity.
    """

    size: int
    passes: int
    start: int
    step: int
    modulus: int


class Line(NamedTuple):
    """The shape of a table for items on a line, which is cut into windows and also into chunks. It has three parts:

    - A row for each window: (its start, size, low_bits, rows, pairs).
    - A row for each chunk: (its start, its first index less that).
    - For each stretch of 2^`bits` places, a chunk. The stretch lies within the `most` chunks from that one on.
    """

    windows: int
    chunks: int
    bits: int
    most: int


# The fields of a float64.
FRACTION = 2**52 - 1
ONE = 1023 << 52
TWO_TO_52 = 1075 << 52
INFINITY = 2047 << 52
NAN = 4095 << 51
SIGN = 1 << 63

# The race's logarithm: the bits of sqrt(1/2), ln 2, and how many terms of 2 * atanh(s) reach float64's precision.
SQRT_HALF = 0x3FE6A09E667F3BCD
LN2 = 0.6931471805599453
LOG_TERMS = 9

# An alias table's bucket holds this many units of probability.
BUCKET = 2**32


def redraws(buckets: int) -> int:
    """How often an excluded draw is tried again. By then, reading the whole table would have taken about as long."""
    return 32 + buckets // 32


# A GPU draws from a vector of up to FEW_WEIGHTS in one launch, if the draws are at most FEW_DRAWS.
FEW_WEIGHTS = 4096
FEW_DRAWS = 2**15

# A mixture shuffles its positions within stretches of 2^STRETCH_BITS.
STRETCH_BITS = 10
STRETCH = 1 << STRETCH_BITS


# A sum tree's node has this many children, which fill one line of the cache. Its sums are stored level by level, from
# the leaves' parents up to the root. Priorities are stored just before theirs.
FANOUT_BITS = 3
FANOUT = 1 << FANOUT_BITS
TINY = 523 << 52  # 2^-500. A smaller total is scaled up, or a fraction of it could be subnormal and coarse
LARGEST_PRIORITY = 2013 << 52  # 2^990, so that no sum overflows

# The status of priorities is (the draws so far, the first fault or 0, its place in its call, the bad value's bits).
BAD_INDEX, BAD_PRIORITY, NO_PRIORITY = 1, 2, 3


@functools.lru_cache(256)
def level_sizes(leaves: int) -> tuple[int, ...]:
    shifts = range(FANOUT_BITS, max(1, (leaves - 1).bit_length()) + FANOUT_BITS, FANOUT_BITS)
    return tuple(((leaves - 1) >> shift) + 1 for shift in shifts)


def tree_size(leaves: int) -> int:
    return sum(level_sizes(leaves))


class Summary(NamedTuple):
    """What one pass over the weights finds. Extremes are float64 bits; `largest` >= INFINITY means a bad weight."""

    positives: int
    smallest: int  # of the positive weights
    largest: int
    digest: int


class WeightsChanged(ValueError, RuntimeError):
    """Passes over the weights disagree. Kernels stay within their buffers even if they do not notice."""

    def __init__(self, message: str = "the weights changed while they were being read: pass a copy of them") -> None:
        super().__init__(message)


class Scaling(NamedTuple):
    """A weight's units are (its mantissa << left >> (top - its exponent)) * scale >> (64 + shift)."""

    largest: int  # that weight's bits. Its exponent is `top`, and its mantissa fills 64 bits once it is shifted
    left: int
    top: int
    scale: int
    shift: int


def scaling(count: int, total: int) -> tuple[int, int]:
    """(c, shift) with c / 2^(64 + shift) just below count * BUCKET / total, and c as large as 64 bits allow."""
    if total < 2**63:  # the largest weight alone was that much
        raise WeightsChanged
    ratio = (count * BUCKET << 128) // total
    shift = max(0, 128 - ratio.bit_length())
    return min(ratio >> (64 - shift), MASK64), shift
