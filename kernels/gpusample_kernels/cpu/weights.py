"""Reading float32 and float64 weights as float64 bits, and the one pass that checks, counts and hashes them."""

import torch
from numba import uint64

from ..spec import INFINITY, MASK64, SIGN, Summary
from ._jit import Buffer, buffer, helper, kernel, load
from ._vectors import Vector, arange, as_bits, as_float, element, minimum, total, where
from .bits import word

WIDTH = 16


@helper
def decode(raw: Vector, size: int) -> Vector:
    """Stored weights as float64 bits, with -0.0 as 0.0.

    float32 is widened by hand: the processor's conversion reads subnormals as zero after `torch.set_flush_denormal`.
    """
    if size == 4:
        magnitude = raw & 0x7FFFFFFF
        subnormal = as_bits(as_float(magnitude | (926 << 52)) - 2.0**-97)
        normal = where(magnitude < 0x7F800000, (magnitude << 29) + (896 << 52), INFINITY)
        raw = where(magnitude < 0x800000, subnormal, normal) | (raw >> 31 << 63)
    return where(raw == uint64(SIGN), 0, raw)


@helper
def load_raw(weights: Buffer, first: int) -> Vector:
    """The bits of WIDTH weights from `first`, with zeros past the end."""
    bits = load(weights, first, arange(WIDTH), WIDTH)
    if first + uint64(WIDTH) > weights[1]:
        bits = where(first + arange(WIDTH) < weights[1], bits, 0)
    return bits


@helper
def load_weights(weights: Buffer, first: int) -> Vector:
    return decode(load_raw(weights, first), weights[2])


@helper
def split_float(bits: Vector) -> tuple[Vector, Vector]:
    """(m, x) such that the float64 with these bits is m * 2^(x - 1075)."""
    exponent = where(bits >> 52 == 0, 1, bits >> 52)
    return bits - ((exponent - 1) << 52), exponent


@helper
def least(x: Vector) -> int:
    result = uint64(MASK64)
    for i in range(WIDTH):
        result = minimum(result, element(x, i))
    return result


@kernel
def _summary_kernel(weights: Buffer) -> tuple[int, int, int, int]:
    positives = digest = arange(WIDTH) & 0
    below_smallest = not_largest = digest - 1
    for first in range(uint64(0), weights[1], uint64(WIDTH)):
        bits = load_weights(weights, first)
        positives = positives + where(bits == 0, uint64(0), 1)
        digest = digest + where(bits == 0, 0, word(bits, first + arange(WIDTH)))
        below_smallest = minimum(below_smallest, bits - 1)  # zero wraps round to the top
        not_largest = minimum(not_largest, bits ^ uint64(MASK64))
    return total(positives), least(below_smallest) + uint64(1), ~least(not_largest), total(digest)


def widened(weights: torch.Tensor) -> torch.Tensor:
    """These kernels read no float of 16 bits."""
    return weights.float() if weights.itemsize < 4 else weights


def summarise(weights: torch.Tensor) -> Summary:
    return Summary(*_summary_kernel(buffer(weights := widened(weights))))
