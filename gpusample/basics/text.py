"""Text that people wrote, and tables for them to read."""

from collections.abc import Sequence


def decoded(raw: bytes) -> tuple[str, str | None]:
    """A file's text with a line feed at each line's end, and its encoding."""
    from bs4 import UnicodeDammit  # slow to import

    found = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252", "latin-1"])
    text = (found.unicode_markup or "").removesuffix("\x1a")
    return text if "\n" in text else text.replace("\r", "\n"), found.original_encoding


def aligned(rows: Sequence[tuple[str, ...]]) -> str:
    """A table whose first column is set to the left, and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
