"""Weights from a file of any supported kind."""

import csv
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..basics.text import decoded
from . import say
from .table import NO_DELIMITER, Options, TableError, read_column

_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "none": NO_DELIMITER}


def _from_torch(path: str, column: str | None) -> Any:
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # damaged files raise nearly anything
        raise ValueError(f"{path}: is not a file of plain tensors ({type(error).__name__})") from None
    if not isinstance(saved, dict):
        if column is not None:
            raise ValueError(f"{path}: holds no dict, so --column {column} means nothing")
        return saved
    if column is None and len(saved) == 1:
        return next(iter(saved.values()))
    if (column := column or "weight") not in saved:
        raise ValueError(f"{path}: holds {', '.join(map(str, saved))}; choose one with --column")
    return saved[column]


def _from_numpy(path: str, column: str | None) -> Any:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise ValueError(f"{path}: is not a whole .npy file of numbers: {error}") from None
    if column is None:
        return array
    if column not in (array.dtype.names or ()):
        raise ValueError(f"{path}: has no field named {column!r}")
    return array[column]


def read_weights(path: str, column: str | None = None, delimiter: str | None = None, **options: Any) -> Any:
    """The file's contents say what it is, so a pipe or a wrong suffix does no harm to text."""
    with open(path, "rb") as file:
        start = file.read(6)
        if start == b"\x93NUMPY":
            return _from_numpy(path, column)
        if Path(path).suffix.lower() in (".pt", ".pth"):
            return _from_torch(path, column)
        if start.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1")):
            raise ValueError(f"{path}: is an archive, a workbook or Parquet; weights come from .npy, .pt, CSV or text")
        text = decoded(start + file.read())[0]
    delimiter = delimiter and _DELIMITERS.get(delimiter, delimiter)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"--delimiter must be one character, tab, space or none, got {delimiter!r}")
    if options.get("rows") == 0:
        raise ValueError("--rows must be at least 1")
    try:
        weights, place = read_column(text, Options(column, delimiter=delimiter, **options))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}{', ' if isinstance(error, TableError) else ': '}{error}") from None
    share = weights.max() / (weights.sum() or 1)
    say(f"read {len(weights):,} weights from {path}, {place}. The largest is {100 * share:.3g}% of their sum")
    return weights
