"""A conversation as clients send it, made into one that the model's chat template takes whole."""

import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby, pairwise, takewhile

from dflash_trt.base.errors import DFlashError, RequestError
from dflash_trt.base.files import parse_json
from dflash_trt.text.chat.tools import Json, Tool, ToolCall
from dflash_trt.text.prompts import Message

_ABOUT_TOOLS = """\
You can call these tools:
{}

To call one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>. \
Its result then comes between <tool_response> tags."""


_NO_RESULT = "(This call gave no result.)"
_NO_QUESTION = {"role": "user", "content": "Continue."}
# Claude Code's first line. It can change with every request, which would void the cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n*")


def past_call(id: str, name: str, arguments: object) -> Json:
    """Give a past call with an object of arguments, as templates need. Other text from clients is shown as it came."""
    with suppress(DFlashError):
        parsed = parse_json(arguments or "{}", name) if isinstance(arguments, str) else arguments
        if isinstance(parsed, dict):
            return ToolCall(id, name, parsed).for_template()
    return ToolCall(id, name, {"arguments": arguments}).for_template()


def with_parsed_calls(message: Message) -> Message:
    """Give a message's calls the form that templates take, since one from Python or a file may have any."""
    try:
        functions = [(call.get("id", ""), call.get("function", call)) for call in message.get("tool_calls") or ()]
        calls = [past_call(id, function["name"], function.get("arguments", "")) for id, function in functions]
    except (AttributeError, KeyError, TypeError):
        raise RequestError("Each of a message's `tool_calls` needs a `function` with a `name`.", "messages") from None
    return _without_calls(message) | ({"tool_calls": calls} if calls else {})


def without_billing_line(messages: list[Message]) -> Iterator[Message]:
    for message in messages:
        text, is_found = _BILLING_LINE.subn("", message["content"]) if message["role"] == "system" else ("", 0)
        if text or not is_found:
            yield message | {"content": text} if is_found else message


def split_after_system(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Give the leading system messages, and the rest."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    return leading, messages[len(leading) :]


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Join the leading system messages. A later one becomes the user's, since moving it would void the cache."""
    leading, rest = split_after_system(messages)
    rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]
    joined = {"role": "system", "content": "\n\n".join(message["content"] for message in leading)}
    return [joined, *rest] if leading else rest


def with_named_results(messages: list[Message]) -> list[Message]:
    names = {call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    return [
        {"name": names.get(message.get("tool_call_id"), "unknown")} | message if message["role"] == "tool" else message
        for message in messages
    ]


def with_paired_results(messages: list[Message]) -> Iterator[Message]:
    """Follow each call with one result, in the calls' order. A result that has no call becomes the user's text."""
    turns: list[tuple[Message, list[Message]]] = [({}, [])]
    for message in messages:
        if message["role"] == "tool":
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for message, results in turns:
        yield from [message] if message else []
        yield from _in_the_calls_order(message.get("tool_calls", []), results)


def _in_the_calls_order(calls: list[Json], results: list[Message]) -> Iterator[Message]:
    """Give each call its result: by its id, or else the next whose id is no call's. The others follow as text."""
    unused, strays = dict(enumerate(results)), deque[int]()
    by_id = {call["id"]: deque[int]() for call in calls}
    for index, result in unused.items():
        by_id.get(result.get("tool_call_id"), strays).append(index)
    for call in calls:
        fitting = by_id[call["id"]] or strays
        result = unused.pop(fitting.popleft()) if fitting else {"role": "tool", "content": _NO_RESULT}
        yield result | {"tool_call_id": call["id"], "name": call["function"]["name"]}
    yield from map(_as_text, unused.values())


def with_one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Make each later call of a turn its own turn, just before its result. The results must be paired already."""
    later: list[Json] = []
    for previous, message in pairwise([{"role": ""}, *messages]):
        if previous["role"] == message["role"] == "tool":
            yield {"role": "assistant", "content": "", "tool_calls": [later.pop(0)]}
        if calls := message.get("tool_calls"):
            message, later = message | {"tool_calls": calls[:1]}, calls[1:]
        yield message


def with_text_apart(messages: list[Message]) -> Iterator[Message]:
    """Move text beside calls into a message before them, which does not end the turn."""
    for message in messages:
        if message.get("tool_calls") and message["content"].strip():
            yield _without_calls(message) | {"end_turn": False}
            message = {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}
        yield message


def with_text_as_reasoning(messages: list[Message]) -> Iterator[Message]:
    """Make text before a call reasoning, for templates with no other place for it. gpt-oss's calls it `thinking`."""
    for message in messages:
        if message.get("tool_calls"):
            thought = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
            names = ("reasoning_content", "thinking") if thought else ()
            message = message | {"content": ""} | dict.fromkeys(names, thought)
        yield message


def with_a_question(messages: list[Message]) -> list[Message]:
    """Put a message from the user first if there is none there, since compaction may have taken it."""
    leading, rest = split_after_system(messages)
    return messages if rest and rest[0]["role"] == "user" else [*leading, _NO_QUESTION, *rest]


def as_plain_dialogue(messages: list[Message], has_system: bool) -> list[Message]:
    """Rewrite the messages as text by the user and the assistant in turn, which is what every template takes."""
    written = with_one_system_message(list(map(_as_text, messages)))
    roles = {"system": "system" if has_system else "user", "user": "user", "assistant": "assistant"}
    turns = groupby(with_a_question(written), lambda message: roles.get(message["role"], "user"))
    return [{"role": role, "content": "\n\n".join(message["content"] for message in group)} for role, group in turns]


def with_tools_as_text(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    """Write the tools, their calls and their results as text, for a template that knows nothing of tools."""
    written = list(map(_as_text, messages))
    if not tools:
        return written
    about = _ABOUT_TOOLS.format("\n".join(json.dumps(tool.for_template()["function"]) for tool in tools))
    if written[0]["role"] == "system":
        return [written[0] | {"content": f"{written[0]['content']}\n\n{about}"}, *written[1:]]
    return [{"role": "system", "content": about}, *written]


def _without_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    text = message["content"] + "".join(f"<tool_call>{call}</tool_call>" for call in calls)
    return _without_calls(message) | {"content": text}
