"""Streams a table through a model, and adds `prediction` and `confidence` to each row."""

import os
import stat
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from copy import copy
from itertools import count
from typing import Any, TextIO

from tqdm import tqdm

from maxpoolbert.console import say
from maxpoolbert.errors import UserError
from maxpoolbert.inference.classifier import Answer, Classifier
from maxpoolbert.inference.inputs import Data, open_texts
from maxpoolbert.inference.loading import ModelSource, load_classifier
from maxpoolbert.problems import Problem
from maxpoolbert.tables import Row, check_output_path, write_table
from maxpoolbert.tables.table import folded
from maxpoolbert.tokens import clean_text, tokenize

# A chunk is all that is in memory at once. It has enough rows that sorting by length leaves little padding.
CHUNK_ROWS = 4096
CHUNK_CHARACTERS = 2_000_000


def predict(
    model: ModelSource,
    data: Data,
    *,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    top_k: int = 1,
    min_confidence: float | None = None,
) -> list[dict[str, Any]]:
    """One dictionary a row: the input's cells as text, then `prediction` and `confidence`, which are None if empty.

    Args:
        model: A checkpoint's folder or Hub id, or an export's folder.
        data: A file, "-" for standard input, a dataset, a data frame, or a list of texts or of pairs of texts.
        text_column, text_pair_column: By default, the columns that the model was trained on.
        top_k: Adds `prediction_2`, `confidence_2` and so on.
        min_confidence: A prediction with a lower confidence is left empty.
    """
    with _predicted(model, data, text_column, text_pair_column, top_k, min_confidence) as (columns, rows):
        return [dict(zip(columns, row, strict=True)) for row in rows]


def predict_to_file(
    model: ModelSource | Classifier,
    data: Data,
    output: str | os.PathLike[str],
    *,
    text_column: str | None = None,
    text_pair_column: str | None = None,
    top_k: int = 1,
    min_confidence: float | None = None,
) -> int:
    """As `predict`, but streams to a file, or to standard output for "-". Returns the number of rows written."""
    check_output_path(output)
    _check_is_not_input(data, output)
    written = count()
    with _predicted(model, data, text_column, text_pair_column, top_k, min_confidence) as (columns, rows):
        counted = zip(rows, written, strict=False)
        write_table(output, columns, (["" if cell is None else cell for cell in row] for row, _ in counted))
    return next(written)


def _check_is_not_input(data: Data, output: str | os.PathLike[str]) -> None:
    def status(path: str | os.PathLike[str], stream: TextIO) -> os.stat_result:
        return os.stat(stream.fileno() if os.fspath(path) == "-" else path)  # noqa: PTH116

    if isinstance(data, str | os.PathLike):
        with suppress(OSError):  # A new output, or a stream with no file behind it.
            source = status(data, sys.stdin)
            if stat.S_ISREG(source.st_mode) and os.path.samestat(source, status(output, sys.stdout)):
                raise UserError(f"The output {output} is the input file. Choose another path with --output.")


@contextmanager
def _predicted(
    model: ModelSource | Classifier,
    data: Data,
    text_column: str | None,
    text_pair_column: str | None,
    top_k: int,
    min_confidence: float | None,
) -> Iterator[tuple[list[str], Iterator[list[Any]]]]:
    """The output's columns, and its rows, which are computed as they are read."""
    if not isinstance(top_k, int) or top_k < 1:
        raise UserError(f"--top_k must be a whole number from 1 up, not {top_k}.")
    if min_confidence is not None and not 0 <= min_confidence <= 1:
        raise UserError(f"--min_confidence must be from 0 to 1, such as 0.9, not {min_confidence}.")
    classifier = load_classifier(model)
    if top_k > 1 and classifier.problem is not Problem.SINGLE_LABEL:
        raise UserError("--top_k ranks the labels of a single-label model, and this is not one. Leave it out.")
    if min_confidence is not None and classifier.problem is Problem.REGRESSION:
        raise UserError("A regression model has no confidence. Leave out --min_confidence.")
    top_k = min(top_k, len(classifier.labels))
    with (
        open_texts(data, classifier, text_column=text_column, text_pair_column=text_pair_column) as (table, indices),
        closing(_predict_rows(classifier, table.rows, indices, top_k, min_confidence or 0)) as rows,
    ):
        yield [*table.columns, *_added_columns(table.columns, top_k)], rows


def _added_columns(existing: list[str], top_k: int) -> list[str]:
    ranks = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    names = [name + rank for rank in ranks for name in ("prediction", "confidence")]
    while set(names) & set(map(folded, existing)):
        names = [f"new_{name}" for name in names]
    if names[0] != "prediction":
        say(f"The input already has such columns, so the results go in {names[0]} and {names[1]}.")
    return names


def _predict_rows(
    classifier: Classifier, rows: Iterable[Row], indices: list[int], top_k: int, min_confidence: float
) -> Generator[list[Any]]:
    total = empty = cut = 0
    with tqdm(desc="Predicting", unit=" rows", delay=1) as progress:
        for chunk in _chunks(rows):
            texts = [tuple(clean_text(row.cells[index]) for index in indices) for row in chunk]
            present = list(filter(any, texts))
            tokens, cut_count = tokenize(classifier.tokenizer, present)
            distinct = dict(zip(present, tokens, strict=True))
            logits = classifier.logits(list(distinct.values()), advance=progress.update)
            answers = dict(zip(distinct, classifier.answers(logits, top_k=top_k), strict=True))
            progress.update(len(chunk) - len(distinct))
            total, empty, cut = total + len(chunk), empty + len(chunk) - len(present), cut + cut_count
            for row, text in zip(chunk, texts, strict=True):
                yield [*row.cells, *(_cells(answers[text], min_confidence) if any(text) else [None, None] * top_k)]
    if empty:
        say(f"{empty:,} of {total:,} rows had no text, and have no prediction.")
    if cut:
        say(f"{cut:,} of {total:,} rows were cut to {classifier.tokenizer.model_max_length} tokens, as in training.")


def _cells(answers: list[Answer], min_confidence: float) -> list[Any]:
    cells: list[Any] = []
    for prediction, confidence in answers:
        if confidence is None:
            cells += prediction, None
        else:
            shown = round(confidence, 6)
            cells += copy(prediction) if shown >= min_confidence else None, shown
    return cells


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk, characters = [], 0
    for row in rows:
        chunk.append(row)
        characters += sum(len(cell) if isinstance(cell, str) else sum(map(len, cell)) for cell in row.cells)
        if len(chunk) == CHUNK_ROWS or characters >= CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
