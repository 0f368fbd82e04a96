"""The ways to read a text table: its delimiter, header and weights column, from its first rows.

A row is an index, so taking a row for a title, or a title for a row, shifts every weight.
"""

import collections
import csv
import io
import itertools
import re
from typing import Any, NamedTuple

NO_DELIMITER = "\x1f"
SAMPLE = 500  # rows that decide the layout

NUMBER = re.compile(r"\s*[+-]?(\d[\d.,_\xa0\u202f]*|[.,]\d+)(e[+-]?\d+)?\s*", re.IGNORECASE)
_NEARLY_A_NUMBER = re.compile(r"\W*\d[\d\W]*([a-z]{1,2}[\d\W]*)?", re.IGNORECASE)
_MISSING = re.compile(r"\W*(n/?a|n\.a|nan|null|none|nil|missing|unknown|inf|infinity|true|false)?\W*|#\S+[!?]", re.I)
_WEIGHT = re.compile(r"[#\s]*(sample[_ ]?)?weights?", re.IGNORECASE)
_HEADING = re.compile(r"|id|index|key|name|path|file(_?name)?|label|class|text|item|image", re.IGNORECASE)
_YEAR = re.compile(r"20[0-4]\d")
_SERIES = 0, ["", "0"]  # the first row, as pandas heads a Series

Row = list[str]


class TableError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def reader(data: bytes, delimiter: str, skip: int = 0, strict: bool = False) -> Any:
    csv.field_size_limit(2**31 - 1)
    lines = itertools.islice(io.TextIOWrapper(io.BytesIO(data), "utf-8"), skip, None)
    stripped = (line.strip() + "\n" for line in lines) if delimiter == " " else lines
    return csv.reader(stripped, delimiter=delimiter, skipinitialspace=True, strict=strict)


class Layout(NamedTuple):
    delimiter: str
    skip: int  # lines above the first weight
    width: int
    column: int


class Sample:
    """The first rows, split by one delimiter."""

    def __init__(self, data: bytes, delimiter: str, column: str | None, skip_lines: int | None) -> None:
        self.delimiter, self._column, self._guessing = delimiter, column, skip_lines is None
        rows, self._rows, self._above = reader(data, delimiter), [], [0]  # the lines above each row
        for row in itertools.islice(rows, SAMPLE + (skip_lines or 0)):
            self._rows.append([cell.strip() for cell in row])
            self._above.append(rows.line_num)
        filled = [row for row in self._rows if any(row)] or [[]]
        self.width = collections.Counter(map(len, filled[len(filled) // 2 :][::-1])).most_common(1)[0][0]
        full = [i for i, row in enumerate(self._rows) if len(row) == self.width]
        numeric = [i for i in full if any(map(NUMBER.fullmatch, self._rows[i])) and (i, self._rows[i]) != _SERIES]
        start = numeric[0] if numeric else len(self._rows)
        named = [i for i in full if (i <= start or column) and self._names(self._rows[i], full[full.index(i) + 1 :])]
        named = [i for i in named if i not in numeric or column or (i == 0 and self._numbers_are_names(i))]
        if skip_lines is not None:
            start = sum(above < skip_lines for above in self._above[:-1])
        elif named:
            start = named[0] + 1 + (named[0] + 1 in named and named[0] + 1 not in numeric)  # a title may have the name
        self._start, self.skip, self.named = start, self._above[start], start - 1 in named
        self.header = self._rows[start - 1] if start - 1 in full and any(self._rows[start - 1]) else []
        self.body = [row for row in self._rows[start:] if len(row) == self.width and any(row)]
        rows_below = sum(map(any, self._rows[start:]))
        self.plausible = bool(self.body) and (self.named or 2 * sum(i >= start for i in numeric) > rows_below)

    def _numbers_are_names(self, row: int) -> bool:
        return all(cell.isdigit() for cell in filter(NUMBER.fullmatch, self._rows[row]))

    def _called(self, header: Row) -> list[int]:
        """The columns that have the name asked for, or else the name "weight"."""
        wanted = self._column and not self._column.isdigit() and self._column.lstrip("# ").casefold()
        names = [cell.lstrip("# ").casefold() for cell in header]
        return [i for i, name in enumerate(names) if (name == wanted if wanted else _WEIGHT.fullmatch(name))]

    def _names(self, row: Row, below: list[int]) -> bool:
        """Whether a row could head the weights, and is not just an item that is called so."""
        cells = ([self._rows[i][column] for i in below] for column in self._called(row))
        return any(2 * sum(map(bool, map(NUMBER.fullmatch, column))) >= max(1, len(column)) for column in cells)

    def ends_in_delimiters(self) -> bool:
        """Whether it splits at spaces that only follow another delimiter."""
        return self.delimiter == " " and all(any(cell.endswith(tuple(",;|")) for cell in row) for row in self.body)

    def counts(self, column: int) -> bool:
        cells = [row[column] for row in self.body]
        return any(cells == list(map(str, range(first, first + len(cells)))) for first in (0, 1))

    def _chosen(self) -> int:
        column, line = self._column, self.skip + (not self.header)
        if column is not None and column.isdigit():
            if not 1 <= int(column) <= self.width:
                raise TableError(line, f"has {self.width} columns, so --column {column} is none of them")
            return int(column) - 1
        found = [0] if column is None and self.width == 1 else self._called(self.header)
        if not found and column is None:
            columns = list(zip(*self.body, strict=True))
            found = [i for i, cells in enumerate(columns) if any(map(_NEARLY_A_NUMBER.fullmatch, cells))]
            found = [] if any(map(self.counts, found)) else found  # a row number is no weight
        if len(found) != 1:
            has = f"the columns {str(self.header)[1:-1]:.300}" if self.header else f"{self.width} columns and no header"
            cause = (
                f"{len(found) or 'no'} columns are named {column!r}" if column else "it is unclear which has weights"
            )
            hint = "; if 0,5 is one number, pass --decimal ," if self.width == 2 and not self.header else ""
            raise TableError(line, f"has {has}, and {cause}: give --column a name or a number{hint}")
        return found[0]

    def _could_be_a_header(self, column: int) -> bool:
        """Whether the first row of numbers stands out as headers do: pandas' 0,1,2, a year, or another kind of cell."""
        first, *rest = self.body
        if first == list(map(str, range(self.width))) or _YEAR.fullmatch(first[column]):
            return True
        odd = first[column] == "0" and not any(row[column].lstrip("-").isdigit() for row in rest)
        odd = odd or (first[column] == "0" and any(map(_HEADING.fullmatch, first[:column])))
        others = (i for i, cell in enumerate(first) if i != column and not NUMBER.fullmatch(cell))
        return bool(rest) and (odd or any(all(NUMBER.fullmatch(row[i]) for row in rest) for i in others))

    def _could_be_a_row(self, column: int) -> bool:
        """Whether the line above the first numbers could be an item whose weight is missing or mistyped."""
        *earlier, last = self._rows[: self._start]
        if not any(last):
            return self.width == 1 or [len(row) for row in earlier if any(row)][-1:] == [self.width]
        if (len(earlier), last) == _SERIES:
            return False
        cell, before = last[column] if self.header else "title", earlier[-1] if earlier else []
        below_a_header = len(before) == self.width and before[column] and re.fullmatch(r"\w*", "".join(before))
        return bool(_MISSING.fullmatch(cell) or any(map(_NEARLY_A_NUMBER.fullmatch, last)) or below_a_header)

    def layout(self) -> Layout:
        if not self.body:
            raise ValueError(f"has no row of numbers in its first {len(self._rows)} rows")
        column, problem = (
            self._chosen(),
            "could be a heading or a weight's row: mend a row, or else give --skip-lines N",
        )
        if self._guessing and self._start and not self.named and self._could_be_a_row(column):
            raise TableError(self._above[self._start - 1] + 1, f"{problem}, the lines above the data")
        if self._guessing and not self.header and self._could_be_a_header(column):
            raise TableError(self.skip + 1, f"{problem}, the lines above the data")
        return Layout(self.delimiter, self.skip, self.width, column)


def candidates(
    data: bytes, delimiter: str | None, column: str | None, decimal: str | None, skip_lines: int | None
) -> list[Sample]:
    """The readings that nothing in the file or the options rules out. There is at least one."""
    if declared := delimiter or ((hint := re.match(rb'"?sep=(.)"?\r?\n', data)) and hint[1].decode()):  # Excel's hint
        return [Sample(data, declared, column, skip_lines)]
    *split, whole = (Sample(data, one, column, skip_lines) for one in "\t;|, " + NO_DELIMITER)
    split = [one for one in split if one.width > 1 and not one.ends_in_delimiters()]
    found = [one for one in split if one.plausible and (one.delimiter, decimal) != (",", ",")]
    if whole.named and not decimal and (counted := [one for one in found if one.counts(0) and one.body[1:]]):
        return [*counted, whole]  # 0,5 and 1,2 may be a row's number and its weight
    if whole.plausible and (whole.named or not found):
        found.append(whole)
    found = [one for one in found if one.named] or found or [one for one in split if one.body][:1] or [whole]
    headed = [one.skip for one in found if one.header]  # a line that one reading explains, and another only skips
    return [one for one in found if one.header or not any(skip <= one.skip for skip in headed)]
