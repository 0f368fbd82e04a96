"""Items' labels, as numbered classes."""

from collections.abc import Set
from numbers import Real
from typing import Any

import numpy as np
import torch

from .arrays import as_array
from .checks import MOST_SORTED


def _named_classes(name: str, labels: Any, mixed: bool) -> tuple[np.ndarray, np.ndarray]:
    """An array of strings would give every label the room of the longest."""
    numbers: dict[str, int] = {}
    classes = np.empty(len(labels), np.int64)
    for i, label in enumerate(labels):
        if not isinstance(label, str | bytes | Real) or label != label:
            raise ValueError(f"{name}[{i}] is {label!r:.40}: every item needs a class, with none missing, and only one")
        classes[i] = numbers.setdefault(str(label), len(numbers))
    if mixed and not len(numbers) == len(set(labels)) == len(set(zip(labels, classes, strict=True))):
        raise ValueError(f"{name} has equal values of two types, such as 1 and '1', or 1 and 1.0: give all one type")
    return classes, np.bincount(classes)


def classes_of(name: str, labels: Any) -> tuple[Any, np.ndarray]:
    """Each label's class, numbered from 0, and the size of each class."""
    labels = as_array(name, labels) if isinstance(labels, np.ndarray) else labels
    objects = isinstance(labels, list | tuple) or getattr(labels, "dtype", None) == np.dtype(object)
    kinds = set(map(type, labels)) if objects else set()
    if any(issubclass(kind, str | bytes | Set) for kind in kinds) or (kinds == {int} and max(labels) >= 2**63):
        return _named_classes(name, labels, len(kinds) > 1)
    values = as_array(name, labels)
    if len(kinds) > 1 and values.ndim == 1 and values.dtype.kind == "f" and np.abs(values).max() >= 2**53:
        values = np.array([np.asarray(label).item() for label in labels], object)  # floats would merge large integers
    if values.ndim != 1 or not len(values):
        raise ValueError(f"{name} must have one dimension and not be empty, got shape {tuple(values.shape)}")
    try:
        if (missing := values != values).any():
            raise ValueError(f"{name}[{int((missing * 1).argmax())}] is NaN: every item needs a class")
        if isinstance(values, torch.Tensor):
            values = values.cpu() if len(values) > MOST_SORTED else values
            _, classes, counts = values.unique(return_inverse=True, return_counts=True)
            return classes, counts.cpu().numpy()
        return np.unique(values, return_inverse=True, return_counts=True)[1:]
    except TypeError as error:
        raise TypeError(f"{name} must be all numbers or all strings, with none missing: {error}") from None
