"""One column of weights from CSV or text. Every error names the line."""

import array
import csv
import io
import itertools
import json
import re
import warnings
from collections.abc import Sequence

import numpy as np

from .layout import NO_DELIMITER, NUMBER, Layout, Options, TableError, layouts, reader

_TOTAL = re.compile(r"(grand )?(totals?( g.n.ral)?|sum|summe|somme|gesamt|(gesamt)?ergebnis)\s*:?", re.IGNORECASE)


def _cells(data: bytes, layout: Layout, column: int, count: int | None) -> tuple[list[str], Sequence[int]]:
    """The column's cells, and the line of each."""
    rows, cells, lines = reader(data, layout.delimiter, layout.skip, strict=True), [], array.array("q")
    line, blank = layout.skip + 1, 0

    def is_row(text: str) -> bool:
        return len(split := text.split(layout.delimiter)) == layout.width and bool(NUMBER.fullmatch(split[column]))

    try:
        for row in itertools.islice(rows, count):
            end = layout.skip + rows.line_num
            if row != [""] and not any(map(str.strip, row)):  # a lone "" is how writers mark a missing value
                blank = blank or line
            elif blank or (len(row) == layout.width and not row[column]):
                raise TableError(blank or line, "the weight is missing")
            elif len(row) != layout.width:
                raise TableError(line, f"has {len(row)} columns, not {layout.width}")
            elif end > line and ("\n" in row[column] or all(map(is_row, layout.delimiter.join(row).split("\n")))):
                raise TableError(line, f"has a quote that is closed only on line {end}, and would swallow those rows")
            else:
                cells.append(row[column])
                lines.append(line)
            line = end + 1
    except csv.Error as error:
        raise TableError(line, f"has a stray or open quote ({error})") from None
    if count not in (None, len(cells)):
        raise TableError(blank or line, f"the weights end after {len(cells)} rows, but --rows is {count}")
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


def _carefully(data: bytes, layout: Layout, column: int, options: Options) -> np.ndarray:
    cells, lines = _cells(data.rstrip(b" \r\n"), layout, column, options.rows)
    text = re.sub(r"(?<=\d)[ \xa0\u202f\ufffd](?=\d{3}(?!\d))", "", "\n".join(cells))  # French thousands
    if not (mark := options.decimal or _decimal_mark(text, layout.delimiter)):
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


def _end(data: bytes) -> int:
    """That of the last row that is not blank."""
    return len(data) - len(tail := data[-4096:]) + len(tail.rstrip(b" \t\r\n,;|"))


def _quickly(data: bytes, layout: Layout, column: int, path: str | None) -> np.ndarray | None:
    """The same values, if every line is a row with a plain number."""
    kinds = [(f"c{i}", "f8" if i == column else "S1") for i in range(layout.width)]
    try:
        with warnings.catch_warnings(action="ignore"):
            values = np.loadtxt(
                path or io.BytesIO(data), kinds, comments=None, delimiter=layout.delimiter, skiprows=layout.skip,
                encoding="latin-1", quotechar='"', ndmin=1,
            )[f"c{column}"]  # fmt: skip
    except (ValueError, OSError):
        return None
    parts = np.array_split(np.frombuffer(data, np.uint8, _end(data)), 1 + len(data) // 2**18)  # quicker than count
    lines = 1 + sum(np.count_nonzero(part == ord("\n")) for part in parts)
    if len(values) != lines - layout.skip or not (values.min() >= 0 and values.max() < np.inf):
        return None
    return values if len(values) > 1 else values.copy()  # torch would take one row's stride for contiguous


def _refuse_a_total(data: bytes, layout: Layout, column: int, values: np.ndarray) -> None:
    """A last row that is called so, or that sums up the others. Below a few, that may be chance."""
    end = _end(data)
    last: list[str] = next(reader(data[data.rfind(b"\n", 0, end) + 1 :], layout.delimiter), [])
    names, rest = [cell.strip() for i, cell in enumerate(last) if i != column], len(values) - 1
    name, total = names[0] if names else None, values[:-1].sum()
    sums_up = rest > 1 and np.isclose(values[-1], [total, total / rest][: 1 + (name == "All")], 1e-4, 0).any()
    if (sums_up and (name in ("", "All") or (name and rest >= 10))) or any(map(_TOTAL.fullmatch, names)):
        problem = f"looks like a total: give --rows {rest} to leave it out, or --rows {rest + 1} if it is an item"
        raise TableError(data.count(b"\n", 0, end) + 1, problem)


def _read(data: bytes, layout: Layout, options: Options, path: str | None) -> np.ndarray:
    column = layout.column()
    mark = options.decimal or _decimal_mark("\n".join(row[column] for row in layout.body), layout.delimiter)
    if options.rows or mark != "." or (values := _quickly(data, layout, column, path)) is None:
        values = _carefully(data, layout, column, options)
    if not options.rows:
        _refuse_a_total(data, layout, column, values)
    return values


def read_column(raw: bytes, path: str | None, options: Options) -> np.ndarray:
    """`path`, if given, is a file of the same bytes, which NumPy reads faster."""
    # Only names can hold other bytes than ASCII, so an 8-bit encoding need not be known.
    data = raw if raw.isascii() else raw.decode(json.detect_encoding(raw), "replace").encode()
    if b"\r" in data:
        data = data.replace(b"\r\r\n" if b"\n" in data else b"\r", b"\n").removesuffix(b"\x1a")
    path = path if data is raw else None
    if not data or data.isspace():
        raise ValueError("the file is empty")
    first, *others = found = layouts(data, options)
    try:
        values = _read(data, first, options, path)
        if all(np.array_equal(values, _read(data, other, options, path)) for other in others):
            return values
    except ValueError:
        if not others:
            raise
    names = " or ".join(repr(one.delimiter).replace(repr(NO_DELIMITER), "none") for one in found)
    hint = ", or --decimal , if 0,5 is one number" if found[-1].width == 1 else ""
    raise ValueError(f"can be split at {names}, with different results: give --delimiter{hint}")
