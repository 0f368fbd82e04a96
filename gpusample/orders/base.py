"""What every order provides."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, Literal

import numpy as np
import torch

from gpusample_kernels.spec import MASK64, Span

from ..devices.choice import CPU
from ..devices.tables import Table
from .lanes import Lanes

Kernels = Any  # the module gpusample_kernels.cpu, or its twin gpusample_kernels.gpu
Yields = Literal["indices", "batches", "sequences", "items"]
Positions = torch.Tensor | None  # if given, the places to read instead of those of a span
Fields = dict[str, str]  # the parts of a description, by name
PAST_FIELDS = ("stages", "sources", "reweights")  # the fields of `Order.past`, which ranks need not compare


# lookup(order, seed, epoch, positions) computes that order's indices there, wherever the caller wants them.
Lookup = Callable[["Order", int, int, np.ndarray | range], torch.Tensor]


class Batches:
    """Lists of indices, which lie end to end in one tensor until they are iterated."""

    def __init__(self, indices: torch.Tensor, ends: np.ndarray) -> None:
        self.indices, self._ends = indices, ends

    def __iter__(self) -> Iterator[list[int]]:
        indices = self.indices.tolist()
        return (indices[start:end] for start, end in itertools.pairwise([0, *self._ends.tolist()]))


class Order(ABC):
    """An index for each seed, epoch and position. A position past an epoch's end counts on into the next epochs."""

    has_kernels = True  # whether it, or an order that it reads, launches any
    threadsafe = True  # whether threads may fill parts of one result at once
    random = True  # whether the seed matters
    endless = False  # whether it is one epoch that never ends

    # A numbered order's items are Python objects, such as batches. Tensors hold their numbers, for `decode`.
    numbered = False
    yields: Yields = "indices"
    decoded_at_once = 2048
    sequence_length: int | None = None  # in tokens, if its items are packed sequences

    length: int  # positions in an epoch
    bound: int  # every index is below this; 0 if that is not known in advance
    dataset_size: int | None = None  # of the dataset that it is meant to cover
    description: str  # a kind and name=value fields: all that fixes the sequence, the seed aside

    lanes: Lanes | None = None  # if it keeps its reads local to ranks and workers
    joined = False  # whether the lanes go on through the epochs, instead of starting again with each
    parts: tuple["Order", ...] = ()  # the orders that it reads
    reweights: Sequence[Any] = ()  # the changes of weights that were made during the run
    _table: Table | None = None

    @abstractmethod
    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        """The index at each position. Both are contiguous int64 vectors on the kernels' device."""

    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span) -> None:
        """Write the index at each place of `span` to `out`, a contiguous tensor on the kernels' device."""
        out.copy_(self.at(kernels, positions_of(span, out), seed, span.epoch))

    def span(self, epoch: int, position: int, step: int) -> Span:
        """Every `step`-th place from a position. Kernels are quickest if it starts inside its epoch."""
        epochs, position = (0, position) if self.numbered else divmod(position, self.length)
        return Span((epoch + epochs) & MASK64, position, step, self.length)

    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> Iterable[Any]:
        """The items behind what `at` or `fill` gave for that epoch."""
        return numbers.tolist()

    def snapshot(self, seed: int, epoch: int) -> "Order":
        """What one iteration reads. An order that rests on something changeable fixes it here."""
        return self

    def hold(self, seed: int, epoch: int) -> None:
        """An iteration of this epoch begins. An order that remembers only a few epochs must not forget that one."""
        for part in self.parts:
            part.hold(seed, epoch)

    def confine(self, size: int, batches: bool = False) -> None:
        """Raise, now or when it is reached, at an index that a user gave and that a dataset of this size lacks.

        `batches` says that the loader takes each item for a batch.
        """
        for part in self.parts:
            part.confine(size, batches)

    def gives_batches(self) -> bool:
        """Whether the items of the epoch that is held are lists of indices."""
        return self.yields == "batches" or (self.numbered and any(part.gives_batches() for part in self.parts))

    def description_at(self, seed: int, epoch: int, position: int) -> str:
        """What a state says of the order, at a position inside an epoch."""
        return self.description

    def past(self, drawn: int) -> str:
        """More fields for a state, about that many places from the start of the run."""
        return ""

    def restored(self, saved: Fields, drawn: int, lookup: Lookup) -> "Order":
        """Itself, with whatever a state carries in place of arguments."""
        return self

    def reconcile(self, saved: Fields, mine: Fields, epoch: int, drawn: int) -> str | None:
        """Overwrite the fields of a saved state that say nothing of its past. Return why the past differs, if known."""
        return None

    def length_before(self, saved: Fields) -> int | None:
        """The length of the smaller order of this kind that a state describes, if that can be known."""
        return int(saved.get("num_samples") or saved.get("batches") or saved["size"])

    @property
    def needs_host(self) -> bool:
        """Whether the host must know the positions, to prepare their epoch or to decode them."""
        return self.numbered or any(part.needs_host for part in self.parts)

    @property
    def tables(self) -> tuple[Table, ...]:
        return () if self._table is None else (self._table,)

    @property
    def home(self) -> torch.device:
        """The GPU that keeps a table of its, if one does."""
        return next((holder.home for holder in self._holders() if holder.home != CPU), CPU)

    def _holders(self) -> list["Order | Table"]:
        return [*self.parts, *self.tables]

    @property
    def gpu_bytes(self) -> int:
        """The memory that its tables and scratch space take on a GPU."""
        return sum(map(attrgetter("gpu_bytes"), self.parts)) + sum(map(attrgetter("nbytes"), self.tables))

    def leave_gpu(self) -> None:
        """Free all that it holds on any GPU."""
        for holder in self._holders():
            holder.leave_gpu()


class KernelOrder(Order):
    """An order whose kernel takes either a span or any positions."""

    @abstractmethod
    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span, positions: Positions = None) -> None: ...

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        out = torch.empty_like(positions)
        self.fill(kernels, out, seed, Span(epoch, 0, 1, self.length), positions)
        return out


class NumberedOrder(Order):
    """An order of Python objects, each of which is numbered by its position."""

    numbered, bound, has_kernels = True, 0, False
    yields: Yields = "items"

    def at(self, kernels: Kernels, positions: torch.Tensor, seed: int, epoch: int) -> torch.Tensor:
        return positions

    @abstractmethod
    def decode(self, numbers: np.ndarray, seed: int, epoch: int, lookup: Lookup) -> Iterable[Any]: ...


def positions_of(span: Span, out: torch.Tensor) -> torch.Tensor:
    """One for each element of `out`, on its device."""
    return torch.arange(span.start, span.start + len(out) * span.step, span.step, device=out.device)


def ragged(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For runs of those lengths laid end to end, each element's run, and its place in that run."""
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]


def digest(*values: np.ndarray | str) -> str:
    """The hash of integers or text, as a state names them."""
    hashed = hashlib.blake2b(digest_size=8)
    for value in values:
        hashed.update(value.encode() if isinstance(value, str) else value.astype("<i8", "C", copy=False).data)
    return hashed.hexdigest()
