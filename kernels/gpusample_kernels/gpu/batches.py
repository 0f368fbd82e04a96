"""A loader's batch: the positions of a step, and the rows of all its tensors. These have no twins on the CPU."""

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl

from ._jit import blocks, kernel, launch, offsets_below, share, store, u64
from .rows import cells

BAD_STEP = tl.constexpr("gpusample.TensorLoader.batch got a step that is negative, or whose position is past 2^62")
BAD_INDEX = tl.constexpr("a gpusample.TensorLoader's sampler gave an index that is outside the tensors")

BLOCK = 512  # the units that a program moves. A unit is 16 bytes where a tensor's rows allow it, and else one element
MOST_TENSORS = 64  # in one launch, whose arguments may take 4,096 bytes

# gather(indices, first, count) gives the rows of each tensor at indices[first : first + count].
Gather = Callable[[torch.Tensor, int, int], list[torch.Tensor]]


@kernel
def _positions_kernel(
    out_ptr: tl.tensor, step_ptr: tl.tensor, count: tl.uint64, most: tl.uint64, steps: tl.uint64, length: tl.uint64,
    rank: tl.uint64, world: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    step = u64(tl.load(step_ptr))
    tl.device_assert(step <= u64(most), BAD_STEP)
    samples = step % u64(steps) * u64(count) + first + offsets_below(mine, BLOCK)
    positions = (u64(rank) + samples * u64(world)) % u64(length)  # padding reads the epoch's start again
    store(out_ptr, first, mine, step // u64(steps) * u64(length) + positions, BLOCK)


def step_positions(
    step: torch.Tensor, count: int, most: int, steps: int, length: int, rank: int, world: int
) -> torch.Tensor:
    """Those of a rank's batch of `count`, from the start of the run. An epoch has `steps` batches and that `length`."""
    out = step.new_empty(count)
    launch(_positions_kernel, blocks(count, 128), out, step, count, most, steps, length, rank, world, 128)
    return out


@triton.jit
def _copy_rows(
    out_ptr: tl.tensor, rows_ptr: tl.tensor, indices_ptr: tl.tensor, height: tl.tensor, first: tl.tensor,
    total: tl.tensor, shape: tl.tuple, UNIT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """BLOCK of the result's `total` units. Neighbouring threads have neighbouring units, whatever a row's width is."""
    zero, mine = tl.zeros([], tl.int64), tl.minimum(total - first, BLOCK).to(tl.int32)
    row, column = cells(u64(first), mine, u64(zero + shape[0]), BLOCK)
    index = tl.load(indices_ptr + row.to(tl.int64))
    inside = u64(index) < u64(height)
    tl.device_assert(inside, BAD_INDEX)
    sources, targets = index * shape[1] + column.to(tl.int64) * shape[2], first + tl.arange(0, BLOCK)
    elements, used = tl.arange(0, UNIT)[None, :], (inside & (tl.arange(0, BLOCK) < mine))[:, None]
    values = tl.load(rows_ptr + (sources * UNIT)[:, None] + elements, used)
    tl.store(out_ptr + (targets * UNIT)[:, None] + elements, values, used)


@kernel
def _gather_kernel(
    indices_ptr: tl.tensor, outs: tl.tuple, tensors: tl.tuple, shapes: tl.tuple, start: tl.uint64, count: tl.uint64,
    height: tl.uint64, UNITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each tensor has its own programs. Its shape is a row's width and the strides of rows and columns, in units."""
    first, indices_ptr = tl.program_id(0).to(tl.int64) * BLOCK, indices_ptr + start.to(tl.int64)
    for i in tl.static_range(len(tensors)):
        total = count.to(tl.int64) * shapes[i][0]
        if (first >= 0) & (first < total):
            _copy_rows(outs[i], tensors[i], indices_ptr, height, first, total, shapes[i], UNITS[i], BLOCK)
        first -= tl.cdiv(total, BLOCK) * BLOCK


def _in_units(tensor: torch.Tensor) -> tuple[int, tuple[int, int, int]]:
    """The elements in a tensor's unit, and its shape for the kernel."""
    matrix, unit = tensor.view(tensor.shape[0], -1), 16 // tensor.itemsize
    width, (row, column) = matrix.shape[1], matrix.stride()
    if column == 1 and not (width % unit or row % unit or tensor.data_ptr() % 16):
        return unit, (width // unit, row // unit, 1)
    return 1, (width, row, column)


def gatherer(given: Sequence[torch.Tensor]) -> Gather:
    """Prepare for some tensors that can be viewed as matrices, and are not empty. It holds while they keep their
    shapes, strides and memory."""
    if len(given) > MOST_TENSORS:
        some, others = gatherer(given[:MOST_TENSORS]), gatherer(given[MOST_TENSORS:])
        return lambda *batch: some(*batch) + others(*batch)
    tensors, height = tuple(given), min(map(len, given))
    units, shapes = zip(*map(_in_units, tensors), strict=True)
    variant = units, shapes, tuple((tensor.dtype, tensor.data_ptr() % 16 == 0) for tensor in tensors)
    rows = [(tensor.new_empty, tensor.shape[1:], shape[0]) for tensor, shape in zip(tensors, shapes, strict=True)]

    def gather(indices: torch.Tensor, first: int, count: int) -> list[torch.Tensor]:
        outs, programs = [], 0
        for new, row, width in rows:
            outs.append(new(count, *row))
            programs -= -count * width // BLOCK
        arguments = tuple(outs), tensors, shapes, first, count, height, units, BLOCK
        launch(_gather_kernel, programs, indices, *arguments, variant=(variant, indices.data_ptr() % 16))
        return outs

    return gather
