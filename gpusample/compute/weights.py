"""Checks per-item weights on a device, and prepares or makes their draws."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gpusample_kernels.spec import Counter, Span, WeightsChanged

from ..basics import checks, seeds
from ..basics.checks import InvalidInput
from ..basics.tracers import refuse_capture, uncompiled
from ..devices import choice
from ..devices.choice import ON_CPU, Target
from ..orders.base import Kernels, Order
from ..orders.weighted import AliasOrder, RaceOrder, too_many_to_sort
from ..orders.weights import bad_weights, refuse_bad
from . import dispatch
from .dispatch import Job
from .engines import allow_fallback

_LARGEST_SUM = sys.float_info.max * (1 - 2.0**-40)  # above it, some order of adding would overflow


def with_room(target: Target, weights: torch.Tensor, replacement: bool) -> Target:
    """Where "auto" computes with these weights."""
    scratch = (AliasOrder if replacement else RaceOrder).SCRATCH * weights.numel()
    moves = target.automatic and target.device.type == "cuda" and weights.is_cpu
    return ON_CPU if moves and not choice.has_room(target.device, weights.nbytes + scratch) else target


@uncompiled
def weighted_order(
    weights: torch.Tensor, replacement: bool, num_samples: int | None, target: Target, keep: bool = False
) -> Order:
    """Check the weights and prepare their draws. With `keep`, the order shares no memory with them."""
    kind, target = AliasOrder if replacement else RaceOrder, with_room(target, weights, replacement)
    if target.device.type == "cuda":
        refuse_capture("a sampler must first check its weights")
    copy = keep and not replacement  # an alias table does not refer to its weights
    return dispatch.run(target, lambda engine: kind(engine.kernels, weights.to(engine.device, copy=copy), num_samples))


def _refuse(weights: torch.Tensor, needed: int) -> None:
    """Say what a kernel found wrong with a vector of weights, or with a matrix's first bad row."""
    name, few = "weights", "only {} weights are positive"
    if weights.ndim == 2:
        too_large = ~(weights.sum(1, dtype=torch.float64) < _LARGEST_SUM)
        row = int((too_large | bad_weights(weights).any(1) | (weights.count_nonzero(1) < needed)).byte().argmax())
        weights, name, few = weights[row], f"weights[{row}]", f"weights[{row}] has only {{}} positive ones"
        if too_large[row] and not bad_weights(weights).any():
            raise InvalidInput(f"the sum of {name} is too large for a float64: scale that row down")
    refuse_bad(weights, name)
    if (positives := int(weights.count_nonzero())) < needed:
        raise InvalidInput(
            f"num_samples is {needed}, but {few.format(positives)}: draw fewer, or pass replacement=True"
        )
    raise WeightsChanged


def alias_table(weights: torch.Tensor, target: Target, waits: bool = True) -> torch.Tensor:
    """On the device that built it."""
    table, good = dispatch.call("alias_table", target, waits, weights)
    if not good:
        _refuse(weights, 1)
    return table


def alias_job(table: torch.Tensor, seed: int, counter: Counter, width: int = 2**63) -> Job:
    """One epoch of draws from a table, or with a vector `counter` the first `width` draws of each of its epochs."""
    key = seeds.key(b"alias", seed)

    def write(kernels: Kernels, out: torch.Tensor, first: int) -> None:
        span, epochs = Span(0, first, 1, width), dispatch.brought(counter, out.device)
        kernels.alias_draws(out, table.to(out.device), key, span, None, epochs)

    return Job(write)


def draws(
    weights: torch.Tensor, count: int, replacement: bool, seed: int, counter: Counter, target: Target, waits: bool
) -> torch.Tensor:
    """At least one from a vector or from each row, with no table, on the device that computed them."""
    size = weights.shape[-1]
    if count > size and not replacement:
        if weights.ndim == 1 and (waits or weights.is_cpu):
            _refuse(weights, count)
        have = "each row has" if weights.ndim == 2 else "there are"
        raise InvalidInput(f"num_samples is {count}, but {have} {size} weights: draw fewer, or pass replacement=True")
    if weights.ndim == 2:
        keys = seeds.key(b"row sums", seed), seeds.key(b"row race", seed)
        drawn, good = dispatch.call("row_draws", target, waits, weights, count, replacement, *keys, counter)
    else:
        name, purpose = ("few_draws", b"alias") if replacement else ("race", b"race")
        if size > checks.MOST_SORTED and not replacement and target.device.type == "cuda":
            allow_fallback(too_many_to_sort(size), target)
            target = ON_CPU
        drawn, good = dispatch.call(name, target, waits, weights, count, seeds.key(purpose, seed), counter)
    if not good:
        _refuse(weights, 1 if replacement else count)
    return drawn


def _rows_of(values: torch.Tensor, name: str, starts: torch.Tensor, sizes: torch.Tensor) -> Iterator[torch.Tensor]:
    """The parts of a vector in which a kernel has found fault. It raises at one that lies outside."""
    for row, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
        if min(start, size) < 0 or start + size > len(values):
            raise InvalidInput(f"row {row} has the start {start} and the size {size}, outside the {len(values)} {name}")
        yield values[start : start + size]


def ragged_draws(
    weights: torch.Tensor, starts: torch.Tensor, sizes: torch.Tensor, count: int, replacement: bool, seed: int,
    counter: Counter, target: Target, waits: bool,
) -> torch.Tensor:  # fmt: skip
    """At least one from each row, on the device that computed them."""
    key, bounds = seeds.key(b"ragged sums" if replacement else b"race", seed), (starts, sizes)
    moved = (dispatch.brought(one, target.device, not waits) for one in bounds)
    drawn, good = dispatch.call("ragged_draws", target, waits, weights, *moved, count, replacement, key, counter)
    if good:
        return drawn
    for row, bad in enumerate(_rows_of(bad_weights(weights).cpu(), "weights", starts, sizes)):
        if bad.any():
            place = int(starts[row] + bad.byte().argmax())
            raise InvalidInput(
                f"weights[{place}], in row {row}, is {float(weights[place])}: it must be finite and not negative"
            )
    raise WeightsChanged


def without_excluded(
    drawn: torch.Tensor, table: torch.Tensor, exclusions: Sequence[Any], seed: int, counter: Counter
) -> torch.Tensor:
    """A matrix of draws, mended. `exclusions` is a matrix and two Nones, or else indices, starts and sizes."""
    indices, starts, sizes = (dispatch.brought(one, drawn.device, True) for one in exclusions)
    arguments = table, indices, starts, sizes, seeds.key(b"redraw", seed), counter
    drawn, good = dispatch.call("exclude", Target(table.device), not table.is_cuda, drawn, *arguments)
    if good:
        return drawn
    for row, own in enumerate(indices if starts is None else _rows_of(indices, "indices of exclude", starts, sizes)):
        if len(outside := own[(own < -1) | (own >= len(table))]):
            raise InvalidInput(f"row {row} of exclude has {int(outside[0])}, and the indices are 0 to {len(table) - 1}")
        if starts is not None and (own.diff() < 0).any():
            raise InvalidInput(f"row {row} of exclude is not sorted: sort each row, or pass a matrix padded with -1")
    raise InvalidInput("exclude changed while it was being read: pass a copy of it")
