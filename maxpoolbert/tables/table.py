"""The table that every format is read into, and the rules that all formats share."""

import datetime
import json
import numbers
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from maxpoolbert.errors import UserError

MAX_CELL_CHARACTERS = 1_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")

type Cell = str | list[str]


class Row(NamedTuple):
    line: int  # The 1-based line, sheet row or record number where the row starts.
    cells: list[Cell]


@dataclass
class Table:
    name: str
    columns: list[str]
    rows: Iterator[Row]

    def find(self, name: str) -> int | None:
        """The index of a column: an exact match first, else ignoring case and outer spaces."""
        if name in self.columns:
            return self.columns.index(name)
        matches = [index for index, column in enumerate(self.columns) if folded(column) == folded(name)]
        if len(matches) > 1:
            spellings = " or ".join(repr(self.columns[index]) for index in matches)
            raise UserError(f"{self.name}: the column {name!r} could be {spellings}. Spell it exactly.")
        return matches[0] if matches else None


def folded(name: str) -> str:
    return name.strip().casefold()


def column_names(name: str, header: Iterable[str]) -> list[str]:
    columns = [as_text(column).strip() or f"column {number}" for number, column in enumerate(header, 1)]
    if not columns:
        raise UserError(f"{name} is empty. It needs column names and rows.")
    [(commonest, count)] = Counter(columns).most_common(1)
    if count > 1:
        raise UserError(f"{name} has {count} columns named {commonest[:60]!r}. Give each column its own name.")
    return columns


def cell_too_long(name: str, line: int) -> UserError:
    return UserError(f"{name}, line {line}: a cell has more than {MAX_CELL_CHARACTERS:,} characters. Shorten it.")


def well_formed(text: str) -> str:
    """Half an emoji, left by a cut text or an undecodable argument, cannot be tokenized or written."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def as_text(value: Any) -> str:
    """A typed value as a CSV file would hold it, so that every format gives the same cells."""
    match value:
        case str():
            return unicodedata.normalize("NFC", well_formed(value))  # macOS stores an accent as its own character.
        case None:
            return ""
        case bool():
            return "true" if value else "false"
        case numbers.Real():
            return "" if value != value else str(value).removesuffix(".0")
        case datetime.datetime():
            return str(value).removesuffix(" 00:00:00")
        case bytes():
            return value.decode(errors="replace")
        case dict() | list() | tuple():
            return well_formed(json.dumps(value, ensure_ascii=False, default=str))
    return str(value)


def record_table(
    name: str, header: Iterable[str], records: Iterable[tuple[int, Iterable[Any]]], *, keep_empty: bool = False
) -> Table:
    """A table from numbered records of typed values, for the formats that name their own columns."""
    columns = column_names(name, header)

    def rows() -> Iterator[Row]:
        for line, values in records:
            cells: list[Cell] = [
                list(map(as_text, value)) if isinstance(value, list | tuple) else as_text(value) for value in values
            ]
            texts = [cell if isinstance(cell, str) else "".join(cell) for cell in cells]
            if max(map(len, texts)) > MAX_CELL_CHARACTERS:
                raise cell_too_long(name, line)
            if keep_empty or len(columns) == 1 or any(map(str.strip, texts)):
                yield Row(line, cells)

    return Table(name, columns, rows())
