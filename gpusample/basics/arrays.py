"""Turns what users hold (lists, arrays, pandas columns, tensors) into what gpusample reads."""

import math
from typing import Any

import numpy as np
import torch

from . import checks, memory
from .checks import InvalidInput

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)  # the dtypes that kernels read


def as_array(name: str, given: Any) -> Any:
    """A NumPy array, or for a tensor a dense one. It is the same memory where it can be."""
    if isinstance(given, torch.Tensor):
        return memory.readable(name, given)
    rows = given if isinstance(given, list | tuple) and given and isinstance(given[0], np.ndarray) else ()
    if any(map(np.ma.is_masked, rows)):
        given = np.ma.stack(rows)
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        first = np.argwhere(np.ma.getmaskarray(given))[0].tolist()
        raise InvalidInput(f"{name}{first} is masked: leave such entries out, or fill them")
    if isinstance(given, list | tuple) and given and isinstance(given[0], torch.Tensor):
        given = [memory.readable(name, one).tolist() if isinstance(one, torch.Tensor) else one for one in given]
    try:
        array = np.asarray(given)
    except ValueError:
        raise InvalidInput(f"{name} must have one dimension or equal rows, got rows of different lengths") from None
    memory.require_array(name, array)
    return array


def on_host(values: np.ndarray | torch.Tensor) -> np.ndarray:
    return values.cpu().numpy() if isinstance(values, torch.Tensor) else values


def as_tensor(name: str, given: Any) -> torch.Tensor:
    """Numbers that a kernel will read, without a wait. Those that were no tensor are copied."""
    try:
        if isinstance(given, list | tuple) and given and isinstance(given[0], torch.Tensor):
            given = torch.stack(given)
        if isinstance(given, torch.Tensor):
            return memory.readable(name, given, False)
        values = as_array(name, given)
        return torch.from_numpy(values.astype(values.dtype.type))
    except TypeError:
        raise TypeError(f"{name} must be a tensor, an array or a list of numbers, got {given!r:.80}") from None


def as_numbers(name: str, given: Any, most: int, in_step: bool = False) -> np.ndarray | torch.Tensor:
    """A real number for each of at most that many items. A tensor of fewer than 32 bits becomes float32.

    With `in_step` they are for `multinomial`, which takes a matrix, reads floats of 16 bits, and need not wait.
    """
    checks.refuse_longer(name, given, most)
    values = memory.readable(name, given, not in_step) if isinstance(given, torch.Tensor) else as_array(name, given)
    if isinstance(values, torch.Tensor):
        if values.is_complex():
            raise TypeError(f"{name} must be real numbers, got {values.dtype}")
        values = values.float() if values.itemsize < 4 and not (in_step and values.dtype in FLOATS) else values
    elif values.dtype == object and values.ndim in (1, 2):
        for place, value in np.ndenumerate(values):
            try:
                math.fabs(value)
            except (TypeError, OverflowError):
                raise InvalidInput(f"{name}{list(place)} is {value!r:.40}: it must be a finite number") from None
    elif values.dtype.kind not in "biuf" and not np.can_cast(values.dtype, np.float64):
        raise TypeError(f"{name} must be a sequence of real numbers, got {type(given).__name__} of {values.dtype}")
    if in_step and values.ndim == 2:
        checks.integer(f"the length of a row of {name}", values.shape[1], 1, checks.MOST_SORTED, InvalidInput)
    elif values.ndim != 1:
        raise InvalidInput(f"{name} must have one dimension{' or two' * in_step}, got shape {tuple(values.shape)}")
    else:
        checks.integer(f"len({name})", values.shape[0], 1, most, InvalidInput)
    return values
