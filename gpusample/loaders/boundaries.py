"""Batches of packed sequences, which say where each document starts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import default_collate

BOUNDARIES = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"


def separate_of(sample: Any, packing: bool) -> bool | None:
    """The `separate` of the `PackedDataset` that made a sample, or None if it is no packed sample.

    With `packing`, as when the sampler packs, any sample with positions is a packed one, whatever made it.
    """
    if not isinstance(sample, Mapping) or "position_ids" not in sample:
        return None
    return getattr(sample["position_ids"], "separate", packing or None)


def collate_packed(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Stack packed sequences, and add the boundaries that flash attention and recurrent layers read.

    gpusample's loader and Trainer use it by themselves. Give it to any other loader as `collate_fn`.

    Args:
        samples: Those of a `PackedDataset`. With `separate=False` they are only stacked.

    Returns:
        A dict of tensors. `cu_seq_lens_q` and `cu_seq_lens_k` have each span's start in the rows laid end to end, and
        then their end. `max_length_q` and `max_length_k` are the longest span's length, and `seq_idx` has each token's
        span. A row's padding counts as a span.

    Example:
        >>> dataset = gpusample.PackedDataset([[5, 6, 7], [8], [9, 9]], 4)
        >>> batch = gpusample.collate_packed([dataset[[(0, 0, 3), (1, 0, 1)]], dataset[[(2, 0, 2)]]])
        >>> batch["cu_seq_lens_q"].tolist(), batch["seq_idx"].tolist()
        ([0, 3, 4, 6, 8], [[0, 0, 0, 1], [2, 2, 3, 3]])
    """
    batch = default_collate([{name: _stackable(value) for name, value in sample.items()} for sample in samples])
    if separate_of(samples[0], True):
        starts = batch["position_ids"] == 0
        starts[:, 0] = True
        edges = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
        longest, numbers = edges.diff().max(), starts.flatten().cumsum(0).view_as(starts).int() - 1
        batch |= zip(BOUNDARIES, (edges, edges, longest, longest, numbers), strict=True)
    return batch


def _stackable(value: Any) -> Any:
    """torch would transpose lists, as which a stored sample may come back."""
    return torch.tensor(value) if isinstance(value, list) and value and isinstance(value[0], int | float) else value


def is_ready_list(dataset: Any) -> bool:
    """Whether it is a list of samples with separate documents. They lose their mark on the way to a spawned worker."""
    return isinstance(dataset, list) and bool(dataset) and bool(separate_of(dataset[0], False))


class Collator:
    """Gives packed samples to `collate_packed`, and any others to `otherwise`."""

    def __init__(self, packing: bool, otherwise: Callable[[Any], Any] = default_collate) -> None:
        self.packing, self._otherwise = packing, otherwise

    def _packed(self, samples: Any, separate: bool) -> Any:
        return collate_packed(samples)

    def __call__(self, samples: Any) -> Any:
        separate = separate_of(samples[0], self.packing) if isinstance(samples, list) and samples else None
        return self._otherwise(samples) if separate is None else self._packed(samples, separate)
