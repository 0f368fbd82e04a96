"""Follows the `set_epoch` of somebody else's sampler, which their loop goes on calling after it was handed over."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

_here = threading.local()


class _Relay:
    """Stands for that method, on the one object."""

    def __init__(self, method: Any) -> None:
        self._method = method
        self.followers: weakref.WeakSet[Any] = weakref.WeakSet()

    def __getstate__(self) -> tuple[Any, list[Any]]:
        return self._method, list(self.followers)

    def __setstate__(self, state: tuple[Any, list[Any]]) -> None:
        self._method, self.followers = state[0], weakref.WeakSet(state[1])

    def __call__(self, epoch: int, *args: Any, **kwargs: Any) -> Any:
        for follower in () if getattr(_here, "muted", False) else self.followers:
            follower.set_epoch(epoch)
        return self._method(epoch, *args, **kwargs)


def follow(theirs: Any, follower: Any) -> None:
    """From now on, and from the epoch that it has already been given."""
    if not hasattr(theirs, "set_epoch"):
        return
    with contextlib.suppress(AttributeError):  # it has slots, or is frozen
        if not isinstance(theirs.set_epoch, _Relay):
            theirs.set_epoch = _Relay(theirs.set_epoch)
        theirs.set_epoch.followers.add(follower)
    if type(epoch := getattr(theirs, "epoch", 0)) is int and epoch > 0:
        follower.set_epoch(epoch)


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """While gpusample itself makes the calls."""
    before, _here.muted = getattr(_here, "muted", False), True
    try:
        yield
    finally:
        _here.muted = before
