"""The parts of a chat request that all dialects spell much alike: text, tools, past calls and the answer's format."""

from collections.abc import Collection, Iterable
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from dflash_trt.base.errors import DFlashError, RequestError
from dflash_trt.base.files import parse_json
from dflash_trt.base.validation import Foreign
from dflash_trt.text.chat.tools import Json, Tool, ToolCall, ToolUse

MAX_MESSAGES, MAX_TOOLS = 8192, 512

ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def listed(most: int, least: int = 0) -> Any:
    """A list whose check ends at its first fault, and at its limit."""
    return Field(min_length=least, max_length=most, fail_fast=True)


def text_of(content: object, field: str) -> str:
    """Content is text, or a list of parts that hold text."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise RequestError(f"Content in `{field}` must be a string or a list of text parts.", field)
    texts = [part.get("text", part.get("refusal", part.get("tool_name"))) for part in content]
    for part, text in zip(content, texts, strict=True):
        if not isinstance(text, str):
            raise RequestError(
                f"`{field}` has a part of type {part.get('type')!r:.40}. This server reads only text, "
                "so leave out images, audio and files.",
                field,
            )
    return "\n".join(texts)


class Function(Foreign):
    name: ToolName
    description: str = ""
    parameters: Json = Field(default_factory=dict)
    strict: bool = False

    def tool(self, prefix: str = "") -> Tool:
        return Tool(prefix + self.name, self.description, self.parameters, self.strict)


def tool_use(
    tools: Iterable[Tool], mode: str, parallel: bool, allowed: Collection[str | None] | None = None
) -> ToolUse:
    """`mode` is auto, required or none. Only the tools that are `allowed` may be called, if that is given."""
    tools = tuple(tools)
    names = {tool.name for tool in tools}
    if not len(names) == len(tools) <= MAX_TOOLS:
        raise RequestError(f"Give up to {MAX_TOOLS} tools, each with a name of its own.", "tools")
    if unknown := [name for name in allowed or () if name not in names]:
        raise RequestError(f"`tool_choice` names {unknown[0]!r:.80}, which is not one of the `tools`.", "tool_choice")
    usable = tuple(tool for tool in tools if mode != "none" and (allowed is None or tool.name in allowed))
    if mode == "required" and not usable:
        raise RequestError("`tool_choice` requires a call, but there is no tool to call. Give `tools`.", "tool_choice")
    return ToolUse(tools, usable, mode == "required", parallel)


def past_call(id: str, name: str, arguments: str | Json, field: str) -> Json:
    """Templates take the arguments as an object, and OpenAI's clients send them as text."""
    try:
        parsed = (
            parse_json(arguments or "{}", f"The arguments of {name:.80}") if isinstance(arguments, str) else arguments
        )
    except DFlashError as error:
        raise RequestError(str(error), field) from None
    if not isinstance(parsed, dict):
        raise RequestError(f"The arguments of {name:.80} must be a JSON object.", field)
    return ToolCall(id, name, parsed).for_template()


class AnswerFormat(Foreign):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(default=None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, values: Any) -> Any:
        """Chat completions nest the schema one level deeper than the other dialects."""
        if isinstance(values, dict) and isinstance(nested := values.get("json_schema"), dict):
            return {"type": values.get("type"), "schema": nested.get("schema")}
        return values

    @model_validator(mode="after")
    def _has_its_schema(self) -> "AnswerFormat":
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("It should have a `schema`")
        return self

    def enforced_schema(self) -> Json | None:
        return {"text": None, "json_object": {"type": "object"}, "json_schema": self.json_schema}[self.type]
