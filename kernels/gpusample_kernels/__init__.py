"""Arithmetic on tensors, twice: `gpu` in Triton and `cpu` in Numba, with the same signatures and the same bits.

`spec` holds what both share, and `plain` stands in for `cpu` at first. Nothing here is public.
docs/format.md defines the results.

A function that checks its input returns its result, and whether the input was good. On a GPU it waits to learn that,
unless `waits` is False. It then says True, and bad input fails an assertion on the GPU.
"""

import functools
import gc
import logging  # noqa: F401  see `fork_safe_lock`
import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

Loaded = TypeVar("Loaded")


def fork_safe_lock() -> AbstractContextManager[Any]:
    """A lock for threads. A fork waits for it, so that no child inherits half-finished work.

    A fork takes the locks in the reverse of the order in which they were registered. `logging` is imported first, so
    its lock is taken after this one. Otherwise a thread that logs while it holds this lock would hang the fork.
    """
    lock = threading.RLock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock


_loading = fork_safe_lock()


def loaded_once(load: Callable[[], Loaded]) -> Callable[[], Loaded]:
    """Caches what Numba loads or compiles. Meanwhile the collector is off: it would walk all of torch's objects."""
    once = functools.cache(load)

    @functools.cache
    def call() -> Loaded:
        with _loading:
            was_on = gc.isenabled()
            gc.disable()
            try:
                return once()
            finally:
                if was_on:
                    gc.enable()

    return call
