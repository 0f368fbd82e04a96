"""Triton compiles a kernel anew for each dtype and alignment of its tensors. Each result is a variant."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from gpusample_kernels.spec import Counter, tile_columns

PARAMETERS = ("out", "weights", "values", "rows", "sizes", "positions", "counter", "inverse")  # a variant's sources


class Layout(NamedTuple):
    """What the compiler knows of a tensor."""

    dtype: torch.dtype = torch.int64
    aligned: bool = True  # to 16 bytes

    @classmethod
    def of(cls, tensor: torch.Tensor | None) -> "Layout":
        return cls() if tensor is None else cls(tensor.dtype, tensor.data_ptr() % 16 == 0)

    def empty(self, count: int, device: torch.device) -> torch.Tensor:
        return torch.empty(count + 1, dtype=self.dtype, device=device)[int(not self.aligned) :][:count]

    def holding(self, values: torch.Tensor, device: torch.device) -> torch.Tensor:
        return self.empty(values.numel(), device).view(values.shape).copy_(values.to(self.dtype))


class Variant(NamedTuple):
    out: Layout = Layout()
    source: Layout = Layout()  # of the weights, values, rows or sizes. Tables are always aligned int64
    inverse: bool = False
    columns: int = 1
    positions: Layout | None = None  # where any are given in place of a span
    counter: Layout | None = None  # where it is a tensor

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Variant":
        """The variant that a kernel's function launches for these arguments, which are keyed by their names."""
        out, weights, values, rows, sizes, positions, counter, inverse = map(arguments.get, PARAMETERS)
        return cls(
            Layout.of(out),
            Layout.of(next((source for source in (weights, values, rows, sizes) if source is not None), None)),
            bool(inverse),
            1 if rows is None else tile_columns(rows.shape[1]),
            None if positions is None else Layout.of(positions),
            Layout.of(counter) if isinstance(counter, torch.Tensor) else None,
        )

    def counter_of(self, number: int, device: torch.device) -> Counter:
        """That number, as this variant takes it."""
        bits = torch.tensor(number - (number >> 63 << 64), device="cpu")
        return self.counter.holding(bits, device) if self.counter else number
