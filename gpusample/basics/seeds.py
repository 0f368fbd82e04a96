"""From a seed or a generator to the keys that the kernels take."""

import functools
import struct
import threading
from collections.abc import Callable
from hashlib import blake2b

import torch

from . import checks

_advancing = threading.Lock()  # threads that share a generator must not read the same offset


def check(seed: int | None, generator: torch.Generator | None) -> int | None:
    """The seed as an int, if one was given. Nothing is drawn."""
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
    return _draw(generator)


def _draw(generator: torch.Generator | None) -> int:
    device = "cpu" if generator is None else generator.device
    word = torch.empty((), dtype=torch.int64, device=device).random_(-(2**63), None, generator=generator)
    return int(word) & checks.MAX_SEED


def _from_cuda(generator: torch.Generator) -> int:
    """A CUDA generator's state is a seed and an offset on the host, so the GPU need not be asked."""
    with _advancing:
        try:
            offset = generator.get_offset()
        except RuntimeError as error:
            if "does not use offset" not in str(error):
                raise
            twin = torch.Generator().set_state(generator.get_state())  # a simulated device's has the CPU's state
            seed = _draw(twin)
            generator.set_state(twin.get_state())
            return seed
        generator.set_offset(offset + 4)  # the smallest step that torch allows
        return key(b"generator", generator.initial_seed(), offset)


@functools.cache
def _hasher(purpose: bytes, fields: int) -> tuple[blake2b, Callable[..., bytes]]:
    return blake2b(digest_size=8, person=purpose), struct.Struct(f"<{fields}Q").pack


def key(purpose: bytes, *fields: int) -> int:
    """A hash of separate 64-bit fields, so that no two seeds, sizes or purposes are related."""
    blank, pack = _hasher(purpose, len(fields))
    hashed = blank.copy()
    hashed.update(pack(*fields))
    return int.from_bytes(hashed.digest(), "little")
