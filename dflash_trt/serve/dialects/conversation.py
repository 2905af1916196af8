"""The parts of a chat request that all dialects spell much alike: text, thinking and the answer's format."""

import json
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from dflash_trt.base.errors import RequestError
from dflash_trt.base.validation import Foreign
from dflash_trt.serve.query import Thinking
from dflash_trt.text.chat.tools import Json

MAX_MESSAGES = 8192

Budget = Annotated[int, Field(ge=-1, lt=2**31)]  # of tokens for thinking, where -1 is no limit
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def listed(most: int, least: int = 0) -> Any:
    """A list whose check ends at its first fault, and at its limit."""
    return Field(min_length=least, max_length=most, fail_fast=True)


def text_of(content: object) -> str:
    """Content is text, or a list of parts. What is not text leaves a note, since it stays in the history for good."""
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(_note_for(part) if (text := _text_in(part)) is None else text for part in _parts_of(content))


def require_only_text(content: object, field: str) -> None:
    """For the message that the user has just written, and can still change."""
    if not (isinstance(content, str | None) or (isinstance(content, list) and all(map(_is_an_object, content)))):
        raise RequestError(f"Content in `{field}` must be a string or a list of text parts.", field)
    for part in content if isinstance(content, list) else ():
        if _text_in(part) is None:
            raise RequestError(
                f"`{field}` has a part of type {part.get('type')!r:.40}. This server reads only text, "
                "so leave out images, audio and files.",
                field,
            )


def _is_an_object(part: object) -> bool:
    return isinstance(part, dict)


def _parts_of(content: object) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _text_in(part: object) -> str | None:
    text = part.get("text", part.get("refusal", part.get("tool_name"))) if isinstance(part, dict) else part
    return text if isinstance(text, str) else None


def _note_for(part: object) -> str:
    """A value with no type is a tool's result as JSON."""
    if not (isinstance(part, dict) and "type" in part):
        return json.dumps(part, ensure_ascii=False)
    return f"[A part of type {part['type']!s:.40} stood here. It cannot be shown, since this model is given only text.]"


class ThinkingSwitch(Foreign):
    """Anthropic's `thinking` and OpenAI's `reasoning`, with what other providers add to them."""

    type: str | None = None
    enabled: bool | None = None
    effort: Effort | None = None
    budget_tokens: Budget | None = None
    max_tokens: Budget | None = None

    def thinking(self) -> Thinking:
        """The type `adaptive` leaves it to the server."""
        is_on = {"enabled": True, "disabled": False}.get(self.type or "", self.enabled)
        budget = self.max_tokens if self.budget_tokens is None else self.budget_tokens
        return Thinking(is_on, budget=budget).or_else(Thinking.at(self.effort))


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
