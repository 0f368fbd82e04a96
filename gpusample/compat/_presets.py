"""YourMT3's dataset bookkeeping."""

import bisect
import importlib
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..basics import checks
from ._files import read_json


def _callers(module: str, name: str, argument: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"{argument} is None and {module}.{name} cannot be imported ({error}): pass {argument}="
        ) from None


def _file_list(name: str, preset: Mapping[str, Any], data_home: str) -> Mapping[Any, Any]:
    split = preset["train_split"]
    if isinstance(split, Mapping):
        return split
    if not isinstance(split, str):
        raise ValueError(f"preset {name!r}: train_split must be a split's name or a dict of files, got {split!r:.60}")
    path = os.path.join(data_home, "yourmt3_indexes", f"{preset['dataset_name']}_{split}_file_list.json")
    try:
        files = read_json(path)
    except FileNotFoundError as error:
        raise ValueError(f"{error} (the file list of preset {name!r})") from None
    if not isinstance(files, dict) or not files:
        raise ValueError(f'{path}: must hold one or more entries, as in {{"0": {{...}}}}, got {files!r:.60}')
    return files


def create_merged_train_dataset_info(
    data_preset_multi: Mapping[str, Any],
    data_home: str | os.PathLike[str] | None = None,
    *,
    presets: Mapping[str, Mapping[str, Any]] | None = None,
) -> dict[str, Any]:
    """The training file lists of several presets laid end to end, with each one's range and weight.

    Args:
        data_preset_multi: A dict with the names of the "presets", and perhaps their "weights".
        data_home: The folder that holds yourmt3_indexes. By default, the one in the calling project's `config` package.
        presets: Each preset's "dataset_name" and "train_split". By default, those in that package.

    Returns:
        A dict with the original's keys, among them "merged_file_list", "index_ranges" and "dataset_weights".

    Example:
        >>> presets = {"own": {"dataset_name": "own", "train_split": {"0": {"id": "a"}, "1": {"id": "b"}}}}
        >>> info = yourmt3.create_merged_train_dataset_info({"presets": ["own", "own"]}, ".", presets=presets)
        >>> info["index_ranges"]
        [(0, 2), (2, 4)]
    """
    if data_home is None:
        data_home = _callers("config.config", "shared_cfg", "data_home")["PATH"]["data_home"]
    if presets is None:
        presets = _callers("config.data_presets", "data_preset_single_cfg", "presets")
    home = os.fspath(data_home)
    if "://" not in home and not os.path.isdir(home):
        raise ValueError(f"data_home is {home}, which is not a folder")
    if "presets" not in data_preset_multi:
        raise ValueError(f"data_preset_multi needs the key 'presets', and has {list(data_preset_multi)}")
    names, weights = list(data_preset_multi["presets"]), data_preset_multi.get("weights")
    if weights is not None and len(weights) != len(names):
        raise ValueError(f"data_preset_multi has {len(weights)} weights for {len(names)} presets")
    entries: list[Any] = []
    ranges = []
    for name in names:
        if not {"dataset_name", "train_split"} <= set(presets.get(name, ())):
            raise ValueError(f"preset {name!r} is unknown, or lacks 'dataset_name' or 'train_split'")
        first = len(entries)
        entries += _file_list(name, presets[name], home).values()
        ranges.append((first, len(entries)))
    return {
        "n_datasets": len(names),
        "n_notes_per_dataset": None,
        "n_files_per_dataset": [end - first for first, end in ranges],
        "dataset_names": [presets[name]["dataset_name"] for name in names],
        "data_split_names": names,
        "index_ranges": ranges,
        "dataset_weights": np.ones(len(names)) if weights is None else weights,
        "merged_file_list": dict(enumerate(entries)),
    }


def discount_to_target(samples: np.ndarray, target_sum: int) -> np.ndarray:
    """Whole counts that add up to `target_sum`.

    An excess is taken evenly from the counts above 1, the earlier ones first. A shortfall goes to the first count.

    Args:
        samples: The counts.
        target_sum: What they must add up to.

    Returns:
        The new counts.

    Example:
        >>> yourmt3.discount_to_target([5, 1, 4], 7).tolist()
        [3, 1, 3]
    """
    counts = np.array(samples).astype(int)
    if counts.ndim != 1 or not len(counts):
        raise ValueError(f"samples must have one dimension and not be empty, got shape {counts.shape}")
    excess, room = int(counts.sum()) - int(checks.real("target_sum", target_sum)), np.maximum(counts - 1, 0)
    if excess <= 0:
        counts[0] -= excess
        return counts
    if excess > room.sum():
        warnings.warn(f"target_sum is {target_sum}, but no count may fall below 1", stacklevel=2)
        return counts - room
    level = bisect.bisect_right(range(room.max() + 1), excess, key=lambda level: np.minimum(room, level).sum()) - 1
    taken = np.minimum(room, level)
    taken[np.flatnonzero(room > level)[: excess - taken.sum()]] += 1
    return counts - taken
