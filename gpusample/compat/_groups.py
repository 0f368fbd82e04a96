"""VideoComposer's group samplers, which yield the records of list files rather than indices."""

import bisect
import itertools
import math
import os
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..basics import checks, seeds
from ..devices import choice
from ..devices.choice import CPU, Device
from ..functions.permutation import Permutation
from ..orders.weights import powers, whole_numbers
from ..samplers import ranks, state
from ._files import Lines, read_json

CACHE_BYTES = 2**28  # of list files; the least recently used go first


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


class GroupSampler(torch.utils.data.Sampler[list[list[str]]]):
    """Endless batches of records, each split at every comma.

    A batch picks a group by scale^alpha and one of its list files, again until it has lines enough, and draws from
    those lines without replacement. The files are read again every `update_interval` batches. Batches form one
    sequence, of which each rank takes its own, so the state holds on any number of ranks.
    """

    _splits = -1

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
        self.group_file = os.fspath(group_file)
        self.group_folder = os.path.join(os.path.dirname(self.group_file), "groups")
        self.batch_size, self.alpha = checks.integer("batch_size", batch_size, 1), checks.real("alpha", alpha)
        self.update_interval = checks.integer("update_interval", update_interval, 1)
        self.seed = ranks.shared_seed(seeds.resolve(None, None)) if seed is None else seeds.resolve(seed, None)
        self._ranks = ranks.Ranks(rank, num_replicas)
        self._device = CPU if device is None or device == "auto" else choice.named(device)
        self._groups = _read_groups(self.group_file, self.alpha)
        self._position = 0  # batches of all ranks
        self._cache: OrderedDict[str, Lines] = OrderedDict()
        self._cached_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_cache": OrderedDict(), "_cached_bytes": 0}

    def _update(self) -> None:
        try:
            self._groups = _read_groups(self.group_file, self.alpha)
        except (OSError, ValueError) as error:
            warnings.warn(f"keeping the last good groups: {error}", stacklevel=2)
        self._cache, self._cached_bytes = OrderedDict(), 0

    def _lines(self, name: str) -> Lines:
        lines = self._cache.pop(name, None)
        self._cached_bytes -= lines.size if lines else 0
        if not (lines and lines.readable()):
            lines = Lines(os.path.join(self.group_folder, name))
        self._cache[name] = lines
        self._cached_bytes += lines.size
        while self._cached_bytes > CACHE_BYTES and len(self._cache) > 1:
            self._cached_bytes -= self._cache.popitem(last=False)[1].size
        return lines

    def _batch(self, number: int) -> list[list[str]]:
        groups, picked, total = self._groups, list[Lines](), 0
        while total < self.batch_size:
            point = seeds.key(b"group", self.seed, number, len(picked)) * groups.ends[-1] >> 64
            files = groups.files[bisect.bisect_right(groups.ends, point)]
            picked.append(self._lines(files[seeds.key(b"file", self.seed, number, len(picked)) * len(files) >> 64]))
            total += len(picked[-1])
        order = Permutation(total, self.seed, epoch=number)
        rows = order.block(0, self.batch_size, device=self._device).cpu().numpy()
        if len(picked) == 1:
            found = picked[0].pick(rows)
        else:
            pool = [line for lines in picked[:-1] for line in lines.pick(np.arange(len(lines)))]  # under a batch
            later = iter(picked[-1].pick(rows[rows >= len(pool)] - len(pool)))
            found = [pool[row] if row < len(pool) else next(later) for row in rows.tolist()]
        return [line.split(",", self._splits) for line in found]

    def __iter__(self) -> Iterator[list[list[str]]]:
        rank, world = self._ranks.resolve(iterating=True)
        if world > 1:
            ranks.refuse_second_sharding()
        for step in itertools.count():
            if step == 0 or self._position // world % self.update_interval == 0:
                self._update()
            batch = self._batch(self._position + rank)
            self._position += world
            yield batch

    def _describe(self) -> str:
        return f"groups batch_size={self.batch_size} alpha={self.alpha}"

    def state_dict(self) -> state.State:
        return state.write(self._describe(), self.seed, 0, self._position)

    def load_state_dict(self, state_dict: state.State) -> None:
        self.seed, _, self._position = state.read(state_dict, self._describe(), None)


class ImgGroupSampler(GroupSampler):
    """`GroupSampler`, with each record split at its first comma only."""

    _splits = 1
