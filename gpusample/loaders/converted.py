"""torch's own samplers, as the matching ones here."""

import zlib
from typing import Any

import numpy as np
import torch
from torch.utils import data

from ..basics import relay
from ..reading.schedule import schedule_of
from ..samplers.base import Sampler
from ..samplers.batch import BatchSampler
from ..samplers.subset import SubsetRandomSampler
from ..samplers.uniform import DistributedSampler, RandomSampler, SequentialSampler
from ..samplers.weighted import WeightedRandomSampler

# The match of each, and the attributes that are its arguments.
MATCHES: dict[type, tuple[type[Sampler], tuple[str, ...]]] = {
    data.SequentialSampler: (SequentialSampler, ("data_source",)),
    data.RandomSampler: (RandomSampler, ("data_source", "replacement", "_num_samples", "generator")),
    data.SubsetRandomSampler: (SubsetRandomSampler, ("indices", "generator")),
    data.WeightedRandomSampler: (WeightedRandomSampler, ("weights", "num_samples", "replacement", "generator")),
    data.DistributedSampler: (DistributedSampler, ("dataset", "num_replicas", "rank", "shuffle", "seed", "drop_last")),
}


def _mark(name: str, value: Any) -> Any:
    """What changes when an attribute does, even in place."""
    if name in ("weights", "indices") and isinstance(value, list | np.ndarray | torch.Tensor):
        values = value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
        return zlib.crc32(np.ascontiguousarray(values).data)
    return None if name in ("generator", "dataset", "data_source") else value


class Original:
    """A sampler of torch's that the user still holds. What is done to it is followed, or else refused."""

    def __init__(self, theirs: Any, names: tuple[str, ...], ours: Any) -> None:
        self._theirs, self._ours, self._epoch = theirs, ours, 0
        self._marks = {name: _mark(name, getattr(theirs, name)) for name in names}
        schedule_of(ours).refreshers.append(self.follow)
        relay.follow(theirs, self)

    def set_epoch(self, epoch: int) -> None:
        self._ours.set_epoch(epoch)
        self._epoch = epoch

    def follow(self) -> None:
        if (epoch := getattr(self._theirs, "epoch", 0)) != self._epoch:
            self.set_epoch(epoch)
        for name, old in self._marks.items():
            value = getattr(self._theirs, name)
            if name in ("dataset", "data_source"):
                self._ours.dataset = value
            if (new := _mark(name, value)) == old:
                continue
            if name == "weights":
                self._ours.set_weights(value)
            elif name in ("seed", "drop_last", "batch_size"):
                setattr(self._ours, name, value)
            else:
                raise ValueError(
                    f"torch's {type(self._theirs).__name__} has had its {name.lstrip('_')} changed since a "
                    "gpusample loader replaced that with its own, which cannot follow: make a new loader"
                )
            self._marks[name] = new


def converted(theirs: Any, keywords: dict[str, Any], generator: torch.Generator | None) -> Sampler:
    """`keywords` are the loader's. Its `generator` gives the seed if nothing else does."""
    kind, names = MATCHES[type(theirs)]
    arguments = {name.lstrip("_"): value for name in names if (value := getattr(theirs, name)) is not None}
    for name in keywords.keys() & arguments.keys():
        if keywords[name] != arguments[name]:
            raise ValueError(f"got {name}={keywords[name]}, but the sampler has {arguments[name]}: give it there")
    if "group" in keywords and "rank" in arguments:
        raise ValueError("got group=, but the sampler already has its rank and num_replicas: give only one")
    arguments |= keywords
    if "seed" not in arguments:
        arguments.setdefault("generator", generator)
    ours = kind(**arguments)
    Original(theirs, names, ours)
    return ours


def converted_batches(theirs: data.BatchSampler, sampler: Sampler) -> BatchSampler:
    ours = BatchSampler(sampler, theirs.batch_size, theirs.drop_last)
    Original(theirs, ("sampler", "batch_size", "drop_last"), ours)
    return ours
