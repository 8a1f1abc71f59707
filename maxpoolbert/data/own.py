"""Builds a task from the user's own tables."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from maxpoolbert.data.columns import ColumnChoice, choose_columns, is_prose, require_column
from maxpoolbert.data.labels import LabelFormat, label_key
from maxpoolbert.data.splitting import copies, text_key
from maxpoolbert.data.task import Split, Task
from maxpoolbert.errors import UserError, explained
from maxpoolbert.problems import Problem
from maxpoolbert.tables import Cell, Row, Table, TableSource, open_table
from maxpoolbert.tokens import clean_text

SAMPLE_FILE = Path(__file__).with_name("sample.csv")
_HUB_SPLITS = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), "test": ("test",)}
_TICKS = dict.fromkeys(("1", "true", "yes", "x"), True) | dict.fromkeys(("0", "false", "no", ""), False)


@dataclass
class _Unencoded:
    split: Split
    cells: list[Cell] | None  # The label cells, if the rows have labels.


def hub_tables(name: str, config: str | None, hub_options: dict[str, Any]) -> dict[str, TableSource]:
    """A Hub dataset's splits, by stage."""
    with explained(f"Cannot load the dataset {name}", "Check --dataset_name, --dataset_config_name and the network."):
        builder = _dataset_builder(name, config, hub_options)
        builder.download_and_prepare()
        splits = builder.as_dataset()
    return {stage: splits[split] for stage, names in _HUB_SPLITS.items() for split in names if split in splits}


def _dataset_builder(name: str, config: str | None, hub_options: dict[str, Any]) -> Any:
    # Otherwise pandas reads the labels `None` and `NA` as missing.
    as_written = {"keep_default_na": False, "na_values": [""]}
    try:
        builder = datasets.load_dataset_builder(name, config, **hub_options)
    except ValueError:  # Offline, a dataset is found only with the options that it was cached with.
        return datasets.load_dataset_builder(name, config, **hub_options, **as_written)
    if builder.name in ("webdataset", "pandas"):
        raise UserError(f"{name} is in the {builder.name} format, which can hold pickles. Save its rows as Parquet.")
    return (
        datasets.load_dataset_builder(name, config, **hub_options, **as_written) if builder.name == "csv" else builder
    )


def load_own(
    sources: Mapping[str, TableSource],
    choice: ColumnChoice,
    *,
    problem: Problem | None = None,
    label_names: Sequence[str] | None = None,
) -> Task:
    """`sources` has some of "train", "validation" and "test". `label_names` are a finished model's, to score it."""
    stages: dict[str, _Unencoded] = {}
    notes: list[str] = []
    text_columns: list[str] = []
    label_columns: list[str] = []
    for stage in (stage for stage in _HUB_SPLITS if stage in sources):
        expected = text_columns or [name for name in (choice.text, choice.text_pair) if name]
        with open_table(sources[stage], expected_columns=expected) as table:
            rows = list(table.rows)
        if not rows:
            raise UserError(f"{table.name} has column names but no rows.")
        if not stages:
            only_texts = stage == "test" and choice.text is not None and choice.label is None
            texts, labels = ([], []) if only_texts else choose_columns(table, rows, choice)
            text_columns = [table.columns[index] for index in texts] or expected
            label_columns = [table.columns[index] for index in labels]
            unused = [name for i, name in enumerate(table.columns) if i not in (*texts, *labels) and is_prose(rows, i)]
            if unused and len(texts) == 1:
                notes.append(f"The text in {unused[0]!r} is not used. To use it, set --text_pair_column.")
        elif missing := [name for name in text_columns if table.find(name) is None]:
            first = next(iter(stages.values())).split.source
            raise UserError(f"{table.name} has no column {missing[0]!r}, as {first} does. Use the same name in both.")
        stages[stage] = _read_rows(table, rows, text_columns, label_columns, notes, is_test=stage == "test")

    if "test" in stages and _holds_placeholders(stages["test"].cells, next(iter(stages.values())).cells, label_names):
        notes.append(f"Every row of {stages['test'].split.source} has one unknown label, so it is not scored.")
        stages["test"].cells = None
    column = ", ".join(label_columns)
    main = next(iter(stages.values()))
    cells = [cell for stage in stages.values() for cell in stage.cells or ()]
    label_format = LabelFormat.infer(cells, column, Problem.MULTI_LABEL if len(label_columns) > 1 else problem)
    if label_names is not None:
        names = list(label_names)
    elif label_format.problem is Problem.REGRESSION:
        names = [column]
    else:
        names = _class_names(label_format, main, cells, column, notes)
    for item in stages.values():
        if item.cells is not None:
            item.split.labels = label_format.encode(item.cells, names, item.split.lines, item.split.source)

    task = Task(Path(main.split.source).name, label_format.problem, names, text_columns, notes=notes)
    task.label_column = column
    task.train = stages["train"].split if "train" in stages else None
    task.validation = {"": stages["validation"].split} if "validation" in stages else {}
    task.test = {"": stages["test"].split} if "test" in stages else {}
    if task.train is not None:
        _check_training_rows(task, task.train)
    return task


def _holds_placeholders(test: list[Cell] | None, train: list[Cell] | None, names: Sequence[str] | None) -> bool:
    """Test sets often have `-1` or `?` in place of labels."""
    keys = {label_key(str(cell)) for cell in test or ()}
    known = (train or ()) if names is None else names
    return len(keys) == 1 and len(test or ()) > 1 and keys.isdisjoint(label_key(str(cell)) for cell in known)


def _read_rows(
    table: Table, rows: list[Row], texts: list[str], labels: list[str], notes: list[str], *, is_test: bool
) -> _Unencoded:
    text_places = [require_column(table, name, "--text_column") for name in texts]
    has_labels = not is_test or all(table.find(name) is not None for name in labels)
    label_places = [require_column(table, name, "--label_column") for name in labels] if has_labels else []
    split = Split([], None, [], table.name)
    cells: list[Cell] = []
    skipped: dict[str, list[int]] = {"text": [], "label": []}
    label_cells = [_label_cell(table, row, label_places) for row in rows]
    has_labels = not is_test or any(clean_text(row.cells[place]) for row in rows for place in label_places)
    for row, cell in zip(rows, label_cells, strict=True):
        row_texts = tuple(clean_text(row.cells[place]) for place in text_places)
        if not any(row_texts):
            skipped["text"].append(row.line)
        elif has_labels and cell == "":
            skipped["label"].append(row.line)
        else:
            split.texts.append(row_texts)
            split.lines.append(row.line)
            cells.append(cell)
    if not split.texts:
        raise UserError(f"No row of {table.name} has both a text and a label. Check --text_column and --label_column.")
    notes += [
        f"{table.name}: {_count(lines)} with no {what} left out ({_lines(lines)})."
        for what, lines in skipped.items()
        if lines
    ]
    return _Unencoded(split, cells if has_labels else None)


def _label_cell(table: Table, row: Row, places: list[int]) -> Cell:
    """The row's label, or "" if it has none. Several columns are one tick box for each label."""
    if len(places) < 2:
        cell = row.cells[places[0]] if places else ""
        return cell.strip() if isinstance(cell, str) else cell
    ticks = [_TICKS.get(label_key(clean_text(row.cells[place]))) for place in places]
    if None in ticks:
        raise UserError(f"{table.name}, line {row.line}: with several label columns, each must hold 0 or 1.")
    return [table.columns[place] for place, tick in zip(places, ticks, strict=True) if tick]


def _class_names(labels: LabelFormat, train: _Unencoded, cells: list[Cell], column: str, notes: list[str]) -> list[str]:
    trained = {label_key(name): name for name in labels.names(train.cells or (), column)}
    if len(trained) < (1 if labels.problem is Problem.MULTI_LABEL else 2):
        raise UserError(f"Every row of {train.split.source} has the same {column!r}. A classifier needs two classes.")
    unseen = [name for name in labels.names(cells, column) if label_key(name) not in trained]
    if len(unseen) >= len(trained):
        raise UserError(
            f"The training rows lack many of the other files' labels, such as {unseen[0][:40]!r}. "
            "Spell the labels the same way in every file."
        )
    if unseen:
        notes.append(f"No training row has these labels, so they cannot be learned: {', '.join(map(repr, unseen))}.")
    return [*trained.values(), *unseen]


def _check_training_rows(task: Task, train: Split) -> None:
    labels = train.labels
    assert labels is not None
    if not np.ptp(labels, axis=0).any():
        raise UserError(
            f"Every row of {train.source} has the same {task.label_column!r}, so there is nothing to learn. "
            "Add rows with other labels, or check --label_column."
        )
    if task.problem is Problem.SINGLE_LABEL:
        task.notes += _lone_labels(task.label_names, labels, train)
    conflicts = [group for group in copies(train) if len(group) > 1 and (labels[group] != labels[group[0]]).any()]
    if conflicts:
        lines = [train.lines[index] for group in conflicts for index in group]
        task.notes.append(f"{train.source}: {_count(lines)} repeat a text with different labels ({_lines(lines)}).")
    known = set(map(text_key, train.texts))
    for split in [*task.validation.values(), *task.test.values()]:
        lines = [line for line, texts in zip(split.lines, split.texts, strict=True) if text_key(texts) in known]
        if lines and split.labels is not None:
            task.notes.append(
                f"{split.source}: {_count(lines)} also in the training set, flattering the score ({_lines(lines)})."
            )


def _lone_labels(names: Sequence[str], labels: np.ndarray, train: Split) -> list[str]:
    """A label with one row, among labels with many, is often a slip."""
    counts = np.bincount(labels, minlength=len(names))
    lone, common = np.flatnonzero(counts[labels] == 1), [name for name, n in zip(names, counts, strict=True) if n > 1]
    if not 0 < 10 * len(lone) <= len(labels):
        return []
    found = []
    for row in lone[:10]:
        name = names[labels[row]]
        guess = "".join(f", perhaps {other[:40]!r}" for other in difflib.get_close_matches(name, common, 1, 0.85))
        found.append(f"{name[:40]!r} (line {train.lines[row]}{guess})")
    rest = f" and {len(lone) - 10:,} more" if len(lone) > 10 else ""
    return [f"{train.source}: labels with a single row, each now a class of its own: {', '.join(found)}{rest}."]


def _count(lines: Sequence[int]) -> str:
    return "1 row" if len(lines) == 1 else f"{len(lines):,} rows"


def _lines(lines: Sequence[int]) -> str:
    return f"line{'s' * (len(lines) > 1)} {', '.join(map(str, lines[:20]))}{', ...' * (len(lines) > 20)}"
