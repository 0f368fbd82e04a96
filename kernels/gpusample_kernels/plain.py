"""Permutations in NumPy, until a process has drawn enough to repay loading Numba. The bits are the same.

This module stands for `cpu`. Any other kernel loads that at once.
"""

import functools
import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from . import loaded_once
from .spec import MASK64, ROUND_A, ROUND_B, Counter, Network, Slice, Span, word

# NumPy takes about as long for so many indices as loading Numba and a cached kernel does, a quarter of a second.
indices_left = 2_500_000
INDICES_A_CALL = 2000  # what a call costs besides

compiled = loaded_once(lambda: importlib.import_module("gpusample_kernels.cpu"))


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(compiled(), name)


def _view(tensor: torch.Tensor) -> np.ndarray:
    """`tensor.numpy()` would stop its owner from ever resizing it."""
    layout = {"data": (tensor.data_ptr(), False), "shape": (tensor.numel(),), "typestr": f"u{tensor.itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


def _at_first(indices: Callable[..., np.ndarray]) -> Callable[..., None]:
    @functools.wraps(indices)
    def kernel(out: torch.Tensor, *arguments: Any) -> None:
        global indices_left
        indices_left -= out.numel() + INDICES_A_CALL
        if indices_left < 0 or not out.data_ptr():
            return getattr(compiled(), indices.__name__)(out, *arguments)
        _view(out)[:] = indices(out, *arguments)

    return kernel


def _words(number: int) -> np.ndarray:
    """Arrays wrap around silently, where NumPy's scalars warn."""
    return np.array([number & MASK64], np.uint64)


def _round_hash(x: np.ndarray, key: np.ndarray) -> np.ndarray:
    h = x.astype(np.uint32) * np.uint32(ROUND_A) + key.astype(np.uint32)
    return ((h ^ h >> 15) * np.uint32(ROUND_B)).astype(np.uint64)


def _permute(x: np.ndarray, net: Network, passes: np.ndarray, inverse: bool = False) -> np.ndarray:
    """There is one pass, or one for each x. What lands outside the permutation goes through the network again."""
    size, bits, rows, mask = map(_words, (net.size, net.low_bits, net.rows, (1 << net.low_bits) - 1))
    keys, tweak = word(net.key ^ MASK64, np.arange(net.pairs, dtype=np.uint64)), word(net.key, passes)
    x, todo = x.copy(), np.arange(len(x))
    while len(todo):
        low, high, tweaks = x[todo] & mask, x[todo] >> bits, tweak[todo] if len(tweak) > 1 else tweak
        for pair in (tweaks ^ key for key in (keys[::-1] if inverse else keys)):
            if inverse:
                low = low - (_round_hash(high, pair >> 32) >> 32 - bits) & mask
                high = high + rows - (_round_hash(low, pair) * rows >> 32)
                high = np.minimum(high, high - rows)
            else:
                high = high + (_round_hash(low, pair) * rows >> 32)
                high = np.minimum(high, high - rows)
                low = low + (_round_hash(high, pair >> 32) >> 32 - bits) & mask
        x[todo] = moved = high << bits | low
        todo = todo[moved >= size]
    return x


def _places(count: int, start: int, step: int) -> np.ndarray:
    return np.arange(count, dtype=np.uint64) * _words(step) + _words(start)


@_at_first
def block(out: torch.Tensor, net: Network, counter: Counter, start: int, step: int) -> np.ndarray:
    return _permute(_places(out.numel(), start, step), net, _words(int(counter)))


@_at_first
def lookup(out: torch.Tensor, values: torch.Tensor, net: Network, pass_: int, inverse: bool) -> np.ndarray:
    return _permute(_view(values).astype(np.uint64), net, _words(pass_), inverse)


@_at_first
def strided(
    out: torch.Tensor, span: Span, cut: Slice, inner: Network, outer: Network, positions: torch.Tensor | None = None
) -> np.ndarray:
    places = _places(out.numel(), span.start, span.step) if positions is None else _view(positions)
    epochs, position = np.divmod(places, _words(span.length))
    passes, x = np.divmod(position, _words(cut.size))
    passes += (epochs + _words(span.epoch)) * _words(cut.passes)
    if inner.size:
        x, passes = _permute(x, inner, passes), _words(0)
    x = _words(cut.start) + x * _words(cut.step)
    x = _permute(x, outer, passes) if outer.size else x
    return x % _words(cut.modulus) if cut.modulus else x
