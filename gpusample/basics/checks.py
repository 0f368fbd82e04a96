"""Argument checks. An error names the argument, the value it got and the limit."""

import math
import numbers
import operator
from collections.abc import Mapping, Sequence, ValuesView
from typing import Any

import numpy as np
import torch

from .tracers import refuse_capture

FORMAT = 1  # of saved states

MAX_ITEMS = 2**62
MAX_WEIGHTS = 2**31
MAX_SOURCES = 2**20
MAX_RANKS = 2**31
MAX_ROW_COUNTER = 2**32 - 1
MAX_SEED = 2**64 - 1
MOST_SORTED = 2**31 - 1  # items, in CUDA's sort and unique

_LIMIT_NAMES = {2**n: f"2^{n}" for n in (24, 31, 62)} | {2**n - 1: f"2^{n} - 1" for n in (31, 32, 64)}


class InvalidInput(ValueError, RuntimeError):
    """Bad weights, or too small a dtype. It is a RuntimeError too, because that is what torch raises for those."""


def integer(name: str, value: Any, low: int = 0, high: int = MAX_ITEMS, error: type[Exception] = ValueError) -> int:
    """`value` as a Python int in [low, high]. NumPy and torch integers count; bools and floats do not."""
    if type(value) is not int:
        if isinstance(value, torch.Tensor) and value.is_cuda:
            refuse_capture(f"the host must read {name}", "Pass an int. Only counter= is read anew at each replay")
        try:
            if isinstance(value, bool | np.bool_):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r} ({type(value).__name__})") from None
    if not low <= value <= high:
        bound = f"at least {low}" if value < low else f"at most {_LIMIT_NAMES.get(high, high)}"
        raise error(f"{name} must be {bound}, got {value}")
    return value


def refuse_longer(name: str, given: Any, most: int) -> None:
    """Call before anything is copied."""
    if hasattr(given, "__len__") and getattr(given, "ndim", 1) == 1:
        integer(f"len({name})", len(given), 0, most, InvalidInput)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r} ({type(value).__name__})")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if type(value) is not bool and (not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def integers(name: str, values: torch.Tensor) -> None:
    if values.numel() and (values.is_floating_point() or values.is_complex() or values.dtype is torch.bool):
        raise TypeError(f"{name} must hold integers, got {values.dtype}")


def state_keys(state: Any, keys: tuple[str, ...]) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be the dict that state_dict() returned, got {type(state).__name__}")
    if "format" in state and integer("state['format']", state["format"], 1) > FORMAT:
        raise ValueError(f"state has format {state['format']}, and this gpusample reads up to {FORMAT}: upgrade it")
    if missing := [key for key in keys if key not in state]:
        raise ValueError(f"state is damaged, or not a gpusample state: it lacks {', '.join(map(repr, missing))}")
    if extra := [key for key in state if key not in keys]:
        raise ValueError(f"state is damaged: it has the unknown keys {', '.join(map(repr, extra))}")


def size_of(name: str, source: Any) -> int:
    """The number of items in `source`, which is that number or anything with a `len`."""
    if isinstance(source, str | bytes):
        raise TypeError(f"{name} must be an integer or a dataset, got the string {source!r}")
    if hasattr(source, "__len__") and getattr(source, "ndim", 1) != 0:
        source = len(source)
    return integer(name, source)


def size_array(sources: Any, most: int, least_total: int) -> np.ndarray:
    """The sizes of at most that many parts laid end to end: integers, datasets, or those of a `ConcatDataset`."""
    sources = getattr(sources, "datasets", sources)
    if not hasattr(sources, "__len__") or isinstance(sources, str | bytes | dict) or getattr(sources, "ndim", 1) != 1:
        raise TypeError(f"sizes must be a list of sizes or datasets, or a ConcatDataset, got {type(sources).__name__}")
    integer("len(sizes)", len(sources), 1, most)
    items = sources.tolist() if hasattr(sources, "tolist") else sources
    if not isinstance(items, Sequence | ValuesView) and isinstance(next(iter(items)), tuple | Mapping | torch.Tensor):
        raise TypeError(f"sizes is one {type(sources).__name__}, whose rows are no datasets: pass a list, as [dataset]")
    if set(map(type, items)) != {int} or min(items) < 0:
        items = [size_of(f"sizes[{i}]", source) for i, source in enumerate(items)]
    integer("the sum of sizes", sum(items), least_total)
    return np.fromiter(items, np.int64, len(items))


def sizes_of(sources: Any) -> list[int]:
    """The same for a mixture's sources, or weighted ranges."""
    return size_array(sources, MAX_SOURCES, 1).tolist()


def index_dtype(dtype: torch.dtype | None, out: torch.Tensor | None, bound: int) -> torch.dtype:
    """The dtype of a result whose indices are below `bound`."""
    name = "dtype"
    if out is not None:
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"out must be a tensor, got {type(out).__name__}")
        if dtype is not None and dtype != out.dtype:
            raise ValueError(f"dtype is {dtype} but out has {out.dtype}: give only one")
        name, dtype = "the dtype of out", out.dtype
    if dtype is None or dtype is torch.int64:
        return torch.int64
    if bound > (limit := exact_below(name, dtype)):
        shown = _LIMIT_NAMES.get(limit, limit)
        raise InvalidInput(f"{name} is {dtype}, which holds indices below {shown} exactly, but there are {bound} items")
    return dtype


def exact_below(name: str, dtype: torch.dtype) -> int:
    """The first whole number that a dtype cannot hold."""
    try:
        if not (dtype.is_floating_point or dtype.is_complex):
            return torch.iinfo(dtype).max + 1
        info = torch.finfo(dtype)
        if info.min < 0:  # a dtype of exponents alone has no zero
            return int(min(2 / info.eps, info.max)) + 1
    except (AttributeError, TypeError, RuntimeError):
        pass
    raise TypeError(f"{name} must be a torch dtype of integers or floats, got {dtype!r}")
