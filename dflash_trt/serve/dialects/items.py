"""The `input` of /v1/responses, as messages."""

from typing import Annotated, Any, Literal

from dflash_trt.base.errors import RequestError
from dflash_trt.base.validation import Foreign, checked_request
from dflash_trt.serve.dialects.conversation import MAX_MESSAGES, listed, require_only_text, text_of
from dflash_trt.text.chat.history import past_call
from dflash_trt.text.chat.tools import Json
from dflash_trt.text.prompts import Message


class Item(Foreign):
    """A session that began at another provider holds the calls of its tools too, under types of their own."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Any = None
    summary: Any = None
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = ""
    input: Any = ""
    output: Any = None
    tools: Any = None

    @property
    def is_a_call(self) -> bool:
        return self.type in ("function_call", "custom_tool_call") or (
            self.type.endswith("_call") and bool(self.call_id)
        )

    @property
    def is_a_result(self) -> bool:
        return self.type.endswith("_output")

    def as_call(self) -> Json:
        others = self.model_extra or {}
        arguments = others.get("action", others.get("operation", self.arguments))
        name = prefix_of(self.namespace) + (self.name or self.type.removesuffix("_call"))
        return past_call(self.call_id, name, {"input": self.input} if self.type == "custom_tool_call" else arguments)


class _Input(Foreign):
    input: Annotated[list[Item], listed(MAX_MESSAGES, least=1)]


def items_of(given: object) -> list[Item]:
    items = checked_request(_Input, {"input": [{"content": given}] if isinstance(given, str) else given}).input
    if any(item.type == "item_reference" for item in items):
        raise RequestError("Nothing is stored, so `input` cannot refer to an item. Send the item itself.", "input")
    last = items[-1]
    if (last.type, last.role) == ("message", "user") and not any(item.is_a_result for item in items[-2:]):
        require_only_text(last.content, "input")
    return items


def as_messages(items: list[Item]) -> list[Message]:
    """Items that only their provider can read, such as a web search, are left out."""
    messages: list[Message] = []
    for item in items:
        if item.is_a_call or item.type == "reasoning" or (item.type, item.role) == ("message", "assistant"):
            # One turn of the model comes as several items, of which its reasoning is the first.
            if not messages or messages[-1]["role"] != "assistant" or item.type == "reasoning":
                messages.append({"role": "assistant", "content": ""})
            _add_to_turn(messages[-1], item)
        elif item.is_a_result:
            result = text_of(item.tools if item.output is None else item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
        elif item.type == "message":
            messages.append(
                {"role": "system" if item.role == "developer" else item.role, "content": text_of(item.content)}
            )
    if not messages:
        raise RequestError("`input` holds no message. Add one.", "input")
    return messages


def _add_to_turn(turn: Message, item: Item) -> None:
    if item.type == "reasoning":
        turn["reasoning_content"] = text_of(item.content or item.summary)
    elif item.is_a_call:
        turn.setdefault("tool_calls", []).append(item.as_call())
    else:
        turn["content"] += text_of(item.content)


def prefix_of(namespace: str) -> str:
    return f"{namespace}." if namespace else ""
