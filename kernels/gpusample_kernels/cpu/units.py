"""From weights to an alias table's units of probability. Each weight is read in its own format."""

import torch
from numba import uint64

from ..spec import MASK32, MASK64, Scaling, scaling
from ._jit import Buffer, buffer, helper, kernel, load
from ._vectors import Vector, arange, minimum, total, where
from .weights import WIDTH, least, load_raw


@helper
def _fixed(raw: Vector, size: int, left: int, top: int) -> Vector:
    """Weights in 64-bit fixed point, the largest in [2^63, 2^64). The shift drops the sign and the exponent."""
    exponent = raw >> 23 & 255 if size == 4 else raw >> 52 & 2047
    mantissa = where(exponent == 0, raw << left, raw << left | uint64(1 << 63))
    right = minimum(top - exponent, top - uint64(1))
    return where(right < 64, mantissa >> right, 0)


@helper
def units_of(raw: Vector, size: int, scaled: Scaling) -> Vector:
    """The product's high half is put together from products of 32 bits, which vector units have."""
    fixed = _fixed(raw, size, scaled.left, scaled.top)
    scale_low, scale_high = scaled.scale & uint64(MASK32), scaled.scale >> uint64(32)
    low, high = fixed & MASK32, fixed >> 32
    middle = high * scale_low + (low * scale_low >> 32)
    return high * scale_high + (middle >> 32) + (low * scale_high + (middle & MASK32) >> 32) >> scaled.shift


@helper
def units_at(weights: Buffer, first: int, scaled: Scaling) -> Vector:
    return units_of(load_raw(weights, first), weights[2], scaled)


@kernel
def _largest_kernel(weights: Buffer) -> int:
    """Bad weights have the largest bits, and so has -0.0, which is left out."""
    sign, not_largest = uint64(1) << uint64(8) * weights[2] - uint64(1), (arange(WIDTH) & 0) - 1
    for first in range(uint64(0), weights[1], uint64(WIDTH)):
        raw = load(weights, first, arange(WIDTH), WIDTH)
        not_largest = where(raw == sign, not_largest, minimum(not_largest, raw ^ uint64(MASK64)))
    return ~least(not_largest)


@kernel
def _total_kernel(weights: Buffer, left: int, top: int) -> tuple[int, int]:
    wrapped = high = arange(WIDTH) & 0
    for first in range(uint64(0), weights[1], uint64(WIDTH)):
        fixed = _fixed(load_raw(weights, first), weights[2], left, top)
        wrapped, high = wrapped + fixed, high + (fixed >> 32)
    return total(wrapped) - (total(high) << uint64(32)), total(high)


def scaling_of(weights: torch.Tensor) -> Scaling | None:
    """None if any weight is bad, or all are zero."""
    fraction, infinity = (23, 255) if weights.itemsize == 4 else (52, 2047)
    if not 0 < (largest := _largest_kernel(buffer(weights))) < infinity << fraction:
        return None
    top = max(1, largest >> fraction)
    left = 64 - (largest - (top - 1 << fraction)).bit_length()
    low, high = _total_kernel(buffer(weights), left, top)
    return Scaling(largest, left, top, *scaling(weights.shape[0], low + (high << 32)))
