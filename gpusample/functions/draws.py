"""Weighted draws, as one tensor."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from gpusample_kernels.spec import FEW_DRAWS, FEW_WEIGHTS, Span

from ..basics import checks, seeds, tracers
from ..compute import dispatch
from ..compute.weights import alias_job, alias_table, draws, ragged_draws, with_room, without_excluded
from ..devices import choice, forks, streams
from ..devices.choice import CPU, ON_CPU, Device, Target
from ..orders.weights import as_weights
from . import operators
from .results import apart_from, counter_for, delivered, destination, integers_for, require_signed

# A table pays from one draw for so many weights. On a CPU it took 7 ns a weight, and a draw without it 110 ns.
TABLE_WORTH = 16


def multinomial(
    weights: Any = None,
    num_samples: int | None = None,
    replacement: bool = False,
    *,
    input: Any = None,
    starts: Any = None,
    sizes: Any = None,
    seed: int | None = None,
    generator: torch.Generator | None = None,
    counter: int | torch.Tensor = 0,
    non_blocking: bool = False,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """Indices drawn in proportion to weights, the same on every device.

    Args:
        weights: Up to 2^31 finite numbers, none negative: a list, an array, a pandas column or a tensor. Of a
            matrix, each row is drawn from on its own.
        num_samples: How many to draw. The first k do not depend on it.
        replacement: Whether an index may be drawn again.
        input: torch's name for `weights`.
        starts: With `sizes`, row i is `weights[starts[i] : starts[i] + sizes[i]]`, and its draws count from its start.
        sizes: Each row's number of weights. A row with too few positive ones ends in -1s.
        seed: An integer from 0 to 2^64 - 1. It gives the same result on every device and in every release.
        generator: Gives the seed, and is advanced. With neither, torch's global CPU generator does, on any device.
        counter: With `seed`, each value fixes another result, such as one for each step. It is an int, or an
            int64 tensor with no dimensions on the result's device, which a CUDA graph reads anew at each replay.
            For a matrix it may be a vector, whose entry alone then fixes each row, wherever that is in the batch.
        non_blocking: Never wait for the GPU. Bad weights then trip an assertion there, as in torch.
        device: Where they are computed and land. By default that of `out`, `weights` or `generator`.
        dtype: Any that holds every index exactly. By default, torch.int64.
        out: The tensor to resize and fill.

    Returns:
        The indices in the order drawn: a vector, or for a matrix one row for each of its rows.

    Example:
        >>> sorted(gpusample.multinomial([0.1, 0.0, 0.9], 2, seed=7).tolist())
        [0, 2]
        >>> gpusample.multinomial([[0, 1, 0], [0, 0, 5]], 1)
        tensor([[1],
                [2]])
    """
    if (weights is None) == (input is None):
        raise TypeError("multinomial needs the weights once: as its first argument, as weights= or as input=")
    weights = input if weights is None else weights
    replacement = checks.flag("replacement", replacement)
    non_blocking = non_blocking is not False and checks.flag("non_blocking", non_blocking)
    if tracers.active():
        given = weights.detach() if isinstance(weights, torch.Tensor) else torch.as_tensor(weights, dtype=torch.float64)
        traced = given, *operators.tensors(starts, sizes), operators.whole(num_samples), replacement, non_blocking
        place = operators.placing(device, dtype, out, given.device)
        return _traced_multinomial(seed, generator, counter, not non_blocking, *traced, *place, out=out)
    seed, count = seeds.check(seed, generator), checks.integer("num_samples", num_samples)
    hint = weights.device if isinstance(weights, torch.Tensor) else getattr(generator, "device", None)
    no_edges = sizes is not None and not len(weights)
    values = torch.empty(0, device=hint) if no_edges else as_weights(weights, in_step=True)
    if out is not None:
        values, counter, starts, sizes = apart_from(out, values, counter, starts, sizes)
    *rows, size = values.shape
    if ragged := starts is not None or sizes is not None:
        if starts is None or sizes is None or rows:
            raise TypeError(f"starts and sizes go together, with a vector of weights: got {list(values.shape)}")
        rows = [len(starts := integers_for("starts", starts, 1, None))]
        sizes = integers_for("sizes", sizes, 1, rows[0])
        require_signed(checks.index_dtype(dtype, out, 0))
    by_table = replacement and not rows and count > size // TABLE_WORTH + 32
    by_table = by_table and not (values.is_cuda and size <= FEW_WEIGHTS and count <= FEW_DRAWS)
    as_drawn = out is None and dtype is None and device is None and hint == values.device
    if as_drawn := as_drawn and count > 0 and rows != [0] and not by_table:
        result, target = values, Target(values.device)  # the kernel makes the result, beside the weights
    else:
        result, target = destination((*rows, count), size, device, dtype, out, hint)
    if type(counter) is not int or counter:
        counter = counter_for(counter, result, target, rows[0] if rows else None)
    seed = seeds.for_result(result, generator) if seed is None else seed
    if rows == [0]:
        return result
    target = with_room(target, values, replacement) if target.automatic else target
    if not result.is_cuda and (values.is_cuda or target.device.type == "cuda"):
        streams.refuse_crossing()
    waits = not (result.is_cuda and (non_blocking or torch.cuda.is_current_stream_capturing()))
    if by_table:
        table = alias_table(values, target, waits)
        return dispatch.fill(alias_job(table, seed, counter), result, target if table.is_cuda else ON_CPU)
    arguments = max(count, 1), replacement, seed, counter, target, waits
    drawn = ragged_draws(values, starts, sizes, *arguments) if ragged else draws(values, *arguments)
    return drawn.to(values.device) if as_drawn else delivered(drawn, result, out is not None)


_traced_multinomial = operators.operator(
    "multinomial",
    "Tensor weights, Tensor? starts, Tensor? sizes, SymInt count, bool replacement, bool non_blocking",
    lambda weights, starts, sizes, count, replacement, non_blocking, **rest: multinomial(
        weights, count, replacement, starts=starts, sizes=sizes, non_blocking=non_blocking, **rest
    ),
    lambda weights, starts, _, count, *__: (*(weights.shape[:-1] if starts is None else starts.shape), count),
)


class AliasTable:
    """Weights that are prepared once, for many draws with replacement. It takes 8 bytes a weight.

    Args:
        weights: Up to 2^31 finite numbers, none negative: a list, an array, a pandas column or a tensor. Changing them
            later changes no draw.
        device: Where the table is kept and the draws land. By default that of `weights`, else torch's default.

    Example:
        >>> table = gpusample.AliasTable([0.1, 0.0, 0.9])
        >>> table.sample((2, 3), seed=7).flatten().equal(gpusample.multinomial([0.1, 0.0, 0.9], 6, True, seed=7))
        True
    """

    @tracers.uncompiled
    def __init__(self, weights: Any, *, device: Device | None = None) -> None:
        tracers.refuse_recording()
        values = as_weights(weights)
        home = weights.device if isinstance(weights, torch.Tensor) else torch.get_default_device()
        self._device = choice.target_for(home if device is None else device).device
        if self._device.type == "cuda":
            tracers.refuse_capture("an AliasTable must first check its weights")
        table = alias_table(values, Target(self._device))  # which waits, so that any stream may read it
        # A compiled CUDA graph reads a parameter where it lies, and would copy any other tensor at each replay.
        table = torch.nn.Parameter(table.to(self._device if self._device.type == "cuda" else CPU), False)
        self._table = forks.protect(table)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if forks.protect(self._table).is_cuda or self._device.type == "cuda":  # `torch.load` may have moved it
            self._device = self._table.device

    @property
    def device(self) -> torch.device:
        """Where the draws land."""
        return self._device

    def __len__(self) -> int:
        return self._table.shape[0]

    def __repr__(self) -> str:
        return f"AliasTable({len(self)} weights, device='{self.device}')"

    def sample(
        self,
        shape: int | Sequence[int],
        *,
        exclude: Any = None,
        seed: int | None = None,
        generator: torch.Generator | None = None,
        counter: int | torch.Tensor = 0,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Independent draws. On a GPU it is one launch, or two with `exclude`, and never waits.

        Args:
            shape: The result's, or its length. Its first dimension counts the rows.
            exclude: What each row must not draw: a matrix that is padded with -1, or a tuple (indices, starts, sizes)
                whose rows are sorted. Only the draws that hit one change. They are -1 if nothing else can be drawn.
            seed: An integer from 0 to 2^64 - 1. It gives the same result on every device and in every release.
            generator: Gives the seed, and is advanced. With neither, torch's global CPU generator does, on any device.
            counter: Each value gives other draws from the same seed, as in `multinomial`. It may have one for each row.
            out: The tensor to resize and fill. By default a new one, of int64.

        Returns:
            What `multinomial` draws with replacement from the same weights, seed and counter, in that shape.
        """
        shape, table = shape if isinstance(shape, (tuple, list)) else (shape,), self._table
        parts: Any = exclude if isinstance(exclude, tuple) else (exclude, None, None)
        if len(parts) != 3 or (parts[1] is None) != (parts[2] is None):
            raise TypeError("exclude must be a matrix, or a tuple of three vectors: (indices, starts, sizes)")
        if tracers.active():
            arguments = table, [operators.whole(size) for size in shape], *operators.tensors(*parts)
            place = operators.placing(self._device, None, out)
            return _traced_sample(seed, generator, counter, False, *arguments, *place, out=out)
        seed, shape, target = seeds.check(seed, generator), tuple(map(_length, shape)), Target(table.device)
        if table.is_cuda and forks.depth:
            forks.refuse_parents_weights()
        if out is not None:
            counter, *parts = apart_from(out, counter, *parts)
        rows = shape[0] if shape else None
        if exclude is not None:
            require_signed(checks.index_dtype(None, out, 0))
            parts = _exclusions(rows or 0, *parts)
        out, _ = destination(shape, table.shape[0], None, None, out, self._device)
        if type(counter) is not int or counter:
            counter = counter_for(counter, out, target, rows, shifted=False)
        seed = seeds.for_result(out, generator) if seed is None else seed
        if table.is_cuda:
            streams.lend(table)
        width = max(1, out.numel() // (rows or 1)) if getattr(counter, "ndim", 0) else 2**63
        direct = exclude is None or (out.dtype is torch.int64 and out.is_contiguous() and out.device == table.device)
        drawn = out if direct else torch.empty(shape, dtype=torch.int64, device=table.device)
        if alias_draws := dispatch.ready("alias_draws", drawn, target):
            alias_draws(drawn.view(-1), table, seeds.key(b"alias", seed), Span(0, 0, 1, width), None, counter)
        else:
            dispatch.fill(alias_job(table, seed, counter, width), drawn, target)
        if exclude is None or not out.numel() or out.is_meta:
            return out
        drawn = without_excluded(drawn.view(shape[0], -1), table, parts, seed, counter)
        return out if drawn.data_ptr() == out.data_ptr() else out.copy_(drawn.view(shape))


def _exclusions(rows: int, indices: Any, starts: Any, sizes: Any) -> tuple[torch.Tensor | None, ...]:
    if starts is None:
        return integers_for("exclude", indices, 2, rows), None, None
    bounds = (integers_for("exclude's starts and sizes", one, 1, rows) for one in (starts, sizes))
    return integers_for("exclude", indices, 1, None), *bounds


def _sample(table: torch.Tensor, shape: Any, *parts: Any, dtype: torch.dtype, device: str, **rest: Any) -> torch.Tensor:
    (twin := object.__new__(AliasTable)).__dict__.update(_table=table, _device=torch.device(device))
    out = None if dtype is torch.int64 else torch.empty(0, dtype=dtype, device=device)
    return twin.sample(shape, exclude=None if parts[0] is None else parts, out=out, **rest)


_length = functools.partial(checks.integer, "shape")
_traced_sample = operators.operator(
    "alias_sample",
    "Tensor table, SymInt[] shape, Tensor? excluded, Tensor? starts, Tensor? sizes",
    _sample,
    lambda table, shape, *_: shape,
)
