"""Where a sampler is, and where its next iteration starts. docs/samplers.md gives the rules as a table."""

import operator
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from .share import Share

FINISHED = 2**127  # the position at the end of an epoch of any length


class Point(NamedTuple):
    epoch: int
    position: int


class Cursor:
    """How far one iteration has got. It hands out items, each of `unit` samples, a piece at a time."""

    def __init__(self, share: Share, unit: int) -> None:
        self.share, self.unit = share, unit
        self.handed = 0
        self.rest: Iterator[Any] = iter(())  # of the newest piece

    @property
    def taken(self) -> int:
        return (self.handed - operator.length_hint(self.rest)) * self.unit

    @property
    def finished(self) -> bool:
        return self.share.count is not None and self.taken >= self.share.count

    @property
    def point(self) -> Point:
        share = self.share
        return Point(share.epoch, FINISHED if self.finished else share.position + self.taken * share.world)


class Progress:
    def __init__(self, advance: int = 1) -> None:
        self._advance = advance  # epochs from one finished iteration to the next
        self._start = Point(0, 0)
        self._loaded: Point | None = None  # in force until an iteration finishes or moves past its epoch
        self._asked: int | None = None  # the epoch last set
        self._asked_at: int | None = None  # what the cursor had taken by then; None if a later one has drawn
        self._cursor: Cursor | None = None
        self._redirected = False  # whether set_epoch came after the cursor began
        self._repeats = 0

    def _just_asked(self) -> int | None:
        """The epoch last set, if no sample was drawn since."""
        return self._asked if self._asked_at == (self._cursor.taken if self._cursor else 0) else None

    def _replace_cursor(self, cursor: Cursor | None) -> None:
        self._asked_at = None if self._just_asked() is None else 0
        self._cursor, self._redirected = cursor, False

    def _resume(self, loaded: Point, asked: int | None) -> Point:
        if asked is not None and asked > loaded.epoch:
            return Point(asked, 0)
        if loaded.position == FINISHED and asked != loaded.epoch:
            return Point(loaded.epoch + self._advance, 0)
        return loaded

    def start(self) -> Point:
        """Where the next iteration starts."""
        cursor = self._cursor
        if cursor and cursor.finished:
            self._loaded, epoch = None, cursor.share.epoch
            if self._asked is not None and (self._redirected or self._asked == epoch):
                self._start = Point(self._asked, 0)
            else:
                self._start = Point(epoch + self._advance, 0)
        return self._start

    def following(self) -> Cursor | None:
        """The iteration that the state describes, unless a load or a `set_epoch` is newer."""
        return None if self._redirected and self._just_asked() is not None else self._cursor

    def saved(self) -> Point:
        """The point that a state holds."""
        if cursor := self.following():
            return cursor.point
        start, asked = self.start(), self._just_asked()
        return self._loaded if self._loaded and (asked is None or asked <= self._loaded.epoch) else start

    def set_epoch(self, epoch: int) -> None:
        self.start()
        self._asked, self._asked_at = epoch, self._cursor.taken if self._cursor else 0
        self._start = self._resume(self._loaded, epoch) if self._loaded else Point(epoch, 0)
        self._redirected = True

    def load(self, point: Point) -> None:
        self._replace_cursor(None)
        self._loaded, self._start = point, self._resume(point, self._just_asked())

    def begin(self, cursor: Cursor) -> None:
        """Follow an iteration that starts at `start()`."""
        abandoned = self._cursor and not self._cursor.finished and not self._redirected
        self._repeats = self._repeats + 1 if abandoned else 0
        if self._repeats == 2:
            warnings.warn(
                "this sampler starts from the same place for the third time, because no iteration ran to its end. "
                "To see new samples call set_epoch before each iteration, or pass epoch_size and finish each epoch",
                stacklevel=2,
            )
        if self._loaded and self._loaded.epoch < cursor.share.epoch == self._asked:
            self._loaded = None
        self._replace_cursor(cursor)
