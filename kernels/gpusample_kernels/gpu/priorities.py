"""Priorities that change, in a sum tree."""

import itertools

import torch
import triton
import triton.language as tl

from .. import spec
from ..spec import level_sizes
from ._jit import kernel, launch, offsets_below, share, store, u64
from .bits import philox
from .sums import BLOCK, FANOUT_BITS, descend, nodes_at, value_of
from .weights import load_bits, widened

LARGEST_PRIORITY = tl.constexpr(spec.LARGEST_PRIORITY)
BAD_INDEX = tl.constexpr(spec.BAD_INDEX)
BAD_PRIORITY = tl.constexpr(spec.BAD_PRIORITY)
NO_PRIORITY = tl.constexpr(spec.NO_PRIORITY)

# An update goes through these steps, and then one for each level of sums. Each must end before the next begins.
CHECK, CLAIM, SET = map(tl.constexpr, range(3))
UPDATE_BLOCK = 256
MOST_PROGRAMS = tl.constexpr(1024)
MOST_IN_ONE_LAUNCH = 4096  # slots. One program takes all the steps, between barriers. More need a launch for each step


@triton.jit
def _report(status_ptr: tl.tensor, fault: tl.tensor, place: tl.tensor, value: tl.tensor) -> None:
    first = tl.load(status_ptr + 1) == 0
    tl.debug_barrier()  # every thread has read it
    tl.store(status_ptr + 1, fault, mask=first)
    tl.store(status_ptr + 2, place, mask=first)
    tl.store(status_ptr + 3, value, mask=first)


@triton.jit
def _set_leaves(
    tree_ptr: tl.tensor, indices_ptr: tl.tensor, priorities_ptr: tl.tensor, places: tl.tensor, count: tl.tensor,
    size: tl.tensor, step: tl.tensor,
) -> None:  # fmt: skip
    """When an index repeats, the last update wins. First each writes -1 - its place to the leaf, and the least stays.
    No priority has such bits, so in the next step the update that finds its own number there writes its priority."""
    slots, tickets = tl.load(indices_ptr + places, places < count, -1), -1 - places
    leaf_ptr, mask = tree_ptr.to(tl.pointer_type(tl.int64)) + slots, u64(slots) < u64(size)  # another stream may write
    if step == CLAIM:
        tl.atomic_min(leaf_ptr, tickets, mask)
    else:
        won = mask & (tl.load(leaf_ptr, mask, 0, volatile=True) == tickets)
        tl.store(leaf_ptr, widened(load_bits(priorities_ptr + places, won)).to(tl.int64), won)


@kernel
def _update_kernel(
    tree_ptr: tl.tensor, status_ptr: tl.tensor, bad_ptr: tl.tensor, indices_ptr: tl.tensor, priorities_ptr: tl.tensor,
    count: tl.uint64, size: tl.uint64, first_step: tl.uint64, end_step: tl.uint64, start: tl.uint64,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`start` is where the level begins that the first step reads. `bad_ptr` has each program's first bad place."""
    end, leaves, step = count.to(tl.int64), size.to(tl.int64), first_step.to(tl.int64)
    level_ptr = tree_ptr + start.to(tl.int64)
    own, stride = tl.program_id(0).to(tl.int64) * BLOCK, tl.num_programs(0).to(tl.int64) * BLOCK
    if step == CHECK:
        first, bad = own, end
        while first < end:
            places = first + tl.arange(0, BLOCK)
            wrong = widened(load_bits(priorities_ptr + places, places < end)) > tl.full([], LARGEST_PRIORITY, tl.uint64)
            wrong |= u64(tl.load(indices_ptr + places, places < end, 0)) >= u64(size)
            bad, first = tl.minimum(bad, tl.min(tl.where(wrong, places, end))), first + stride
        tl.store(bad_ptr + tl.program_id(0), bad)
        tl.debug_barrier()
        step += 1
    programs = tl.arange(0, MOST_PROGRAMS)
    bad = tl.min(tl.load(bad_ptr + programs, programs < tl.num_programs(0), end))
    while step < end_step.to(tl.int64):
        if (bad < end) & (step == CLAIM) & (own == 0):
            index, priority = tl.load(indices_ptr + bad), tl.load(priorities_ptr + bad).to(tl.float64)
            outside = u64(index) >= u64(size)
            value = tl.where(outside, index, priority.to(tl.int64, bitcast=True))
            _report(status_ptr, tl.where(outside, BAD_INDEX, BAD_PRIORITY).to(tl.int64), bad, value)
        first, level = tl.where(bad < end, end, own), tl.maximum(step - SET, 1)
        below, nodes = nodes_at(leaves, level - 1), nodes_at(leaves, level)
        while first < tl.where(step > SET, tl.minimum(end, nodes), end):
            places = first + tl.arange(0, BLOCK)
            if step <= SET:
                _set_leaves(tree_ptr, indices_ptr, priorities_ptr, places, end, size, step)
            else:  # the slots' ancestors, or the whole level if that is less
                node = tl.load(indices_ptr + places, places < tl.where(end < nodes, end, 0), 0) >> (FANOUT_BITS * level)
                node = tl.minimum(u64(tl.where(end < nodes, node, places)), u64(nodes - 1)).to(tl.int64)
                tl.store(level_ptr + below + node, value_of(level_ptr, below, node, 1))
            first += stride
        tl.debug_barrier()
        step, level_ptr = step + 1, level_ptr + tl.where(step > SET, below, 0)


def update_priorities(
    tree: torch.Tensor, status: torch.Tensor, size: int, positions: torch.Tensor, weights: torch.Tensor
) -> None:
    """Give the leaves at `positions` those weights; the last wins. If any is bad, change none, and report it."""
    count, levels = positions.shape[0], level_sizes(size)
    programs = 1 if count <= MOST_IN_ONE_LAUNCH else min(-(-count // UPDATE_BLOCK), MOST_PROGRAMS.value)
    arguments = tree, status, status.new_empty(programs), positions, weights, count, size
    starts = [0, 0, 0, 0, *itertools.accumulate(levels[:-1], initial=size)][:-1]
    together = len(starts) if programs == 1 else 1
    for step in range(0, len(starts), together):
        steps = step, step + together, starts[step]
        launch(_update_kernel, programs, *arguments, *steps, UPDATE_BLOCK, num_warps=UPDATE_BLOCK // 32)


@kernel
def _priority_draws_kernel(
    out_ptr: tl.tensor, shares_ptr: tl.tensor, tree_ptr: tl.tensor, status_ptr: tl.tensor,
    count: tl.uint64, size: tl.uint64, root: tl.uint64, height: tl.uint64, key: tl.uint64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, mine = share(count, BLOCK)
    number, root_ptr = u64(tl.load(status_ptr)) + first + offsets_below(mine, BLOCK), tree_ptr + root.to(tl.int64)
    node = descend(root_ptr, tree_ptr, size, height, philox(u64(key), number, tl.zeros_like(number))[0], 0)
    store(out_ptr, first, mine, node, BLOCK)
    store(shares_ptr, first, mine, tl.load(tree_ptr + node) / tl.load(root_ptr), BLOCK)


@kernel
def _count_kernel(status_ptr: tl.tensor, tree_ptr: tl.tensor, count: tl.uint64, root: tl.uint64) -> None:
    """The count is kept on the device, so that a CUDA graph draws anew each time that it is replayed."""
    drawn, zero = tl.load(status_ptr), tl.zeros([], tl.int64)
    if tl.load(tree_ptr + root.to(tl.int64)) > 0:
        tl.store(status_ptr, drawn + count.to(tl.int64))
    else:
        _report(status_ptr, zero + NO_PRIORITY, zero, zero)


def priority_draws(
    out: torch.Tensor, shares: torch.Tensor, tree: torch.Tensor, status: torch.Tensor, size: int, key: int
) -> None:
    """The next draws and their probabilities. They are counted in `status`, unless all priorities are 0."""
    count, root, height = out.shape[0], tree.shape[0] - 1, len(level_sizes(size))
    launch(_priority_draws_kernel, -(-count // BLOCK), out, shares, tree, status, count, size, root, height, key, BLOCK)
    launch(_count_kernel, 1, status, tree, count, root, num_warps=1)
