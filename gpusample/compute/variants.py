"""Triton compiles a kernel anew for each dtype and alignment of its tensors. Each result is a variant.

The self-check tries a kernel's first variant. The tests and `gpusample doctor` try them all.
"""

from typing import NamedTuple

import torch

from gpusample_kernels.spec import Counter


class TensorType(NamedTuple):
    """What the compiler knows of a tensor."""

    dtype: torch.dtype = torch.int64
    aligned: bool = True  # to 16 bytes

    def empty(self, count: int, device: torch.device) -> torch.Tensor:
        return torch.empty(count + 1, dtype=self.dtype, device=device)[int(not self.aligned) :][:count]

    def holding(self, values: torch.Tensor, device: torch.device) -> torch.Tensor:
        return self.empty(values.numel(), device).view(values.shape).copy_(values.to(self.dtype))


class Variant(NamedTuple):
    out: TensorType = TensorType()
    source: TensorType = TensorType()  # of the weights, values, rows or sizes. Tables are always aligned int64
    inverse: bool = False
    columns: int = 1
    positions: TensorType | None = None  # where any are given in place of a span
    counter: TensorType | None = None  # where it is a tensor

    def counter_of(self, number: int, device: torch.device) -> Counter:
        """That number, as this variant takes it."""
        bits = torch.tensor(number - (number >> 63 << 64), device="cpu")
        return self.counter.holding(bits, device) if self.counter else number


class Kernel(NamedTuple):
    section: str  # of known_answers.json: the answers that test this kernel alone
    variants: list[Variant]  # the usual one, and those that take other code


_ODD_INT32, _BYTES = TensorType(torch.int32, aligned=False), TensorType(torch.uint8)
_WEIGHTS = [Variant(source=TensorType(torch.float32)), Variant(source=TensorType(torch.float64, aligned=False))]
_IN_STEP = [
    *_WEIGHTS,
    *(Variant(source=TensorType(half), counter=TensorType()) for half in (torch.bfloat16, torch.float16)),
]
_SPANS = [Variant(), Variant(_ODD_INT32), Variant(positions=TensorType())]
_COUNTED = [Variant(), Variant(_ODD_INT32, counter=TensorType())]
_ROWS = [Variant(x, x, columns=columns) for x in (TensorType(), _ODD_INT32, _BYTES) for columns in (1, 8, 32, 256)]

KERNELS = {
    "block": Kernel("permutation", [*_COUNTED, Variant(TensorType(torch.int32))]),
    "strided": Kernel("permutation", _SPANS),
    "lookup": Kernel("lookup", [Variant(), Variant(inverse=True)]),
    "shuffle_rows": Kernel("rows", _ROWS),
    "row_permutations": Kernel("row_permutations", _COUNTED),
    "sized_permutations": Kernel("sized", _COUNTED),
    "summarise": Kernel("summary", _WEIGHTS),
    "alias_table": Kernel("alias_table", _IN_STEP),
    "alias_draws": Kernel("alias_draws", [*_SPANS, Variant(counter=TensorType())]),
    "few_draws": Kernel("few_draws", _IN_STEP),
    "range_draws": Kernel("ranges", _SPANS),
    "race": Kernel("winners", _IN_STEP),
    "row_draws": Kernel("row_draws", _IN_STEP),
    "ragged_draws": Kernel("ragged", _IN_STEP),
    "exclude": Kernel("exclusions", [Variant(), Variant(counter=TensorType())]),
    "mixture": Kernel("mixture", _SPANS),
    "windows": Kernel("windows", _SPANS),
    "update_priorities": Kernel("priority_updates", _WEIGHTS),
    "priority_draws": Kernel("priorities", [Variant()]),
}
