"""Weights as callers hold them, to weights as the orders need them."""

import math
from typing import Any

import numpy as np
import torch

from gpusample_kernels.spec import INFINITY, Summary, WeightsChanged

from ..basics import checks, memory
from ..basics.arrays import FLOATS, as_numbers
from ..basics.checks import InvalidInput
from .base import Kernels


def as_weights(weights: Any, in_step: bool = False) -> torch.Tensor:
    """The same values as a contiguous tensor of floats, which is only read, and is a view where it can be."""
    if type(weights) is torch.Tensor and weights.dtype in FLOATS and in_step and (weights.is_cuda or weights.is_cpu):
        plain = weights.layout is torch.strided and not (weights.is_nested or weights.requires_grad or weights.is_neg())
        if plain and weights.ndim in (1, 2) and 0 < weights.shape[-1] < checks.MAX_WEIGHTS:  # nothing is converted
            memory.require("weights", weights)
            return weights.contiguous()
    values = as_numbers("weights", weights, checks.MAX_WEIGHTS, in_step)
    if isinstance(values, torch.Tensor):
        return (values if values.dtype in FLOATS else values.double()).contiguous()
    with np.errstate(over="ignore"):  # a long double that is too large is reported as infinite
        array = np.require(values, np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, ["C", "A"])
    return memory.to_be_read(array)


def bad_weights(weights: torch.Tensor) -> torch.Tensor:
    """A mask. It goes by the bits, so that a negative subnormal counts even where the processor flushes those."""
    bits = weights.view(getattr(torch, f"int{8 * weights.itemsize}"))
    return ~weights.isfinite() | ((bits < 0) & (bits != torch.iinfo(bits.dtype).min))


def refuse_bad(weights: torch.Tensor, name: str = "weights") -> None:
    if (bad := bad_weights(weights)).any():
        first = int(bad.view(torch.uint8).argmax())
        raise InvalidInput(f"{name}[{first}] is {float(weights[first])}: weights must be finite and not negative")
    if not weights.any():
        raise InvalidInput(f"{name} are all zero: at least one must be positive")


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
        raise InvalidInput(f"got {len(values)} weights for {sources} sizes: give one for each")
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
