"""Items sorted once into buckets, by group or by length. Every batch comes from one bucket."""

import bisect
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ..basics import checks, labels
from ..basics.arrays import as_array, as_numbers, on_host

MOST_ITEMS = 2**31 - 1
_PART = 2**18  # items that are worked on at once, so that no temporary is as large as the whole


class Buckets(NamedTuple):
    items: np.ndarray  # int32, bucket after bucket
    edges: np.ndarray  # where each bucket starts among them, and the last one's end
    sizes: np.ndarray  # of each bucket's batches
    lengths: np.ndarray | None = None  # of those items, as float32


def sorted_by_rank(count: int, ranks_of: Any) -> np.ndarray:
    """Rows of (index, rank) as uint32, by rank and then by index. `ranks_of` gives those of a slice of the items."""
    keys = np.empty(count, "<u8")
    for first in range(0, count, _PART):
        ranks = ranks_of(slice(first, first + _PART)).astype(np.uint64)
        keys[first : first + _PART] = ranks << 32 | np.arange(first, first + len(ranks), dtype=np.uint64)
    keys.sort()
    return keys.view("<u4").reshape(-1, 2)


def _is_row(group: Any) -> bool:
    return isinstance(group, tuple | list) or getattr(group, "ndim", 0) == 1


def _plain(row: Any, i: int) -> tuple[Any, ...]:
    """Tensors are hashed by identity, so equal ones would be different groups."""
    values = tuple(value.item() if hasattr(value, "item") else value for value in row)
    if any(value is None or value != value for value in values):
        raise ValueError(f"groups[{i}] is {values}: every item needs a group, with no part missing")
    return values


def by_group(groups: Any, batch_size: int) -> Buckets:
    """The groups come in the order of their first items, so what they are called changes nothing."""
    if not hasattr(groups, "__len__") or isinstance(groups, str | bytes | dict):
        raise TypeError(f"groups must be a list with one group for each item, got {type(groups).__name__}")
    count = checks.integer("len(groups)", len(groups), 1, MOST_ITEMS)
    if getattr(groups, "ndim", 1) == 2 or (isinstance(groups, list | tuple) and all(map(_is_row, groups))):
        numbers: dict[Any, int] = {}
        rows = on_host(as_array("groups", groups)) if hasattr(groups, "ndim") else groups
        groups = [numbers.setdefault(_plain(row, i), len(numbers)) for i, row in enumerate(rows)]
    classes, counts = labels.classes_of("groups", groups)
    classes, firsts = on_host(classes), np.full(len(counts), count)
    np.minimum.at(firsts, classes, np.arange(count))
    items = sorted_by_rank(count, lambda part: firsts[classes[part]])[:, 0].astype(np.int32)
    return Buckets(items, np.append(0, counts[firsts.argsort()].cumsum()), np.full(len(counts), batch_size))


def _checked(lengths: Any, max_tokens: float | None) -> np.ndarray:
    values = on_host(as_numbers("lengths", lengths, MOST_ITEMS))
    values = values.astype(np.float64) if values.dtype.kind not in "iuf" else values
    if not (values.min() >= 0 and values.max() < 2.0**53):
        i = int(np.argmin((values >= 0) & (values < 2.0**53)))
        raise ValueError(f"lengths[{i}] is {values[i]}: a length must be from 0 to 2^53")
    if max_tokens is not None and float(values.max()) > max_tokens:
        i = int((over := values > np.float64(max_tokens)).argmax())
        raise ValueError(
            f"lengths[{i}] is {values[i]}, which is more than max_tokens={max_tokens}; {over.sum()} items are too "
            "long. Raise max_tokens, truncate those items and their lengths, or leave them out of the dataset"
        )
    return values


def _cut(
    lengths: np.ndarray, items: np.ndarray, rounded: np.ndarray, batch_size: int | None, max_tokens: float | None
) -> tuple[list[int], list[int]]:
    """The edges and batch sizes. `rounded` has the lengths of `items`, which fall."""

    def first_below(length: float) -> int:
        return bisect.bisect_left(range(len(items)), True, key=lambda i: float(rounded[i]) < length)

    edges, sizes = [0], list[int]()
    while (start := edges[-1]) < len(items):
        size, top = min(batch_size or MOST_ITEMS, MOST_ITEMS), float(rounded[start])
        if max_tokens is not None:
            tied = range(start, first_below(top))  # float32 cannot tell which of them is the longest
            longest = max(float(lengths[items[i : min(i + _PART, tied.stop)]].max()) for i in tied[::_PART])
            unbounded = batch_size or (sizes[-1] if sizes else 1) if not longest else None
            size = min(size, unbounded or math.floor(Fraction(max_tokens) / Fraction(longest)))
        end = start + size * max(2, (first_below(top * 15 / 16) - start) // size)
        edges.append(end if len(items) - end >= 2 * size else len(items))
        sizes.append(size)
    return edges, sizes


def _by_length(lengths: np.ndarray, *limits: Any) -> tuple[np.ndarray, np.ndarray, list[int], list[int]]:
    keys = sorted_by_rank(len(lengths), lambda part: ~np.abs(lengths[part].astype(np.float32)).view(np.uint32))
    items, rounded = keys[:, 0], np.invert(keys[:, 1], out=keys[:, 1]).view("<f4")
    return items, rounded, *_cut(lengths, items, rounded, *limits)


def by_length(lengths: Any, batch_size: int | None, max_tokens: float | None) -> Buckets:
    """From the longest down, each bucket takes those within 1/16 of its longest, in whole batches."""
    items, rounded, edges, sizes = _by_length(_checked(lengths, max_tokens), batch_size, max_tokens)  # frees any copy
    return Buckets(items.astype(np.int32), np.array(edges), np.array(sizes), rounded.astype(np.float32))
