"""Tells a look at a sampler from training on it. This is the only code in which the caller's frames change a result.

A peek, `next(iter(loader))`, and a loop that breaks after one step make the same calls, and only the loop has trained
on its batch. But a peek's iterator is dropped while its caller is still in the call that fetched that batch.

A second loop may mean that the first was left, though its iterator is still held. But if the first is a `for` statement
whose body is being run, the second is only a look inside it, such as an evaluation.
"""

import dis
import functools
import inspect
import opcode
import sys
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch.utils.data import BatchSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from ..basics.callers import LIBRARIES
from .cursor import Cursor, Place
from .progress import READ_AHEAD, Progress

_TORCHS_LOADER, _TORCHS_BATCHES = _BaseDataLoaderIter._next_index.__code__, BatchSampler.__iter__.__code__
_CALLS = {number for name, number in opcode.opmap.items() if "CALL" in name}
_YIELDS = {opcode.opmap.get(name) for name in ("YIELD_VALUE", "RESUME", "CLEANUP_THROW")}
_FOR = opcode.opmap["FOR_ITER"]

GoingOn = Callable[[], None] | None  # what to call at a loop's second batch

_RESTARTED = (
    "torch's loader with persistent workers has one iterator, so a second loop or a peek would restart the loop that "
    "is running, and repeat its samples. Use gpusample.DataLoader"
)


def place() -> Place | None:
    """Where the caller is. A generator that is still at its `yield` is being closed, by a caller further out."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if not (code := frame.f_code).co_filename.startswith(LIBRARIES) and code.co_code[frame.f_lasti] not in _YIELDS:
            return id(frame), code, frame.f_lasti
        frame = frame.f_back
    return None


def note_callers(cursor: Cursor) -> Any:
    """Call while an iteration's first batch is fetched. The result is torch's iterator, if that is what fetches it.

    The callers are the nearest, and beyond any that only hands on items, the one that takes them.
    """
    frame: FrameType | None = sys._getframe(1)
    cursor.calls, iterator = set(), None
    while frame:
        code = frame.f_code
        if code is _TORCHS_LOADER:
            iterator = frame.f_locals["self"] if iterator is None else iterator
        elif code is _TORCHS_BATCHES:
            cursor.unit = frame.f_locals["self"].batch_size
        elif not code.co_filename.startswith(LIBRARIES):
            here, instruction = (id(frame), code, frame.f_lasti), code.co_code[frame.f_lasti]
            if instruction in _CALLS:
                cursor.calls.add(here)
            if not (code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"):
                cursor.statement = here if instruction == _FOR else None
                break
        frame = frame.f_back
    return iterator


@functools.lru_cache(64)
def _end_of_body(code: CodeType, start: int) -> int:
    return next(instruction.argval for instruction in dis.get_instructions(code) if instruction.offset == start)


def is_inside(cursor: Cursor) -> bool:
    """Whether the caller is in the body of a `for` statement over that iteration."""
    if cursor.statement is None:
        return False
    frame_id, code, start = cursor.statement
    frame: FrameType | None = sys._getframe(1)
    while frame and (id(frame), frame.f_code) != (frame_id, code):
        frame = frame.f_back
    return frame is not None and start < frame.f_lasti < _end_of_body(code, start)


class Fetches:
    """Stands for `_next_data` of torch's iterator, whose batches and whose end a sampler cannot see for itself.

    With persistent workers the iterator is never dropped. There a first `next` counts as a peek until a second comes.
    """

    def __init__(self, iterator: Any) -> None:
        self._iterator = weakref.ref(iterator)
        self._loops: dict[Progress, tuple[Cursor, GoingOn]] = {}

    @classmethod
    def follow(cls, iterator: Any, progress: Progress, cursor: Cursor, going_on: GoingOn) -> None:
        """Without workers, the first batch is being fetched now. Workers are given indices before that."""
        cursor.fetched, cursor.iterator = int(not iterator._num_workers), weakref.ref(iterator)
        if iterator._num_workers:
            cursor.ahead, cursor.calls, cursor.statement = True, set(), None
        loops = vars(iterator).setdefault("_next_data", cls(iterator))._loops
        old, loops[progress] = loops.get(progress, (None,))[0], (cursor, going_on)
        if old and old.status == "running":  # persistent workers have been given a new loop
            if is_inside(old):
                raise RuntimeError(_RESTARTED)
            old.status = "dropped"

    def _fetching(self, iterator: Any, progress: Progress, cursor: Cursor, going_on: GoingOn) -> None:
        if cursor.status == "redirected" and iterator._num_workers:
            raise RuntimeError(f"a load, seek or skip cannot reach this running loop: {READ_AHEAD}")
        if cursor.fetched is None:  # it has been dropped
            return
        if not cursor.fetched:
            note_callers(cursor)
        elif cursor is not progress.track.cursor:
            progress.follow(cursor)
        if cursor.fetched == 1 and going_on:
            going_on()
        cursor.fetched += 1

    def __call__(self) -> Any:
        iterator: Any = self._iterator()
        for progress, loop in list(self._loops.items()):
            self._fetching(iterator, progress, *loop)
        try:
            return type(iterator)._next_data(iterator)
        except StopIteration:
            while self._loops:
                progress, (cursor, _) = self._loops.popitem()
                if cursor.status == "running":
                    cursor.ahead = False
                    progress.stop(cursor, "ended" if cursor.finished else "dropped")
            raise
        finally:
            for progress, (cursor, _) in self._loops.items() if iterator._num_workers else ():
                cursor.ahead = cursor.buffered or (bool(cursor.fetched) and iterator._send_idx > iterator._rcvd_idx)
                if iterator._persistent_workers and cursor.fetched == 1 and cursor.calls:
                    progress.undo(cursor)

    def __del__(self, exiting: Any = sys.is_finalizing) -> None:  # by then, a module's names may be gone
        for progress, (cursor, _) in () if exiting() else self._loops.items():
            if cursor.status == "running":
                progress.stop(cursor, "dropped", peek=place() in cursor.calls)
