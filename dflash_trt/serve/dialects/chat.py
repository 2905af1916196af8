"""/v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from dflash_trt.base.errors import RequestError
from dflash_trt.base.validation import Foreign, expecting
from dflash_trt.runtime.answer import Update
from dflash_trt.serve.dialects import logprobs
from dflash_trt.serve.dialects.base import Exchange, Reply, TokenLimit
from dflash_trt.serve.dialects.choices import Alternatives, ChoicesCall, ChoicesReply
from dflash_trt.serve.dialects.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Effort,
    Function,
    listed,
    past_call,
    text_of,
    tool_use,
)
from dflash_trt.serve.query import Query
from dflash_trt.text.chat.parsing import Part, Text
from dflash_trt.text.chat.tools import Json, ToolCall, ToolUse
from dflash_trt.text.prompts import Message


class _Called(Foreign):
    name: str
    arguments: str | Json = ""


class _PastCall(Foreign):
    id: str = ""
    function: _Called


class _Message(Foreign):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[_PastCall], listed(MAX_TOOLS)] = Field(default_factory=list)
    tool_call_id: str | None = None

    def for_template(self) -> Message:
        for name in ("function_call", "audio"):
            if (self.model_extra or {}).get(name):
                raise RequestError(f"`{name}` in a message is not supported. Leave it out.", "messages")
        calls = [
            past_call(call.id, call.function.name, call.function.arguments, "messages") for call in self.tool_calls
        ]
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": calls,
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": text_of(self.content, "messages"), **{k: v for k, v in optional.items() if v}}


class _Tool(Foreign):
    type: Literal["function"] = "function"
    function: Function


class _NamedTool(Foreign):
    function: Function


class _Allowed(Foreign):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_NamedTool], listed(MAX_TOOLS)]


class _AllowedTools(Foreign):
    allowed_tools: _Allowed


class ChatCall(ChoicesCall):
    adds_special_tokens = False

    messages: Annotated[list[_Message], listed(MAX_MESSAGES, least=1)]
    tools: Annotated[list[_Tool], listed(MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | _NamedTool | _AllowedTools,
        expecting("none, auto, required, a function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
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
        settings = self.settings() | {
            "max_new_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return Query(
            settings,
            self.n,
            messages=[message.for_template() for message in self.messages],
            use=self._tool_use(),
            effort=self.reasoning_effort,
            continues=self.continue_final_message,
        )

    def reply(self, exchange: Exchange) -> Reply:
        return _ChatReply(exchange, self)

    def _tool_use(self) -> ToolUse:
        tools, choice = [tool.function.tool() for tool in self.tools], self.tool_choice
        if isinstance(choice, _NamedTool):
            return tool_use(tools, "required", False, [choice.function.name])
        if isinstance(choice, _AllowedTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return tool_use(tools, choice.allowed_tools.mode, self.parallel_tool_calls, names)
        return tool_use(tools, choice, self.parallel_tool_calls)


class _ChatReply(ChoicesReply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, exchange: Exchange, call: ChatCall) -> None:
        super().__init__(exchange, call)
        self._parsers, self._calls = list(map(exchange.parser, exchange.jobs)), [0] * len(exchange.jobs)

    def opening(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self.chunk([{"index": index, **role}]) for index in range(len(self._parsers))]

    def piece(self, index: int, update: Update) -> Json | None:
        ending = update.result.finish_reason if update.result else None
        delta = self._delta(index, self._parsers[index].push(update.token_ids, update.text, ending))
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

    def _delta(self, index: int, parts: list[Part]) -> Json:
        """A call is sent whole, since its arguments have their types only once it is complete."""
        reasoning, content = (
            "".join(part.text for part in parts if isinstance(part, Text) and part.kind == kind)
            for kind in ("reasoning", "content")
        )
        calls = []
        for call in (part for part in parts if isinstance(part, ToolCall)):
            function = {"name": call.name, "arguments": call.arguments_text}
            calls.append({"index": self._calls[index], "id": call.id, "type": "function", "function": function})
            self._calls[index] += 1
        return {key: value for key, value in (_texts(reasoning, content) | {"tool_calls": calls}).items() if value}


def _texts(reasoning: str | None, content: str) -> Json:
    """Clients differ in which of the two names they read the reasoning under."""
    return {"content": content, "reasoning": reasoning, "reasoning_content": reasoning}
