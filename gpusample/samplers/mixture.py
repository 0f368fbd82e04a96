"""The mixture sampler."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch

from ..basics import arrays, callers, checks, tracers
from ..basics.text import aligned
from ..compute.dispatch import lookup
from ..devices.choice import CPU
from ..diagnostics.loops import watch_of
from ..orders.lanes import Lanes
from ..orders.mixture.order import MixtureOrder
from ..orders.mixture.sources import Sources, labels_of
from ..orders.weights import powers, source_weights
from ..reading.state import State
from .attributes import Fixed, argument
from .base import Sampler, is_stream, schedule_from, with_common_arguments
from .sources import read_sources, uncut


def _shares(sources: Sources, weights: Any, alpha: float | None) -> list[Any]:
    sizes = sources.lengths
    if weights is not None:
        if alpha is not None:
            raise ValueError(f"got both weights and alpha={alpha}: give only one")
        return source_weights(sources.listed(weights), len(sizes))
    if alpha is None or checks.real("alpha", alpha) == 1:
        return sizes
    raised = iter(powers([size for size in sizes if size], float(alpha)).tolist())
    return [next(raised) if size else 0.0 for size in sizes]


@with_common_arguments
class MixtureSampler(Sampler):
    """Indices into sources laid end to end, in exact shares that may change during a run.

    A source repeats nothing until it is used up, unless it is a sampler whose own order does.

    Args:
        sizes: A list of sizes or datasets, a dict of them by name, or a `ConcatDataset`. A source may also be a
            gpusample sampler of its dataset, which then chooses that source's items. If all are batch samplers, or
            all are `PackingSampler`s, a sample is a batch or a sequence from one source.
        weights: Each source's share, as a list or by name. One that is left out has 0. By default they follow size.
        alpha: In place of `weights`, let shares follow size to this power.
        num_samples: The samples in an epoch, counting all ranks. By default, the total size.
        stages: {position: weights} to change to, where a position counts all ranks' samples since the run began. A
            stage takes effect within 1,024 samples for each lane. Each source goes on from where it was.
        lanes: How many mixtures run side by side. If the world size divides it, ranks read different chunks.
        workers: The loader's `num_workers`, or a multiple of it. Each worker then gets lanes of its own.
        global_batch_size: The loader's batch size times the ranks, which `workers` needs. A multiple of `lanes`.
        (common)

    Example:
        >>> sampler = gpusample.MixtureSampler([1000, 10], [3, 1], num_samples=40, seed=7)
        >>> sorted(index for index in sampler if index >= 1000) == list(range(1000, 1010))
        True
    """

    weights = Fixed("They are those that it starts with. Make a new one with stages=, or call reweight(weights)")
    stages = Fixed("Call reweight(weights), or make a new one with stages= and load this one's state")
    lanes, workers, global_batch_size = argument("lanes"), argument("workers"), argument("global_batch_size")
    names = argument("sizes", doc="The sources' names, if they were given as a dict, and otherwise None.")
    alpha = Fixed("It gave the first weights. Call reweight(weights)")

    def __init__(
        self,
        sizes: Any,
        weights: Any = None,
        *,
        alpha: float | None = None,
        num_samples: int | None = None,
        stages: Mapping[int, Any] | None = None,
        lanes: int = 1,
        workers: int = 1,
        global_batch_size: int | None = None,
        **common: Any,
    ) -> None:
        spread, named = Lanes.checked(lanes, workers, global_batch_size), isinstance(sizes, Mapping)
        counts, nested, refreshers = read_sources(list(sizes.values()) if named else sizes, spread.total)
        sources = Sources(counts, nested, labels_of(sizes), named)
        length = None if num_samples is None else checks.integer("num_samples", num_samples)
        shares = _shares(sources, weights, alpha)
        order = MixtureOrder(sources, shares, length, stages, spread if spread.total > 1 else None)
        order.takes_saved_length = length is None and is_stream(common)
        for late in () if is_stream(common) else order.planned:
            if late.position < order.length <= late.start:
                callers.warn(
                    f"stages[{late.position}] of this gpusample mixture gets no samples in the first epoch, since the "
                    f"next stretch begins at {late.start}. Give it position {order.stretch_start(late.position)}"
                )
        if order.lanes and weights is alpha is num_samples is None and not is_stream(common):
            raise ValueError(
                "an epoch of a mixture with lanes cannot be every item once: its end falls inside each lane's shuffle, "
                "so some items would come twice and others only later. For every item once, use one ChunkSampler of "
                f"all the sources' chunks. Otherwise pass endless=True, or num_samples={order.length}"
            )
        own: dict[str, Any] = {"weights": tuple(shares), "names": tuple(sizes) if named else None}
        own |= {"lanes": lanes, "workers": workers, "global_batch_size": global_batch_size}
        vars(self).update(own | vars(self))  # a subclass may have its own
        super().__init__(schedule_from(order, common))
        self._schedule.refreshers += refreshers

    @property
    def _mixture(self) -> MixtureOrder:
        return cast(MixtureOrder, uncut(self._schedule))

    @property
    def consumed(self) -> int:
        """All ranks' samples since the run began, up to the state's place. `stages` counts the same."""
        (epoch, position), length = self._schedule.progress.now().point, self._schedule.order.length
        return epoch * length + (position if self._schedule.endless else min(position, length))

    def state_dict(self) -> State:
        watch_of(self).comparison.reweighting(self._schedule, self.consumed)
        return super().state_dict()

    def reweight(self, weights: Any) -> int:
        """Add a stage at `consumed`, which the state then carries. Every rank must make the same call at the same step.

        Args:
            weights: Each source's share, as a list or by name. They hold until the next stage.

        Returns:
            The position at which they take effect, which is within 1,024 samples for each lane.
        """
        schedule, consumed = self._schedule, self.consumed
        watch_of(self).steering(schedule)
        order = self._mixture.reweighted(consumed, weights)
        watch_of(self).comparison.reweighting(schedule, consumed, order.reweights[-1].text.partition(":")[2])
        schedule.set_order(order)
        schedule.progress.reorder(schedule.order)
        return order.reweights[-1].start

    @tracers.uncompiled
    def counts(self, at: int | None = None) -> Any:
        """Count each source's samples since the run began, over all ranks.

        Args:
            at: The position to count up to, past or future. By default, `consumed`.

        Returns:
            A list, or for named sources a dict. It sums to `at`, so it includes what was skipped or dropped, and no
            padding.
        """
        schedule, order = self._schedule, self._mixture
        at = checks.integer("at", self.consumed if at is None else at)
        followed = schedule.progress.now().followed
        seed = followed.shard.seed if followed and not followed.finished else self.seed
        found = order.counts(seed, at, functools.partial(lookup, schedule.target(order), CPU))
        return dict(zip(order.sources.labels, found.tolist(), strict=True)) if order.sources.named else found.tolist()

    def locate(self, indices: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Find where indices came from.

        Args:
            indices: An index of the mixture, or a list, array or tensor of them. Of packed sequences, their documents.

        Returns:
            Each one's source number, and its index within that source, as int64 tensors of the same shape and device.
        """
        values, sources = arrays.as_tensor("indices", indices), self._mixture.sources
        checks.integers("indices", values)
        values, starts = values.long().contiguous(), torch.tensor(sources.starts, device=values.device)
        for extreme in values.aminmax() if values.numel() else ():
            checks.integer("indices", extreme, 0, sources.bound - 1, IndexError)
        numbers = torch.searchsorted(starts, values, right=True) - 1
        return numbers, values - starts[numbers]

    def summary(self, names: Sequence[str] | None = None) -> str:
        """Describe the mixture.

        Args:
            names: A name for each source. By default its own, or its number.

        Returns:
            A table with each source's size and share, and its samples and passes in an epoch of all ranks. With stages
            there is one for each, and the last counts to the end of the epoch in which it begins.
        """
        order, epoch, tables = self._mixture, self._schedule.order.length, []
        sizes, staged = order.sources.lengths if order.numbered else order.sources.sizes, len(order.stages) > 1
        if names is not None and len(names) != len(sizes):
            raise ValueError(f"got {len(names)} names for {len(sizes)} sources")
        labels = order.sources.labels if names is None else names
        ends = [*(stage.start for stage in order.stages[1:]), (order.stages[-1].start // (epoch or 1) + 1) * epoch]
        for stage, end in zip(order.stages, ends, strict=True):
            unit, total = "" if staged else "/epoch", sum(stage.weights)
            rows = [("source", "size", "share", f"samples{unit}", f"passes{unit}")]
            for name, size, weight in zip(labels, sizes, stage.weights, strict=True):
                samples = (end - stage.start) * weight / total
                amount = f"{samples:,.0f}" if samples >= 100 else f"{samples:.3g}"
                share, passes = f"{100 * weight / total:.4g}%", f"{samples / (size or 1):.4g}"
                rows.append((str(name), f"{size:,}", share, amount, passes))
            title = f"samples {stage.start:,} to {end:,}" + ", and the same shares after that" * (end == ends[-1])
            tables.append(f"{title}\n" * staged + aligned(rows))
        return "\n\n".join(tables)
