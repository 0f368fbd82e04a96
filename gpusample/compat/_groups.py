"""VideoComposer's group samplers, which yield the records of list files rather than indices."""

import bisect
import functools
import itertools
import math
import os
import warnings
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..basics import checks, seeds
from ..basics.distributed import shared_seed
from ..devices import choice
from ..devices.choice import CPU, Device
from ..functions.permutation import Permutation
from ..orders.base import Lookup, NumberedOrder, Order
from ..orders.weights import powers, whole_numbers
from ..reading.ranks import Ranks
from ..reading.schedule import Schedule
from ..samplers.attributes import argument, forwarded
from ..samplers.base import Resumable
from ._files import Lines, read_json

CACHE_BYTES = 2**28  # of list files; the least recently used go first

_positive = functools.partial(checks.integer, low=1)


class _Groups(NamedTuple):
    files: list[list[str]]
    ends: list[int]  # of each group's stretch of the total weight


def _parse_group(entry: Any, alpha: float) -> tuple[float, list[str]]:
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ValueError(f'must look like {{"name:scale": ["list.txt"]}}, got {entry!r:.60}')
    ((name, files),) = entry.items()
    try:
        scale = float(name.rpartition(":")[2])
    except ValueError:
        scale = math.nan
    if not 0 <= scale < math.inf or (scale == 0 and alpha < 0):
        raise ValueError(f"needs a positive scale after the last colon of {name!r}")
    if not isinstance(files, list) or not all(isinstance(file, str) for file in files) or (scale and not files):
        raise ValueError(f"({name!r}) needs a list of one or more file names, got {files!r:.60}")
    return scale if alpha else float(bool(files)), files


def _read_groups(path: str, alpha: float) -> _Groups:
    entries, parsed = read_json(path), []
    if not isinstance(entries, list):
        raise ValueError(f"{path}: must hold a list of groups, got {entries!r:.60}")
    for number, entry in enumerate(entries, 1):
        try:
            parsed.append(_parse_group(entry, alpha))
        except ValueError as error:
            raise ValueError(f"{path}: group {number} {error}") from None
    live = [(scale, files) for scale, files in parsed if scale]
    if not live:
        raise ValueError(f"{path}: has no group with a positive scale")
    weights = whole_numbers(powers([scale for scale, _ in live], alpha).tolist())
    return _Groups([files for _, files in live], list(itertools.accumulate(weights)))


class _GroupOrder(NumberedOrder):
    """Endless batches of records. A position is a batch."""

    endless, length, decoded_at_once = True, 2**63, 1

    def __init__(
        self, group_file: str, batch_size: int, alpha: float, update_interval: int, splits: int, device: torch.device
    ) -> None:
        self.group_file, self.group_folder = group_file, os.path.join(os.path.dirname(group_file), "groups")
        self.batch_size, self.alpha, self.update_interval = batch_size, alpha, update_interval
        self._splits, self._device = splits, device
        self._groups, self._since_update = _read_groups(group_file, alpha), 0
        self._cache: OrderedDict[str, Lines] = OrderedDict()
        self._cached_bytes = 0

    @property
    def description(self) -> str:  # type: ignore[override]
        return f"groups batch_size={self.batch_size} alpha={self.alpha}"

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cache": OrderedDict(), "_cached_bytes": 0}

    def _update(self) -> None:
        try:
            self._groups = _read_groups(self.group_file, self.alpha)
        except (OSError, ValueError) as error:
            warnings.warn(f"keeping the last good groups: {error}", stacklevel=2)
        self._cache, self._cached_bytes, self._since_update = OrderedDict(), 0, 0

    def _lines(self, name: str) -> Lines:
        if name not in self._cache:
            self._cache[name] = Lines(os.path.join(self.group_folder, name))
            self._cached_bytes += self._cache[name].size
        self._cache.move_to_end(name)
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].size
        return self._cache[name]

    def _batch(self, seed: int, number: int) -> list[list[str]]:
        if self._since_update >= self.update_interval:
            self._update()
        self._since_update += 1
        groups, picked, total = self._groups, list[Lines](), 0
        while total < self.batch_size:
            point = seeds.key(b"group", seed, number, len(picked)) * groups.ends[-1] >> 64
            files = groups.files[bisect.bisect_right(groups.ends, point)]
            picked.append(self._lines(files[seeds.key(b"file", seed, number, len(picked)) * len(files) >> 64]))
            total += len(picked[-1])
        order = Permutation(total, seed, epoch=number)
        rows = order.block(0, self.batch_size, device=self._device).cpu().numpy()
        if len(picked) == 1:
            found = picked[0].pick(rows)
        else:
            pool = [line for lines in picked[:-1] for line in lines.pick(np.arange(len(lines)))]  # under a batch
            later = iter(picked[-1].pick(rows[rows >= len(pool)] - len(pool)))
            found = [pool[row] if row < len(pool) else next(later) for row in rows.tolist()]
        return [line.split(",", self._splits) for line in found]

    def snapshot(self, seed: int, epoch: int) -> Order:
        self._update()
        return self

    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> Iterable[Any]:
        return [self._batch(seed, number) for number in numbers.tolist()]


class GroupSampler(Resumable, torch.utils.data.Sampler[list[list[str]]]):
    """Endless batches of records, each split at every comma.

    A batch picks a group by scale^alpha and one of its list files, again until it has lines enough, and draws from
    those lines without replacement. Batches form one sequence, of which each rank takes its own, so the state holds
    on any number of ranks. A new iteration goes on where the last one stopped.

    Args:
        group_file: A JSON list such as [{"cats:120000": ["cats/000.txt"]}]. The list files are in groups/ beside it.
        batch_size: The records in a batch.
        alpha: A group's share follows its scale to this power.
        update_interval: The files are read again after this many of this rank's batches.
        seed: An integer from 0 to 2^64 - 1, or None for a random one, which rank 0 broadcasts.
        rank: This process's rank. By default, its rank in the world.
        num_replicas: The number of ranks. By default, the world size.
        device: Where to compute. "auto" is the CPU, since a batch is small.

    Example:
        >>> Path("groups").mkdir()
        >>> _ = Path("groups/cats.txt").write_text("a.mp4,a cat, asleep")
        >>> _ = Path("all.json").write_text('[{"cats:1": ["cats.txt"]}]')
        >>> next(iter(videocomposer.GroupSampler("all.json", 1)))
        [['a.mp4', 'a cat', ' asleep']]
    """

    _splits = -1

    rank, num_replicas = argument("rank"), argument("num_replicas")
    group_file = forwarded("_order", "group_file", "The file of groups.", lambda _, path: os.fspath(path))
    group_folder = forwarded("_order", "group_folder", "The folder of the list files.")
    batch_size = forwarded("_order", "batch_size", "The records in a batch.", _positive)
    alpha = forwarded("_order", "alpha", "The power of the scales. A new one counts from the next update.", checks.real)
    update_interval = forwarded("_order", "update_interval", "The batches between readings of the files.", _positive)

    def __init__(
        self,
        group_file: str | os.PathLike[str],
        batch_size: int,
        alpha: float = 0.7,
        update_interval: int = 5000,
        seed: int | None = 8888,
        *,
        rank: int | None = None,
        num_replicas: int | None = None,
        device: Device | None = "auto",
    ) -> None:
        self._order = _GroupOrder(
            os.fspath(group_file),
            _positive("batch_size", batch_size),
            checks.real("alpha", alpha),
            _positive("update_interval", update_interval),
            self._splits,
            CPU if device is None or device == "auto" else choice.named(device),
        )
        ranks = Ranks(rank, num_replicas)
        super().__init__(Schedule(self._order, ranks, seed=shared_seed(seed), succession="continue"))


class ImgGroupSampler(GroupSampler):
    """`GroupSampler`, with each record split at its first comma only.

    Args:
        group_file: A JSON list such as [{"cats:120000": ["cats/000.txt"]}]. The list files are in groups/ beside it.
        batch_size: The records in a batch.
        alpha: A group's share follows its scale to this power.
        update_interval: The files are read again after this many of this rank's batches.
        seed: An integer from 0 to 2^64 - 1, or None for a random one, which rank 0 broadcasts.
        rank: This process's rank. By default, its rank in the world.
        num_replicas: The number of ranks. By default, the world size.
        device: Where to compute. "auto" is the CPU, since a batch is small.

    Example:
        >>> Path("groups").mkdir()
        >>> _ = Path("groups/cats.txt").write_text("a.jpg,a cat, asleep")
        >>> _ = Path("all.json").write_text('[{"cats:1": ["cats.txt"]}]')
        >>> next(iter(videocomposer.ImgGroupSampler("all.json", 1)))
        [['a.jpg', 'a cat, asleep']]
    """

    _splits = 1
