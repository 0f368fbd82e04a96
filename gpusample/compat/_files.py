"""The drop-ins' files, local or remote. Every error names the file and the cause."""

import json
import os
import warnings
from typing import Any

import fsspec
import numpy as np

from ..basics.text import decoded


def _as_utf8(raw: bytes, path: str) -> bytes:
    text, encoding = decoded(raw)
    if encoding in ("windows-1252", "latin-1"):
        warnings.warn(f"{path}: is not UTF-8, and is read as {encoding}", stacklevel=2)
    if (zero := text.find("\0")) >= 0:
        raise ValueError(f"{path}, line {text.count(chr(10), 0, zero) + 1}: has a zero byte, so this is not text")
    return text.encode()


def _read(path: str) -> bytes:
    try:
        if "://" in path:
            system, location = fsspec.core.url_to_fs(path)
            system.invalidate_cache(location)
            data = system.cat_file(location)
        else:  # several times faster than through fsspec
            with open(path, "rb", buffering=0) as file:
                data = file.readall()
    except FileNotFoundError:
        raise FileNotFoundError(f"{path}: no such file") from None
    except OSError as error:
        raise OSError(f"{path}: cannot be read: {error.strerror or error}") from error
    return data


def read_json(path: str) -> Any:
    data = _as_utf8(_read(path), path)
    if not data.strip():
        raise ValueError(f"{path}: the file is empty")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: is not valid JSON: {error.msg}") from None


# The bytes with which a line of nothing but white space can begin, in UTF-8.
_MAY_BE_BLANK = np.isin(np.arange(256), [*range(33), 0xC2, 0xE1, 0xE2, 0xE3])


# Of a local file above this size only the line offsets are held. Its text stays in the page cache, which ranks share.
HELD_BYTES = 2**16


def _stamp(path: str) -> tuple[int, ...] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class Lines:
    """A file's lines, blank ones aside. Only the lines that are asked for become strings."""

    def __init__(self, path: str) -> None:
        self._path, self._stamp, raw = path, _stamp(path), _read(path)
        data = _as_utf8(raw, path)
        codes = np.frombuffer(data, np.uint8)
        bounds = np.concatenate(([0], np.flatnonzero(codes[:-1] == 10) + 1, [len(data)]))
        doubtful = np.flatnonzero(_MAY_BE_BLANK.take(codes.take(bounds[:-1]))) if data else [0]
        if blank := [int(i) for i in doubtful if not data[bounds[i] : bounds[i + 1]].decode().strip()]:
            bounds = np.delete(bounds, blank)  # a blank line becomes white space at the end of the one before
        if len(bounds) < 2:
            raise ValueError(f"{path}: the file is empty")
        self._bounds = bounds.astype(np.min_scalar_type(len(data)))
        on_disk = len(data) > HELD_BYTES and self._stamp and data == raw and hasattr(os, "pread")
        self._data = None if on_disk else data
        self.size = len(self._data or b"") + self._bounds.nbytes

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def readable(self) -> bool:
        """False if the text is not held and the file has changed since it was indexed."""
        return self._data is not None or _stamp(self._path) == self._stamp

    def pick(self, rows: np.ndarray) -> list[str]:
        spans = zip(self._bounds.take(rows).tolist(), self._bounds[1:].take(rows).tolist(), strict=True)
        if self._data is not None:
            return [self._data[start:end].decode().strip() for start, end in spans]
        file = os.open(self._path, os.O_RDONLY)
        try:
            return [os.pread(file, end - start, start).decode().strip() for start, end in spans]
        finally:
            os.close(file)
