"""The sampler that a loader's arguments ask for."""

from collections.abc import Sized
from typing import Any

import torch

from ..samplers.base import Sampler
from ..samplers.uniform import RandomSampler


def choose_sampler(
    data: Sized | int, sampler: Any, shuffle: bool | None, seed: int | None, generator: torch.Generator | None = None
) -> Sampler:
    if sampler is None:
        return RandomSampler(data, shuffle=bool(shuffle), seed=seed, generator=generator if seed is None else None)
    if not isinstance(sampler, Sampler):
        raise TypeError(
            f"sampler must be a gpusample sampler, got {type(sampler).__module__}.{type(sampler).__name__}: "
            "no other can be resumed exactly"
        )
    if shuffle:
        raise ValueError("got both a sampler and shuffle=True: the sampler alone decides the order")
    if seed is not None:
        raise ValueError(f"got both a sampler and seed={seed}: give the seed to the sampler")
    return sampler
