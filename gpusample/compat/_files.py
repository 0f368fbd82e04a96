"""The drop-ins' files, local or remote. Every error names the file and the cause."""

import json
from typing import Any

import fsspec
import numpy as np

from ..text import as_utf8


def read(path: str) -> bytes:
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
    return as_utf8(data, path)


def read_json(path: str) -> Any:
    data = read(path)
    if not data.strip():
        raise ValueError(f"{path}: the file is empty")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: is not valid JSON: {error.msg}") from None


# The bytes with which a line of nothing but white space can begin, in UTF-8.
_MAY_BE_BLANK = np.isin(np.arange(256), [*range(33), 0xC2, 0xE1, 0xE2, 0xE3])


class Lines:
    """A file's lines, blank ones aside. Only the lines that are asked for become strings."""

    def __init__(self, path: str) -> None:
        self._data = data = read(path)
        codes = np.frombuffer(data, np.uint8)
        starts = np.concatenate(([0], np.flatnonzero(codes[:-1] == 10) + 1))[: len(data)]
        self._starts = starts = starts.astype(np.uint32 if len(data) < 2**32 else np.int64)
        if blank := [i for i in np.flatnonzero(_MAY_BE_BLANK.take(codes.take(starts))) if not self[i]]:
            self._starts = np.delete(starts, blank)
        if not len(self):
            raise ValueError(f"{path}: the file is empty")
        self.size = len(data) + self._starts.nbytes

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, i: int) -> str:
        start = self._starts.item(i)
        end = self._data.find(b"\n", start)
        return self._data[start : end if end >= 0 else None].decode().strip()
