"""A few small calls of each kernel. trials.json has a hash of what they must give, which is what the CPU's twins do."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusample_kernels.spec import Counter, Slice, Span, network, tree_size

from ..devices.choice import CPU
from ..orders.base import Kernels
from ..orders.chunks import Windows
from ..orders.mixture.order import MixtureOrder
from ..orders.mixture.sources import Sources

KEY, COUNTER, COUNT, SPAN = 2**63 + 12345, 2**32 - 1, 600, Span(2**33, 5, 3, 700)
SMALL, LARGE, HUGE = (network(size, KEY) for size in (300, 2 * 10**9, 2**61 + 9))


class WrongAnswer(RuntimeError):
    pass


class Variant(NamedTuple):
    """Triton compiles a kernel anew for each of these. None changes an answer."""

    indices: torch.dtype = torch.int64
    weights: torch.dtype = torch.float32
    aligned: bool = True  # to 16 bytes
    read: bool = False  # whether counters and positions are read from tensors
    widths: tuple[int, int] = 1, 2  # of the rows that are shuffled


# The self-check tries the first. The tests and `gpusample doctor` try them all.
VARIANTS = [
    Variant(),
    Variant(torch.int32, torch.float64, aligned=False, read=True, widths=(9, 16)),
    Variant(torch.int64, torch.bfloat16, read=True, widths=(33, 160)),
    Variant(torch.int32, torch.float16, widths=(257, 1280)),
]


class Trial(NamedTuple):
    """Makes the arguments of one variant, and calls one kernel with them."""

    kernel: Callable[..., Any]
    device: torch.device
    variant: Variant

    def tensor(self, values: Any, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        values, skipped = torch.as_tensor(values, device=CPU).to(dtype), int(not self.variant.aligned)
        return values.new_empty(skipped + values.numel(), device=self.device)[skipped:].view(values.shape).copy_(values)

    def weights(self, *shape: int) -> torch.Tensor:
        """Eighths from 0 to 5, which every dtype holds exactly."""
        return self.tensor(np.arange(np.prod(shape)).reshape(shape) ** 2 % 41 / 8, self.variant.weights)

    def counter(self) -> Counter:
        return self.tensor(COUNTER) if self.variant.read else COUNTER

    def positions(self) -> torch.Tensor | None:
        return self.tensor(SPAN.start + SPAN.step * np.arange(COUNT)) if self.variant.read else None

    def written(self, *arguments: Any, wide: bool = False) -> torch.Tensor:
        """What the kernel writes to its first argument. It is `wide` if its indices need 64 bits."""
        self.kernel(out := self.tensor([0] * COUNT, torch.int64 if wide else self.variant.indices), *arguments)
        return out

    def drawn(self, *arguments: Any) -> torch.Tensor:
        """What a kernel makes that checks its input, and whose last argument is a counter."""
        result, good = self.kernel(*arguments, self.counter())
        return result if good else result[:0]


def _shuffled_rows(t: Trial, width: int) -> torch.Tensor:
    """Row i holds i, i + 1, and so on. One that does not arrive whole counts as -1."""
    rows = t.tensor(np.arange(SMALL.size)[:, None] + np.arange(width), t.variant.indices)
    t.kernel(out := t.tensor(np.zeros((70, width)), rows.dtype), rows, SMALL, 9)
    return out[:, 0].where((out - rows[0] == out[:, :1]).all(1), -1)


def _table(t: Trial) -> torch.Tensor:
    return t.tensor(np.arange(11) * 7 % 11 << 32 | np.arange(11) * 1234567891 % 2**32)


def _ragged(t: Trial) -> list[torch.Tensor]:
    starts, sizes = t.tensor([5, 60, 0]), t.tensor([33, 1100, 1])
    return [t.drawn(t.weights(1200), starts, sizes, 40, replacement, KEY) for replacement in (False, True)]


def _excluded(t: Trial) -> list[torch.Tensor]:
    ways = (t.tensor([[9, 4], [0, -1]]), None, None), map(t.tensor, (range(10), [3, 0], [7, 10]))
    return [t.drawn(t.tensor([[4, 2, 9], [9, 0, 4]]), _table(t), *exclusions, KEY) for exclusions in ways]


def _updated(t: Trial) -> list[torch.Tensor]:
    tree, status = t.tensor([0] * (70 + tree_size(70)), torch.float64), t.tensor([0] * 4)
    weights = t.weights(90).to(torch.promote_types(t.variant.weights, torch.float32))
    t.kernel(tree, status, 70, t.tensor(np.arange(90) ** 3 % 67), weights)
    return [tree.view(torch.int64), status]


def _by_priority(t: Trial) -> list[torch.Tensor]:
    shares, tree = (t.tensor(values, torch.float64) for values in ([0] * COUNT, [*range(10), 28, 17, 45]))
    t.kernel(out := t.tensor([0] * COUNT), shares, tree, status := t.tensor([2**40, 0, 0, 0]), 10, KEY)
    return [out, shares.view(torch.int64), status]


def _mixture(t: Trial) -> list[torch.Tensor]:
    order = MixtureOrder(Sources([10**9, 0, 90, 700], {}), [5, 0, 2, 3], SPAN.length, {2**33 * 700 + 700: [0, 0, 1, 9]})
    out = t.tensor([0] * COUNT, t.variant.indices)
    order.fill(SimpleNamespace(mixture=t.kernel), out, KEY, SPAN, t.positions())
    return [out]


def _windows(t: Trial) -> list[torch.Tensor]:
    table, line = Windows.of(*map(np.array, ([0, 1, 45, 300, 700], [0, 9, 46, 650], [699, 100, 5000, 30])))
    return [t.written(table.on(t.device), line, 3, KEY, SPAN, t.positions())]


def _gathered(t: Trial) -> list[torch.Tensor]:
    table = t.tensor(np.arange(4800).reshape(400, 12), t.variant.indices)
    return t.kernel((table, table[:, 1:10:2], table[:, 0].byte()))(t.tensor(np.arange(200) ** 2 % 400), 3, 190)


# Each kernel's calls. Their sizes reach each way in which a GPU does the work.
TRIALS: dict[str, Callable[[Trial], list[torch.Tensor]]] = {
    "block": lambda t: [t.written(net, t.counter(), 5, 2, wide=net is HUGE) for net in (LARGE, HUGE)],
    "strided": lambda t: [t.written(SPAN, Slice(300, 3, 1, 3, 500), SMALL, LARGE, t.positions())],
    "lookup": lambda t: [t.written(t.tensor(range(COUNT)), HUGE, 3, way, wide=True) for way in (False, True)],
    "shuffle_rows": lambda t: [_shuffled_rows(t, width) for width in t.variant.widths],
    "row_permutations": lambda t: [t.written(SMALL, t.counter(), 2, width) for width in (3, 300)],
    "sized_permutations": lambda t: [t.drawn(t.tensor([0, 1, 5, 1000, 2**40]), 70, 2**62, KEY)],
    "summarise": lambda t: [torch.tensor([x % 2**63 for x in t.kernel(t.weights(1500))], device=CPU)],
    "alias_table": lambda t: [t.kernel(t.weights(5000))[0]],
    "alias_draws": lambda t: [t.written(_table(t), KEY, SPAN, t.positions(), t.counter())],
    "few_draws": lambda t: [t.drawn(t.weights(size), 40, KEY) for size in (900, 5000)],
    "range_draws": lambda t: [t.written(t.tensor([[0, 0, 5], [2**61, 5, 10**9]]), KEY, SPAN, t.positions())],
    "race": lambda t: [t.drawn(t.weights(size), k, KEY) for size, k in ((200, 9), (5000, 9), (5000, 900))],
    "row_draws": lambda t: [t.drawn(t.weights(2, n), k, k > 9, KEY, 7) for n, k in ((77, 5), (77, 50), (8200, 130))],
    "ragged_draws": _ragged,
    "exclude": _excluded,
    "mixture": _mixture,
    "windows": _windows,
    "update_priorities": _updated,
    "priority_draws": _by_priority,
    "gatherer": _gathered,
    "step_positions": lambda t: [t.kernel(t.tensor(5), 200, 5, 2, 1198, 2, 3)],
}


def fingerprint(kernels: Kernels, device: torch.device, name: str, variant: Variant) -> str:
    results = TRIALS[name](Trial(getattr(kernels, name), device, variant))
    return hashlib.sha256(str([result.flatten().tolist() for result in results]).encode()).hexdigest()[:16]


def verify(kernels: Kernels, device: torch.device, name: str, variant: Variant = VARIANTS[0]) -> None:
    expected = json.loads(Path(__file__).with_suffix(".json").read_bytes())[name]
    if (found := fingerprint(kernels, device, name, variant)) != expected:
        raise WrongAnswer(f"the known answer of {name!r} has the hash {expected}, and {variant} gave {found}")
