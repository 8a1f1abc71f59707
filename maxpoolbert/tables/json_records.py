"""Reads JSON and JSON Lines."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from maxpoolbert.errors import UserError
from maxpoolbert.tables.decoding import TextFile
from maxpoolbert.tables.table import Table, record_table

MAX_JSON_KEYS = 16_384


def read_json(file: TextFile, suffix: str) -> Table:
    with file.open() as text:
        start = text.read(4096).lstrip()
        text.seek(0)
        # Each kind is often saved under the other's suffix.
        several_objects = re.match(r"\{.*\}\s*[\r\n]\s*\{", text.read(2_000_000).lstrip())
        if several_objects or not start or (suffix != ".json" and re.match(r"(?!\[|\{\s*[\r\n])", start)):
            return _table(file.name, lambda: _json_lines(file))
        text.seek(0)
        records = _record_list(file.name, _parse(file.name, text.read(), 1))
    return _table(file.name, lambda: enumerate(records, 1))


def _parse(name: str, text: str, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {line + error.lineno - 1}, column {error.colno}"
        raise UserError(f"{name}, {where}: not valid JSON ({error.msg}). Fix it, or export it again.") from None
    except ValueError, RecursionError:
        raise UserError(f"{name}, line {line}: the JSON is nested too deeply or has too long a number.") from None


def _json_lines(file: TextFile) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(file.lines(), 1):
        if not line.isspace():
            yield number, _parse(file.name, line.rstrip(), number)


def _record_list(name: str, document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    members = document.items() if isinstance(document, dict) else ()
    keys = [key for key, value in members if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(keys) > 1:
        raise UserError(f"{name} holds several lists of records ({', '.join(map(repr, keys))}). Keep one a file.")
    if not keys:
        raise UserError(f'{name} holds no list of records. Save it as [{{"text": ...}}, ...] (orient="records").')
    return document[keys[0]]


def _table(name: str, records: Callable[[], Iterable[tuple[int, Any]]]) -> Table:
    # The last record may bring a new key, so the columns take a pass of their own.
    keys: dict[str, Any] = {}
    for number, record in records():
        if not isinstance(record, dict):
            raise UserError(f'{name}, line {number}: a record must be an object, such as {{"text": ...}}.')
        keys |= record
        if len(keys) > MAX_JSON_KEYS:
            raise UserError(f"{name} has more than {MAX_JSON_KEYS:,} different keys. Use the same in every record.")
    return record_table(name, keys, ((number, map(record.get, keys)) for number, record in records()))
