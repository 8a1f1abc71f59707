"""Opens the data to predict on, and finds its texts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from maxpoolbert.console import say
from maxpoolbert.data.columns import has_several_words
from maxpoolbert.errors import UserError
from maxpoolbert.inference.classifier import Classifier
from maxpoolbert.tables import Table, TableSource, open_table
from maxpoolbert.tables.table import record_table

type Data = TableSource | Sequence[str] | Sequence[Sequence[str]]

DEFAULT_COLUMNS = ("text", "text_pair")
FLAGS = ("--text_column", "--text_pair_column")


@contextmanager
def open_texts(
    data: Data, classifier: Classifier, *, text_column: str | None, text_pair_column: str | None
) -> Iterator[tuple[Table, list[int]]]:
    """The table, and the indices of its one or two text columns."""
    trained = classifier.text_columns or DEFAULT_COLUMNS[:1]
    names = [text_column or trained[0], *([text_pair_column] if text_pair_column else trained[1:])]
    classifier.check_text_count(len(names))
    if isinstance(data, list | tuple):
        table = _list_table(data, classifier, names)
        yield table, list(range(len(table.columns)))
        return
    with open_table(data, expected_columns=names) as table:
        if len(table.columns) == len(names) == 1 and not text_column and table.find(names[0]) is None:
            if has_several_words(table.columns[0]):
                raise UserError(
                    f"Cannot tell whether the first row of {table.name}, {table.columns[0][:60]!r}, is a text or the "
                    f"column's name. Put the line {names[0]!r} above the texts, or give the name as --text_column."
                )
            say(f"Reading the only column of {table.name}. Its first row, {table.columns[0][:60]!r}, is its name.")
            names = table.columns
        indices = [_find(table, name, flag) for name, flag in zip(names, FLAGS, strict=False)]
        if len(set(indices)) < len(indices):
            raise UserError(f"Both texts would come from {names[0]!r}. Name two columns with {' and '.join(FLAGS)}.")
        yield table, indices


def _find(table: Table, name: str, flag: str) -> int:
    index = table.find(name)
    if index is None:
        found = ", ".join(repr(column[:40]) for column in table.columns[:20])
        raise UserError(f"{table.name} has no column {name!r}. Choose one with {flag}. It has {found}.")
    return index


def _list_table(items: Sequence[object], classifier: Classifier, names: list[str]) -> Table:
    records = [item if isinstance(item, list | tuple) else [item] for item in items]
    widths = set(map(len, records)) or {len(names)}
    # None and NaN are how Python and pandas spell an empty text.
    are_texts = all(isinstance(text, str | float | None) for record in records for text in record)
    if widths not in ({1}, {2}) or not are_texts:
        raise UserError("A list must hold only texts, or only pairs of texts. Pass other data as a DataFrame.")
    [width] = widths
    classifier.check_text_count(width)
    columns = [*names, *DEFAULT_COLUMNS[len(names) :]][:width]
    return record_table("the list", columns, enumerate(records, 1), keep_empty=True)
