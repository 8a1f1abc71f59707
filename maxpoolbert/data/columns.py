"""Finds the text and label columns of a user's table."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from maxpoolbert.errors import UserError
from maxpoolbert.tables import Row, Table
from maxpoolbert.tokens import clean_text

_PLAIN_LABEL_NAMES = {"label", "labels", "gold_label"}
_LABEL_WORDS = {
    *("label", "labels", "category", "categories", "class", "target", "intent", "topic", "tag", "tags"),
    *("sentiment", "emotion", "emotions", "score", "rating", "stars"),
}
_PAIRS = [
    ("text", "text_pair"),
    ("premise", "hypothesis"),
    ("text", "hypothesis"),
    ("question", "sentence"),
    *((f"{stem}{a}", f"{stem}{b}") for stem in ("text", "sentence", "question") for a, b in ("12", ("_1", "_2"))),
    *((f"{stem}_a", f"{stem}_b") for stem in ("text", "sentence")),
]
_WORD = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\d_]+[.,!?]*(?:\s|$)")
_BOOKKEEPING = re.compile(r"(^|[\W_])(id|idx|index|uuid|url|date|time|timestamp)$")


class ColumnChoice(NamedTuple):
    """What the user's flags say. Whatever is None is inferred."""

    text: str | None = None
    text_pair: str | None = None
    label: str | None = None


def require_column(table: Table, name: str, flag: str) -> int:
    if (index := table.find(name)) is None:
        raise UserError(f"{table.name} has no column {name!r}. Set {flag} to one of: {_listed(table.columns)}.")
    return index


def choose_columns(table: Table, rows: Sequence[Row], choice: ColumnChoice) -> tuple[list[int], list[int]]:
    """The one or two text columns, and the label column, or one column of zeros and ones for each label."""
    flags = (("--text_column", choice.text), ("--text_pair_column", choice.text_pair))
    first, second = (None if name is None else require_column(table, name, flag) for flag, name in flags)
    names = [column.casefold() for column in table.columns]
    label_like = [bool(_LABEL_WORDS & set(re.split(r"[\W_]+", name))) for name in names]
    free = [
        index
        for index, name in enumerate(names)
        if index not in (first, second) and (label_like[index] or not _BOOKKEEPING.search(name))
    ]
    prose = [index for index in free if is_prose(rows, index)]

    if choice.label is not None:
        parts = [choice.label] if table.find(choice.label) is not None else choice.label.split(",")
        labels = [require_column(table, part, "--label_column") for part in parts]
    else:
        others = [index for index in free if index not in prose and names[index] not in ("text", "sentence")]
        labels = (
            [index for index in free if names[index] in _PLAIN_LABEL_NAMES]
            or [index for index in others if label_like[index] and not _BOOKKEEPING.search(names[index])]
            or [index for index in others if label_like[index]]
            or others
        )
        if len(labels) != 1:
            raise _doubt(table, "labels", labels, "--label_column")
    if {first, second} & set(labels) or (first is not None and first == second):
        raise UserError("--text_column, --text_pair_column and --label_column must name different columns.")

    if first is None:
        by_name = {names[index]: index for index in free if index not in labels}
        pairs = [(by_name[a], by_name[b]) for a, b in _PAIRS if a in by_name and b in by_name]
        if second is None and len(pairs) == 1:
            return list(pairs[0]), labels
        texts = [by_name["text"]] if "text" in by_name else [i for i in prose if i not in labels] or [*by_name.values()]
        if len(texts) != 1:
            raise _doubt(table, "text", texts, "--text_column (and --text_pair_column for a second text)")
        first = texts[0]
    return [first] if second is None else [first, second], labels


def is_prose(rows: Sequence[Row], column: int) -> bool:
    """Mostly distinct values of several words, or of several letters of a script that uses no spaces."""
    cells = (row.cells[column] for row in rows[:: max(1, len(rows) // 1000)])
    texts = [text for cell in cells if isinstance(cell, str) and (text := clean_text(cell))]
    wordy = [*filter(has_several_words, texts)]
    return 2 * len(wordy) > len(texts) and 4 * len(set(texts)) > len(texts)


def has_several_words(text: str) -> bool:
    return len(_WORD.findall(text[:200])) >= 3


def _doubt(table: Table, what: str, candidates: Sequence[int], flag: str) -> UserError:
    names = [table.columns[index] for index in candidates] or table.columns
    return UserError(f"Cannot tell which column of {table.name} holds the {what}: {_listed(names)}. Set {flag}.")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + (", ..." if len(names) > 12 else "")
