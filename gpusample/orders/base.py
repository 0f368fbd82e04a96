"""What every order provides."""

import hashlib
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch

from gpusample_kernels.spec import Span

from ..devices.choice import CPU
from ..devices.tables import Table

Kernels = Any  # the module gpusample_kernels.cpu, or its twin gpusample_kernels.gpu


class Order(ABC):
    family: ClassVar[str]  # the kernels it uses, as the known answers name them
    threadsafe: ClassVar[bool] = True  # whether threads may fill parts of one result at once

    length: int  # positions in an epoch
    bound: int  # every index is below this
    description: str  # a kind and name=value fields: all that fixes the sequence, the seed aside
    random: bool = True  # whether the seed matters
    _table: Table | None = None

    @property
    def home(self) -> torch.device:
        """Where its table is kept."""
        return CPU if self._table is None else self._table.home

    @property
    def gpu_bytes(self) -> int:
        """The memory that its table and scratch space take on a GPU."""
        return 0 if self._table is None else self._table.nbytes

    def leave_gpu(self) -> None:
        """Free all that it holds on any GPU."""
        if self._table is not None:
            self._table.leave_gpu()

    @abstractmethod
    def fill(self, kernels: Kernels, out: torch.Tensor, seed: int, span: Span) -> None:
        """Write the index at each place of `span` to `out`, a contiguous tensor on the kernels' device."""


def table_of(rows: list[tuple[int, ...]]) -> tuple[Table, str]:
    """Rows of 64-bit words as a table for the kernels, and its hash."""
    words = np.array(rows, dtype=np.uint64)
    digest = hashlib.blake2b(words.astype("<u8").tobytes(), digest_size=8).hexdigest()
    return Table(torch.from_numpy(words.view(np.int64))), digest
