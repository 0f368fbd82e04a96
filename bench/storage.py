"""Shuffles that respect storage, and mixtures in stages."""

import functools
import importlib.util
import itertools
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

import gpusample as gs

from .bulk import is_permutation
from .harness import CPU, OURS, Prefix, Run, figure


def _streaming_shuffles() -> Any:
    """MosaicML Streaming's shuffles need only NumPy. Its packages' own imports, of cloud clients, are skipped."""
    for name in ("streaming", "streaming.base"):
        spec = importlib.util.find_spec(name)
        assert spec
        sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    return importlib.import_module("streaming.base.shuffle")


def _epoch(run: Run, device: torch.device, n: int) -> None:
    sizes, peers = np.full(n // 10**4, 10**4), {}
    if device == CPU and not run.quick and run.has("streaming"):
        shuffles = _streaming_shuffles().algos
        peers = {f"Streaming {name}": functools.partial(shuffles[name], sizes, 8, 1, 0) for name in ("py1br", "py1s")}

    def ours() -> gs.ChunkSampler:  # a window as large as Streaming's block of 2^18, and a lane for each of its nodes
        return gs.ChunkSampler(sizes, window=26, lanes=8, seed=1, device=device)

    first = {name: lambda peer=peer: peer()[0] for name, peer in peers.items()}
    run.compare("chunks of 10,000: first index", n, device, lambda: next(iter(ours())), first, lambda i: 0 <= i < n)
    run.compare("chunks of 10,000: a whole epoch", n, device, lambda: ours().indices(), peers, is_permutation)


def _decodes(run: Run) -> None:
    sizes = np.random.default_rng(0).integers(100, 2000, 400)

    def decodes(kind: Any, *arguments: Any, **options: Any) -> Any:
        total = 0
        for rank in range(8):
            read = functools.lru_cache(8)(lambda chunk: None)
            indices = kind(*arguments, seed=1, rank=rank, num_replicas=8, pad=False, **options).indices()
            list(map(read, np.searchsorted(sizes.cumsum(), indices.numpy(), "right").tolist()))
            total += read.cache_info().misses
        return figure([total])

    figures = {
        OURS: decodes(gs.ChunkSampler, sizes, lanes=8),
        "a global shuffle": decodes(gs.RandomSampler, sizes.sum()),
    }
    run.record("uneven chunks, 8 ranks that cache 8 each, 8 lanes", len(sizes), CPU, "decodes", figures)


def _write_parquet(path: Path) -> list[bytes]:
    import pyarrow
    import pyarrow.parquet

    text = b"".join(file.read_bytes() for file in sorted(Path(torch.__file__).parent.glob("[a-n]*/**/*.py")))
    rows = [text[first : first + 40] for first in range(0, 40 * 200_000, 40)]
    pyarrow.parquet.write_table(pyarrow.table({"text": rows}), path, row_group_size=1000)
    return rows


def _parquet(run: Run, path: Path) -> None:
    import pyarrow.parquet

    rows, file = _write_parquet(path), pyarrow.parquet.ParquetFile(path)

    def read(indices: Iterable[int]) -> list[tuple[int, bytes]]:
        group = functools.lru_cache(16)(
            lambda number: file.read_row_group(number, use_threads=False)["text"].to_pylist()
        )
        return [(index, group(index // 1000)[index % 1000]) for index in indices]

    def right(found: list[tuple[int, bytes]]) -> bool:
        return len(dict(found)) == len(found) > 0 and all(rows[index] == row for index, row in found)

    shuffled = Prefix(lambda: read(itertools.islice(gs.RandomSampler(len(rows), seed=1), 4000)), len(rows) / 4000)
    job, ours = "reading 200 Parquet row groups, 16 cached", gs.ChunkSampler.even(rows, 1000, seed=1)
    run.compare(job, len(rows), CPU, lambda: read(ours), {"a global shuffle": shuffled}, right)


class _RowGroups(torch.utils.data.Dataset[int]):
    """Copies of a Parquet file, end to end. An item is whether reading that row decoded its group."""

    def __init__(self, path: Path, copies: int) -> None:
        self.path, self.copies, self.group = path, copies, functools.lru_cache(12)(self._decode)

    def __len__(self) -> int:
        return 200_000 * self.copies

    def _decode(self, number: int) -> list[bytes]:
        import pyarrow.parquet

        self.file = getattr(self, "file", None) or pyarrow.parquet.ParquetFile(self.path)
        return self.file.read_row_group(number % 200, use_threads=False)["text"].to_pylist()

    def __getitem__(self, index: int) -> int:
        before = self.group.cache_info().misses
        assert len(self.group(index // 1000)[index % 1000]) == 40
        return self.group.cache_info().misses - before


def _workers(run: Run, path: Path) -> None:
    """The 4 ranks run one after another, each with 4 real workers that have caches of their own."""
    layout: dict[str, Any] = {"lanes": 4, "workers": 4, "global_batch_size": 1024}

    def alone(**options: Any) -> gs.Sampler:
        return gs.ChunkSampler([1000] * 800, window=4, seed=1, **options)

    def mixed(**options: Any) -> gs.Sampler:
        return gs.MixtureSampler([gs.ChunkSampler([1000] * 400, window=2) for _ in range(2)], [1, 1], seed=1, **options)

    for job, make, before in (("chunks", alone, {"lanes": 4}), ("a mixture of chunks", mixed, {})):
        counts, rates = {}, {}
        for name, options in {OURS: layout, "without workers=": before}.items():
            start, total = time.perf_counter(), 0
            for rank in range(4):
                sampler = make(rank=rank, num_replicas=4, **options)
                total += sum(gs.DataLoader(_RowGroups(path, 4), 256, sampler=sampler, num_workers=4, collate_fn=sum))
            counts[name], rates[name] = figure([total / 800]), figure([800_000 / (time.perf_counter() - start)])
        run.record(f"{job} of Parquet, 4 ranks of 4 workers", 800_000, CPU, "decodes a chunk", counts)
        run.record(f"{job} of Parquet, 4 ranks of 4 workers", 800_000, CPU, "samples/s", rates)


def _reweights(run: Run, count: int) -> None:
    """The state is built up directly, since each of so many calls of `reweight` would take as long as the one timed."""
    weights = [[1, *one] for one in np.random.default_rng(0).integers(1, 10**6, (count, 9)).tolist()]
    stages = {2**20 * i: one for i, one in enumerate(weights, 1)}
    (planned := gs.MixtureSampler([10**11] * 10, stages=stages, seed=1)).seek(2**20 * count + 5)
    state, expected = planned.state_dict(), planned.indices(2**20 * count + 5, 1).item()
    state["order"] += " reweights=" + ";".join(f"{at}:{','.join(map(str, one))}" for at, one in stages.items())

    def resumed() -> gs.MixtureSampler:
        (sampler := gs.MixtureSampler([10**11] * 10, seed=1)).load_state_dict(state)
        assert next(iter(sampler)) == expected
        return sampler

    sampler, job = resumed(), "10 sources after n reweights"
    run.compare(f"{job}: resume", count, CPU, resumed, {}, bool)
    run.compare(f"{job}: save", count, CPU, sampler.state_dict, {}, lambda saved: len(saved["order"]) > 50 * count)
    run.compare(f"{job}: one more", count, CPU, lambda: sampler.reweight(range(10)) and sampler.indices(0, 1), {}, len)


def steering(run: Run) -> None:
    if CPU in run.devices and not run.quick:
        _reweights(run, 10**4)
        if run.has("pyarrow"):
            with tempfile.TemporaryDirectory() as folder:
                _write_parquet(path := Path(folder, "text.parquet"))
                _workers(run, path)


def chunks(run: Run) -> None:
    for device, n in run.cases(10**8):
        _epoch(run, device, n)
    if CPU in run.devices and not run.quick:
        _decodes(run)
        if run.has("pyarrow"):
            with tempfile.TemporaryDirectory() as folder:
                _parquet(run, Path(folder, "text.parquet"))


def _stages(run: Run, device: torch.device, position: int) -> None:
    plan = np.random.default_rng(0).random((1000, 100))
    stages = {position // 1000 * i: weights for i, weights in enumerate(plan)}

    def make() -> gs.MixtureSampler:
        return gs.MixtureSampler([10**9] * 100, stages=stages, num_samples=2 * position, seed=1, device=device)

    def resumed() -> int:
        sampler = make()
        sampler.load_state_dict(state)
        return next(iter(sampler))

    (sampler := make()).seek(position)
    state, expected = sampler.state_dict(), sampler.indices(position, 1).item()
    run.compare("resume in stage 1,000 of 100 sources, at position n", position, device, resumed, {}, expected.__eq__)


def stages(run: Run) -> None:
    for device, position in run.cases(10**7, 10**15, stored=False):
        _stages(run, device, position)


def plot_chunks(path: Path) -> None:
    """The manual's picture of which chunk each position reads."""
    from matplotlib.figure import Figure

    sizes = np.random.default_rng(0).integers(20, 80, 32)
    samplers = {
        "RandomSampler": gs.RandomSampler(sizes.sum(), seed=1),
        "ChunkSampler(window=4)": gs.ChunkSampler(sizes, window=4, seed=1),
        "ChunkSampler(window=4, lanes=2)": gs.ChunkSampler(sizes, window=4, lanes=2, seed=1),
    }
    picture = Figure(figsize=(10, 3.2), layout="constrained")
    for axes, (title, sampler) in zip(picture.subplots(1, 3, sharey=True), samplers.items(), strict=True):
        read = np.searchsorted(sizes.cumsum(), sampler.indices().numpy(), "right")
        for rank in range(2):
            axes.plot(range(rank, len(read), 2), read[rank::2], "|", markersize=4, label=f"rank {rank} of 2")
        axes.set(title=title, xlabel="position")
    picture.axes[0].set_ylabel("chunk")
    picture.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, markerscale=3, frameon=False)
    picture.savefig(path, dpi=100)


if __name__ == "__main__":
    plot_chunks(Path(sys.argv[1]))
