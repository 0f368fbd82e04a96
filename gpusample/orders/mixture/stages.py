"""A mixture's weights over a run."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...basics import callers, checks
from ..weights import source_weights, whole_numbers
from . import trees

MOST_CELLS = 2**24  # stages times sources

Edge = Callable[[int], int]  # where a stage that is given at a position takes effect


@dataclass(eq=False)
class Stage:
    position: int  # as it was given
    start: int  # where it takes effect
    weights: list[int]
    mark: str = ""  # what a state says of it, once `History` has worked that out

    @functools.cached_property
    def heap(self) -> np.ndarray:
        return trees.tree(self.weights)

    @functools.cached_property
    def text(self) -> str:
        """As a state carries it. Zeros at the end are left out, so that a source can be appended."""
        last = max(i for i, weight in enumerate(self.weights) if weight)
        return f"{self.position}:{','.join(map(str, self.weights[: last + 1]))}"


def stage(name: str, position: int, edge: Edge, weights: list[Any], lengths: list[int]) -> Stage:
    if 0 in lengths:
        for i, (length, weight) in enumerate(zip(lengths, weights, strict=True)):
            if weight and not length:
                raise ValueError(f"sizes[{i}] is 0, but {name}[{i}] is {weight}: give an empty source weight 0")
    return Stage(position, edge(position), whole_numbers(weights))


def refuse_too_many(stages: int, sources: int) -> None:
    if stages * sources > MOST_CELLS:
        raise ValueError(f"stages times sources must be at most 2^24, got {stages} stages of {sources}")


def given_stages(given: Any, edge: Edge, lengths: list[int], listed: Callable[[Any], Any]) -> list[Stage]:
    """Those of the `stages` argument, in order. `listed` puts one's weights in the order of the sources."""
    if not isinstance(given, Mapping):
        raise TypeError(f"stages must be a dict of {{position: weights}}, got {type(given).__name__}")
    refuse_too_many(len(given), len(lengths))
    by_position = {checks.integer("a position in stages", position): weights for position, weights in given.items()}
    stages = []
    for position in sorted(by_position):
        try:
            weights = source_weights(listed(by_position[position]), len(lengths))
        except (TypeError, ValueError) as error:
            raise type(error)(f"stages[{position}]: {error}") from None
        stages.append(stage(f"stages[{position}]", position, edge, weights, lengths))
    for hidden, later in itertools.pairwise(stages):
        if hidden.start == later.start and hidden.weights != later.weights:
            callers.warn(
                f"stages[{hidden.position}] gets no samples, because stages[{later.position}] also takes effect at "
                f"{later.start}. Positions count all ranks' samples, not steps: keep them {edge(1)} or more apart"
            )
            break
    return stages


def saved_stages(text: str, edge: Edge, lengths: list[int]) -> list[Stage]:
    """Those that a state carries."""
    stages = []
    for entry in filter(None, text.split(";")):
        numbers = entry.replace(":", ",", 1).split(",")
        if not all(map(str.isdecimal, numbers)) or not any(map(int, numbers[1:])):
            raise ValueError(f"state['order'] is damaged: its reweights field has {entry!r:.60}")
        position, *weights = map(int, numbers)
        if len(weights) > len(lengths):
            raise ValueError(f"state['order'] gives source {len(weights) - 1} a weight, and this mixture lacks it")
        stages.append(stage("its weights", position, edge, weights + [0] * (len(lengths) - len(weights)), lengths))
    return stages


def in_effect(stages: Iterable[Stage]) -> list[Stage]:
    """Those that change anything, in order. Of two with one start, the later one given counts."""
    kept: list[Stage] = []
    for one in sorted(stages, key=lambda one: one.start):
        if kept and kept[-1].start == one.start:
            kept.pop()
        if not kept or kept[-1].weights != one.weights:
            kept.append(one)
    return kept
