"""A conversation as clients send it, made into one that the model's chat template takes whole."""

import json
from collections.abc import Iterator, Sequence
from itertools import takewhile

from dflash_trt.text.chat.tools import Tool
from dflash_trt.text.prompts import Message

_ABOUT_TOOLS = """\
You can call these tools:
{}

To call one, write <tool_call>{{"name": "its name", "arguments": {{...}}}}</tool_call>. \
Its result then comes between <tool_response> tags."""


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Those at the start are joined. A later one becomes the user's, since moving it would void the cache."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    rest = [
        message | {"role": "user"} if message["role"] == "system" else message for message in messages[len(leading) :]
    ]
    joined = {"role": "system", "content": "\n\n".join(message["content"] for message in leading)}
    return [joined, *rest] if leading else rest


def with_named_results(messages: list[Message]) -> list[Message]:
    names = {call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    return [
        {"name": names.get(message.get("tool_call_id"), "unknown")} | message if message["role"] == "tool" else message
        for message in messages
    ]


def with_one_call_a_turn(messages: list[Message]) -> Iterator[Message]:
    """Each later call of a turn becomes a turn of its own, just before its result."""
    later: dict[str, Message] = {}
    for message in messages:
        if call := later.pop(message.get("tool_call_id", ""), None):
            yield call
        if len(calls := message.get("tool_calls", ())) > 1:
            later |= {call["id"]: {"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]}
            message = message | {"tool_calls": calls[:1]}
        yield message


def with_thinking(message: Message) -> Message:
    """gpt-oss's template has its own name for reasoning, and takes no other text beside a call."""
    if not message.get("tool_calls"):
        return message
    thinking = "\n\n".join(filter(None, (message.get("reasoning_content"), message["content"])))
    return message | {"content": ""} | ({"thinking": thinking} if thinking else {})


def with_tools_as_text(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    """For a template that knows nothing of tools."""
    written = list(map(_as_text, messages))
    if not tools:
        return written
    about = _ABOUT_TOOLS.format("\n".join(json.dumps(tool.for_template()["function"]) for tool in tools))
    if written[0]["role"] == "system":
        return [written[0] | {"content": f"{written[0]['content']}\n\n{about}"}, *written[1:]]
    return [{"role": "system", "content": about}, *written]


def _as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    return message | {"content": message["content"] + "".join(f"<tool_call>{call}</tool_call>" for call in calls)}
