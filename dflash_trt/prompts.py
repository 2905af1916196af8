"""Prompt files as people save them: JSON Lines, a JSON array, CSV, or text with a prompt a line."""

import csv
import io
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflash_trt.errors import DFlashError
from dflash_trt.files import decode_text, parse_json, read_text

Message = dict[str, Any]
Prompt = str | list[int] | list[Message]

MAX_FILE_BYTES = 1 << 30
# In order of preference, where a record has several.
KEYS = ("prompt_ids", "messages", "conversations", "prompt", "question", "turns", "text")
ANSWER_KEYS = ("answer", "response", "completion", "output")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    "tool": "tool",
}
_JSON_START = re.compile(r'\s*(\{\s*["\'}]|\[\s*[\[{"\]])')


@dataclass(frozen=True)
class Entry:
    """A prompt, where it was read, and the user's later turns if the file gives any."""

    prompt: Prompt
    origin: str
    later_turns: tuple[str, ...] = ()
    answer: str | None = None  # that the file records


def read_prompts(path: str | Path) -> list[Entry]:
    """Read every prompt of a file, or of standard input for `-`. A bad line is an error."""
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
    entries = [to_entry(record, origin) for origin, record in _records(text, name)]
    if not entries:
        raise DFlashError(f'{name} holds no prompts. Write one a line, such as {{"prompt": "Hello"}}.')
    return entries


def _records(text: str, name: str) -> Iterator[tuple[str, Any]]:
    suffix = Path(name).suffix.lower()
    lines = text.split("\n")
    first = next((line for line in lines if line.strip()), "")
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and _JSON_START.match(text)):
        return _json_records(text, first.strip(), name)
    if suffix in (".csv", ".tsv") or (suffix != ".txt" and _csv_header(first, name)):
        return _csv_records(lines, name)
    return ((f"{name}, line {n}", line.strip()) for n, line in enumerate(lines, 1) if line.strip())


def _json_records(text: str, first: str, name: str) -> Iterator[tuple[str, Any]]:
    one_document = first == "{" or (first.startswith("[") and (first == text.strip() or first[-1] != "]"))
    if one_document:
        document = parse_json(text, name)
        for number, item in enumerate(document if isinstance(document, list) else [document], 1):
            yield f"{name}, item {number}", item
        return
    # Joining files with `cat` leaves their byte-order marks inside.
    for number, line in enumerate(text.replace("\n\ufeff", "\n").split("\n"), 1):
        if line.strip():
            origin = f"{name}, line {number}"
            yield origin, parse_json(line.strip(), origin)


def _csv_header(line: str, name: str) -> tuple[str, list[str]] | None:
    """The delimiter and the column names, if `line` names a column of prompts."""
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
    headers = ((number, _csv_header(line, name)) for number, line in enumerate(lines[:20], 1))
    start, header = next((found for found in headers if found[1]), (0, None))
    # A full row above it is the real header, and this one only data that holds a key's name.
    if header is None or any(_is_full_row(line, *header) for line in lines[: start - 1]):
        raise DFlashError(f"{name} has no column of prompts. Give it a header row that names one `prompt`.")
    delimiter, columns = header
    key = next(key for key in KEYS if key in columns)
    if columns.count(key) > 1:
        raise DFlashError(f"{name}, line {start}: two columns are named `{key}`. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    body = io.StringIO("\n".join(line for line in lines[start:]))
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
            cell, answers = record.get(key, ""), {name: record.get(name) for name in ANSWER_KEYS}
            yield origin, answers | {key: cell if key in ("prompt", "question", "text") else parse_json(cell, origin)}


def to_entry(record: Any, origin: str) -> Entry:
    """Interpret one record: a string, a list, or an object with one of the known keys."""
    key, value, answer = "prompt", record, None
    if isinstance(record, dict):
        fields = {str(name).strip().lower(): item for name, item in record.items() if item is not None}
        if not (key := next((name for name in KEYS if name in fields), "")):
            raise DFlashError(f"{origin} has none of the keys {', '.join(KEYS)}. Add one.")
        value = fields[key]
        answer = next((fields[name] for name in ANSWER_KEYS if isinstance(fields.get(name), str)), None)
    items = value if isinstance(value, list) else [value]
    if items and isinstance(value, list) and all(type(item) is int and item >= 0 for item in items):
        return Entry(value, origin, answer=answer)
    if items and key != "prompt_ids":
        if all(isinstance(item, str) and item.strip() for item in items):
            return Entry(items[0], origin, tuple(items[1:]), answer)
        if all(isinstance(item, dict) for item in items):
            messages, recorded = _conversation(items, origin)
            return Entry(messages, origin, answer=recorded or answer)
    raise DFlashError(f"{origin}: `{key}` is {value!r:.40}. Give text, chat messages or token ids.")


def _conversation(turns: list[dict[str, Any]], origin: str) -> tuple[list[Message], str | None]:
    """The messages, and the answer that follows them if there is one."""
    messages = []
    for turn in turns:
        role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
        if not isinstance(role, str) or (text := message_text(content)) is None:
            raise DFlashError(f"{origin}: each message needs a `role` and a `content` that are text.")
        if role.lower() not in ROLES:  # a chat template would leave the message out
            raise DFlashError(f"{origin}: the role {role!r:.40} is unknown. Use system, user or assistant.")
        messages.append({"role": ROLES[role.lower()], "content": text})
    # Data sets end with a recorded answer; the model is to give its own.
    answer = None
    while messages and messages[-1]["role"] == "assistant":
        answer = messages.pop()["content"]
    if not any(message["role"] == "user" for message in messages):
        raise DFlashError(f"{origin} has no message from the user. Add one.")
    return messages, answer


def message_text(content: object) -> str | None:
    """The text of a message's content, which is a string or a list of text parts; else None."""
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "\n".join(part["text"] for part in content)
    return content if isinstance(content, str) else None
