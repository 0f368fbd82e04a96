"""Text: files as people save them, and tables for people to read."""

import codecs
import re
import warnings
from collections.abc import Sequence

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _line_of(data: bytes, offset: int) -> int:
    return data.count(b"\n", 0, offset) + 1


def as_utf8(data: bytes, name: str, warn: bool = True) -> bytes:
    """A text file's bytes as UTF-8 with no byte-order mark, and with a line feed at each line's end.

    A file with no trace of UTF-8 is read as Windows-1252. That is a guess, so it comes with a warning.
    """
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            try:
                data = data.decode(encoding).encode()
            except UnicodeDecodeError as error:
                raise ValueError(f"{name}: the {encoding.upper()} text is damaged: {error.reason}") from None
    data = data.removeprefix(codecs.BOM_UTF8).removesuffix(b"\x1a")
    if b"\n" not in data:
        data = data.replace(b"\r", b"\n")
    if (zero := data.find(b"\0")) >= 0:
        raise ValueError(f"{name}, line {_line_of(data, zero)}: has a zero byte, so this is not a text file")
    if not data.isascii():
        try:
            data.decode()
        except UnicodeDecodeError as error:
            line = _line_of(data, error.start)
            if not data.decode(errors="ignore").isascii() or re.search(rb"[\x81\x8d\x8f\x90\x9d]", data):
                raise ValueError(f"{name}, line {line}: is not valid UTF-8; save the file as UTF-8") from None
            if warn:
                warnings.warn(f"{name}, line {line}: is not UTF-8, and is read as Windows-1252", stacklevel=2)
            data = data.decode("cp1252").encode()
    return data


def aligned(rows: Sequence[tuple[str, ...]]) -> str:
    """A table whose first column is set to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
