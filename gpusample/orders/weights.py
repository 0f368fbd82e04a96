"""Weights as callers hold them, to weights as the orders need them."""

import math
from typing import Any

import numpy as np
import torch

from gpusample_kernels.spec import INFINITY, Summary, WeightsChanged

from ..basics import checks, memory
from ..basics.memory import readable
from .base import Kernels


def _array(name: str, weights: Any) -> np.ndarray:
    if isinstance(weights, np.ma.MaskedArray):
        return np.ma.filled(weights.astype(np.float64), np.nan)
    if isinstance(weights, list | tuple) and weights and isinstance(weights[0], torch.Tensor):
        weights = [readable(name, torch.as_tensor(weight)).tolist() for weight in weights]
    try:
        array = np.asarray(weights)
    except ValueError:
        raise ValueError(f"{name} must have one dimension or equal rows, got rows of different lengths") from None
    if array.dtype == object and array.ndim in (1, 2):
        for place, value in np.ndenumerate(array):
            try:
                math.fabs(value)
            except (TypeError, OverflowError):
                raise ValueError(f"{name}{list(place)} is {value!r:.40}: it must be a finite number") from None
    elif array.dtype.kind not in "biuf" and not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"{name} must be a sequence of real numbers, got {type(weights).__name__} of {array.dtype}")
    return array


def as_numbers(name: str, given: Any, most: int, matrix: bool = False) -> np.ndarray | torch.Tensor:
    """A real number for each of at most that many items. A tensor of fewer than 32 bits becomes float32."""
    values = readable(name, given) if isinstance(given, torch.Tensor) else _array(name, given)
    if matrix and values.ndim == 2:
        checks.integer(f"the length of a row of {name}", values.shape[1], 1, checks.MOST_SORTED)
    elif values.ndim != 1:
        raise ValueError(f"{name} must have one dimension{' or two' * matrix}, got shape {tuple(values.shape)}")
    else:
        checks.integer(f"len({name})", len(values), 1, most)
    if not isinstance(values, torch.Tensor):
        memory.require_array(name, values)
        return values
    if values.is_complex():
        raise TypeError(f"{name} must be real numbers, got {values.dtype}")
    return values.float() if values.element_size() < 4 else values


def as_weights(weights: Any, matrix: bool = False) -> torch.Tensor:
    """The same values as a contiguous float32 or float64 tensor, which is only read, and is a view where it can be."""
    values = as_numbers("weights", weights, checks.MAX_WEIGHTS, matrix)
    if isinstance(values, torch.Tensor):
        return (values if values.dtype is torch.float32 else values.double()).contiguous()
    with np.errstate(over="ignore"):  # a long double that is too large is reported as infinite
        array = np.require(values, np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, ["C", "A"])
    return memory.to_be_read(array)


def refuse_bad(weights: torch.Tensor, name: str = "weights") -> None:
    bits = weights.view(torch.int32 if weights.dtype is torch.float32 else torch.int64)
    bad = ~weights.isfinite() | ((bits < 0) & (bits != torch.iinfo(bits.dtype).min))
    if bad.any():
        first = int(bad.view(torch.uint8).argmax())
        raise ValueError(f"{name}[{first}] is {float(weights[first])}: weights must be finite and not negative")
    if not weights.any():
        raise ValueError(f"{name} are all zero: at least one must be positive")


def summarise(kernels: Kernels, weights: torch.Tensor) -> Summary:
    """Count, bound and hash per-item weights, refusing bad ones."""
    summary = kernels.summarise(weights)
    if summary.largest >= INFINITY or not summary.positives:
        refuse_bad(weights)
        raise WeightsChanged
    return summary


def source_weights(weights: Any, sources: int) -> list[float]:
    """One checked weight for each of a few sources."""
    values = as_weights(weights).cpu()
    if len(values) != sources:
        raise ValueError(f"got {len(values)} weights for {sources} sizes: give one for each")
    refuse_bad(values)
    return values.tolist()


def whole_numbers(weights: list[float] | list[int]) -> list[int]:
    """The smallest integers in exactly the same proportions."""
    ratios = [weight.as_integer_ratio() for weight in weights]
    scale = max(denominator for _, denominator in ratios)  # each is a power of two
    whole = [numerator * (scale // denominator) for numerator, denominator in ratios]
    divisor = math.gcd(*whole) or 1
    return [number // divisor for number in whole]


def powers(values: Any, exponent: float) -> np.ndarray:
    """Positive values to a power, scaled so that the largest result is 1.

    A library's `pow` differs between platforms. Products, quotients and square roots do not, so this walks the
    exponent's binary digits with those.
    """
    values = np.asarray(values, dtype=np.float64)
    base = values / values.max() if exponent >= 0 else values.min() / values
    digits, denominator = abs(exponent).as_integer_ratio()
    result = np.ones_like(base)
    with np.errstate(under="ignore"):
        for _ in range(denominator.bit_length() - 1):
            result = np.sqrt(result * base if digits & 1 else result)
            digits >>= 1
        while digits:
            result = result * base if digits & 1 else result
            base, digits = base * base, digits >> 1
    return result
