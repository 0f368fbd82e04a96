"""One column of weights from CSV or text. Every error names the line."""

import array
import csv
import io
import re
import warnings
from collections.abc import Sequence

import numpy as np

from .layout import NO_DELIMITER, NUMBER, Layout, Sample, TableError, candidates, reader

_TOTAL = re.compile(r"(grand )?(totals?|sum|summe|gesamt)\s*:?", re.IGNORECASE)


def _swallows_rows(row: list[str], layout: Layout) -> bool:
    """Whether each line of a row that has several would be a row itself, but for a pair of stray quotes."""
    lines = [line.split(layout.delimiter) for line in layout.delimiter.join(row).split("\n")]
    return all(len(cells) == layout.width and NUMBER.fullmatch(cells[layout.column]) for cells in lines)


def _cells(data: bytes, layout: Layout) -> tuple[list[str], Sequence[int]]:
    """The column's cells, and the line of each."""
    rows, cells, lines = reader(data, layout.delimiter, layout.skip, strict=True), [], array.array("q")
    line, blank = layout.skip + 1, 0
    try:
        for row in rows:
            end = layout.skip + rows.line_num
            if row != [""] and not any(map(str.strip, row)):  # a lone "" is how writers mark a missing value
                blank = blank or line
            elif blank or (len(row) == layout.width and not row[layout.column]):
                raise TableError(blank or line, "the weight is missing")
            elif len(row) != layout.width:
                raise TableError(line, f"has {len(row)} columns, not {layout.width}")
            elif end > line and ("\n" in row[layout.column] or _swallows_rows(row, layout)):
                raise TableError(line, f"has a quote that is closed only on line {end}, and would swallow those rows")
            else:
                cells.append(row[layout.column])
                lines.append(line)
            line = end + 1
    except csv.Error as error:
        raise TableError(line, f"has a stray or open quote ({error})") from None
    return cells, lines


def _decimal_mark(text: str, delimiter: str) -> str | None:
    """That of cells joined by line feeds, if they leave no doubt."""
    if "," in text and "." in text:
        return both[0][-1] if (both := re.search(r"\d,\d{3}\.|\d\.\d{3},", text)) else None
    mark = "," if "," in text else "."
    if mark not in text or (mark == ",") == (delimiter == ";"):  # each is usual beside its delimiter
        return mark
    return mark if re.search(rf"[{mark}](?!\d{{3}}(?![\deE]))|(^0?|\d{{4}})[{mark}]", text, re.MULTILINE) else None


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan


def _carefully(data: bytes, layout: Layout, decimal: str | None) -> np.ndarray:
    cells, lines = _cells(data.rstrip(b" \r\n"), layout)
    text = re.sub(r"(?<=\d)[\xa0\u202f](?=\d{3}(?!\d))", "", "\n".join(cells))  # French spreadsheets' thousands
    if not (mark := decimal or _decimal_mark(text, layout.delimiter)):
        row = text.count("\n", 0, text.index("," if "," in text else "."))
        both = "," in text and "." in text
        doubt = "has a comma, while other weights have a point" if both else "could have decimals or thousands"
        raise TableError(lines[row], f"{cells[row]!r:.40} {doubt}: pass --decimal . or --decimal ,")
    if (group := "." if mark == "," else ",") in text:  # any that does not group thousands makes its cell fail below
        grouped = rf"^ *[1-9]\d{{0,2}}([{group}]\d{{3}})+(?=[{mark}]|\s*$)"
        text = re.sub(grouped, lambda match: match[0].replace(group, ""), text, flags=re.M).replace(group, "?")
    values = np.fromiter(map(_number, text.replace(",", ".").split("\n")), np.float64, len(cells))
    if not (good := np.isfinite(values) & (values >= 0)).all():
        row = int(good.argmin())
        raise TableError(lines[row], f"{cells[row]!r:.40} is not a weight: that is a finite number of 0 or more")
    return values


def _quickly(data: bytes, layout: Layout, path: str | None) -> np.ndarray | None:
    """The same values, if every line is a row with a plain number."""
    kinds = [(f"c{i}", "f8" if i == layout.column else "S1") for i in range(layout.width)]
    try:
        with warnings.catch_warnings(action="ignore"):
            values = np.loadtxt(
                path or io.BytesIO(data), kinds, comments=None, delimiter=layout.delimiter, skiprows=layout.skip,
                encoding="latin-1", quotechar='"', ndmin=1,
            )[f"c{layout.column}"]  # fmt: skip
    except (ValueError, OSError):
        return None
    end = len(data) - len(tail := data[-4096:]) + len(tail.rstrip())
    parts = np.array_split(np.frombuffer(data, np.uint8, end), 1 + end // 2**18)  # each stays in the cache
    lines = 1 + sum(np.count_nonzero(part == ord("\n")) for part in parts)
    if len(values) != lines - layout.skip or not (values.min() >= 0 and values.max() < np.inf):
        return None
    return values if len(values) > 1 else values.copy()  # whose stride would pass for contiguous


def _refuse_a_total(data: bytes, layout: Layout, values: np.ndarray) -> None:
    """A last row that is called so; or that sums up the others and has no name, or pandas' "All"."""
    end = len(data) - len(tail := data[-4096:]) + len(tail.rstrip(b" \t\r\n,;|"))
    last: list[str] = next(reader(data[data.rfind(b"\n", 0, end) + 1 :], layout.delimiter), [])
    names = [cell.strip() for i, cell in enumerate(last) if i != layout.column]
    rest = values[:-1].sum()
    summaries = {"": [rest], "All": [rest, rest / max(len(values) - 1, 1)]}.get(names[0] if names else "item", [])
    if (len(values) > 2 and np.isclose(values[-1], summaries, 1e-4, 0).any()) or any(map(_TOTAL.fullmatch, names)):
        problem = "looks like a total, which would become an item: remove it, or if it is one, rename it"
        raise TableError(data.count(b"\n", 0, end) + 1, problem)


def _read(data: bytes, sample: Sample, decimal: str | None, path: str | None) -> np.ndarray:
    layout = sample.layout()
    mark = decimal or _decimal_mark("\n".join(row[layout.column] for row in sample.body), layout.delimiter)
    if mark != "." or (values := _quickly(data, layout, path)) is None:
        values = _carefully(data, layout, decimal)
    _refuse_a_total(data, layout, values)
    return values


def read_column(
    data: bytes, path: str | None, delimiter: str | None, column: str | None, decimal: str | None, skip: int | None
) -> np.ndarray:
    """The weights in a table of UTF-8 text. `path`, if given, is a file of the same bytes, which NumPy reads faster."""
    if not data or data.isspace():
        raise ValueError("the file is empty")
    first, *others = samples = candidates(data, delimiter, column, decimal, skip)
    try:
        values = _read(data, first, decimal, path)
        if all(np.array_equal(values, _read(data, other, decimal, path)) for other in others):
            return values
    except ValueError:
        if not others:
            raise
    names = " or ".join(repr(one.delimiter).replace(repr(NO_DELIMITER), "none") for one in samples)
    raise ValueError(f"can be split at {names}, with different results: give --delimiter")
