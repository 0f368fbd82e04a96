"""Works out a text table's delimiter, header and weights column from its first lines.

A row is an index, so taking a row for a title, or a title for a row, shifts every weight. What could be read in two
ways is refused, with the option that settles it.
"""

import collections
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

NO_DELIMITER = "\x1f"

_NUMBER = re.compile(r"[+-]?(\d[\d.,_]*|[.,]\d+)(e[+-]?\d+)?", re.IGNORECASE)
_NEARLY_A_NUMBER = re.compile(r"\W*\d[\d\W]*([a-z]{1,2}[\d\W]*)?", re.IGNORECASE)
_MISSING = re.compile(r"\W*(n/?a|n\.a|nan|null|none|nil|missing|unknown|inf|infinity|true|false)?\W*|#\S+[!?]", re.I)
_WEIGHT = re.compile(r"[#\s]*(sample[_ ]?)?weights?", re.IGNORECASE)

Row = list[str]


class Layout(NamedTuple):
    delimiter: str
    skip: int  # lines above the first weight
    width: int
    column: int


class TableError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    lines = map(str.strip, lines) if delimiter == " " else lines
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _numbered(lines: list[str], delimiter: str) -> Iterator[tuple[int, Row]]:
    """Each row with the number of lines above it."""
    rows, above = reader(lines, delimiter), 0
    for row in rows:
        yield above, [cell.strip() for cell in row]
        above = rows.line_num


def _usual_width(lines: list[str], delimiter: str) -> int:
    rows = [row for _, row in _numbered(lines, delimiter) if any(row)]
    return collections.Counter(map(len, reversed(rows[len(rows) // 2 :]))).most_common(1)[0][0] if rows else 0


def _is_one_column_with_commas(lines: list[str], column: str | None, decimal: str | None) -> bool:
    """Whether lines like 0,5 hold one number. They could also hold two."""
    texts = [line.strip() for line in lines if line.strip()]
    body = list(itertools.dropwhile(lambda text: not _NUMBER.fullmatch(text), texts))
    above = texts[: len(texts) - len(body)]
    if not body or not all(re.fullmatch(r"[\d.]+(,\d+)?(e[+-]?\d+)?", text, re.IGNORECASE) for text in body):
        return False
    if above and "," in above[-1]:
        return False
    named = bool(above) and (above[-1].strip('"') == column or above[-1].strip('"').lower() == "weight")
    return decimal == "," or (named and decimal is None)


def _delimiter(lines: list[str], column: str | None, decimal: str | None) -> str:
    if declared := re.fullmatch(r'"?sep=(.)"?\r?\n', lines[0]):  # Excel's hint
        return declared[1]
    for delimiter in "\t;|, ":
        if _usual_width(lines, delimiter) > 1:
            return (
                NO_DELIMITER if delimiter == "," and _is_one_column_with_commas(lines, column, decimal) else delimiter
            )
    return NO_DELIMITER


def _name(cell: str) -> str:
    return cell.lstrip("# ").casefold()


def _choose_column(header: Row, body: list[Row], width: int, column: str | None, line: int) -> int:
    if column is not None and column.isdigit():
        if not 1 <= int(column) <= width:
            raise TableError(line, f"has {width} columns, so --column {column} is none of them")
        return int(column) - 1
    if column is None and width == 1:
        return 0
    found = [
        i for i, cell in enumerate(header) if (_name(cell) == _name(column) if column else _WEIGHT.fullmatch(cell))
    ]
    if not found and column is None:
        columns = list(zip(*(row for row in body if len(row) == width), strict=True))
        found = [i for i, cells in enumerate(columns) if any(map(_NEARLY_A_NUMBER.fullmatch, cells))]
        counting = [tuple(map(str, range(first, first + len(body)))) for first in (0, 1)]
        found = [] if any(columns[i] in counting for i in found) else found  # a row number is no weight
    if len(found) != 1:
        names = f"the columns {', '.join(map(repr, header))}" if header else f"{width} columns and no header"
        problem = f"{len(found) or 'no'} columns are named {column!r}" if column else "it is unclear which has weights"
        hint = "; if 0,5 is one number, pass --decimal ," if width == 2 and not header else ""
        raise TableError(line, f"has {names}, and {problem}: give --column a name or a number{hint}")
    return found[0]


def _refuse_doubtful_start(above: list[tuple[int, Row]], body: list[Row], width: int, column: int, first: int) -> None:
    """Raise if a line taken for a title or a header could be a weight's, or the other way round."""
    doubtful, cells = None, [row[column] for row in body if len(row) == width]
    if not above:
        if len(cells) > 1 and cells[0] == "0" and all("." in cell for cell in cells[1:]):
            doubtful = first  # pandas heads an unnamed column with 0
    else:
        line, last = above[-1]
        cell = last[column] if len(last) == width else "title"
        after_text = [row for _, row in above[:-1] if any(row)]
        if not any(last):
            doubtful = line if width == 1 or (after_text and len(after_text[-1]) == width) else None
        elif last == ["", "0"]:
            pass  # pandas' header of a Series
        elif _MISSING.fullmatch(cell) or any(map(_NEARLY_A_NUMBER.fullmatch, last)):
            doubtful = line
        elif len(above) > 1 and not _WEIGHT.fullmatch(cell):
            before = above[-2][1]
            if len(before) == width and all(re.fullmatch(r"\w*", text) for text in before) and before[column]:
                doubtful = line  # the line before looks like the header
    if doubtful is not None:
        raise TableError(
            doubtful + 1, "could be a heading or a weight's row: mend it, or give --skip-lines the lines above the data"
        )


def find_layout(lines: list[str], column: str | None, decimal: str | None, skip_lines: int | None) -> Layout:
    """The layout of a table that begins with `lines`."""
    delimiter = _delimiter(lines, column, decimal)
    rows, width = list(_numbered(lines, delimiter)), _usual_width(lines, delimiter)
    full = [i for i, (_, row) in enumerate(rows) if len(row) == width]
    named = [i for i in full if column and not column.isdigit() and _name(column) in map(_name, rows[i][1])]
    if skip_lines is not None:
        start = sum(above < skip_lines for above, _ in rows)
    elif named:
        start = next(i for i in named if i + 1 not in named) + 1
    else:
        numeric = (i for i in full if any(map(_NUMBER.fullmatch, rows[i][1])) and rows[i][1] != ["", "0"])
        start = next(numeric, len(rows))
    body = [row for _, row in rows[start:] if any(row)]
    if not body:
        raise ValueError(f"has no row of numbers in its first {len(lines)} lines")
    header = rows[start - 1][1] if start - 1 in full else []
    first = rows[start][0]
    chosen = _choose_column(header, body, width, column, first + (not header))
    if skip_lines is None and not named:
        _refuse_doubtful_start(rows[:start], body, width, chosen, first)
    return Layout(delimiter, first, width, chosen)
