"""Writes a table in the format that its suffix names."""

import codecs
import csv
import json
import math
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, chain
from pathlib import Path
from typing import Any

from maxpoolbert.errors import UserError
from maxpoolbert.files import written_whole
from maxpoolbert.tables.table import Cell, column_names

OUTPUT_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")
LIST_SEPARATOR = "|"
BATCH_ROWS = 4096
FORMULA_START = re.compile(r"[\t\r]|\s*[-=+@＝＋－＠]")
PLAIN_NUMBER_OR_SIGN = re.compile(r"[-+]((\d+([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?%?)?")

type Rows = Iterable[Sequence[Cell | float]]


def check_output_path(path: str | os.PathLike[str]) -> None:
    """Raises the errors that `write_table` would for this path, so that a caller can fail before any work."""
    if os.fspath(path) == "-":
        return
    target = Path(path)
    if target.is_dir() or os.fspath(path).endswith(os.sep):
        raise UserError(f"{path} is a folder. Name a file, such as {target / 'predictions.csv'}.")
    if target.suffix.lower() not in OUTPUT_SUFFIXES:
        raise UserError(f"Cannot write {path}: its name must end in one of {', '.join(OUTPUT_SUFFIXES)}.")
    folder = next(parent for parent in target.resolve().parents if parent.exists())
    if not folder.is_dir():
        raise UserError(f"Cannot write {path}: {folder} is not a folder. Choose another path.")
    if not os.access(folder, os.W_OK) or (target.exists() and not os.access(target, os.W_OK)):
        raise UserError(f"Cannot write {path}: permission denied. Choose another path.")


def write_table(path: str | os.PathLike[str], columns: Sequence[str], rows: Rows) -> None:
    """Streams rows to a file that appears whole or not at all. "-" is CSV on standard output."""
    check_output_path(path)
    if os.fspath(path) == "-":
        sys.stdout.flush()
        binary = getattr(sys.stdout, "buffer", None)  # UTF-8 in any locale. A notebook's stream takes only text.
        _write_delimited(codecs.getwriter("utf-8")(binary) if binary else sys.stdout, columns, rows, ",")
        sys.stdout.flush()
        return
    suffix = Path(path).suffix.lower()
    try:
        with written_whole(path) as staged:
            if suffix in (".csv", ".tsv"):
                # Without a byte-order mark, Excel reads UTF-8 as the local code page.
                with staged.open("w", encoding="utf-8-sig", newline="") as file:
                    _write_delimited(file, columns, rows, "," if suffix == ".csv" else "\t")
            elif suffix == ".xlsx":
                from maxpoolbert.tables.workbook import write_workbook

                write_workbook(staged, columns, ([_flat(cell) for cell in row] for row in rows))
            else:
                column_names(os.fspath(path), columns)  # Of two keys with one name, one would be lost.
                with _typed(len(columns), rows) as (kinds, typed_rows):
                    if suffix == ".parquet":
                        _write_parquet(staged, columns, kinds, typed_rows)
                    else:
                        _write_json(staged, columns, typed_rows, as_lines=suffix == ".jsonl")
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}.") from error


def _flat(cell: Cell | float) -> str | float:
    if isinstance(cell, str):
        return cell
    if isinstance(cell, list):
        return LIST_SEPARATOR.join(cell)
    return cell if math.isfinite(cell) else ""


def _inert(cell: str | float) -> str | float:
    """Puts an apostrophe before a text that a spreadsheet would run as a formula, and replaces NUL.

    With a NUL byte, many programs take the file for binary, and our own reader refuses it.
    """
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\0", "\ufffd")
    if FORMULA_START.match(cell) and not PLAIN_NUMBER_OR_SIGN.fullmatch(cell.strip(" ")):
        return "'" + cell
    return cell


def _write_delimited(file: Any, columns: Sequence[str], rows: Rows, separator: str) -> None:
    writer = csv.writer(file, delimiter=separator, lineterminator="\n")
    writer.writerows([_inert(_flat(cell)) for cell in row] for row in chain([columns], rows))


@contextmanager
def _typed(width: int, rows: Rows) -> Iterator[tuple[list[type], Iterator[list[Any]]]]:
    """Each column's type, and the rows in those types. The last row can decide a type, so the rows wait on disk."""
    seen: list[set[type]] = [set() for _ in range(width)]
    with tempfile.TemporaryFile() as spool:
        batch_count = 0
        for batch in batched(map(tuple, rows), BATCH_ROWS, strict=False):
            for types, cells in zip(seen, zip(*batch, strict=True), strict=True):
                types.update(_kind(cell) for cell in cells if cell != "")
            pickle.dump(batch, spool)
            batch_count += 1
        spool.seek(0)
        kinds: list[type] = [list if list in types else float if types == {float} else str for types in seen]
        spooled = chain.from_iterable(pickle.load(spool) for _ in range(batch_count))
        yield kinds, (list(map(_as_kind, row, kinds, strict=True)) for row in spooled)


def _kind(cell: Cell | float) -> type:
    return str if isinstance(cell, str) else list if isinstance(cell, list) else float


def _as_kind(cell: Any, kind: type) -> Any:
    if kind is str:
        return str(cell)
    if cell == "":
        return None
    if kind is list:
        return cell if isinstance(cell, list) else [str(cell)]
    return float(cell) if math.isfinite(cell) else None


def _write_json(path: Path, columns: Sequence[str], rows: Iterable[list[Any]], *, as_lines: bool) -> None:
    records = (json.dumps(dict(zip(columns, row, strict=True)), ensure_ascii=False) for row in rows)
    with path.open("w", encoding="utf-8") as file:
        if as_lines:
            file.writelines(record + "\n" for record in records)
        else:
            file.write("[")
            file.writelines((",\n" if index else "\n") + record for index, record in enumerate(records))
            file.write("\n]\n")


def _write_parquet(path: Path, columns: Sequence[str], kinds: list[type], rows: Iterable[list[Any]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    arrow_types = {str: pa.string(), float: pa.float64(), list: pa.list_(pa.string())}
    schema = pa.schema([(column, arrow_types[kind]) for column, kind in zip(columns, kinds, strict=True)])
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batched(rows, BATCH_ROWS, strict=False):
            writer.write_table(pa.table([list(cells) for cells in zip(*batch, strict=True)], schema=schema))
