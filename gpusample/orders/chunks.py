"""A shuffle that reads a few chunks at a time."""

from typing import Any, NamedTuple

import numpy as np
import torch

from gpusample_kernels import spec
from gpusample_kernels.spec import MASK64, Line, Span

from ..basics import seeds
from ..basics.tracers import refuse_reading
from ..devices.tables import Table
from .base import Kernels, Order, digest, ragged
from .permutation import network

MOST_CHUNKS = 2**24
_KEPT = 2  # epochs whose tables are kept, since a block may straddle two


class Windows(NamedTuple):
    """A line of chunks, cut into windows that are each shuffled."""

    table: Table
    line: Line

    @classmethod
    def of(cls, edges: np.ndarray, starts: np.ndarray, firsts: np.ndarray) -> "Windows":
        """From the windows' edges on the line, its end included, and each chunk's start there and first index."""
        bits = max(0, (int(edges[-1]) // len(starts)).bit_length() - 1)  # one to two stretches for each chunk
        stretches = np.arange((edges[-1] - 1 >> bits) + 1) << bits
        low = np.searchsorted(starts, stretches, "right") - 1
        high = np.searchsorted(starts, stretches | 2**bits - 1, "right")
        line = Line(len(edges) - 1, len(starts), bits, int((high - low).max()))
        windows = np.column_stack([edges[:-1], spec.shapes(np.diff(edges))])
        chunks = np.column_stack([starts, firsts - starts])
        words = np.concatenate([windows.ravel(), chunks.ravel(), np.minimum(low, line.chunks - line.most)])
        return cls(Table(torch.from_numpy(words)), line)

    def fill(
        self, kernels: Kernels, out: torch.Tensor, lanes: int, key: int, span: Span, positions: torch.Tensor | None
    ) -> None:
        kernels.windows(out, self.table.on(out.device), self.line, lanes, key, span, positions)


class ChunkOrder(Order):
    """Each epoch lays the chunks on a line in a new order, cuts that into lanes, and shuffles within windows."""

    families = ("permutation", "windows")

    def __init__(self, sizes: np.ndarray, window: int, lanes: int) -> None:
        self._sizes, self.window, self.lanes = sizes[sizes > 0], window, lanes
        self.length = self.bound = self.dataset_size = int(sizes.sum())
        self.description = f"chunks size={self.length} sizes={digest(self._sizes)} window={window} lanes={lanes}"
        self._runs = min(lanes, self.length)  # further lanes would be empty
        self._kept: dict[tuple[int, int], Windows] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kept": {}}

    @property
    def tables(self) -> tuple[Table, ...]:
        return tuple(windows.table for windows in self._kept.values())

    @property
    def gpu_bytes(self) -> int:
        chunks = len(self._sizes)
        return 8 * chunks + _KEPT * (32 * chunks + 40 * (chunks // self.window + 2 * self._runs))

    def advice(self, world: int, epoch_size: int = 0) -> str | None:
        if not self.lanes % world:
            return None if not epoch_size % world else (
                f"this ChunkSampler has epoch_size={epoch_size}, which its {world} ranks do not divide, so they change "
                "lanes with each epoch and read chunks again. The samples are right. Make it a multiple of lanes"
            )  # fmt: skip
        return (
            f"this ChunkSampler has lanes={self.lanes}, which its {world} ranks do not divide, so several ranks read "
            "each chunk. The samples are right. In a new run, make lanes a multiple of each world size that it may have"
        )

    def _edges(self, starts: np.ndarray) -> np.ndarray:
        """Of the windows, for chunks that start at those places."""
        each, longer = divmod(self.length, self._runs)
        lanes = np.arange(self._runs + 1)
        runs = lanes * each + np.minimum(lanes, longer)
        low = np.searchsorted(starts, runs[:-1], "right") - 1
        pieces = np.searchsorted(starts, runs[1:]) - low
        counts = -(-pieces // self.window)
        lane, number = ragged(counts)
        edges = np.maximum(starts[low[lane] + number * pieces[lane] // counts[lane]], runs[lane])
        return np.append(edges, self.length)

    def _windows(self, kernels: Kernels, device: torch.device, seed: int, epoch: int) -> Windows:
        if (windows := self._kept.get((seed, epoch))) is None:
            shuffled = torch.empty(len(self._sizes), dtype=torch.int64, device=device)
            refuse_reading(shuffled)
            kernels.block(shuffled, network(len(shuffled), seeds.key(b"chunks", seed)), epoch, 0, 1)
            order = shuffled.cpu().numpy()
            sizes, firsts = self._sizes[order], (self._sizes.cumsum() - self._sizes)[order]
            starts = sizes.cumsum() - sizes
            windows = Windows.of(self._edges(starts), starts, firsts)
            self._kept = dict([*self._kept.items(), ((seed, epoch), windows)][-_KEPT:])  # threads may be reading it
        return windows

    def _write(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: Any = None) -> None:
        """Within the span's own epoch."""
        windows = self._windows(kernels, out.device, seed, span.epoch)
        windows.fill(kernels, out, self._runs, seeds.key(b"chunk window", seed), span, positions)

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        refuse_reading(positions)
        out, later = torch.empty_like(positions), positions // self.length
        for ahead in later.unique().tolist():
            inside = positions[mask := later == ahead] - ahead * self.length
            part = torch.empty_like(inside)
            self._write(kernels, part, seed, Span(epoch + ahead & MASK64, 0, 1, self.length), inside)
            out[mask] = part
        return out

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span) -> None:
        for part, inside in span.by_epoch(len(out)):
            if part.start and not out.is_cpu:  # it may be unaligned, and would need another variant compiled
                self._write(kernels, staged := torch.empty_like(out[part]), seed, inside)
                out[part] = staged
            else:
                self._write(kernels, out[part], seed, inside)
