"""Knows a peek, `next(iter(loader))`, by its iterator's lifetime.

A peek and a loop that breaks after one step make the same calls, and only the loop has trained on its batch. But a
peek's iterator is dropped while its caller is still in the call that fetched that batch.
"""

import inspect
import opcode
import sys
import weakref
from types import CodeType, FrameType
from typing import Any

from ..basics import callers
from .cursor import Cursor
from .progress import Progress

Place = tuple[int, CodeType, int]  # a frame's id, code and instruction. The frame itself would keep the iterator alive


def _instruction(frame: FrameType) -> str:
    return opcode.opname[frame.f_code.co_code[frame.f_lasti]]


def place() -> Place | None:
    """Where the caller is. A generator that is still at its `yield` is being closed, by a caller further out."""
    for frame in callers.users_frames():
        if _instruction(frame) not in ("YIELD_VALUE", "RESUME", "CLEANUP_THROW"):
            return id(frame), frame.f_code, frame.f_lasti
    return None


def calls_of_next() -> set[Place | None]:
    """The calls under way that may be `next(...)` of our iterator, or of one that hands on its items."""
    found: set[Place | None] = set()
    for frame in callers.users_frames():
        code = frame.f_code
        if "next" in code.co_names and "CALL" in _instruction(frame):
            found.add((id(frame), code, frame.f_lasti))
        if not (code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"):
            break
    return found


class Look:
    """Lives as long as the iterator that the user holds, and then undoes the iteration if it was a peek."""

    def __init__(self, progress: Progress, cursor: Cursor) -> None:
        self.progress, self.cursor, self.calls = progress, cursor, set[Place | None]()
        self.size: int | None = None  # the most items that a peek takes; None where torch's iterator counts instead

    def undo(self) -> None:
        self.progress.undo(self.cursor)
        self.progress.observer.peeked(self.cursor)

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:  # by then, a module's names may be gone
        if self.calls and not exiting() and place() in self.calls:
            items, ended = self.cursor.items, self.cursor.status == "ended"
            if self.size is None or not items or (items <= self.size and not ended):
                self.undo()


class _TorchFetches:
    """Stands for `_next_data` of torch's iterator until its second batch, since a sampler cannot count those.

    With persistent workers the iterator is never dropped. There a first `next` counts as a peek until a second comes.
    """

    def __init__(self, iterator: Any) -> None:
        self._iterator = weakref.ref(iterator)
        self.looks: dict[Look, bool] = {}  # whether each has had its first batch

    def __call__(self) -> Any:
        iterator: Any = self._iterator()
        for look, fetched in list(self.looks.items()):
            if fetched:
                if look.calls and iterator._persistent_workers:
                    look.progress.follow(look.cursor)
                look.calls.clear()
                del self.looks[look]
            else:
                look.calls, self.looks[look] = calls_of_next(), True
        if not self.looks:
            del iterator._next_data
        try:
            return type(iterator)._next_data(iterator)
        finally:
            for look in self.looks if iterator._persistent_workers else ():
                if look.calls:
                    look.undo()


def watch(progress: Progress, cursor: Cursor, made_at: Place | None) -> Look | None:
    """Call at an iteration's first item, and keep the result as long as its iterator."""
    look = Look(progress, cursor)
    if frame := callers.frame_of("_BaseDataLoaderIter._next_index"):
        iterator = frame.f_locals["self"]
        fetching = not iterator._num_workers  # workers are given indices before any batch is asked for
        look.calls = calls_of_next() if fetching else set()
        vars(iterator).setdefault("_next_data", _TorchFetches(iterator)).looks[look] = fetching
        return None
    look.calls, look.size = calls_of_next(), 1
    if look.calls and (frame := callers.frame_of("BatchSampler.__iter__")):  # torch's
        look.size = frame.f_locals["self"].batch_size
    else:
        look.calls.discard(made_at)  # a call such as list(loader) both makes the iterator and reads it, and is no peek
    return look
