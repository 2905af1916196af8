"""Prompt files as people save them: JSON Lines, a JSON array, CSV, or text with a prompt a line."""

import csv
import io
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import decode_text, parse_json, read_text, refuse_large_file
from dflash_trt.base.progress import log
from dflash_trt.text.prompts import KEYS, LISTS, Entry, SkippedRows, to_entry

MAX_FILE_BYTES = 1 << 30
LINES_LOOKED_AT = 20  # for a header, and to tell a table from text
_BY_SUFFIX = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_JSON_START = re.compile(r'\s*(\{\s*["\'}]|\[\s*[\[{"\]])')
_SETTLE_IT = "If each line is a prompt, give --prompts-format text."


class _JsonLine(str):
    """A record that is not parsed yet, so that a bad one can be skipped."""


def refuse_large_files(paths: Iterable[str]) -> None:
    """Refuse prompt files that are too large, before a command takes seconds to import what it needs."""
    for path in paths:
        refuse_large_file(Path(path), MAX_FILE_BYTES)


def read_prompts(path: str | Path, format: str | None = None, skip_bad_rows: bool = False) -> list[Entry]:
    """Read every prompt of a file, or of standard input for `-`. `format` is text, csv or json, if it is known."""
    name, text = _read(path)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    stated = format or _BY_SUFFIX.get(Path(name).suffix.lower())
    lines, entries, skipped = text.split("\n"), [], SkippedRows()
    kind = stated or _apparent_format(text, lines, name)
    try:
        for origin, record in {"json": _json_records, "csv": _csv_records, "text": _text_records}[kind](lines, name):
            with skipped.catching() if skip_bad_rows else nullcontext():
                entries.append(
                    to_entry(parse_json(record, origin) if isinstance(record, _JsonLine) else record, origin)
                )
        skipped.report(len(entries))
    except DFlashError as error:
        raise DFlashError(str(error) if stated else f"{error} {_SETTLE_IT}") from None
    if not entries:
        raise DFlashError(f'{name} holds no prompts. Write one a line, such as {{"prompt": "Hello"}}.')
    return entries


def _read(path: str | Path) -> tuple[str, str]:
    """Give a file's name for use in messages, and its text."""
    if str(path) == "-":
        name, data = "standard input", sys.stdin.buffer.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise DFlashError(f"Standard input is over the limit of {MAX_FILE_BYTES >> 20} MiB.")
        text = decode_text(data, name)
    else:
        name, text = str(path), read_text(Path(path), MAX_FILE_BYTES)
    text = text.rstrip("\x1a\0")  # what DOS tools and fixed-size writers append
    if "\0" in text:
        raise DFlashError(f"{name} is not a text file. Save the prompts as JSON Lines, CSV or plain text.")
    return name, text


def _apparent_format(text: str, lines: list[str], name: str) -> str:
    top = [line for line in lines[: 10 * LINES_LOOKED_AT] if line.strip()][:LINES_LOOKED_AT]
    if _JSON_START.match(text):
        return "text" if _is_prose_after_json(top[0].strip() if top else "") else "json"
    # Nobody types tabs between words, and spreadsheets save them.
    if len(tabbed := [line for line in top if "\t" in line.strip()]) > 1 and (
        len(tabbed) == len(top) or _csv_header(tabbed[0], name)
    ):
        return "csv"
    if not top or (header := _csv_header(top[0], name)) is None:
        return "text"
    delimiter, columns = header
    if len(columns) == 1 and name.lower().endswith(".txt"):
        log.warning(
            "%s: the line %r is taken for a prompt. If it is a header, give --prompts-format csv.", name, top[0]
        )
        return "text"
    has_spaces = any(" " in column for column in columns)
    if f"{delimiter} " not in top[0] or (not has_spaces and not name.lower().endswith(".txt")):
        return "csv"
    if len(top) > 1 and all(len(row) == len(columns) for row in csv.reader(top, delimiter=delimiter)):
        raise DFlashError(
            f"{name} could be a table, since its first line names a column of prompts, or else text. "
            "Give --prompts-format csv or --prompts-format text."
        )
    return "text"


def _is_prose_after_json(line: str) -> bool:
    try:
        rest = line[json.JSONDecoder().raw_decode(line)[1] :].strip()
    except (ValueError, RecursionError):
        return False
    return bool(rest) and rest[0] not in "{[,"


def _text_records(lines: list[str], name: str) -> Iterator[tuple[str, Any]]:
    return ((f"{name}, line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _json_records(lines: list[str], name: str) -> Iterator[tuple[str, Any]]:
    text, first = "\n".join(lines), next((line.strip() for line in lines if line.strip()), "")
    one_document = first == "{" or (first.startswith("[") and (first == text.strip() or first[-1] != "]"))
    if one_document:
        document = parse_json(text, name)
        for number, item in enumerate(document if isinstance(document, list) else [document], 1):
            yield f"{name}, item {number}", item
        return
    # Joining files with `cat` leaves their byte-order marks inside.
    for number, line in enumerate(text.replace("\n\ufeff", "\n").split("\n"), 1):
        if line.strip():
            yield f"{name}, line {number}", _JsonLine(line.strip())


def _csv_header(line: str, name: str) -> tuple[str, list[str]] | None:
    """Give the delimiter and the column names, if `line` names a column of prompts."""
    if len(line) > 1 << 16:
        return None
    delimiters = "\t,;|" if name.lower().endswith(".tsv") else ",;\t|"
    for delimiter in sorted(delimiters, key=line.count, reverse=True):
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        columns = [cell.strip().lower() for cell in cells]
        if set(columns) & set(KEYS):
            return delimiter, columns
    return None


def _is_full_row(line: str, delimiter: str, columns: list[str]) -> bool:
    cells = next(csv.reader([line[: 1 << 16]], delimiter=delimiter), [])
    return sum(map(bool, cells)) == len(columns) > 1 and not line.startswith("#")


def _csv_records(lines: list[str], name: str) -> Iterator[tuple[str, Any]]:
    # Spreadsheets put titles, and Excel a `sep=` line, above the header.
    headers = ((number, _csv_header(line, name)) for number, line in enumerate(lines[:LINES_LOOKED_AT], 1))
    start, header = next((found for found in headers if found[1]), (0, None))
    # A full row above it is the real header, and this one only data that holds a key's name.
    if header is None or any(_is_full_row(line, *header) for line in lines[: start - 1]):
        raise DFlashError(
            f"{name} looks like a table, but has no column of prompts. Give it a header row that names one `prompt`."
        )
    delimiter, columns = header
    key = next(key for key in KEYS if key in columns)
    if columns.count(key) > 1:
        raise DFlashError(f"{name}, line {start}: two columns are named `{key}`. Rename one.")
    body = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        origin = f"{name}, line {start + reader.line_num + 1}"
        try:
            row = next(reader, None)
        except csv.Error as error:
            raise DFlashError(f"{origin}: not valid CSV ({error}). Check its quotes.") from None
        if row is None:
            return
        cells = [cell.strip() for cell in row]
        if any(cells[len(columns) :]):
            raise DFlashError(f"{origin} has more cells than the header. Quote text that holds {delimiter!r}.")
        if any(cells) and [cell.lower() for cell in cells] != columns:
            record = dict(zip(columns, cells, strict=False))
            lists = {
                column: parse_json(record[column], origin)
                for column in (key, "history", "tools")
                if column in LISTS and record.get(column)
            }
            yield origin, {key: ""} | record | lists
