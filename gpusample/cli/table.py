"""One column of weights from CSV or text. A header or a flag says where they are, and every error names the line.

A row is an index, so taking a row for a title, or a title for a row, would shift every weight.
"""

import array
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

NO_DELIMITER = "\x1f"
MOST_TITLES = 100  # the rows in which the header is looked for

_WORDS = "total,totals,grand total,subtotal,total général,sum,summe,somme,gesamt,gesamtsumme,gesamtergebnis,ergebnis"
_TOTALS = frozenset(
    case(word) + end
    for word in _WORDS.split(",")
    for case in (str.lower, str.upper, str.title, str.capitalize)
    for end in ("", " ", ":", " :")
)


class Options(NamedTuple):
    """The flags that settle what a table leaves unclear."""

    column: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    delimiter: str | None = None
    rows: int | None = None


class Header(NamedTuple):
    delimiter: str
    lines: int  # above the first weight
    column: int
    width: int


class TableError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def _reader(text: str, delimiter: str, skip: int, strict: bool = False) -> Any:
    csv.field_size_limit(2**31 - 1)
    lines: Iterator[str] = itertools.islice(io.StringIO(text), skip, None)
    if delimiter == " ":
        lines = (line.strip().removeprefix("# ") + "\n" for line in lines)  # NumPy writes that before its header
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _named(text: str, name: str, delimiters: str) -> Header | None:
    """The first row in which a cell is that name."""
    found, start = [], "".join(itertools.islice(io.StringIO(text[: 2**24]), MOST_TITLES))
    for delimiter in delimiters:
        for row in (rows := _reader(start, delimiter, 0)):
            if columns := [i for i, cell in enumerate(row) if cell.strip("# \xa0").casefold() == name.casefold()]:
                if columns[1:]:
                    raise TableError(rows.line_num, f"has {name!r} twice: give --column a number")
                found.append(Header(delimiter, rows.line_num, columns[0], len(row)))
                break
    return min(found, key=lambda header: header.lines, default=None)


def _header(text: str, options: Options) -> Header:
    name, skip, delimiter = options.column or "weight", options.skip_lines, options.delimiter
    if not name.isdecimal():
        header = _named(text, name, delimiter or NO_DELIMITER + "\t;|,") or _named(text, name, delimiter or " ")
        if header:
            return header._replace(lines=max(header.lines, skip or 0))
        if options.column:
            raise TableError(1, f"begins {text.partition(chr(10))[0].strip()!r:.200}, and no header has {name!r}")
    elif skip is None:
        raise TableError(1, f"may be a header or an item: with --column {name}, give --skip-lines, even if it is 0")
    delimiter = delimiter or (NO_DELIMITER if options.decimal == "," and not options.column else ",")
    first, column = next(_reader(text, delimiter, skip or 0), list[str]()), int(options.column or 1)
    if not options.column and len(first) > 1:
        problem = "has several columns, and none is named weight: give --column, or --decimal , if 0,5 is one number"
        raise TableError((skip or 0) + 1, problem)
    if not 1 <= column <= max(len(first), 1):
        raise TableError((skip or 0) + 1, f"has no column {column} when split at {delimiter!r}: see --delimiter")
    if skip is None and first == ["0"]:
        raise TableError(1, "may be a weight, or pandas' name for a column: give --skip-lines 0 or 1")
    return Header(delimiter, skip or 0, column - 1, max(len(first), 1))


def _cells(text: str, header: Header, count: int | None) -> tuple[list[str], Sequence[int], dict[int, bool]]:
    """The column's cells, the line of each, and the rows that may be totals: True where their names say so."""
    delimiter, skip, column, width = header
    rows, cells, lines, marked = _reader(text, delimiter, skip, True), list[str](), array.array("q"), {}
    line, gap = skip + 1, 0
    try:
        for row in rows:
            if len(cells) == count:
                break
            if not "".join(row).strip():
                gap = gap or line * (width == 1)  # in one column it is a missing weight, unless it is at the end
            elif gap or (len(row) == width and not row[column]):
                raise TableError(gap or line, "the weight is missing")
            elif len(row) != width:
                raise TableError(line, f"has {len(row)} columns, not {width}")
            else:
                if (named := not _TOTALS.isdisjoint(row)) or (width > 1 and row[column == 0] in ("", "All")):
                    marked[len(cells)] = named
                cells.append(row[column].replace("\n", "?"))
                lines.append(line)
            line = skip + rows.line_num + 1
    except csv.Error as error:
        raise TableError(line, f"has a stray or open quote ({error})") from None
    if gap and count is None and text.rstrip().endswith('""'):  # which is how writers mark a missing value
        raise TableError(gap, "the weight is missing")
    if not cells or count not in (None, len(cells)):
        raise TableError(line, f"the weights end after {len(cells)} rows" + f", but --rows is {count}" * bool(count))
    return cells, lines, marked


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan


def _numbers(text: str, mark: str) -> np.ndarray:
    """Each line's, with that decimal mark. The other mark or a space may group thousands. NaN where there is none."""
    group = "." if mark == "," else ","
    if any(one in text for one in f"{group} \xa0\u202f"):
        grouped = rf"^[1-9]\d{{0,2}}([{group} \xa0\u202f]\d{{3}})+(?=[{mark}]|\s*$)"
        text = re.sub(grouped, lambda match: re.sub(r"\D", "", match[0]), text, flags=re.MULTILINE).replace(group, "?")
    values = np.fromiter(map(_number, text.replace(mark, ".").split("\n")), np.float64)
    return np.where(np.isfinite(values) & (values >= 0), values, np.nan)


def _weights(cells: list[str], lines: Sequence[int], delimiter: str, decimal: str | None) -> np.ndarray:
    """One decimal mark must suit every row, and the other must not give other weights."""
    text = "\n".join(cells)
    marks = decimal or ("." if "," not in text and (delimiter == "," or "." not in text) else ".,")
    best, *others = sorted((_numbers(text, mark) for mark in marks), key=lambda values: np.isnan(values).sum())
    if np.isnan(best[row := int(np.isnan(best).argmax())]):
        way = ". For a title or a header, give --skip-lines or --column" * (row == 0)
        raise TableError(lines[row], f"{cells[row]!r:.40} is not a weight, which is a finite number of 0 or more{way}")
    for row in (int((other != best).argmax()) for other in others if not np.isnan(other).any()):
        raise TableError(lines[row], f"{cells[row]!r:.40} could have decimals or thousands: give --decimal . or ,")
    return best


def _refuse_a_total(values: np.ndarray, lines: Sequence[int], marked: dict[int, bool]) -> None:
    """A row that is called so, or that sums up the others. Among a few that may be chance, unless it has no name."""
    count, whole = len(values), values.sum()
    for row in sorted(marked.keys() | {int(values.argmax())}):
        rest = whole - values[row]
        sums = [rest, rest / (count - 1)] if row in marked and count > 2 else [rest] * (count > 10)
        if marked.get(row) or (rest and np.isclose(values[row], sums, 1e-4, 0).any()):
            way = f"give --rows {row} to end above it" if row else f"give --skip-lines {lines[0]}"
            raise TableError(
                lines[row], f"looks like a total: delete it, or {way}. If it is an item, give --rows {count}"
            )


def read_column(text: str, options: Options) -> tuple[np.ndarray, str]:
    """The weights, and where they were found."""
    if not text.strip():
        raise ValueError("the file is empty")
    header = _header(text, options)
    cells, lines, marked = _cells(text, header, options.rows)
    values = _weights(cells, lines, header.delimiter, options.decimal)
    if not options.rows:
        _refuse_a_total(values, lines, marked)
    return values, f"column {header.column + 1}, lines {lines[0]:,} to {lines[-1]:,}"
