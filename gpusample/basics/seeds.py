"""From a seed or a generator to the keys that the kernels take."""

import functools
import struct
import threading
from collections.abc import Callable
from hashlib import blake2b

import torch

from . import checks, tracers

_CPU = torch.device("cpu")
_advancing = threading.Lock()  # threads that share a generator must not read the same offset


def check(seed: int | None, generator: torch.Generator | None) -> int | None:
    """The seed as an int, if one was given. Nothing is drawn."""
    if type(seed) is int and generator is None and 0 <= seed <= checks.MAX_SEED:
        return seed
    if seed is not None:
        if generator is not None:
            raise ValueError(f"got both seed={seed!r} and a generator: give only one")
        return checks.integer("seed", seed, 0, checks.MAX_SEED)
    if generator is not None and not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {generator!r}; pass an integer as seed=")
    return None


def resolve(seed: int | None, generator: torch.Generator | None) -> int:
    """The seed given, else one drawn from `generator`, else one drawn from torch's global CPU generator."""
    if (seed := check(seed, generator)) is not None:
        return seed
    if generator is not None and generator.device.type == "cuda":
        return _from_cuda(generator)
    device = _CPU if generator is None else generator.device
    return int(torch.randint(-(2**63), 2**63 - 1, (), device=device, generator=generator).item()) + 2**63


def _from_cuda(generator: torch.Generator) -> int:
    """A CUDA generator's state is a seed and an offset on the host, so the GPU need not be asked."""
    refuse_frozen()
    with _advancing:
        offset = generator.get_offset()
        generator.set_offset(offset + 4)  # the smallest step that torch allows
    return key(b"generator", generator.initial_seed(), offset)


def refuse_frozen() -> None:
    """A seed is an argument of the launch, and a CUDA graph freezes those."""
    tracers.refuse_capture(
        "the call has no seed=, and the graph would replay one result for ever",
        "Pass seed=, and as counter= a tensor on the GPU that the graph increments",
    )


def for_result(result: torch.Tensor, generator: torch.Generator | None) -> int:
    """The seed of a call that was given none."""
    if result.is_cuda:
        refuse_frozen()
    return resolve(None, generator)


@functools.cache
def _hasher(purpose: bytes, fields: int) -> tuple[blake2b, Callable[..., bytes]]:
    return blake2b(digest_size=8, person=purpose), struct.Struct(f"<{fields}Q").pack


@functools.lru_cache(256)  # a training step asks for the same few
def key(purpose: bytes, *fields: int) -> int:
    """A hash of separate 64-bit fields, so that no two seeds, sizes or purposes are related."""
    blank, pack = _hasher(purpose, len(fields))
    hashed = blank.copy()
    hashed.update(pack(*fields))
    return int.from_bytes(hashed.digest(), "little")
