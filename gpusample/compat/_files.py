"""The drop-ins' files, local or remote. Every error names the file and the cause."""

import json
import warnings
from pathlib import Path
from typing import Any

import fsspec
import numpy as np

from ..basics.text import decoded


def _as_utf8(path: str) -> bytes:
    try:
        if "://" in path:
            system, location = fsspec.core.url_to_fs(path)
            system.invalidate_cache(location)
            text, encoding = decoded(system.cat_file(location))
        else:  # fsspec would take a name such as a::b or file:a for a URL
            text, encoding = decoded(Path(path).read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"{path}: no such file") from None
    except OSError as error:
        raise OSError(f"{path}: cannot be read: {error.strerror or error}") from error
    if encoding in ("windows-1252", "latin-1"):
        warnings.warn(f"{path}: is not UTF-8, and is read as {encoding}", stacklevel=2)
    if (zero := text.find("\0")) >= 0:
        raise ValueError(f"{path}, line {text.count(chr(10), 0, zero) + 1}: has a zero byte, so this is not text")
    if not text or text.isspace():
        raise ValueError(f"{path}: the file is empty")
    return text.encode()


def read_json(path: str) -> Any:
    try:
        return json.loads(_as_utf8(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: is not valid JSON: {error.msg}") from None


# The bytes with which a line of nothing but white space can begin, in UTF-8.
_MAY_BE_BLANK = np.isin(np.arange(256), [*range(33), 0xC2, 0xE1, 0xE2, 0xE3])


class Lines:
    """A file's lines, blank ones aside. Only the lines that are asked for become strings."""

    def __init__(self, path: str) -> None:
        self._data = data = _as_utf8(path)
        codes = np.frombuffer(data, np.uint8)
        bounds = np.concatenate(([0], np.flatnonzero(codes[:-1] == 10) + 1, [len(data)]))
        doubtful = np.flatnonzero(_MAY_BE_BLANK.take(codes.take(bounds[:-1])))
        if blank := [int(i) for i in doubtful if not data[bounds[i] : bounds[i + 1]].decode().strip()]:
            bounds = np.delete(bounds, blank)  # a blank line becomes white space at the end of the one before
        self._bounds = bounds.astype(np.min_scalar_type(len(data)))
        self.size = len(data) + self._bounds.nbytes

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def pick(self, rows: np.ndarray) -> list[str]:
        spans = zip(self._bounds.take(rows).tolist(), self._bounds[1:].take(rows).tolist(), strict=True)
        return [self._data[start:end].decode().strip() for start, end in spans]
