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
    if mixed:
        _refuse_twins(name, labels)
    return classes, np.bincount(classes)


def _refuse_twins(name: str, labels: Any) -> None:
    """Labels of several types are told apart by their text, which may not be what was meant."""
    texts: dict[str, Any] = {}
    values: dict[Any, Any] = {}
    for label in labels:
        same_text, same_value = texts.setdefault(str(label), label), values.setdefault(label, label)
        if same_text != label or str(same_value) != str(label):
            other, count = (same_text, "one class") if same_text != label else (same_value, "two classes")
            raise ValueError(
                f"{name} has both {other!r:.40} and {label!r:.40}, which would be taken for {count}. Give them all "
                "one type"
            )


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
