"""The parts of a chat request that all dialects spell much alike: thinking and the answer's format."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from dflash_trt.base.validation import Foreign
from dflash_trt.serve.query import Thinking
from dflash_trt.text.chat.tools import Json

MAX_MESSAGES = 8192

Budget = Annotated[int, Field(ge=-1, lt=2**31)]  # of tokens for thinking, where -1 is no limit
Effort = Annotated[
    Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"],
    BeforeValidator(lambda effort: "none" if effort == "off" else effort),  # as Qwen4 calls it
]


def listed(most: int, least: int = 0) -> Any:
    """Give the field for a list whose check ends at its first fault, and at its limit."""
    return Field(min_length=least, max_length=most, fail_fast=True)


class ThinkingSwitch(Foreign):
    """Anthropic's `thinking` and OpenAI's `reasoning`, with what other providers add to them."""

    type: str | None = None
    enabled: bool | None = None
    effort: Effort | None = None
    budget_tokens: Budget | None = None
    max_tokens: Budget | None = None

    def thinking(self) -> Thinking:
        """Give what this says about reasoning. The type `adaptive` leaves it to the server."""
        is_on = {"enabled": True, "disabled": False}.get(self.type or "", self.enabled)
        budget = self.max_tokens if self.budget_tokens is None else self.budget_tokens
        return Thinking(is_on, budget=budget).or_else(Thinking.at(self.effort))


class AnswerFormat(Foreign):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Json | None = Field(default=None, alias="schema")

    @model_validator(mode="before")
    @classmethod
    def _flattened(cls, values: Any) -> Any:
        """Lift the schema out of `json_schema`, since chat completions nest it deeper than the other dialects."""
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
