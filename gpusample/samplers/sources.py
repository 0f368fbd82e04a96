"""What a mixture makes of the sizes, datasets and samplers that it is given."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..basics import callers, checks
from ..orders.base import Order
from ..orders.chunks import ChunkOrder
from ..orders.composed import Batched, Recut
from ..orders.lanes import Lanes
from ..orders.mixture.sources import Nested
from ..orders.permutation import SliceOrder
from ..reading.ranks import WHOLE
from ..reading.schedule import Schedule, sampler_of, schedule_of
from .base import Sampler
from .iteration import refuse_override


def _settings(schedule: Schedule, batches: Any) -> tuple[Any, ...]:
    schedule.refresh()
    return schedule.order, schedule.seed, getattr(batches, "batch_size", None)


def _still_the_same(number: int, settings: Callable[[], Any], before: Any) -> None:
    if settings() != before:
        raise ValueError(
            f"the sampler in sizes[{number}] has been given new weights, seed or batch size, which its MixtureSampler "
            "does not follow. To change weights during a run, give each part a source of its own and use stages="
        )


def uncut(schedule: Schedule) -> Order:
    return schedule.order.source if isinstance(schedule.order, Recut) else schedule.order


def _order_of(source: Any) -> Order | None:
    """The order that a mixture reads, if this is a sampler that can be a source."""
    if not isinstance(sampler := sampler_of(source), Sampler) or type(sampler).__iter__ is not Sampler.__iter__:
        return None
    (schedule := schedule_of(sampler)).refresh()
    order = uncut(schedule)
    if schedule.presharded != WHOLE or not order.dataset_size or order.yields == "items":
        return None
    if sampler is source:
        return order
    refuse_override(source)
    if order.numbered:
        raise TypeError(f"a mixture cannot read batches of {order.yields}: mix the samplers, and batch the mixture")
    return Batched(order, checks.integer("batch_size", source.batch_size, 1), source.drop_last)


def _kind(order: Order | None) -> str:
    tokens = f" of {order.sequence_length} tokens" if order and order.sequence_length else ""
    return order.yields + tokens if order else "only a size"


def read_sources(given: Any, lanes: int) -> tuple[list[int], dict[int, Nested], list[Any]]:
    """The sources' sizes, the orders of those that have their own, and what watches those for changes."""
    samplers = torch.utils.data.Sampler, torch.utils.data.DataLoader
    if not isinstance(given, list | tuple):
        counts = checks.sizes_of(given)
        if any(isinstance(one, samplers) for one in getattr(given, "datasets", given)):
            raise TypeError(
                f"sizes is a {type(given).__name__} of samplers, which would be taken for their len(): pass a list or "
                "a dict of them, or of their sizes if those are meant"
            )
        return counts, {}, []
    sizes, nested, refreshers = list(given), {}, []
    orders = {i: _order_of(one) for i, one in enumerate(given) if type(one) is not int and isinstance(one, samplers)}
    if any(order and order.numbered for order in orders.values()):
        kinds = [_kind(orders.get(i)) for i in range(len(given))]
        if other := next((i for i, kind in enumerate(kinds) if kind != kinds[0]), 0):
            raise TypeError(
                f"sizes[0] gives {kinds[0]}, but sizes[{other}] gives {kinds[other]}. A mixture's sources must all "
                "give indices, or all be gpusample's batch samplers, or all be PackingSamplers of one sequence_length"
            )
    for i, order in orders.items():
        if order is None:
            if not isinstance(given[i], Sampler) or given[i]:
                raise TypeError(
                    f"sizes[{i}] is a {type(given[i]).__name__}, of which a mixture could use only the len(). Give the "
                    "dataset instead (a Subset for some indices), or a gpusample sampler that was built for the whole "
                    "dataset, or that len() if it is meant"
                )
            continue
        schedule = schedule_of(given[i])
        if schedule.progress.now().point != (0, 0):
            raise ValueError(
                f"the sampler in sizes[{i}] is not at its start, and a mixture would read it from there again: give a "
                "new one. To add sources to a run, it must be a MixtureSampler from the first step, if only of one"
            )
        sizes[i] = order.dataset_size
        if isinstance(order, SliceOrder) and order.is_one_shuffle:  # the same as giving its size
            continue
        if lanes > 1 and isinstance(order, ChunkOrder):
            order = ChunkOrder(order.sizes, order.window, Lanes.checked(lanes))
        elif order.lanes and order.lanes.total > 1:
            callers.warn(
                f"the lanes of sizes[{i}] do not keep to their ranks inside a mixture: every rank reads every chunk, "
                "and needs room for all lanes' windows. Give lanes= and workers= to the gpusample mixture instead"
            )
        nested[i] = Nested(order, schedule.seed if schedule.seeded else None)
        settings = functools.partial(_settings, schedule, given[i] if isinstance(order, Batched) else None)
        refreshers.append(functools.partial(_still_the_same, i, settings, settings()))
    return checks.sizes_of(sizes), nested, refreshers
