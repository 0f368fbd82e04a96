"""Packing, beside an index built with NumPy and TRL's best fit."""

import collections
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpusample as gs
from gpusample.loaders.documents import measured

from .batches import log_normal
from .harness import CPU, OURS, Run, figure
from .processes import peak

SIZE = 4096
INDEX, TRL = "NumPy permutation, cumsum and search", "TRL pack_dataset"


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
        from trl import pack_dataset

        table = _rows(lengths)
        for name, options in {TRL: {}, "the same in one batch": {"batch_size": None}}.items():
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


def _rows(lengths: np.ndarray) -> Any:
    """A Hugging Face dataset whose tokens are all 0."""
    import datasets
    import pyarrow

    datasets.disable_progress_bars()
    tokens = pyarrow.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), np.zeros(lengths.sum(), np.int32))
    return datasets.Dataset(pyarrow.table({"input_ids": tokens}), fingerprint="0")


def _from_disk(run: Run, n: int, folder: Path) -> None:
    """From tokenized rows on disk to a first batch of 4."""
    import datasets
    from trl import pack_dataset
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    _rows(log_normal(n)).save_to_disk(folder)
    rows, stored = datasets.load_from_disk(folder), set(folder.iterdir())

    def ours() -> Any:
        return next(iter(gs.DataLoader(gs.PackedDataset(rows, SIZE), 4, shuffle=True, seed=1)))

    def theirs() -> Any:
        packed = pack_dataset(rows, SIZE, "bfd", {"load_from_cache_file": False})
        collate = DataCollatorForLanguageModeling(0, padding_free=True)
        return next(iter(torch.utils.data.DataLoader(packed, 4, shuffle=True, collate_fn=collate)))

    written = {}
    for name, work in {OURS: ours, TRL: theirs}.items():
        work()
        written[name] = figure([sum(path.stat().st_size for path in set(folder.iterdir()) - stored) / 1e6])
    run.record("rows on disk: written to pack them", n, CPU, "MB", written)
    run.compare(
        "rows on disk: first batch", n, CPU, ours, {TRL: theirs}, lambda batch: batch["input_ids"].numel() > SIZE
    )


def packing(run: Run) -> None:
    for device, n in run.cases(2 * 10**7, *([] if run.quick else [2 * 10**8])):
        _split(run, device, n)
    for n in (10**3, 10**5, 2 * 10**7) if CPU in run.devices and not run.quick else ():
        _whole(run, n)
    if CPU in run.devices and not run.quick and run.has("trl"):
        with tempfile.TemporaryDirectory() as folder:
            _from_disk(run, run.size(10**5), Path(folder))
        rows = _rows(np.random.default_rng(0).integers(1, 20, n := run.size(10**7))).shuffle(seed=0)
        run.compare("rows: lengths from Arrow, after a shuffle", n, CPU, lambda: measured(rows)[0], {}, len)
