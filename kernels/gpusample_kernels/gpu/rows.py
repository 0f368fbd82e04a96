"""Matrices: a shuffle of their rows, and a permutation in each row."""

import torch
import triton
import triton.language as tl

from ..spec import Counter, Network, round_keys
from ._jit import as_stored, blocks, counter_parts, kernel, launch, offsets_below, share, store, u32, u64
from .bits import epoch_of_row, word
from .feistel import network, permute
from .verdicts import Verdict, reject

BAD_SIZE = tl.constexpr(
    "gpusample.randperm got an n that is negative, or too large for the dtype. Call it outside any CUDA graph and "
    "without non_blocking=True to learn which"
)

BLOCK = 256  # for one warp
PIECE = tl.constexpr(1024)  # the columns of a row that one program moves


@triton.jit
def _move(
    out_ptr: tl.tensor, rows_ptr: tl.tensor, targets: tl.tensor, sources: tl.tensor, used: tl.tensor,
    width: tl.tensor, COLUMNS: tl.constexpr, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    """Copy rows whose offsets and width are multiples of UNIT. Rounding them so tells the compiler of that."""
    targets, sources, done = targets // UNIT * UNIT, sources // UNIT * UNIT, 0
    while done < width:
        columns = done + tl.arange(0, COLUMNS)[None, :]
        mask = used[:, None] & (columns < width // UNIT * UNIT)
        tl.store(out_ptr + targets[:, None] + columns, tl.load(rows_ptr + sources[:, None] + columns, mask), mask)
        done += COLUMNS


@kernel
def _shuffle_kernel(
    out_ptr: tl.tensor, rows_ptr: tl.tensor, count: tl.uint64, width: tl.uint64, stride: tl.uint64, start: tl.uint64,
    size: tl.uint64, key: tl.uint64, low_bits: tl.uint64, rows: tl.uint64, pairs: tl.uint64,
    k0: tl.uint64, k1: tl.uint64, k2: tl.uint64, k3: tl.uint64, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    UNIT: tl.constexpr = 128 // out_ptr.dtype.element_ty.primitive_bitwidth  # elements in 16 bytes
    pieces = u32((u64(width) + (PIECE - 1)) // PIECE)
    first, left = u64(u32(tl.program_id(0)) // pieces) * ROWS, u64(u32(tl.program_id(0)) % pieces) * PIECE
    height, mine = tl.minimum(u64(count) - first, ROWS).to(tl.int32), tl.minimum(u64(width) - left, PIECE).to(tl.int32)
    places, used = first + offsets_below(height, ROWS), tl.arange(0, ROWS) < height
    net, tweak = (size, key, low_bits, rows, pairs, k0, k1, k2, k3), word(u64(key), tl.zeros([], tl.uint64))
    sources, targets = permute(u64(start) + places, net, tweak) * u64(stride) + left, places * u64(width) + left
    if COLUMNS > 1 and (u64(width) | u64(stride)) % UNIT == 0:
        _move(out_ptr, rows_ptr, targets, sources, used, mine, COLUMNS, UNIT)
    else:
        _move(out_ptr, rows_ptr, targets, sources, used, mine, COLUMNS if COLUMNS < 128 else 128, 1)


def shuffle_rows(out: torch.Tensor, rows: torch.Tensor, net: Network, start: int) -> None:
    """out[i] = rows[the index at position start + i]. Both are integer matrices whose rows are contiguous."""
    count, width = out.shape
    columns = 1 if width < 4 else 8 if width < 32 else 32 if width < 256 else 256  # at once. Each is compiled apart
    tile, warps = (BLOCK, 1) if columns == 1 else (min(128, 2048 // columns), 4)
    arguments = count, width, rows.stride(0), start, *net, *round_keys(net.key), tile, columns
    launch(_shuffle_kernel, blocks(count, tile) * blocks(width, PIECE.value), out, rows, *arguments, num_warps=warps)


@triton.jit
def cells(first: tl.tensor, mine: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of a matrix's elements from `first` on. Only the first takes a 64-bit division."""
    row, column = first // width, first % width
    # Counted from the end of the first row, a program's elements are small numbers however wide a row is.
    near = u32(tl.minimum(width, BLOCK))
    later = u64((u32(offsets_below(mine, BLOCK)) + (near - u32(tl.minimum(width - column, BLOCK)))) // near)
    return row + later, column + offsets_below(mine, BLOCK) - later * width


@kernel
def _rows_kernel(
    out_ptr: tl.tensor, counter_ptr: tl.tensor,
    counter: tl.uint64, count: tl.uint64, start: tl.uint64, width: tl.uint64,
    size: tl.uint64, key: tl.uint64, low_bits: tl.uint64, rows: tl.uint64, pairs: tl.uint64,
    k0: tl.uint64, k1: tl.uint64, k2: tl.uint64, k3: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    net = size, key, low_bits, rows, pairs, k0, k1, k2, k3
    row, column = (u64(start) + first) // u64(width), (u64(start) + first) % u64(width)
    if column + BLOCK <= u64(width):  # all in one row, whose keys the elements share
        x = permute(
            column + u64(as_stored(out_ptr, BLOCK)), net, word(u64(key), epoch_of_row(counter_ptr, counter, row))
        )
        store(out_ptr, first, mine, x, BLOCK)
    else:
        own_rows, columns = cells(u64(start) + first, mine, u64(width), BLOCK)
        tweaks = word(u64(key), epoch_of_row(counter_ptr, counter, own_rows))
        store(out_ptr, first, mine, permute(columns, net, tweaks), BLOCK)


def row_permutations(out: torch.Tensor, net: Network, counter: Counter, start: int, width: int) -> None:
    """A matrix's elements from `start` on. Row i is the first `width` indices of its epoch's pass."""
    arguments = *counter_parts(counter), out.shape[0], start, width, *net, *round_keys(net.key), BLOCK
    launch(_rows_kernel, blocks(out.shape[0], BLOCK), out, *arguments, num_warps=1)


@kernel
def _sized_kernel(
    out_ptr: tl.tensor, word_ptr: tl.tensor, sizes_ptr: tl.tensor, counter_ptr: tl.tensor, counter: tl.uint64,
    waits: tl.uint64, rows: tl.uint64, width: tl.uint64, most: tl.uint64, key: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(u64(rows) * u64(width), BLOCK)
    row, column = cells(first, mine, u64(width), BLOCK)
    size = u64(tl.load(sizes_ptr + row.to(tl.int64)))
    reject((word_ptr, waits), tl.max((size > u64(most)).to(tl.int32)) > 0, BAD_SIZE)
    size = tl.minimum(size, u64(most))
    tweak = word(word(u64(key), epoch_of_row(counter_ptr, counter, row)), size)
    x = permute(tl.where(column < size, column, 0), network(tl.maximum(size, 1), key), tweak)
    store(out_ptr, first, mine, tl.where(column < size, x.to(tl.int64), -1), BLOCK)


def sized_permutations(
    sizes: torch.Tensor, width: int, most: int, key: int, counter: Counter, waits: bool = True
) -> tuple[torch.Tensor, bool]:
    """For each size, the first `width` indices of a permutation, and then -1. A size above `most` is bad."""
    verdict = Verdict(out := sizes.new_empty(rows := sizes.shape[0], width), waits)
    arguments = *counter_parts(counter), verdict.waits, rows, width, most, key, 64
    launch(_sized_kernel, blocks(rows * width, 64), out, verdict.word, sizes, *arguments, num_warps=1)
    return out, verdict.good()
