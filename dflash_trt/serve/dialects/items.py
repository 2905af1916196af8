"""The `input` of /v1/responses, as messages."""

from typing import Annotated, Any, Literal

from dflash_trt.base.errors import RequestError
from dflash_trt.base.validation import Foreign, checked_request
from dflash_trt.serve.dialects.content import as_json, content_of, require_readable_question, text_of
from dflash_trt.serve.dialects.conversation import MAX_MESSAGES, listed
from dflash_trt.text.chat.history import past_call
from dflash_trt.text.chat.tools import Json
from dflash_trt.text.pictures import PICTURES, pictures_in
from dflash_trt.text.prompts import Message


class Item(Foreign):
    """An item of `input`. A session begun at another provider holds its tools' calls too, under their own types."""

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
    def is_a_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}

    @property
    def is_a_result(self) -> bool:
        return self.type.endswith("_output")

    @property
    def template_role(self) -> str:
        """The role of its message. What a provider's own tools did is the assistant's, and its notices the system's."""
        if self.type == "message":
            return "system" if self.role == "developer" else self.role
        if self.is_a_result:
            return "tool"
        return "assistant" if self.type == "reasoning" or self.type.endswith("_call") else "system"

    def text_and_pictures(self) -> Message:
        if self.is_a_result and self.output is not None:
            has_failed = (self.model_extra or {}).get("status") == "failed"
            return content_of(self.output, prefix="Error: " if has_failed else "")
        if self.type == "message":
            return content_of(self.content)
        return content_of(as_json(self.model_dump(exclude_unset=True, exclude={"id", "call_id"})))

    def as_call(self) -> Json:
        others = self.model_extra or {}
        arguments = others.get("action", others.get("operation", self.arguments))
        name = prefix_of(self.namespace) + (self.name or self.type.removesuffix("_call"))
        return past_call(self.call_id, name, {"input": self.input} if self.type == "custom_tool_call" else arguments)


class _Input(Foreign):
    input: Annotated[list[Item], listed(MAX_MESSAGES, least=1)]


def items_of(given: object) -> list[Item]:
    items = checked_request(_Input, {"input": [{"content": given}] if isinstance(given, str) else given}).input
    if any(item.is_a_reference for item in items):
        raise RequestError("Nothing is stored, so `input` cannot refer to an item. Send the item itself.", "input")
    for kind in (item.type for item in items if item.type in ("configuration_update", "compaction_trigger")):
        raise RequestError(f"An item of type `{kind}` is not supported. Leave it out.", "input")
    turns = [(item.template_role, item.content) for item in items if item.type != "additional_tools"]
    require_readable_question(turns, "input")
    return items


def as_messages(items: list[Item]) -> list[Message]:
    turns: list[list[Item]] = []
    for item in (item for item in items if item.type != "additional_tools"):
        # One turn of the model comes as several items, of which its reasoning is the first.
        if turns and turns[-1][0].template_role == item.template_role == "assistant" and item.type != "reasoning":
            turns[-1].append(item)
        else:
            turns.append([item])
    if not turns:
        raise RequestError("`input` holds no message. Add one.", "input")
    return [_answer(turn) if turn[0].template_role == "assistant" else _message(turn[0]) for turn in turns]


def _message(item: Item) -> Message:
    answered = {"tool_call_id": item.call_id} if item.is_a_result else {}
    return {"role": item.template_role, **item.text_and_pictures(), **answered}


def _answer(turn: list[Item]) -> Message:
    said = [item.text_and_pictures() for item in turn if not (item.type == "reasoning" or item.is_a_call)]
    message: Message = {"role": "assistant", "content": "".join(part["content"] for part in said)}
    if turn[0].type == "reasoning":
        message["reasoning_content"] = text_of(turn[0].content or turn[0].summary)
    if calls := [item.as_call() for item in turn if item.is_a_call]:
        message["tool_calls"] = calls
    if pictures := pictures_in(said):
        message[PICTURES] = tuple(pictures)
    return message


def prefix_of(namespace: str) -> str:
    return f"{namespace}." if namespace else ""
