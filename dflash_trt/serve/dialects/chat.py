"""/v1/chat/completions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from dflash_trt.base.errors import RequestError
from dflash_trt.base.options import MAX_TOOLS
from dflash_trt.base.validation import Foreign, expecting
from dflash_trt.runtime.answer import Update
from dflash_trt.serve.dialects import logprobs
from dflash_trt.serve.dialects.base import Exchange, Reply, TokenLimit
from dflash_trt.serve.dialects.choices import Alternatives, ChoicesCall, ChoicesReply
from dflash_trt.serve.dialects.content import content_of, require_readable_question, text_of
from dflash_trt.serve.dialects.conversation import (
    MAX_MESSAGES,
    Effort,
    ThinkingSwitch,
    listed,
)
from dflash_trt.serve.query import Query, Thinking
from dflash_trt.text.chat.history import past_call
from dflash_trt.text.chat.offers import CustomTool, Function, custom_input, tool_use
from dflash_trt.text.chat.tools import Json, Tool, ToolUse
from dflash_trt.text.prompts import TEMPLATE_ROLES, Message


class _Called(Foreign):
    name: str = ""
    arguments: Any = ""
    input: Any = ""  # of a custom tool


class _PastCall(Foreign):
    id: str = ""
    function: _Called = _Called()
    custom: _Called | None = None

    def for_template(self) -> Json:
        if self.custom:
            return past_call(self.id, self.custom.name, {"input": self.custom.input})
        return past_call(self.id, self.function.name, self.function.arguments)


class _Message(Foreign):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None
    refusal: Any = None
    audio: Any = None
    name: str | None = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Annotated[list[_PastCall], listed(MAX_TOOLS)] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: _Called | None = None  # the older form of a call, whose result has the role `function`

    @property
    def template_role(self) -> str:
        return TEMPLATE_ROLES.get(self.role, self.role)

    def for_template(self) -> Message:
        calls = [*self.tool_calls, *([_PastCall(function=self.function_call)] if self.function_call else [])]
        optional = {
            "name": self.name,
            "reasoning_content": text_of(self.reasoning_content or self.reasoning),
            "tool_calls": [call.for_template() for call in calls],
            "tool_call_id": self.tool_call_id,
        }
        return {
            "role": self.template_role,
            **content_of(self.content, self.refusal, self.audio and {"type": "audio"}),
            **{k: v for k, v in optional.items() if v},
        }


class _Tool(Foreign):
    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: CustomTool | None = None

    @model_validator(mode="after")
    def _is_described(self) -> "_Tool":
        if getattr(self, self.type) is None:
            raise ValueError(f"It should have a `{self.type}`")
        return self

    def tool(self) -> Tool:
        return getattr(self, self.type).tool()


class _Allowed(Foreign):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_Tool], listed(MAX_TOOLS)]


class _AllowedTools(Foreign):
    allowed_tools: _Allowed


_Switch = Annotated[ThinkingSwitch, BeforeValidator(lambda given: {"enabled": given} if type(given) is bool else given)]


class ChatCall(ChoicesCall):
    adds_special_tokens = False

    messages: Annotated[list[_Message], listed(MAX_MESSAGES, least=1)]
    tools: Annotated[list[_Tool], listed(MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | _Tool | _AllowedTools,
        expecting("none, auto, required, a function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    # As other providers spell it.
    enable_thinking: bool | None = None
    thinking: _Switch = ThinkingSwitch()
    reasoning: _Switch = ThinkingSwitch()
    continue_final_message: bool = False
    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: Json = Field(default_factory=dict)

    def query(self) -> Query:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        if self.continue_final_message:  # vLLM wants this turned off with it
            (self.model_extra or {}).pop("add_generation_prompt", None)
        turns = [(message.template_role, message.content) for message in self.messages]
        require_readable_question(turns, "messages", self.continue_final_message)
        thinking = Thinking(self.enable_thinking, budget=self.thinking_token_budget)
        for other in (self.thinking.thinking(), Thinking.at(self.reasoning_effort), self.reasoning.thinking()):
            thinking = thinking.or_else(other)
        settings = self.settings() | {
            "max_new_tokens": self.max_completion_tokens or (None if self.max_tokens == -1 else self.max_tokens),
            "logprobs": self.top_logprobs if self.logprobs else None,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return Query(
            settings,
            self.n,
            messages=[message.for_template() for message in self.messages],
            use=self._tool_use(),
            thinking=thinking,
            continues=self.continue_final_message,
        )

    def reply(self, exchange: Exchange) -> Reply:
        return _ChatReply(exchange, self)

    def _tool_use(self) -> ToolUse:
        tools, choice = [tool.tool() for tool in self.tools], self.tool_choice
        if isinstance(choice, _Tool):
            return tool_use(tools, "required", False, [choice.tool().name])
        if isinstance(choice, _AllowedTools):
            names = [tool.tool().name for tool in choice.allowed_tools.tools]
            return tool_use(tools, choice.allowed_tools.mode, self.parallel_tool_calls, names)
        return tool_use(tools, choice, self.parallel_tool_calls)


class _ChatReply(ChoicesReply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    nothing: ClassVar[Json] = {"delta": {}}

    def __init__(self, exchange: Exchange, call: ChatCall) -> None:
        super().__init__(exchange, call)
        self._calls = [0] * exchange.choices

    def opening(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self.chunk([{"index": index, **role}]) for index in range(len(self._calls))]

    def piece(self, index: int, update: Update) -> Json | None:
        ending = update.result.finish_reason if update.result else None
        delta = self._delta(index, update)
        if not (delta or update.logprobs or ending):
            return None
        tokenizer = self.exchange.chat.tokenizer
        return {
            "delta": delta,
            "logprobs": logprobs.for_chat(tokenizer, update.token_ids, update.logprobs) if update.logprobs else None,
            "finish_reason": "tool_calls" if ending == "stop" and self._calls[index] else ending,
        }

    def joined(self, pieces: list[Json]) -> Json:
        deltas = [piece["delta"] for piece in pieces]
        reasoning, content = ("".join(delta.get(key, "") for delta in deltas) for key in ("reasoning", "content"))
        message = {"role": "assistant", "refusal": None, **_texts(reasoning or None, content)}
        if calls := [call for delta in deltas for call in delta.get("tool_calls", ())]:
            whole_calls = [{key: value for key, value in call.items() if key != "index"} for call in calls]
            message |= {"content": content or None, "tool_calls": whole_calls}
        return {"message": message}

    def whole(self) -> Json:
        return super().whole() | self.scored_prompt(0)

    def _delta(self, index: int, update: Update) -> Json:
        """Give an update's delta. A call is sent whole, since its arguments have their types only once complete."""
        calls = []
        for call in update.tool_calls:
            body = {"type": "function", "function": {"name": call.name, "arguments": call.arguments_text}}
            if (text := custom_input(call, self.exchange.query.use)) is not None:
                body = {"type": "custom", "custom": {"name": call.name, "input": text}}
            calls.append({"index": self._calls[index], "id": call.id, **body})
            self._calls[index] += 1
        delta = _texts(update.reasoning, update.content) | {"tool_calls": calls}
        return {key: value for key, value in delta.items() if value}


def _texts(reasoning: str | None, content: str) -> Json:
    """Give a message's text fields, with the reasoning under both names, since clients differ in which they read."""
    return {"content": content, "reasoning": reasoning, "reasoning_content": reasoning}
