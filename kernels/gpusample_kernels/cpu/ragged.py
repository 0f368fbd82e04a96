"""Draws from rows of any length, which lie in one vector of weights."""

import numpy as np
import torch
from numba import uint64

from ..spec import INFINITY, Counter
from ._jit import Buffer, buffer, counter_parts, epoch_of_row, get, helper, kernel, put, store
from ._vectors import arange, element, minimum, mulhi, where
from .bits import philox, search
from .race import winners
from .weights import WIDTH, least, load_weights, split_float, widened


@helper
def row_of(values: Buffer, start: int, size: int) -> tuple[Buffer, bool]:
    """A part of a buffer, and whether it lies inside."""
    return (values[0] + start * values[2], size, values[2]), start <= values[1] and size <= values[1] - start  # type: ignore[return-value]


@helper
def _by_sums(out: Buffer, weights: Buffer, sums: Buffer, key: int, epoch: int) -> bool:
    """Draws with replacement. `sums` gets the units before each item. False if a weight is bad."""
    zeros, left, shift, total = arange(WIDTH) & 0, uint64(0), uint64(1), uint64(0)
    flipped = ones = zeros - 1
    for first in range(uint64(0), weights[1], uint64(WIDTH)):
        flipped = minimum(flipped, ones ^ load_weights(weights, first))
    largest = ~least(flipped)
    mantissa, top = split_float(zeros + largest)
    while largest and not element(mantissa, 0) << left >> uint64(63):
        left += uint64(1)
    while weights[1] >> (shift - uint64(1)):
        shift += uint64(1)
    for first in range(uint64(0), weights[1], uint64(WIDTH)):
        mantissa, exponent = split_float(load_weights(weights, first))
        right = top - exponent + shift
        units = where(right < 64, mantissa << left >> (right & 63), 0)
        for i in range(WIDTH):
            put(sums, first + uint64(i), total)
            total += element(units, i)
    for first in range(uint64(0), out[1], uint64(WIDTH)):
        targets = mulhi(philox(key, first + arange(WIDTH), zeros + epoch)[0], total)
        store(out, first, search(sums, 1, zeros, weights[1], targets) if total else ones, WIDTH)
    return largest < INFINITY


@kernel
def _ragged_kernel(
    out: Buffer, weights: Buffer, starts: Buffer, sizes: Buffer, count: int, replacement: int, key: int,
    epochs: Buffer, first_epoch: int,
) -> int:  # fmt: skip
    sums = np.empty(WIDTH, np.uint64)
    for row in range(sizes[1]):
        (own, good), epoch = row_of(weights, get(starts, row), get(sizes, row)), epoch_of_row(epochs, first_epoch, row)
        drawn = row_of(out, row * count, count if replacement else min(count, own[1]))[0]
        if good and replacement:
            if own[1] + uint64(WIDTH) > len(sums):
                sums = np.empty(own[1] + uint64(WIDTH), np.uint64)
            good = _by_sums(drawn, own, (uint64(sums.ctypes.data), own[1], uint64(8)), key, epoch)
        elif good:
            good = winners(drawn, own, own[1], key, epoch)
        if not good:
            return uint64(0)
        for i in range(drawn[1], count):
            put(drawn, i, -1)
    return uint64(len(sums))  # which keeps that array alive until here


def ragged_draws(
    weights: torch.Tensor,
    starts: torch.Tensor,
    sizes: torch.Tensor,
    count: int,
    replacement: bool,
    key: int,
    counter: Counter,
    waits: bool = True,
) -> tuple[torch.Tensor, bool]:
    """`count` draws from each row, and -1 where it has no more. A row outside the weights is bad."""
    tensors = sizes.new_empty(sizes.shape[0], count), widened(weights), starts, sizes
    return tensors[0], bool(_ragged_kernel(*map(buffer, tensors), count, replacement, key, *counter_parts(counter)))
