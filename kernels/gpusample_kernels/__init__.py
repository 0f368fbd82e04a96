"""Arithmetic on tensors, twice: `gpu` in Triton and `cpu` in Numba, with the same signatures and the same bits.

`spec` holds what both share. docs/format.md defines the results. Nothing here is public.
"""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """While Numba loads, the collector would walk all of torch's objects several times, slowing a cold start."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
