"""Endless sequences that belong to one rank."""

from typing import Any

from ..basics import checks
from ..devices.choice import Device
from ..orders.permutation import SliceOrder
from ..reading.ranks import Ranks, Stride
from ..reading.schedule import Schedule
from ..samplers.base import Sampler


def stride(start: int | None, step: int | None) -> Stride:
    """What is not given is this process's rank, or the world size, now."""
    (ranks := Ranks(None, None)).arguments = "start= and step="
    rank, world = ranks.resolve(iterating=True) if start is None or step is None else (0, 1)
    start, step = rank if start is None else start, world if step is None else step
    return Stride(checks.integer("start", start), checks.integer("step", step, 1, checks.MAX_RANKS))


class SliceSampler(Sampler):
    """Pass after pass over `count` of the items start::step. `outer` and `inner` are those of `SliceOrder`.

    The state counts this rank's samples. It leaves out `start`, so one rank's state resumes them all.
    """

    def __init__(
        self, size: int, cut: Stride, count: int, outer: bool, inner: bool, seed: int, device: Device | None
    ) -> None:
        if not count:
            raise ValueError(f"the slice {cut.start}::{cut.step} of {size} items is empty: there is nothing to yield")
        description = f"slice size={size} num_replicas={cut.step} outer={outer} inner={inner}"
        order = SliceOrder(description, count, count, size if outer else 0, inner, *cut, dataset_size=size)
        options: dict[str, Any] = {"seed": seed, "endless": True, "device": device, "presharded": cut}
        super().__init__(Schedule(order, Ranks(0, 1), succession="same_epoch", **options))

    def set_epoch(self, epoch: int) -> None:
        """Does nothing: the originals have no epochs.

        Args:
            epoch: Ignored.
        """
