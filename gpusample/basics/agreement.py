"""Notices ranks that disagree, through the process group's store. No rank waits for another."""

import collections
import contextlib
import hashlib
import itertools
import os
from typing import Any

import torch.distributed as dist

from . import callers
from .distributed import has_process_group

_made: collections.Counter[Any] = collections.Counter()
_inherited: Any = None  # the parent's process group, whose connection a forked child must leave alone


def _note_fork() -> None:
    global _inherited
    _inherited = dist.group.WORLD if has_process_group() else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class Agreement:
    """One thing that all ranks make. They know it by the lines of code that made it, and how often those had run.

    So an extra sampler on one rank, or another order of use, is not taken for a disagreement.
    """

    mine = _key = ""
    _looks = 3  # the rank that writes to the store first must read it again to see a disagreement

    def __init__(self, origin: Any = None) -> None:
        frames = itertools.islice(callers.users_frames(), 2)
        origin = origin or tuple((frame.f_code.co_qualname, frame.f_lineno) for frame in frames)
        _made[origin] += 1
        self._name = origin, _made[origin]

    def __reduce__(self) -> tuple[Any, ...]:
        return Agreement, (self._name,)  # a copy may be given another seed

    def about(self, subject: Any) -> "Agreement":
        """A further one of the same thing."""
        other = object.__new__(Agreement)
        other._name = self._name, subject
        return other

    def _key_of(self, topic: Any) -> str:
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # a store may outlive its ranks
        return "gpusample/" + hashlib.blake2b(repr((self._name, topic, attempt)).encode()).hexdigest()[:24]

    def state(self, topic: Any, mine: str) -> str | None:
        """Say this rank's value, once. The result is another rank's on the same topic, if that is known to differ."""
        self._key, self.mine = self._key_of(topic), mine
        return self.look()

    def overhear(self, topic: Any) -> str | None:
        """What another rank has said, if any has."""
        with contextlib.suppress(RuntimeError):  # the store has gone
            store, key = dist.distributed_c10d._get_default_store(), self._key_of(topic)
            if dist.group.WORLD is not _inherited and store.check([key]):
                return store.get(key).decode()
        return None

    def look(self) -> str | None:
        """The same result, perhaps known by now."""
        if not (self._key and self._looks and has_process_group()) or dist.group.WORLD is _inherited:
            return None
        self._looks -= 1
        try:
            store, second = dist.distributed_c10d._get_default_store(), f"{self._key}/second"
            if (other := store.compare_set(self._key, "", self.mine).decode()) != self.mine:
                store.set(second, self.mine)
            elif store.check([second]):
                other = store.get(second).decode()
            else:
                return None
        except RuntimeError:  # the store has gone, or cannot compare; that is no reason to stop training
            other = None
        self._looks = 0
        return other
