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

# For each origin, which is the lines of code that made them:
_made: collections.Counter[Any] = collections.Counter()  # how many things there are
_compared: collections.Counter[Any] = collections.Counter()  # how many have been compared
_peeked: dict[Any, set[int]] = collections.defaultdict(set)  # and which were only peeked at
_inherited: Any = None  # the parent's process group, whose connection a forked child must leave alone
_WITHDRAWN = "withdrawn"


def _note_fork() -> None:
    global _inherited
    _inherited = dist.group.WORLD if has_process_group() else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


class Agreement:
    """One thing that all ranks make. They know it by the lines of code that made it, and by two numbers: how many from
    those lines were made before it, leaving out any that were only peeked at, and how many were compared before it.

    So an extra sampler on one rank, or another order of use, is never taken for a disagreement.
    """

    _numbers: tuple[int, int] | None = None  # from its first comparison on

    def __init__(self, origin: Any = None) -> None:
        frames = itertools.islice(callers.users_frames(), 2)
        self._origin = origin or tuple((frame.f_code.co_qualname, frame.f_lineno) for frame in frames)
        self._serial = _made[self._origin]
        _made[self._origin] += 1

    def peeked(self) -> None:
        """Call when it is first used, which may be all that ever happens to it."""
        if not self._numbers:
            _peeked[self._origin].add(self._serial)

    def __reduce__(self) -> tuple[Any, ...]:
        return Agreement, (("a copy of", self._origin),)  # which may be given another seed

    def _exchange(self, topic: Any, expected: str | None, new: str) -> str | None:
        """Replace the topic's value if it is the one `expected`, and give the value that it then has."""
        if not has_process_group() or dist.group.WORLD is _inherited:
            return None
        if not self._numbers:
            (peeked := _peeked[self._origin]).discard(self._serial)
            self._numbers = self._serial - sum(other < self._serial for other in peeked), _compared[self._origin]
            _compared[self._origin] += 1
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # a store may outlive its ranks
        identity = repr((self._origin, self._numbers, topic, attempt))
        key = f"gpusample/{hashlib.blake2b(identity.encode(), digest_size=12).hexdigest()}"
        with contextlib.suppress(RuntimeError):  # the store has gone, or cannot compare: no reason to stop training
            store = dist.distributed_c10d._get_default_store()
            if expected is not None:
                return store.compare_set(key, expected, new).decode()
            return store.get(key).decode() if store.check([key]) else None
        return None

    def state(self, topic: Any, mine: str) -> str | None:
        """Say this rank's value. The result is what another rank has said on that topic before, if it differs."""
        other = self._exchange(topic, "", mine)
        return None if other in (mine, _WITHDRAWN) else other

    def withdraw(self, topic: Any, mine: str) -> None:
        """From now on, no rank is held to what this one has said."""
        self._exchange(topic, mine, _WITHDRAWN)

    def overhear(self, topic: Any) -> str | None:
        """What another rank has said, if any has. It gives this thing no number."""
        return self._exchange(topic, None, "") if self._numbers else None
