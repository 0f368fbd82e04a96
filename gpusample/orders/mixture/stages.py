"""A mixture's weights over a run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpusample_kernels.spec import WINDOW

from ...basics import callers, checks
from ..weights import source_weights, whole_numbers

MOST_CELLS = 2**24  # stages times sources


class Stage(NamedTuple):
    position: int  # as it was given
    start: int  # where it takes effect
    weights: list[int]


def stage(name: str, position: int, start: int, weights: list[Any], lengths: list[int]) -> Stage:
    if 0 in lengths:
        for i, (length, weight) in enumerate(zip(lengths, weights, strict=True)):
            if weight and not length:
                raise ValueError(f"sizes[{i}] is 0, but {name}[{i}] is {weight}: give an empty source weight 0")
    return Stage(position, start, whole_numbers(weights))


def _edge(position: int, length: int) -> int:
    """The first edge of a window at or after a position of the run. An epoch's end is one too."""
    inside = position % length if length else 0
    return position - inside + min(length, -(-inside // WINDOW) * WINDOW)


def stages_from(first: Stage, given: Any, lengths: list[int], length: int) -> list[Stage]:
    """The stages that change anything, in order, for sources of those lengths and epochs of `length`."""
    if not isinstance(given, Mapping):
        raise TypeError(f"stages must be a dict of {{position: weights}}, got {type(given).__name__}")
    if len(given) * len(lengths) > MOST_CELLS:
        raise ValueError(f"stages times sources must be at most 2^24, got {len(given)} stages of {len(lengths)}")
    by_position = {checks.integer("a position in stages", position): weights for position, weights in given.items()}
    stages, previous, hidden = [first], None, None
    for position in sorted(by_position):
        name = f"stages[{position}]"
        try:
            weights = source_weights(by_position[position], len(lengths))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from None
        new = stage(name, position, _edge(position, length), weights, lengths)
        if previous and previous.start == new.start and previous.weights != new.weights:
            hidden = hidden or (previous, new)
        if stages[-1].start == new.start:
            stages.pop()
        if not stages or stages[-1].weights != new.weights:
            stages.append(new)
        previous = new
    if hidden:
        callers.warn(
            f"stages[{hidden[0].position}] gets no samples, because stages[{hidden[1].position}] also takes effect at "
            f"{hidden[1].start}. Positions count all ranks' samples, not steps: keep them {WINDOW} or more apart"
        )
    return stages
