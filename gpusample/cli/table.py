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

# A cell names a total if it begins or ends with one of the first words, or is one of the others.
_TOTALS = "total|totals|subtotal|sum|summe|somme|gesamt|gesamtsumme|gesamtergebnis|ergebnis"
_MEANS = "average|mean|mittelwert|moyenne"
_TOTAL = re.compile(rf"\W*(({_TOTALS})([ :].*)?|.* ({_TOTALS})|{_MEANS})\W*", re.IGNORECASE)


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
    cells: list[str]  # its own, or the first row's if no cell names the weights


class TableError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def _reader(text: str, delimiter: str, skip: int, strict: bool = False) -> Any:
    csv.field_size_limit(2**31 - 1)
    lines: Iterator[str] = itertools.islice(io.StringIO(text), skip, None)
    if delimiter == " ":
        lines = (line.strip().removeprefix("# ") + "\n" for line in lines)  # NumPy writes that before its header
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _named(text: str, name: str, delimiters: str, skip: int | None) -> Header | None:
    """The row in which a cell is that name. Of several, it is the last that `skip` passes over."""
    found, start = {}, "".join(itertools.islice(io.StringIO(text[: 2**24]), MOST_TITLES))
    for delimiter in reversed(delimiters):
        for row in (rows := _reader(start, delimiter, 0)):
            if columns := [i for i, cell in enumerate(row) if cell.strip("# \xa0").casefold() == name.casefold()]:
                found[rows.line_num] = delimiter, columns, row
    if not found:
        return None
    delimiter, columns, row = found[line := max((line for line in found if line <= (skip or 0)), default=min(found))]
    if columns[1:]:
        raise TableError(line, f"has {name!r} twice: give --column a number")
    return Header(delimiter, max(line, skip or 0), columns[0], row)


def _header(text: str, options: Options) -> Header:
    name, skip, delimiter = options.column or "weight", options.skip_lines, options.delimiter
    if not name.isdecimal():
        for delimiters in (delimiter or NO_DELIMITER + "\t;|,", delimiter or " "):
            if header := _named(text, name, delimiters, skip):
                return header
        if options.column:
            raise TableError(1, f"begins {text.partition(chr(10))[0].strip()!r:.200}, and no header has {name!r}")
    elif skip is None or delimiter is None:
        raise TableError(1, f"is not known to be a header: with --column {name}, give --skip-lines and --delimiter")
    delimiter = delimiter or (NO_DELIMITER if options.decimal == "," else ",")
    first, column = next(_reader(text, delimiter, skip or 0), list[str]()) or [""], int(options.column or 1)
    if not options.column and len(first) > 1:
        way = "give --column. If the file is one column with decimal commas, give --decimal ,"
        raise TableError((skip or 0) + 1, f"has several columns, {first!s:.200}, and none is named weight: {way}")
    if not 1 <= column <= len(first):
        raise TableError((skip or 0) + 1, f"has no column {column}, counting from 1, in {first!s:.200}")
    if skip is None and first == ["0"]:
        raise TableError(1, "may be a weight, or pandas' name for a column: give --skip-lines 0 or 1")
    return Header(delimiter, skip or 0, column - 1, first)


def _is_several(row: list[str], header: Header) -> bool:
    """Whether each line of a row would be a whole row too, if its quote marks were only text."""
    lines = [line.split(header.delimiter) for line in header.delimiter.join(row).split("\n")]
    return all(len(one) == len(row) and _number(one[header.column].replace(",", ".")) >= 0 for one in lines)


def _cells(text: str, header: Header, count: int | None) -> tuple[list[str], Sequence[int], dict[int, bool] | None]:
    """The column's cells, the line of each, and the rows that may be totals: True where their names say so.

    Those rows are None if `count` is all the rows, which says that each is an item.
    """
    (delimiter, skip, column, _), width = header, len(header.cells)
    rows, cells, lines, marked = _reader(text, delimiter, skip, True), list[str](), array.array("q"), dict[int, bool]()
    line, gap, worded = skip + 1, 0, any(map(text.lower().__contains__, f"{_TOTALS}|{_MEANS}".split("|")))
    try:
        for row in rows:
            if not "".join(row).strip():
                gap = gap or line * (width == 1)  # in one column it is a missing weight, unless it is at the end
            elif len(cells) == count:
                return cells, lines, marked
            elif gap or (len(row) == width and not row[column]):
                raise TableError(gap or line, "the weight is missing")
            elif len(row) != width:
                way = f"to end above it, give --rows {len(cells)}"
                way = way if cells else "see --column, --delimiter and --skip-lines"
                raise TableError(line, f"has {len(row)} columns, not {width} like {header.cells!s:.200}: {way}")
            elif skip + rows.line_num > line and _is_several(row, header):
                raise TableError(line, "has a quote mark that joins it to later rows: save the file with a CSV writer")
            else:
                named = worded and any(map(_TOTAL.fullmatch, row))
                if named or (width > 1 and row[column == 0] in ("", "All")):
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
    return cells, lines, None if count else marked


def _number(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return np.nan


def _numbers(text: str, mark: str, spaces: str) -> np.ndarray:
    """Each line's, with that decimal mark. The other mark or `spaces` may group thousands. NaN where there is none."""
    group = "." if mark == "," else ","
    if any(one in text for one in group + spaces):
        grouped = rf"^[1-9]\d{{0,2}}([{group}{spaces}]\d{{3}})+(?=[{mark}]|\s*$)"
        text = re.sub(grouped, lambda match: re.sub(r"\D", "", match[0]), text, flags=re.MULTILINE).replace(group, "?")
    values = np.fromiter(map(_number, text.replace(mark, ".").split("\n")), np.float64)
    return np.where(np.isfinite(values) & (values >= 0), values, np.nan)


def _weights(cells: list[str], lines: Sequence[int], header: Header, decimal: str | None) -> np.ndarray:
    """One decimal mark must suit every row, and the other must not give other weights."""
    text, spaces = "\n".join(cells), "\xa0\u202f" + " " * (len(header.cells) > 1 or bool(decimal))  # else, two columns
    marks = decimal or ("." if "," not in text and (header.delimiter == "," or "." not in text) else ".,")
    best, *others = sorted((_numbers(text, mark, spaces) for mark in marks), key=lambda values: np.isnan(values).sum())
    if np.isnan(best[row := int(np.isnan(best).argmax())]):
        way = ". If that line is not an item, give --skip-lines or --column" * (row == 0)
        raise TableError(lines[row], f"{cells[row]!r:.40} is not a weight, which is a finite number of 0 or more{way}")
    for row in (int((other != best).argmax()) for other in others if not np.isnan(other).any()):
        raise TableError(lines[row], f"{cells[row]!r:.40} could have decimals or thousands: give --decimal . or ,")
    return best


def _refuse_a_total(values: np.ndarray, lines: Sequence[int], marked: dict[int, bool], whole: bool) -> None:
    """A row that is called so, or that sums up the others. Among a few that may be chance, unless it has no name."""
    count, sums, start = len(values), np.append(0, values.cumsum()), 0
    for row in sorted(marked.keys() | {int(values.argmax())}):
        rest = sums[-1] - values[row]
        totals = [rest, rest / max(count - 1, 1), sums[row] - sums[start]] * (row in marked and row > start + 1)
        rounded = count > 10 and abs(values[row] - rest) < rest * (0.1 if row == count - 1 else 1e-4)
        if marked.get(row) or rounded or (rest and np.isclose(values[row], totals, 1e-4, 0).any()):
            way = f"--rows {row} to read only what is above it" if row else f"--skip-lines {lines[0]}"
            item = f". If it is an item, give --rows {count}" * whole
            raise TableError(lines[row], f"looks like a total: delete it, or give {way}{item}")
        start = row + 1 if row in marked else start


def read_column(text: str, options: Options) -> tuple[np.ndarray, str]:
    """The weights, and where they were found."""
    if not text.strip() or "\0" in text:
        raise ValueError("has zero bytes: save it as UTF-8" if text.strip() else "the file is empty")
    header = _header(text, options)
    cells, lines, marked = _cells(text, header, options.rows)
    values = _weights(cells, lines, header, options.decimal)
    if marked is not None:
        _refuse_a_total(values, lines, marked, whole=not options.rows)
    return values, f"column {header.column + 1}, lines {lines[0]:,} to {lines[-1]:,}"
