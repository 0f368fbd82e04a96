"""The mixture sampler."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from gpusample_kernels.spec import WINDOW

from ..basics import callers, checks, tracers
from ..basics.text import aligned
from ..compute.dispatch import lookup
from ..devices.choice import CPU, Device
from ..orders.base import Order
from ..orders.composed import Batched, Recut
from ..orders.mixture.order import MixtureOrder, Nested, lengths_of
from ..orders.weights import powers, source_weights
from ..reading.ranks import WHOLE
from ..reading.schedule import Schedule, sampler_of, schedule_of
from .attributes import Fixed, Ignored
from .base import Sampler, schedule_from, with_common_arguments
from .iteration import refuse_override


def _settings(schedule: Schedule, batches: Any) -> tuple[Any, ...]:
    schedule.refresh()
    return schedule.order, schedule.seed, getattr(batches, "batch_size", None)


def _still_the_same(number: int, settings: Callable[[], Any], before: Any) -> None:
    if settings() != before:
        callers.warn(
            f"the sampler in sizes[{number}] has been given new weights, seed or batch size, which its MixtureSampler "
            "does not follow. To change weights during a run, give each part a source of its own and use stages="
        )


def _order_of(source: Any) -> Order | None:
    """The order that a mixture reads, if this is a sampler that can be a source."""
    if not isinstance(sampler := sampler_of(source), Sampler):
        return None
    (schedule := schedule_of(sampler)).refresh()
    order = schedule.order.source if isinstance(schedule.order, Recut) else schedule.order
    if schedule.presharded != WHOLE or not order.dataset_size or order.yields == "items":
        return None
    if sampler is source:
        return order
    refuse_override(source)
    if order.numbered:
        raise TypeError(f"a mixture cannot read batches of {order.yields}: mix the samplers, and batch the mixture")
    return Batched(order, checks.integer("batch_size", source.batch_size, 1), source.drop_last)


def _sources(given: Any) -> tuple[list[int], dict[int, Nested], list[Any]]:
    """The sources' sizes, the orders of those that have their own, and what watches those for changes."""
    if not isinstance(given, list | tuple):
        return checks.sizes_of(given), {}, []
    sizes, nested, refreshers = list(given), {}, []
    samplers = torch.utils.data.Sampler, torch.utils.data.DataLoader
    orders = {i: _order_of(one) for i, one in enumerate(given) if type(one) is not int and isinstance(one, samplers)}
    if any(order and order.numbered for order in orders.values()):
        kinds = [order.yields if (order := orders.get(i)) else "indices" for i in range(len(given))]
        if other := next((i for i, kind in enumerate(kinds) if kind != kinds[0]), 0):
            raise TypeError(
                f"sizes[0] gives {kinds[0]}, but sizes[{other}] gives {kinds[other]}. A mixture's sources must all "
                "give indices, or all be gpusample's batch samplers, or all be PackingSamplers of one sequence_length"
            )
    for i, order in orders.items():
        if order is None:
            if not isinstance(given[i], Sampler) or given[i]:
                callers.warn(
                    f"sizes[{i}] is a {type(given[i]).__name__}, of which a mixture uses only the len(): it shuffles "
                    "that many items. Give the dataset instead (a Subset for some indices), or a gpusample sampler "
                    "that was built for the whole dataset"
                )
            continue
        schedule = schedule_of(given[i])
        if schedule.progress.now().point != (0, 0):
            callers.warn(
                f"the sampler in sizes[{i}] is not at its start, but a mixture reads it from its start. To add "
                "sources to a run, it must be a MixtureSampler from the first step, if only of one source"
            )
        sizes[i] = size = order.dataset_size
        if order.description == f"shuffle size={size} num_samples={size}":  # what a source gets anyway
            continue
        nested[i] = Nested(order, schedule.seed if schedule.seeded else None)
        settings = functools.partial(_settings, schedule, given[i] if isinstance(order, Batched) else None)
        refreshers.append(functools.partial(_still_the_same, i, settings, settings()))
        if getattr(order, "lanes", 1) > 1:
            callers.warn(
                f"the lanes of sizes[{i}] do not keep to their ranks inside a mixture: every rank reads every chunk, "
                "and needs room for all lanes' windows. Use lanes=1 there"
            )
    return checks.sizes_of(sizes), nested, refreshers


def _shares(sizes: list[int], weights: Any, alpha: float | None) -> list[float] | list[int]:
    if weights is not None:
        if alpha is not None:
            raise ValueError(f"got both weights and alpha={alpha}: give only one")
        return source_weights(weights, len(sizes))
    if alpha is None or checks.real("alpha", alpha) == 1:
        return sizes
    raised = iter(powers([size for size in sizes if size], float(alpha)).tolist())
    return [next(raised) if size else 0.0 for size in sizes]


@with_common_arguments
class MixtureSampler(Sampler):
    """Indices into sources laid end to end, in exact shares that may change during a run.

    A source repeats nothing until it is used up, unless it is a sampler whose own order does.

    Args:
        sizes: A list of sizes or datasets, or a `ConcatDataset`. In a list, a source may also be a gpusample sampler
            of its dataset, which then chooses that source's items. If all are batch samplers, or all are
            `PackingSampler`s, a sample is a batch or a sequence from one source.
        weights: Each source's share. By default, shares follow size.
        alpha: In place of `weights`, let shares follow size to this power.
        num_samples: The samples in an epoch, counting all ranks. By default, the total size.
        stages: {position: weights} to change to, where a position counts all ranks' samples since the run began. A
            stage takes effect within 1,024 samples, and each source goes on from where it was.
        (common)

    Example:
        >>> sampler = gpusample.MixtureSampler([1000, 10], [3, 1], num_samples=40, seed=7)
        >>> sorted(index for index in sampler if index >= 1000) == list(range(1000, 1010))
        True
    """

    weights = Fixed("They are those that it starts with. Make a new one with stages=, and load this one's state")
    stages = Ignored("Make a new one with stages=, and load this one's state")

    def __init__(
        self,
        sizes: Any,
        weights: Any = None,
        *,
        alpha: float | None = None,
        num_samples: int | None = None,
        stages: Mapping[int, Any] | None = None,
        seed: int | None = None,
        generator: torch.Generator | None = None,
        rank: int | None = None,
        num_replicas: int | None = None,
        group: Any = None,
        drop_last: bool = False,
        pad: bool = True,
        endless: bool = False,
        epoch_size: int | None = None,
        device: Device | None = "auto",
        block_size: int | None = None,
    ) -> None:
        sizes, nested, refreshers = _sources(sizes)
        length = None if num_samples is None else checks.integer("num_samples", num_samples)
        shares = _shares(lengths_of(sizes, nested), weights, alpha)
        self._mixture = order = MixtureOrder(sizes, shares, length, stages, nested)
        vars(self).setdefault("weights", tuple(shares))  # a subclass may have its own
        vars(self).setdefault("stages", None if stages is None else dict(stages))
        schedule = schedule_from(order, locals())
        schedule.refreshers += refreshers
        super().__init__(schedule)

    @tracers.uncompiled
    def counts(self) -> list[int]:
        """Count what has been read, up to the place that `state_dict` gives.

        Returns:
            Each source's samples since the run began, over all ranks. Their sum is the position that `stages` counts,
            so it includes what was skipped or dropped, and no padding.
        """
        schedule, order, state = self._schedule, self._mixture, self._schedule.state_dict()
        drawn, seed = state["epoch"] * schedule.order.length + state["position"], state["seed"]
        epoch, position = divmod(checks.integer("epoch * num_samples + position", drawn), order.length or 1)
        begun = position % WINDOW  # of the newest window
        rest = lookup(schedule.target(order), CPU, order, seed, epoch, range(position - begun, position)).numpy()
        sources = order.sources_of(rest)
        return (order.dealt(seed, drawn - begun) + np.bincount(sources, minlength=len(order.sizes))).tolist()

    def summary(self, names: Sequence[str] | None = None) -> str:
        """Describe the mixture.

        Args:
            names: A name for each source. By default, its number.

        Returns:
            A table with each source's size and share, and its samples and passes in an epoch of all ranks. With stages
            there is one for each, and all but the last count the whole stage in place of an epoch.
        """
        order, tables = self._mixture, []
        sizes = order.lengths if order.numbered else order.sizes
        if names is not None and len(names) != len(order.sizes):
            raise ValueError(f"got {len(names)} names for {len(order.sizes)} sources")
        for stage, end in zip(order.stages, [*(stage.start for stage in order.stages[1:]), None], strict=True):
            length, unit = (end - stage.start, "") if end else (self._schedule.order.length, "/epoch")
            rows, total = [("source", "size", "share", f"samples{unit}", f"passes{unit}")], sum(stage.weights)
            for i, (size, weight) in enumerate(zip(sizes, stage.weights, strict=True)):
                samples, name = length * weight / total, str(i if names is None else names[i])
                amount = f"{samples:,.0f}" if samples >= 100 else f"{samples:.3g}"
                rows.append((name, f"{size:,}", f"{100 * weight / total:.4g}%", amount, f"{samples / (size or 1):.4g}"))
            title = f"samples {stage.start:,} to {end:,}\n" if end else f"from sample {stage.start:,} on\n"
            tables.append(title * (len(order.stages) > 1) + aligned(rows))
        return "\n\n".join(tables)
