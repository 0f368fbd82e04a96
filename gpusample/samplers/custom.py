"""Sharding, epochs and resuming for anyone's order."""

from typing import Any

from ..basics import relay, seeds
from ..orders.custom import CustomOrder, is_fixed, layers
from ..reading.state import OtherSequence, State
from .attributes import Fixed, argument
from .base import Sampler, schedule_from, with_common_arguments


@with_common_arguments
class CustomSampler(Sampler):
    """Gives your own order sharding, epochs and exact resume. It serves as `sampler=` or as `batch_sampler=`.

    Every rank lists the whole source once for each epoch, with the global generators of torch, NumPy and `random`
    seeded from the seed and the epoch, and restored afterwards. If its items are batches, the ranks take whole
    batches in turn, and the state counts batches.

    Args:
        source: A function of (seed, epoch) that returns an epoch; a list; or any finite sampler or batch sampler,
            which gets `set_epoch`. It must give all ranks' items, and as many in every epoch.
        (common)

    Example:
        >>> sampler = gpusample.CustomSampler(lambda seed, epoch: [epoch, 5, 3, 8], seed=7, rank=0, num_replicas=2)
        >>> list(sampler), list(sampler)
        ([0, 3], [1, 3])
    """

    source, batch_size = argument("source"), Fixed("Its source decides the batches")

    def __init__(self, source: Any, **common: Any) -> None:
        seed, generator = common.get("seed"), common.get("generator")
        given = seeds.check(seed, generator) is not None or generator is not None
        seed = seeds.resolve(seed, generator) if given or not is_fixed(source) else 0
        self.source, self._custom = source, CustomOrder(source, seed)
        schedule = schedule_from(self._custom, common, seed=seed if given else None, generator=None)
        schedule.seed = seed
        super().__init__(schedule)
        for layer in layers(source):
            relay.follow(layer, self)

    def load_state_dict(self, state_dict: State) -> None:
        try:
            return super().load_state_dict(state_dict)
        except OtherSequence as error:
            if error.fields != ["items"]:
                raise
        try:
            with self._custom.afresh():  # what the source depends on may have been restored since it was listed
                super().load_state_dict(state_dict)
        except OtherSequence as error:
            epoch = state_dict["epoch"]
            raise ValueError(
                f"this CustomSampler's source does not reproduce epoch {epoch} as it was when the state was saved, so "
                "it cannot be continued. It must depend only on the seed, the epoch and the global generators: not on "
                "a generator of its own, or on earlier epochs. Restore what else it depends on before this load; or, "
                f"to give up the rest of that epoch, call set_epoch({epoch + 1}) instead"
            ) from error
