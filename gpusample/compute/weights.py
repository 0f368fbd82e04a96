"""Checks per-item weights on a device, and prepares or makes their draws."""

import torch

from gpusample_kernels.spec import Counter, Span, Verdict, WeightsChanged

from ..basics import seeds
from ..basics.checks import InvalidInput
from ..basics.tracers import refuse_capture, uncompiled
from ..devices import choice
from ..devices.choice import ON_CPU, Target
from ..orders.base import Kernels, Order
from ..orders.weighted import AliasOrder, RaceOrder, too_many_to_sort
from ..orders.weights import refuse_bad
from . import dispatch
from .dispatch import Job
from .engines import allow_fallback

_BAD_WEIGHTS = (
    "gpusample.multinomial got a weight that is negative, infinite or NaN, or too few positive ones. Call it outside "
    "any CUDA graph and without non_blocking=True to learn which"
)


def accepted(verdict: Verdict, non_blocking: bool, message: str) -> bool:
    """A kernel's verdict on its input. With `non_blocking` the GPU asserts it, and the host does not wait."""
    if isinstance(verdict, bool):
        return verdict
    if non_blocking and verdict.is_cuda:
        torch._assert_async(verdict if verdict.numel() == 1 else verdict.all(), message)
        return True
    return bool(verdict.cpu().numpy().all())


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
    return dispatch.run(
        kind.families, target, lambda engine: kind(engine.kernels, weights.to(engine.device, copy=copy), num_samples)
    )


def _refuse(weights: torch.Tensor, needed: int, row: int | None = None) -> None:
    """Say what a kernel found wrong with a vector of weights, or with a matrix's row."""
    name = "weights" if row is None else f"weights[{row}]"
    refuse_bad(weights, name)
    if row is not None and (weights.double() / 2).sum() >= 2.0**1023 * (
        1 - 2.0**-40
    ):  # some order of adding would overflow
        raise InvalidInput(f"the sum of {name} is too large for a float64: scale that row down")
    if (positives := int(weights.count_nonzero())) < needed:
        few = f"only {positives} weights are positive" if row is None else f"{name} has only {positives} positive ones"
        raise InvalidInput(f"num_samples is {needed}, but {few}: draw fewer, or pass replacement=True")
    raise WeightsChanged


def alias_table(weights: torch.Tensor, target: Target, non_blocking: bool = False) -> torch.Tensor:
    """On the device that built it."""
    table, verdict = dispatch.call("alias_table", target, non_blocking, weights)
    if not accepted(verdict, non_blocking, _BAD_WEIGHTS):
        _refuse(weights, 1)
    return table


def alias_job(table: torch.Tensor, seed: int, counter: Counter) -> Job:
    """One epoch of draws from a table."""
    key = seeds.key(b"alias", seed)

    def write(kernels: Kernels, out: torch.Tensor, first: int) -> None:
        kernels.alias_draws(out, table.to(out.device), key, Span(0, first, 1, 2**63), None, counter)

    return Job(("alias",), write)


def draws(
    weights: torch.Tensor,
    count: int,
    replacement: bool,
    seed: int,
    counter: Counter,
    target: Target,
    non_blocking: bool,
) -> torch.Tensor:
    """At least one from a vector or from each row, with no table, on the device that computed them."""
    size = weights.shape[-1]
    if count > size and not replacement:
        if weights.ndim == 1 and not (non_blocking and weights.is_cuda):
            _refuse(weights, count)
        have = "each row has" if weights.ndim == 2 else "there are"
        raise InvalidInput(f"num_samples is {count}, but {have} {size} weights: draw fewer, or pass replacement=True")
    if weights.ndim == 2:
        keys = seeds.key(b"row sums", seed), seeds.key(b"row race", seed)
        drawn, verdict = dispatch.call("row_draws", target, non_blocking, weights, count, replacement, *keys, counter)
    else:
        name, purpose = ("few_draws", b"alias") if replacement else ("race", b"race")
        if not replacement and (error := too_many_to_sort(size, target.device)):
            allow_fallback(error, target)
            target = ON_CPU
        drawn, verdict = dispatch.call(name, target, non_blocking, weights, count, seeds.key(purpose, seed), counter)
    if not accepted(verdict, non_blocking, _BAD_WEIGHTS):
        if weights.ndim == 1:
            _refuse(weights, 1 if replacement else count)
        row = int(verdict.bool().byte().argmin())
        _refuse(weights[row], 1 if replacement else count, row)
    return drawn
