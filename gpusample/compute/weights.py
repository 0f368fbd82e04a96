"""Builds the order of per-item weights on a device."""

import torch

from ..basics.tracers import uncompiled
from ..devices import choice
from ..devices.choice import ON_CPU, Target
from ..orders.base import Order
from ..orders.weighted import AliasOrder, RaceOrder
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
