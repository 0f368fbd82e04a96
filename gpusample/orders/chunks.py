"""A shuffle that reads a few chunks at a time."""

from typing import Any, NamedTuple

import numpy as np
import torch

from gpusample_kernels import spec
from gpusample_kernels.spec import MASK64, Line, Span

from ..basics import seeds
from ..basics.tracers import refuse_reading
from ..devices.tables import Table
from .base import Kernels, Order, Positions, digest, positions_of, ragged
from .lanes import Lanes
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

    def fill(self, kernels: Kernels, out: torch.Tensor, lanes: int, key: int, span: Span, positions: Positions) -> None:
        kernels.windows(out, self.table.on(out.device), self.line, lanes, key, span, positions)


class _Epoch(NamedTuple):
    windows: Windows
    offset: int  # of its first position, in a round of the workers
    shifts: Table  # for each lane, from the number of one of its positions to the place on the line


class ChunkOrder(Order):
    """Each epoch lays the chunks on a line in a new order, cuts that into a run for each lane, and shuffles in windows.

    With `joined`, the epochs are read end to end, so one may begin in the middle of a step.
    """

    needs_host = True
    lanes: Lanes

    def __init__(self, sizes: np.ndarray, window: int, lanes: Lanes, joined: bool = False) -> None:
        self.sizes, self.window, self.lanes = sizes[sizes > 0], window, lanes
        self.length = self.bound = self.dataset_size = int(sizes.sum())
        self.description = f"chunks size={self.length} sizes={digest(self.sizes)} window={window}{lanes.description}"
        self.joined = joined and lanes.workers > 1
        self._kept: dict[tuple[int, int], _Epoch] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kept": {}}

    @property
    def tables(self) -> tuple[Table, ...]:
        return tuple(table for kept in self._kept.values() for table in (kept.windows.table, kept.shifts))

    @property
    def gpu_bytes(self) -> int:
        chunks = len(self.sizes)
        return 8 * chunks + _KEPT * (32 * chunks + 40 * (chunks // self.window + 3 * self.lanes.total))

    def _edges(self, starts: np.ndarray, runs: np.ndarray) -> np.ndarray:
        """Of the windows, for chunks that start at those places, and runs that have those edges."""
        low = np.searchsorted(starts, runs[:-1], "right") - 1
        pieces = np.searchsorted(starts, runs[1:]) - low
        counts = -(-pieces // self.window)
        lane, number = ragged(counts)
        edges = np.maximum(starts[low[lane] + number * pieces[lane] // counts[lane]], runs[lane])
        return np.append(edges, self.length)

    def _epoch(self, kernels: Kernels, device: torch.device, seed: int, epoch: int) -> _Epoch:
        if (kept := self._kept.get((seed, epoch))) is None:
            shuffled = torch.empty(len(self.sizes), dtype=torch.int64, device=device)
            refuse_reading(shuffled)
            kernels.block(shuffled, network(len(shuffled), seeds.key(b"chunks", seed)), epoch, 0, 1)
            order = shuffled.cpu().numpy()
            sizes, firsts = self.sizes[order], (self.sizes.cumsum() - self.sizes)[order]
            starts, offset = sizes.cumsum() - sizes, epoch * self.length % self.lanes.round * self.joined
            before = self.lanes.before(offset, lanes := np.arange(self.lanes.total))
            runs = np.append(0, (self.lanes.before(offset + self.length, lanes) - before).cumsum())
            windows = Windows.of(self._edges(starts, np.unique(runs)), starts, firsts)
            kept = _Epoch(windows, offset, Table(torch.from_numpy(runs[:-1] - before)))
            self._kept = dict([*self._kept.items(), ((seed, epoch), kept)][-_KEPT:])  # threads may be reading it
        return kept

    def _write(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: Any = None) -> None:
        """Within the span's own epoch."""
        windows, offset, shifts = self._epoch(kernels, out.device, seed, span.epoch)
        runs = min(self.lanes.total, self.length)  # with one worker, the kernel finds the lanes itself
        if self.lanes.workers > 1:
            lane, place = self.lanes.locate(offset + (positions_of(span, out) if positions is None else positions))
            runs, positions = 1, shifts.on(out.device)[lane] + place
        windows.fill(kernels, out, runs, seeds.key(b"chunk window", seed), span, positions)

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
