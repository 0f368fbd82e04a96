"""Checks per-item weights on a device, and prepares or makes their draws."""

import math

import torch

from gpusample_kernels.spec import WeightsChanged

from ..basics import seeds
from ..basics.tracers import uncompiled
from ..devices import choice
from ..devices.choice import ON_CPU, Target
from ..orders.base import Order
from ..orders.weighted import AliasOrder, RaceOrder
from ..orders.weights import refuse_bad
from . import dispatch


@uncompiled
def weighted_order(
    weights: torch.Tensor, replacement: bool, num_samples: int | None, target: Target, keep: bool = False
) -> Order:
    """Check the weights and prepare their draws. With `keep`, the order shares no memory with them."""
    kind = AliasOrder if replacement else RaceOrder
    moves = target.automatic and target.device.type == "cuda" and weights.is_cpu
    if moves and not choice.has_room(target.device, weights.nbytes + kind.SCRATCH * len(weights)):
        target = ON_CPU
    copy = keep and not replacement  # an alias table does not refer to its weights
    return dispatch.run(
        kind.families, target, lambda engine: kind(engine.kernels, weights.to(engine.device, copy=copy), num_samples)
    )


def _refuse_row(weights: torch.Tensor, row: int, total: float, count: int) -> None:
    refuse_bad(weights[row], f"weights[{row}]")
    if total == math.inf:
        raise ValueError(f"the sum of weights[{row}] is too large for a float64: scale that row down")
    if (positives := int(weights[row].count_nonzero())) < count:
        raise ValueError(
            f"num_samples is {count}, but weights[{row}] has only {positives} positive weights: draw fewer, or pass "
            "replacement=True"
        )
    raise WeightsChanged


@uncompiled
def draws_by_row(weights: torch.Tensor, count: int, replacement: bool, seed: int, target: Target) -> torch.Tensor:
    """From each row of a matrix, on the device that computed them. The host waits once, to learn of a bad row."""
    if not replacement and count > weights.shape[1]:
        raise ValueError(
            f"num_samples is {count}, but each row has {weights.shape[1]} weights: draw fewer, or pass replacement=True"
        )
    keys = seeds.key(b"row sums", seed), seeds.key(b"row race", seed)
    drawn, totals = dispatch.run(
        ("row_draws",),
        target,
        lambda engine: engine.kernels.row_draws(weights.to(engine.device), count, replacement, *keys),
    )
    good = (totals > 0) & (totals < math.inf)
    if count > 1 and not replacement:
        good &= drawn[:, -1] >= 0
    if not good.all():
        row = int(good.view(torch.uint8).argmin())
        _refuse_row(weights, row, float(totals[row]), 1 if replacement else count)
    return drawn
