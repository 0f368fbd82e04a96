"""One column of weights from CSV or text. Every error names the line."""

import csv
import io
import itertools
import operator
import re
from collections.abc import Iterator

import numpy as np

from .layout import Layout, Row, TableError, find_layout, reader

SAMPLE = 500  # lines that decide the layout
CHUNK = 512  # rows handled at once: more would set off the garbage collector

_TOTAL = re.compile(r"\s*(grand )?(totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)


class _RowError(Exception):
    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def _lines(data: bytes, skip: int = 0) -> Iterator[str]:
    return itertools.islice(io.TextIOWrapper(io.BytesIO(data), "utf-8", newline=None), skip, None)


def _is_blank(row: Row) -> bool:
    return row != [""] and not "".join(row).strip()  # a lone "" is how writers mark a missing value


def _chunks(data: bytes, layout: Layout) -> Iterator[list[Row]]:
    """The rows, read strictly: a stray quote would otherwise swallow those below it."""
    rows, done = reader(_lines(data, layout.skip), layout.delimiter, strict=True), 0
    while True:
        chunk: list[Row] = []
        try:
            chunk.extend(itertools.islice(rows, CHUNK))
        except csv.Error as error:
            raise _RowError(done + len(chunk), f"has a stray or open quote ({error})") from None
        if not chunk:
            return
        done += len(chunk)
        yield chunk


def _cells(data: bytes, layout: Layout) -> list[str]:
    """The column's cells, each chunk of them joined by line feeds."""
    rows, pick = _chunks(data, layout), operator.itemgetter(layout.column)
    chunks, done, last = [], 0, list[str]()
    for chunk in rows:
        if set(map(len, chunk)) != {layout.width} or not all(map(pick, chunk)):
            bad = next(i for i, row in enumerate(chunk) if len(row) != layout.width or not pick(row))
            if not all(map(_is_blank, itertools.chain(chunk[bad:], itertools.chain.from_iterable(rows)))):
                found = len(chunk[bad])
                problem = f"has {found} columns, not {layout.width}"
                raise _RowError(done + bad, "the weight is missing" if found in (0, layout.width) else problem)
            chunk = chunk[:bad]
        if chunk:
            chunks.append("\n".join(map(pick, chunk)))
            if chunks[-1].count("\n") >= len(chunk):
                raise _RowError(done + next(i for i, row in enumerate(chunk) if "\n" in pick(row)), "has an open quote")
            done, last = done + len(chunk), chunk[-1]
    if any(map(_TOTAL.fullmatch, last)):
        raise _RowError(done - 1, "looks like a total, which would become an item: remove it")
    return chunks


def _find(chunks: list[str], pattern: str) -> tuple[int, str] | None:
    """The row and text of the first cell that contains `pattern`."""
    search = re.compile(pattern, re.MULTILINE).search
    for number, chunk in enumerate(chunks):
        if match := search(chunk):
            within = chunk.count("\n", 0, match.start())
            return number * CHUNK + within, chunk.split("\n")[within]
    return None


def _only_groups(chunks: list[str], mark: str) -> bool:
    """Whether `mark` could separate thousands everywhere it stands."""
    return not _find(chunks, rf"[{mark}](?!\d{{3}}(?![\deE]))|(^0?|\d{{4}})[{mark}]")


def _decimal_mark(chunks: list[str], delimiter: str) -> str:
    comma, point = (any(mark in chunk for chunk in chunks) for mark in ",.")
    if comma and point:
        if both := _find(chunks, r"\d,\d{3}\.|\d\.\d{3},"):
            return max(",.", key=both[1].rfind)
        doubt = "has a comma, while other weights have a point"
    elif comma and (delimiter == ";" or not _only_groups(chunks, ",")):
        return ","
    elif not comma and not (point and delimiter == ";" and _only_groups(chunks, ".")):
        return "."
    else:
        doubt = "could have decimals or thousands"
    row, cell = _find(chunks, "," if comma else r"\.") or (0, "")
    raise _RowError(row, f"{cell!r} {doubt}: pass --decimal . or --decimal ,")


def _numbers(chunk: str, mark: str, first: int) -> np.ndarray:
    text, group = chunk, "." if mark == "," else ","
    if not text.isascii():  # French spreadsheets group thousands with no-break spaces
        text = re.sub(r"(?<=\d)[\xa0\u202f](?=\d{3}(?!\d))", "", text)
    if group in text:  # take out the separators that group thousands. Any other makes its cell fail below
        grouped = rf"^ *[1-9]\d{{0,2}}([{group}]\d{{3}})+(?=[{mark}]|\s*$)"
        text = re.sub(grouped, lambda match: match[0].replace(group, ""), text, flags=re.M).replace(group, "?")
    cells = text.replace(",", ".").split("\n")
    try:
        values = np.array(list(map(float, cells)))
    except ValueError:
        values = np.array([_number(cell) for cell in cells])
    if not (good := np.isfinite(values) & (values >= 0)).all():
        row = int(good.argmin())
        cell = chunk.split("\n")[row]
        raise _RowError(first + row, f"{cell!r:.40} is not a weight: that is a finite number of 0 or more")
    return values


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan


def _line_of(data: bytes, layout: Layout, row: int) -> int:
    rows = reader(_lines(data, layout.skip), layout.delimiter)
    next(itertools.islice(rows, row, row), None)
    return layout.skip + rows.line_num + 1


def read_column(data: bytes, name: str, column: str | None, decimal: str | None, skip_lines: int | None) -> np.ndarray:
    """The weights in a table of UTF-8 text."""
    data = data.rstrip(b" \r\n")
    if not data:
        raise ValueError(f"{name}: the file is empty")
    try:
        layout = find_layout(
            list(itertools.islice(_lines(data), SAMPLE + (skip_lines or 0))), column, decimal, skip_lines
        )
        chunks = _cells(data, layout)
        mark = decimal or _decimal_mark(chunks, layout.delimiter)
        return np.concatenate([_numbers(chunk, mark, number * CHUNK) for number, chunk in enumerate(chunks)])
    except _RowError as error:
        raise ValueError(f"{name}, {TableError(_line_of(data, layout, error.row), error.problem)}") from None
    except TableError as error:
        raise ValueError(f"{name}, {error}") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{name}: {error}") from None
