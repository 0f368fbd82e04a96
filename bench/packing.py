"""Packing, beside an index built with NumPy and TRL's best fit."""

import collections
import itertools
import sys
from typing import Any

import numpy as np
import torch

import gpusample as gs

from .batches import log_normal
from .harness import CPU, OURS, Run, figure
from .processes import peak

SIZE = 4096
INDEX = "NumPy permutation, cumsum and search"


def indexed(lengths: np.ndarray) -> np.ndarray:
    """A first sequence, from a shuffle of the documents and its running totals."""
    generator = np.random.default_rng(0)
    order = generator.permutation(len(lengths))
    ends = lengths[order].cumsum()
    start = generator.integers(ends[-1] // SIZE) * SIZE
    first, last = np.searchsorted(ends, [start, start + SIZE - 1], "right")
    documents = order[first : last + 1]
    offsets = start + lengths[documents] - ends[first : last + 1]
    return np.column_stack([documents, offsets.clip(0), np.minimum(offsets + SIZE, lengths[documents])])


def _is_full(spans: np.ndarray) -> bool:
    return (spans[:, 2] - spans[:, 1]).sum() == SIZE


def _split(run: Run, device: torch.device, n: int) -> None:
    lengths = log_normal(n)

    def first(state: Any = None) -> np.ndarray:
        sampler = gs.PackingSampler(lengths, SIZE, seed=1, device=device)
        if state:
            sampler.load_state_dict(state)
        return next(iter(sampler))

    sampler, count = gs.PackingSampler(lengths, SIZE, seed=1, device=device, endless=True), run.size(10**5) // 2
    state = gs.PackingSampler(lengths, SIZE, seed=1).state_dict() | {"epoch": 3, "position": n // 40}
    peers: dict[str, Any] = {INDEX: lambda: indexed(lengths)} if device == CPU and n < 10**8 else {}
    peers |= {"a resume": lambda: first(state)} if n < 10**8 else {}
    run.compare("packing: first sequence", n, device, first, peers, _is_full)
    sequences, count = iter(sampler), count // 50 if run.tiny else count

    def more() -> np.ndarray:
        return collections.deque(itertools.islice(sequences, count), 1)[0]

    run.compare(f"packing: {count:,} more sequences of {SIZE:,}", n, device, more, {}, _is_full)
    if device == CPU and sys.platform == "linux" and not run.quick:
        setup, ours = "np.random.default_rng(0).integers(1, 500, n)", f"next(iter(gs.PackingSampler(given, {SIZE})))"
        theirs = {INDEX: peak(n, "from bench.packing import indexed; indexed(given)", setup)} if n < 10**8 else {}
        run.record("peak memory, packing", n, CPU, "MB", {OURS: peak(n, ours, setup), **theirs})


def _whole(run: Run, n: int) -> None:
    lengths = log_normal(n)
    sampler, peers, counts = gs.PackingSampler(lengths, SIZE, whole=True, seed=1), {}, {}
    if n <= 10**5 and run.has("trl"):
        import datasets
        import pyarrow
        from trl import pack_dataset

        datasets.disable_progress_bars()
        tokens = pyarrow.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.zeros(lengths.sum(), np.int8))
        table = datasets.Dataset(pyarrow.table({"input_ids": tokens}))
        for name, options in {"TRL pack_dataset": {}, "the same in one batch": {"batch_size": None}}.items():
            peers[name] = lambda options=options: len(pack_dataset(table, SIZE, "bfd", options))
            counts[name] = peers[name]()

    def ours() -> int:
        return len(list(gs.PackingSampler(lengths, SIZE, whole=True, seed=1)))

    def first() -> np.ndarray:
        return next(iter(gs.PackingSampler(lengths, SIZE, whole=True, seed=1)))

    if n <= 10**5:
        run.compare("whole documents: every sequence", n, CPU, ours, peers, (lengths.sum() / SIZE).__le__)
        packs = [{frozenset(spans[:, 0].tolist()) for spans in sampler} for _ in range(2)]
        kept = 100 * len(packs[0] & packs[1]) / len(sampler)
        run.record("whole documents: sequences that the next epoch has too", n, CPU, "%", {OURS: figure([kept])})
    else:
        run.compare("whole documents: first sequence", n, CPU, first, {}, len)
    padding = {
        name: 100 - 100 * lengths.sum() / SIZE / count for name, count in ({OURS: len(sampler)} | counts).items()
    }
    run.record("whole documents: padding", n, CPU, "%", {name: figure([share]) for name, share in padding.items()})


def packing(run: Run) -> None:
    for device, n in run.cases(2 * 10**7, *([] if run.quick else [2 * 10**8])):
        _split(run, device, n)
    for n in (10**3, 10**5, 2 * 10**7) if CPU in run.devices and not run.quick else ():
        _whole(run, n)
