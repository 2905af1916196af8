"""What a prompt is, and how one record of a data set becomes one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import parse_json
from dflash_trt.base.progress import log
from dflash_trt.base.validation import without_nulls
from dflash_trt.text.pictures import content_fields, is_picture, picture_in

Message = dict[str, Any]
Prompt = str | list[int] | list[Message]

# In order of preference, where a record has several.
KEYS = (
    "prompt_ids",
    "messages",
    "conversations",
    "prompt",
    "question",
    "instruction",
    "turns",
    "text",
    "problem",
    "query",
)
LISTS = ("prompt_ids", "messages", "conversations", "turns", "history", "tools")  # which a table's cell holds as JSON
ANSWER_KEYS = ("answer", "response", "completion", "output")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model"), "assistant"),
    "tool": "tool",
}
TEMPLATE_ROLES = {"developer": "system", "function": "tool"}  # for those of OpenAI's that templates do not know
_BESIDE_CONTENT = ("name", "reasoning_content", "tool_call_id")


@dataclass(frozen=True)
class Entry:
    """A prompt, where it was read, and the user's later turns if the file gives any."""

    prompt: Prompt
    origin: str
    later_turns: tuple[str, ...] = ()
    answer: str | Message | None = None  # that the file records. It is a message if it has reasoning or calls
    tools: list[Any] | None = None

    def template_options(self, others: Mapping[str, Any] | None) -> dict[str, Any]:
        return {**(others or {}), **({"tools": self.tools} if self.tools else {})}


class SkippedRows:
    """A tally of bad rows. A large data set always has some, but if most are bad, it is the wrong file."""

    def __init__(self) -> None:
        self._count, self._first = 0, list[str]()

    @contextmanager
    def catching(self) -> Iterator[None]:
        try:
            yield
        except DFlashError as error:
            self._count += 1
            self._first = [*self._first, str(error)][:3]

    def report(self, good: int) -> None:
        if self._count > good:
            raise DFlashError(f"{self._first[0]} Of {self._count + good:,} rows, {self._count:,} cannot be used.")
        if self._count:
            log.warning(
                "Skipped %d of %d rows, such as:\n  %s", self._count, self._count + good, "\n  ".join(self._first)
            )


def to_entry(record: Any, origin: str) -> Entry:
    """Interpret one record: a string, a list, or an object with one of the known keys."""
    given = record if isinstance(record, dict) else {"prompt": record}
    fields = {str(name).strip().lower(): item for name, item in given.items() if item is not None}
    if not (key := next((name for name in KEYS if name in fields), "")):
        raise DFlashError(f"{origin} has none of the keys {', '.join(KEYS)}. Add one.")
    value, answer = fields[key], _text_under(fields, *ANSWER_KEYS)
    items, tools = value if isinstance(value, list) else [value], _objects_under(fields, "tools", origin)
    if items and isinstance(value, list) and all(type(item) is int and item >= 0 for item in items):
        return Entry(value, origin, answer=answer)
    if items and key != "prompt_ids":
        if all(isinstance(item, str) and item.strip() for item in items):
            material = _text_under(fields, "input", "context") if key == "instruction" else None
            text = f"{items[0]}\n\n{material}" if material else items[0]
            earlier = _earlier_turns(fields, origin)
            prompt = [*earlier, {"role": "user", "content": text}] if earlier else text
            return Entry(prompt, origin, tuple(items[1:]), answer, tools)
        if all(isinstance(item, dict) for item in items):
            messages, recorded = _conversation(items, origin)
            earlier = [] if messages[0]["role"] == "system" else _earlier_turns(fields, origin)
            return Entry(earlier + messages, origin, answer=recorded or answer, tools=tools)
    raise DFlashError(f"{origin}: `{key}` is {value!r:.40}. Give text, chat messages or token ids.")


def _text_under(fields: dict[str, Any], *names: str) -> str | None:
    return next((fields[name] for name in names if isinstance(fields.get(name), str) and fields[name].strip()), None)


def _earlier_turns(fields: dict[str, Any], origin: str) -> list[Message]:
    """Give the messages in a record's column for the system message, and in Alpaca's `history` of pairs."""
    system, history = _text_under(fields, "system", "system_prompt"), fields.get("history") or []
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and list(map(type, pair)) == [str, str] for pair in history
    ):
        raise DFlashError(f"{origin}: `history` should be a list of pairs, each a question and its answer.")
    turns = [turn for pair in history for turn in zip(("user", "assistant"), pair, strict=True)]
    return [{"role": role, "content": text} for role, text in [("system", system), *turns] if text]


def _objects_under(fields: dict[str, Any], name: str, origin: str) -> list[Any] | None:
    """Give the list of objects under a name. Data sets often store such a list as JSON text."""
    if not (given := fields.get(name)):
        return None
    items = parse_json(given, origin) if isinstance(given, str) else given
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise DFlashError(f"{origin}: `{name}` should be a list of JSON objects.")
    return items


def _conversation(turns: list[dict[str, Any]], origin: str) -> tuple[list[Message], str | Message | None]:
    """Give the messages, and the answer that follows them if there is one."""
    messages = [_message(turn, origin) for turn in turns]
    # Data sets end with a recorded answer; the model is to give its own.
    answer = None
    while messages and messages[-1]["role"] == "assistant":
        last = messages.pop()
        answer = last if last.get("tool_calls") or last.get("reasoning_content") else last["content"]
    if not any(message["role"] == "user" for message in messages):
        raise DFlashError(f"{origin} has no message from the user. Add one.")
    return messages, answer


def _message(turn: dict[str, Any], origin: str) -> Message:
    role, calls = turn.get("role", turn.get("from")), _objects_under(turn, "tool_calls", origin)
    content = turn.get("content", turn.get("value"))
    if not isinstance(role, str) or (fields := message_content((content or "") if calls else content)) is None:
        raise DFlashError(f"{origin}: each message needs a `role` and a `content` of text and images.")
    if role.lower() not in ROLES:  # a chat template would leave the message out
        raise DFlashError(f"{origin}: the role {role!r:.40} is unknown. Use system, user or assistant.")
    for function in (call.get("function") for call in calls or ()):
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):  # templates take an object
            function["arguments"] = parse_json(function["arguments"] or "{}", origin)
    turn = {"reasoning_content": turn.get("reasoning", turn.get("thinking"))} | without_nulls(turn)
    others = {name: turn[name] for name in _BESIDE_CONTENT if isinstance(turn.get(name), str)}
    return {"role": ROLES[role.lower()], **fields, **others, **({"tool_calls": calls} if calls else {})}


def message_content(content: object) -> Message | None:
    """Give a message's text and its pictures, or None unless its content is a string or a list of those."""
    if not isinstance(content, list):
        return {"content": content} if isinstance(content, str) else None
    if not all(is_picture(part) or (isinstance(part, dict) and isinstance(part.get("text"), str)) for part in content):
        return None
    return content_fields([picture_in(part) if is_picture(part) else part["text"] for part in content])
