"""Where a sampler's next iteration starts. docs/loops.md gives the rules."""

from typing import Literal, NamedTuple

FINISHED = 2**127  # the position at the end of an epoch of any length

# How one iteration leads to the next. Only the drop-ins have the last two: with "same_epoch" an epoch is read again
# until `set_epoch` says otherwise, and with "continue" the next iteration starts wherever the last stopped.
Succession = Literal["next_epoch", "same_epoch", "continue"]


class Point(NamedTuple):
    epoch: int
    position: int


class Shift(NamedTuple):
    """A caller that counts epochs from below a loaded state's, as wrappers that restart at 0 do."""

    said: int  # the number that it last gave to set_epoch
    meant: int  # the epoch that this number stands for


class Plan(NamedTuple):
    """A frozen value. Each event gives a new one."""

    succession: Succession = "next_epoch"
    start: Point = Point(0, 0)
    loaded: Point | None = None  # in force until an iteration finishes or starts a later epoch
    asked: int | None = None  # the epoch last set
    fresh: bool = False  # whether no sample was drawn since the last set_epoch
    redirected: bool = False  # whether set_epoch came after the newest iteration began
    shift: Shift | None = None
    left: int | None = None  # the batch size of the last loop, if that was left early

    def _after(self, epoch: int) -> Point:
        return Point(epoch + (self.succession != "same_epoch"), 0)

    def _resume(self, loaded: Point, asked: int | None) -> Point:
        if asked is not None and asked > loaded.epoch:
            return Point(asked, 0)
        return self._after(loaded.epoch) if loaded.position == FINISHED and asked != loaded.epoch else loaded

    @property
    def just_asked(self) -> int | None:
        return self.asked if self.fresh else None

    @property
    def resting_point(self) -> Point:
        """What a state holds while it follows no iteration."""
        return self.loaded if self.loaded and (self.just_asked or 0) <= self.loaded.epoch else self.start

    def set_epoch(self, epoch: int) -> "Plan":
        shift, loaded = self.shift, self.loaded
        if shift and 0 <= epoch - shift.said <= 1 and not (loaded and loaded.epoch == epoch):
            shift = Shift(epoch, shift.meant + epoch - shift.said)
            epoch = shift.meant
        start = self._resume(loaded, epoch) if loaded else Point(epoch, 0)
        return self._replace(start=start, asked=epoch, fresh=True, redirected=True, shift=shift, left=None)

    def load(self, point: Point) -> "Plan":
        plan, shift = self, self.shift
        if shift and shift.meant != point.epoch:  # the caller's numbers are literal again
            plan = self._replace(asked=shift.said if self.asked == shift.meant else self.asked, shift=None)
        return plan._replace(start=self._resume(point, plan.just_asked), loaded=point, redirected=False, left=None)

    def begin(self, start: Point) -> "Plan":
        asked, loaded, shift = self.asked if self.fresh else None, self.loaded, self.shift
        if asked is not None and not (shift and shift.meant == asked):
            shift = Shift(asked, start.epoch) if loaded and asked < loaded.epoch else None
        if loaded and loaded.epoch < start.epoch == self.asked:
            loaded = None
        return self._replace(start=start, loaded=loaded, redirected=False, shift=shift)

    def draw(self, reached: Point) -> "Plan":
        return self._replace(start=reached if self.succession == "continue" else self.start, fresh=False)

    def finish(self, epoch: int, left: int | None = None) -> "Plan":
        chosen = self.asked is not None and (self.redirected or self.asked == epoch)
        start = Point(self.asked or 0, 0) if chosen else self._after(epoch)
        return self._replace(start=start, loaded=None, left=left)

    def leave(self, epoch: int, batch_size: int, shared: bool) -> "Plan":
        """Leaving a loop ends its epoch. On several ranks, or from a loaded place, that would lose samples if the loop
        was a warm-up or one rank's look. So there it takes a second loop in a row, with the same batch size."""
        if (shared or self.loaded) and self.left != batch_size:
            return self._replace(left=batch_size)
        return self.finish(epoch, batch_size)
