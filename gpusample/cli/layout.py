"""Where the weights lie in a text table, as its first rows show. docs/cli.md has the rule.

A row is an index, so taking a row for a title, or a title for a row, would shift every weight.
"""

import collections
import csv
import io
import itertools
import re
from typing import Any, NamedTuple

NO_DELIMITER = "\x1f"
SAMPLE = 500  # rows that decide the layout

_DIGITS = r"[+-]?([1-9]\d{{0,2}}([{group} _\xa0\u202f\ufffd]\d{{3}})+|\d+|(?=[{mark}]\d))([{mark}]\d*)?(e[+-]?\d+)?"
_WITH_POINT, _WITH_COMMA = _DIGITS.format(mark=".", group=","), _DIGITS.format(mark=",", group=".")
NUMBER = re.compile(f"{_WITH_POINT}|{_WITH_COMMA}", re.IGNORECASE)
_NEARLY_A_NUMBER = re.compile(r"\W*\d[\d\W]*([a-z]{1,2}[\d\W]*)?", re.IGNORECASE)
_MISSING = re.compile(
    r"\W*(n/?[avd]|n\.a|nan|null|none|nil|missing|unknown|inf|infinity|true|false)?\W*|#\S+[!?]", re.I
)
_ID = re.compile(r"|(.*[_ ])?(id|index)", re.IGNORECASE)


class Options(NamedTuple):
    """The flags that settle what a table leaves unclear."""

    column: str | None = None
    decimal: str | None = None
    skip_lines: int | None = None
    delimiter: str | None = None
    rows: int | None = None


class TableError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def reader(data: bytes, delimiter: str, skip: int = 0, strict: bool = False) -> Any:
    csv.field_size_limit(2**31 - 1)
    lines = itertools.islice(io.TextIOWrapper(io.BytesIO(data), "utf-8"), skip, None)
    stripped = (line.strip() + "\n" for line in lines) if delimiter == " " else lines
    return csv.reader(stripped, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _is_called(cell: str, name: str | None) -> bool:
    """A character that could not be decoded matches any."""
    if name is None or name.isdigit():
        return bool(re.fullmatch(r"[#\s]*(sample[_ ]?)?weights?", cell, re.IGNORECASE))
    cell, name = (text.lstrip("# ").lower() for text in (cell, name))
    return len(cell) == len(name) and all(found in (wanted, "\ufffd") for found, wanted in zip(cell, name, strict=True))


class Layout:
    """The first rows, split by one delimiter."""

    def __init__(self, data: bytes, delimiter: str, options: Options) -> None:
        self.delimiter, self._options, parser = delimiter, options, reader(data, delimiter)
        rows, above = list[list[str]](), [0]  # the lines above each row
        for row in itertools.islice(parser, SAMPLE + (options.skip_lines or 0)):
            marked = delimiter == " " and not rows and row[:1] == ["#"]  # NumPy's header
            rows.append([cell.strip() for cell in row[marked:]])
            above.append(parser.line_num)
        filled = [row for row in rows if any(row)] or [[]]
        self.width = collections.Counter(map(len, filled[len(filled) // 2 :][::-1])).most_common(1)[0][0]
        self._rows, self._full = rows, [i for i, row in enumerate(rows) if len(row) == self.width]
        header = ["", "weight"] if rows[0] == ["", "0"] else ["", *rows[0]]  # pandas and R leave row numbers unnamed
        has_name = len(header) == self.width and any(_is_called(cell, options.column) for cell in header)
        if has_name and rows[2:] and self._counts(0, 1):
            rows[0], self._full = header, sorted({0, *self._full})
        start = next((i for i in self._full if any(map(NUMBER.fullmatch, rows[i]))), len(rows))
        if (named := self._row_that_names_the_weights(start)) is not None:
            start = named + 1
        if options.skip_lines is not None:
            start = sum(lines < options.skip_lines for lines in above[:-1])
        self._start, self._above, self.skip, self.named = start, above, above[start], start - 1 == named
        self.header = rows[start - 1] if start - 1 in self._full and any(rows[start - 1]) else []
        self.titles = (
            above[start - 1] if self.named or (self.header and self.width > 1) else self.skip
        )  # lines it skips
        self.body = [rows[i] for i in self._full if i >= start and any(rows[i])]
        with_numbers = sum(any(map(NUMBER.fullmatch, row)) for row in self.body)
        self.is_table = 2 * with_numbers > sum(map(any, rows[start:]))

    def _cells(self, column: int, start: int) -> list[str]:
        return [self._rows[i][column] for i in self._full if i >= start and any(self._rows[i])]

    def _counts(self, column: int, start: int) -> bool:
        cells = self._cells(column, start)
        return any(cells == list(map(str, range(first, first + len(cells)))) for first in (0, 1))

    def _row_that_names_the_weights(self, first_numbers: int) -> int | None:
        """The first in which the name has numbers below it. A title just above may have the name too."""
        found = []
        for row, column in itertools.product(self._full, range(self.width)):
            if (row <= first_numbers or self._options.column) and _is_called(
                self._rows[row][column], self._options.column
            ):
                cells = self._cells(column, row + 1)
                if 2 * sum(map(bool, map(NUMBER.fullmatch, cells))) >= max(1, len(cells)):
                    found.append(row)
        return found[0] + (found[0] + 1 in found and found[0] + 1 < first_numbers) if found else None

    def _chosen(self) -> int:
        name, line = self._options.column, self.skip + (not self.header)
        if name is not None and name.isdigit():
            if not 1 <= int(name) <= self.width:
                raise TableError(line, f"has {self.width} columns, so --column {name} is none of them")
            return int(name) - 1
        found = [i for i, cell in enumerate(self.header) if _is_called(cell, name)]
        if not found and name is None:
            others = [i for i in range(self.width) if not (self.header and _ID.fullmatch(self.header[i]))]
            found = [i for i in others if any(map(_NEARLY_A_NUMBER.fullmatch, self._cells(i, self._start)))]
            found = [0] if self.width == 1 else [] if any(self._counts(i, self._start) for i in found) else found
        if len(found) != 1:
            has = f"the columns {str(self.header)[1:-1]:.300}" if self.header else f"{self.width} columns and no header"
            cause = f"{len(found) or 'no'} columns are named {name!r}" if name else "it is unclear which has weights"
            raise TableError(line, f"has {has}, and {cause}: give --column a name or a number")
        return found[0]

    def _could_be_a_header(self, column: int) -> bool:
        """Whether the first row of numbers could be names: pandas' 0,1,2, or new words and then a year or its 0."""
        first, *rest = self.body
        words = [i for i, cell in enumerate(first) if i != column and not NUMBER.fullmatch(cell)]
        new = all(first[i] != row[i] for i in words for row in rest)
        suspect = (first[column] == "0" and column == self.width - 1) or re.fullmatch(r"20[0-4]\d", first[column])
        titled = suspect and new and re.fullmatch(r"([^\W\d]| )*", "".join(first[:column] + first[column + 1 :]))
        over_numbers = rest and any(all(NUMBER.fullmatch(row[i]) for row in rest) for i in words)
        return bool(first == list(map(str, range(self.width))) or titled or over_numbers)

    def _could_be_a_row(self, column: int) -> bool:
        """Whether the line above the first numbers could be an item whose weight is missing or mistyped."""
        *earlier, last = self._rows[: self._start]
        if not any(last):
            return self.width == 1 or [len(row) for row in earlier if any(row)][-1:] == [self.width]
        cell, before = last[column] if self.header else "title", earlier[-1] if earlier else []
        below_a_header = len(before) == self.width and before[column] and re.fullmatch(r"\w*", "".join(before))
        return bool(_MISSING.fullmatch(cell) or any(map(_NEARLY_A_NUMBER.fullmatch, last)) or below_a_header)

    def column(self) -> int:
        """That of the weights. It raises unless their first row is clear too."""
        if not self.body:
            raise ValueError(f"has no row of numbers in its first {len(self._rows)} rows")
        column, doubt = self._chosen(), "could be a heading or a weight's row: give --skip-lines N, the lines above"
        if self._options.skip_lines is None and not self.named:
            if self._start and self._could_be_a_row(column):
                raise TableError(self._above[self._start - 1] + 1, f"{doubt} the first weight, or mend the row")
            if not self.header and self._could_be_a_header(column):
                raise TableError(self.skip + 1, f"{doubt} the first weight")
        return column


def layouts(data: bytes, options: Options) -> list[Layout]:
    """One for each delimiter that makes a table. Those that name the weights win, and then the fewest titles."""
    if given := options.delimiter or ((hint := re.match(rb'"?sep=(.)"?\r?\n', data)) and hint[1].decode()):  # Excel's
        return [Layout(data, given, options)]
    *split, whole = (Layout(data, delimiter, options) for delimiter in "\t;|, " + NO_DELIMITER)
    if all(any(cell.endswith(tuple(",;|")) for cell in row) for row in split[-1].body):
        split.pop()  # the spaces only follow another delimiter
    split = [one for one in split if one.width > 1 and one.body]
    if whole.is_table and options.decimal == ",":
        return [whole]
    tables = [one for one in split if one.is_table or one.named]
    tables += [whole] if whole.is_table and (whole.named or options.column in (None, "1")) else []
    tables = [one for one in tables if one.named] or tables
    return [one for one in tables if one.titles == min(other.titles for other in tables)] or split[:1] or [whole]
