"""What a mixture's state says of the run so far, and whether another mixture has the same past."""

import bisect
import itertools
from urllib.parse import unquote

import numpy as np

from gpusample_kernels import spec
from gpusample_kernels.spec import STRETCH

from ...basics import callers
from ..base import Fields, digest
from . import trees
from .sources import Sources
from .stages import Stage

_KEEP = "Keep the sources that have been read, and add new data as a last source"
_LATER = "Only what lies ahead of the state's position may change"


def _weights_hash(heap: np.ndarray, sizes: np.ndarray) -> str:
    """Of the first stage, with its sources."""
    used, rows = trees.sources_of(heap), np.zeros((len(heap), 5), np.uint64)
    rows[: len(used), :4] = heap[: len(used)]
    rows[len(used) :] = np.column_stack([(sizes.cumsum() - sizes)[used], spec.shapes(sizes[used])])
    return digest(rows)


def _changed_names(saved: Fields, mine: Fields) -> str | None:
    """A state with no names suits a mixture with them, and the other way round."""
    theirs = saved.pop("names", None)
    saved.update({"names": mine["names"]} if "names" in mine else {})
    pairs = zip(theirs.split(","), mine["names"].split(","), strict=False) if theirs and "names" in mine else ()
    for i, (old, new) in enumerate(pairs):
        if old != new:
            return f"source {i} is {unquote(old)!r} in the state but {unquote(new)!r} here. {_KEEP}"
    return None


class History:
    """`kinds` has a hash for each source with an order of its own. `given` is what a stage at 0 may have replaced."""

    def __init__(self, sources: Sources, kinds: dict[int, str], stages: list[Stage], given: Stage, length: int) -> None:
        self._starts, self._sizes, self._kinds, self._length = sources.starts, np.array(sources.sizes), kinds, length
        self._stages, self._given = stages, given
        self.weights = _weights_hash(stages[0].heap, self._sizes)
        firsts = self._sizes.cumsum() - self._sizes
        for one in (one for one in stages[1:] if not one.mark):
            one.mark = f"{one.start}:{digest(one.heap[: len(one.heap) // 2], firsts[trees.sources_of(one.heap)])[:8]}"
        self._newest = (-1, "")
        whole = self.until(2**64)
        self.plan = whole and f" plan={digest(whole)}"  # what tells two mixtures apart, their futures included

    def _source(self, i: int) -> str:
        return f"{self._starts[i]}+{self._sizes[i]}" + (f":{self._kinds[i]}" if i in self._kinds else "")

    def _begun(self, drawn: int) -> int:
        """The stages after the first that have given a sample."""
        return max(0, bisect.bisect_left(self._stages, drawn, key=lambda one: one.start) - 1)

    def until(self, drawn: int) -> str:
        """The fields for the stages that have begun, and the sources that they use."""
        begun, newest = self._begun(drawn), self._newest
        if newest[0] != begun:
            stages = self._stages[: begun + 1]
            text = f" stages={','.join(one.mark for one in stages[1:])}" if begun else ""
            sources = range(len(self._sizes) if begun or self._kinds else 0)
            used = [i for i in sources if any(one.weights[i] for one in stages)]
            if begun or self._kinds.keys() & set(used):
                text += f" sources={','.join(map(self._source, used))}"
            self._newest = newest = begun, text
        return newest[1]

    def reconcile(self, saved: Fields, mine: Fields, epoch: int, drawn: int) -> str | None:
        """Let the saved fields take mine where they differ only in the future, or else say what changed the past."""
        if saved["kind"] != "mixture" or not all(saved.get(name, "").isdecimal() for name in ("size", "num_samples")):
            return None
        for name in ("epoch_size", "endless"):
            if epoch and saved.get(name) != mine.get(name):
                return None
            saved.pop(name, None)
            saved.update({name: mine[name]} if name in mine else {})
        if not drawn and saved.get("weights") == _weights_hash(self._given.heap, self._sizes):
            saved["weights"] = self.weights
        reason = (
            _changed_names(saved, mine)
            or self._changed_source(saved)
            or self._changed_weights(saved)
            or self._changed_length(int(saved["num_samples"]), drawn)
            or self._changed_stage(saved, mine, drawn)
        )
        if not reason and int(saved["num_samples"]) > self._length:
            callers.warn(
                f"this MixtureSampler has num_samples={self._length}, and its state had {saved['num_samples']}. The "
                "argument counts all ranks' samples, where the attribute of that name counts one rank's"
            )
        saved.update(size=mine["size"], num_samples=mine["num_samples"])
        return reason

    def _changed_source(self, saved: Fields) -> str | None:
        theirs = saved["sources"].split(",") if "sources" in saved else []
        here = set(map(self._source, range(len(self._sizes)))) if theirs else set()
        for entry in (entry for entry in theirs if entry not in here):
            first, _, size = entry.partition(":")[0].partition("+")
            if not (first.isdecimal() and size.isdecimal()):
                return None
            i = bisect.bisect_right(self._starts, int(first)) - 1
            if (self._starts[i], self._sizes[i]) == (int(first), int(size)):
                return f"source {i} had another sampler or seed, or none. Keep the sources that were read"
            return (
                f"the state has a source of {size} items from index {first}, where source {i} here has "
                f"{self._sizes[i]} from {self._starts[i]}. {_KEEP}"
            )
        for i in (i for i in self._kinds if self._stages[0].weights[i] and not theirs):
            return f"source {i} is a sampler here, and in the state it is shuffled plainly. Give its size in its place"
        return None

    def _changed_weights(self, saved: Fields) -> str | None:
        if saved.get("weights") == self.weights:
            return None
        return (
            f"weights is {saved.get('weights')} in the state but {self.weights} here, so the stage at 0 has other "
            "weights, or sources of other sizes. Keep the old sizes and weights exactly (0.9 and 0.1 are not quite 9 "
            "and 1), with a 0 for each source that you append, and put new ones in stages={position: weights}"
        )

    def has_same_past(self, length: int, drawn: int) -> bool:
        """Whether epochs of that length would have given the same samples so far."""
        same = min(length, self._length) // STRETCH * STRETCH
        return length == self._length or (drawn < self._length and drawn <= same)

    def _changed_length(self, old: int, drawn: int) -> str | None:
        if self.has_same_past(old, drawn):
            return None
        return (
            f"num_samples is {old} in the state but {self._length} here. It can change only in the first epoch, before "
            f"its last stretch of under {STRETCH} samples. Pass num_samples={old}: later epochs go on through the "
            "sources"
        )

    def _changed_stage(self, saved: Fields, mine: Fields, drawn: int) -> str | None:
        marks = (fields["stages"].split(",") if "stages" in fields else [] for fields in (saved, mine))
        for number, (theirs, ours) in enumerate(itertools.zip_longest(*marks), 1):
            if theirs == ours:
                continue
            start = (theirs or "").partition(":")[0]
            if ours is None or (start.isdecimal() and int(start) < self._stages[number].start):
                return f"the state has been through a stage from {start} on, which stages lacks here. {_LATER}, {drawn}"
            one = self._stages[number]
            fault = "had other weights" if start == str(one.start) else f"starts at {one.start}, and was not there"
            return f"stages[{one.position}] {fault} when the state was saved. {_LATER}, {drawn}"
        return None
