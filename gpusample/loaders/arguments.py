"""The sampler that a loader's arguments ask for."""

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import torch

from ..basics import checks
from ..reading.schedule import schedule_of
from ..samplers.base import Resumable
from ..samplers.batch import BatchSampler
from ..samplers.iteration import refuse_override
from ..samplers.uniform import RandomSampler
from .converted import MATCHES, converted, converted_batches
from .packed import PackedDataset, refuse_unsuited, sampler_for


class SamplerArguments(NamedTuple):
    """A loader's arguments that concern its sampler."""

    shuffle: bool | None
    generator: torch.Generator | None
    seed: int | None
    rank: int | None
    num_replicas: int | None
    group: Any
    pad: bool

    @property
    def keywords(self) -> dict[str, Any]:
        """Those that were given, as every sampler takes them."""
        given = {name: getattr(self, name) for name in ("seed", "rank", "num_replicas", "group")}
        given["pad"] = None if checks.flag("pad", self.pad) else False
        return {name: value for name, value in given.items() if value is not None}


def _refusal(name: str, given: object) -> TypeError:
    kind = f"{type(given).__module__}.{type(given).__name__}"
    return TypeError(
        f"{name} must be a gpusample sampler or one of torch's own, got {kind}. To shard it and resume it exactly, "
        f"write {name}=gpusample.CustomSampler({name}, seed=0)"
    )


def checked_sampler(sampler: Any) -> Any:
    if not isinstance(sampler, Resumable):
        raise _refusal("sampler", sampler)
    refuse_override(sampler)
    return sampler


def checked_batches(batches: Any) -> Any:
    """torch's own `BatchSampler` will do, and so will a sampler whose items are batches."""
    if isinstance(batches, BatchSampler) or type(batches) is torch.utils.data.BatchSampler:
        checked_sampler(batches.sampler)
    elif not isinstance(batches, Resumable):
        raise _refusal("batch_sampler", batches)
    elif not schedule_of(batches).order.numbered:
        raise TypeError(f"batch_sampler must be batches, not a {type(batches).__name__}: pass that as sampler=")
    refuse_override(batches)
    return batches


def _refuse_conflicts(source: Any, arguments: SamplerArguments) -> None:
    schedule = schedule_of(source)
    its_own = schedule.ranks.given | {"pad": schedule.pad}
    for name, value in arguments.keywords.items():
        if value != its_own.get(name):
            raise ValueError(f"got both a sampler and {name}={value}: give the {name} argument to the sampler")


def _refuse_shuffle(arguments: SamplerArguments) -> None:
    if arguments.shuffle:
        raise ValueError("got both a sampler and shuffle=True: the sampler alone decides the order")


def choose_sampler(data: Sized | int, sampler: Any, arguments: SamplerArguments) -> Any:
    if sampler is None:
        generator = arguments.generator if arguments.seed is None else None
        make: Any = sampler_for if isinstance(data, PackedDataset) else RandomSampler
        return make(data, shuffle=bool(arguments.shuffle), generator=generator, **arguments.keywords)
    _refuse_shuffle(arguments)
    if type(sampler) in MATCHES:
        return converted(sampler, arguments.keywords, arguments.generator)
    _refuse_conflicts(checked_sampler(sampler), arguments)
    return sampler


def choose_batches(batches: Any, arguments: SamplerArguments) -> Any:
    _refuse_shuffle(arguments)
    if type(batches) is torch.utils.data.BatchSampler and type(batches.sampler) in MATCHES:
        return converted_batches(batches, converted(batches.sampler, arguments.keywords, arguments.generator))
    _refuse_conflicts(checked_batches(batches), arguments)
    return batches


def check_size(source: Any, dataset: Any, batches: bool = False) -> None:
    """Refuse a sampler that was built for another dataset, or was given indices outside this one."""
    order = (schedule := schedule_of(source)).order
    expected = checks.size_of("the dataset", schedule.dataset) if schedule.resized else order.dataset_size
    refuse_unsuited(order, dataset)
    try:
        size = len(dataset)
    except (TypeError, NotImplementedError):
        return
    if not isinstance(dataset, Mapping):  # whose keys may be any numbers
        order.confine(size, batches)
    if expected is not None and expected != size:
        fault = f"the last {size - expected} would never be drawn" if expected < size else "it would draw outside it"
        way = f", or give the loader only the first {expected} items, as a Subset or a slice" * (expected < size)
        raise ValueError(
            f"this gpusample sampler was built for {expected} items, but the dataset has {size}, so {fault}. Build the "
            f"sampler from this dataset{way}"
        )
