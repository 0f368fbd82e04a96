"""A mixture's sources: their sizes, their names, and the orders of those that have their own."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from ..base import Order


class Nested(NamedTuple):
    """A source with an order of its own. Without a seed, it gets one from the mixture's."""

    order: Order
    seed: int | None = None


def labels_of(given: Any) -> list[Any] | None:
    """Those of a dict or a pandas Series."""
    labelled = isinstance(given, Mapping) or (getattr(given, "ndim", 0) == 1 and hasattr(given, "keys"))
    return list(given.keys()) if labelled else None


class Sources:
    """`labels` are the keys of a dict, which a state records as `named` sources, or else those of a pandas Series."""

    def __init__(
        self, sizes: list[int], nested: dict[int, Nested], labels: Sequence[Any] | None = None, named: bool = False
    ) -> None:
        self.sizes, self.nested, self.named = sizes, nested, named
        *self.starts, self.bound = itertools.accumulate(sizes, initial=0)
        self.labels: Sequence[Hashable] = range(len(sizes)) if labels is None else labels
        self.lengths = [nested[i].order.length if i in nested else n for i, n in enumerate(sizes)] if nested else sizes
        self.names_field = f" names={','.join(quote(str(name), '') for name in self.labels)}" if named else ""

    def listed(self, weights: Any) -> Any:
        """A weight for each source in turn. A label that a dict or a Series leaves out has 0."""
        if (labels := labels_of(weights)) is None or labels == list(self.labels):
            return list(weights.values()) if isinstance(weights, Mapping) else weights
        known = set(self.labels)
        unknown = [label for label in labels if label not in known]
        unique = len(set(labels)) == len(labels) and len(known) == len(self.labels)
        if unknown or not unique:
            fault = f"{unknown[0]!r} is no source" if unknown else "a label comes twice"
            way = "" if isinstance(weights, Mapping) else ". To go by position instead, pass weights.tolist()"
            raise ValueError(f"in the weights, {fault}. The sources are {str(list(self.labels))[1:-1]:.300}{way}")
        given = dict(weights.items())
        return [given.get(label, 0) for label in self.labels]
