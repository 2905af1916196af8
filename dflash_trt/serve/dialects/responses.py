"""/v1/responses, without stored state: each request carries its whole history."""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from dflash_trt.base.errors import RequestError
from dflash_trt.base.options import MAX_TOOLS
from dflash_trt.base.validation import Foreign, checked_request, expecting
from dflash_trt.runtime.answer import Update
from dflash_trt.serve.dialects.base import Call, Exchange, Reply, TokenLimit, named_events, new_id
from dflash_trt.serve.dialects.blocks import Block, BlockReply
from dflash_trt.serve.dialects.choices import Alternatives
from dflash_trt.serve.dialects.content import as_json
from dflash_trt.serve.dialects.conversation import AnswerFormat, ThinkingSwitch, listed
from dflash_trt.serve.dialects.items import Item, as_messages, items_of, prefix_of
from dflash_trt.serve.dialects.logprobs import ForText
from dflash_trt.serve.query import Query, Thinking
from dflash_trt.text.chat.offers import CustomTool, Function, ToolName, tool_use
from dflash_trt.text.chat.tools import Json, Tool, ToolUse
from dflash_trt.text.prompts import Message

# Clients add fields with every release, so unknown ones are ignored. These would change the answer.
_NEED_STATE = ("previous_response_id", "conversation", "prompt", "background", "background_options")
_UNSUPPORTED = ("moderation",)
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded", "context_length_exceeded": "context_length_exceeded"}
# For each kind of block: its item's id, and the names of its content part and of its events.
_NAMES = {
    "reasoning": ("rs_", "reasoning_text"),
    "content": ("msg_", "output_text"),
    "call": ("fc_", "function_call_arguments"),
    "custom": ("ctc_", "custom_tool_call_input"),
}


class _Tool(Foreign):
    type: str
    name: ToolName | None = None
    description: str = ""
    output_schema: Any = None
    tools: Annotated[list["_Tool"], listed(MAX_TOOLS)] = Field(default_factory=list)

    def functions(self, namespace: str = "") -> Iterator[tuple[str, Tool]]:
        """Yield each tool with its namespace, except those that OpenAI's servers would run, such as web_search."""
        if self.type in ("apply_patch", "local_shell", "shell", "computer", "computer_use_preview"):
            raise RequestError(f"A `{self.type}` tool is not supported. Describe it as a function.", "tools")
        if self.type in ("function", "custom"):
            kind: Any = Function if self.type == "function" else CustomTool
            function = checked_request(kind, self.model_dump(exclude={"tools"}), "tools")
            output = self.output_schema and f"Its output has this schema: {as_json(self.output_schema)}"
            yield namespace, _with_remark(function.tool(prefix_of(namespace)), output)
        members = (member for tool in self.tools for member in tool.functions(self.name or ""))
        if first := next(members, None):  # templates know no namespaces, and once is enough
            within, tool = first
            about = self.description and f"About all tools in {self.name}: {self.description}"
            yield within, _with_remark(tool, about)
        yield from members


def _with_remark(tool: Tool, remark: str | None) -> Tool:
    return replace(tool, description=f"{tool.description}\n{remark}".lstrip()) if remark else tool


class _ToolChoice(Foreign):
    type: Literal["function", "custom", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Function], listed(MAX_TOOLS)] = Field(default_factory=list)


class _TextOptions(Foreign):
    format: AnswerFormat = AnswerFormat()


class ResponsesCall(Call):
    input: Any
    instructions: str | None = None
    tools: Annotated[list[_Tool], listed(MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Annotated[
        Literal["none", "auto", "required"] | _ToolChoice,
        expecting("none, auto, required, a function or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ThinkingSwitch = ThinkingSwitch()
    text: _TextOptions = _TextOptions()
    max_output_tokens: TokenLimit | None = None
    include: Annotated[list[str], listed(64)] = Field(default_factory=list)
    top_logprobs: Alternatives = 0
    truncation: Literal["auto", "disabled"] = "disabled"

    def query(self) -> Query:
        others = self.model_extra or {}
        for name in filter(others.get, _NEED_STATE):
            raise RequestError(f"`{name}` is not supported, and nothing is stored. Send the history as `input`.", name)
        for name in filter(others.get, _UNSUPPORTED):
            raise RequestError(f"`{name}` is not supported. Leave it out.", name)
        settings = self.sampling()
        settings |= {"max_new_tokens": self.max_output_tokens, "json_schema": self.text.format.enforced_schema()}
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            settings["logprobs"] = self.top_logprobs
        system: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        thinking = Thinking(budget=self.thinking_token_budget).or_else(self.reasoning.thinking())
        messages, truncates = system + as_messages(self._items), self.truncation == "auto"
        return Query(settings, messages=messages, use=self._tool_use(), thinking=thinking, truncates=truncates)

    def overflow_as_a_stream(self, error: Json) -> str | None:
        """Give a `response.failed` event. Codex shortens its history only after that, and not after a 400."""
        response = self.as_response(new_id("resp_"), int(time.time()), self.model or "", "failed")
        response["error"] = {"code": error["code"], "message": error["message"]}
        return named_events([{"type": "response.failed", "sequence_number": 0, "response": response}])

    def as_response(self, id: str, created: int, model: str, status: str) -> Json:
        return {
            "id": id,
            "object": "response",
            "created_at": created,
            "model": model,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage", "metadata")),
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools],
            "truncation": self.truncation,
            **self.model_dump(include={"instructions", "tool_choice", "parallel_tool_calls", "max_output_tokens"}),
        }

    @cached_property
    def _items(self) -> list[Item]:
        return items_of(self.input)

    def reply(self, exchange: Exchange) -> Reply:
        return _ResponsesReply(exchange, self)

    def functions(self) -> list[tuple[str, Tool]]:
        """List the tools with their namespaces. Those that the history adds come last, and replace any namesake."""
        added = (item.tools or [] for item in self._items if item.type in ("additional_tools", "tool_search_output"))
        later = [checked_request(_Tool, {"type": "namespace", "tools": tools}, "input") for tools in added]
        functions = [function for tool in self.tools for function in tool.functions()]
        replacing = {pair[1].name: pair for tool in later for pair in tool.functions()}
        return [pair for pair in functions if pair[1].name not in replacing] + list(replacing.values())

    def _tool_use(self) -> ToolUse:
        tools, choice = [tool for _, tool in self.functions()], self.tool_choice
        if isinstance(choice, str):
            return tool_use(tools, choice, self.parallel_tool_calls)
        if choice.type != "allowed_tools":
            return tool_use(tools, "required", False, [choice.name])
        return tool_use(tools, choice.mode, self.parallel_tool_calls, [tool.name for tool in choice.tools])


class _ResponsesReply(BlockReply):
    def __init__(self, exchange: Exchange, call: ResponsesCall) -> None:
        super().__init__(exchange)
        self._call, self._id, self._numbers = call, new_id("resp_"), count()
        self._namespaces = {tool.name: namespace for namespace, tool in call.functions()}

    @cached_property
    def _logprobs(self) -> ForText:
        return ForText(self.exchange.chat.tokenizer, self.exchange.jobs[0].stop_ids)

    def opening(self) -> list[Json]:
        return [self._event(name, response=self._response("in_progress", [])) for name in ("created", "in_progress")]

    def sign_of_life(self) -> Json:
        return self._event("in_progress", response=self._response("in_progress", []))

    def opened(self, block: Block) -> list[Json]:
        added = self._event("output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        return [added] if block.call else [added, self._about(block, "content_part.added", part=_part(block))]

    def add(self, index: int, update: Update) -> list[Json]:
        self._logprobs.add(update.token_ids, update.logprobs)
        return super().add(index, update)

    def grew(self, block: Block, text: str) -> list[Json]:
        new = self._logprobs.take(text) if block.kind == "content" else []
        block.logprobs += new
        return [self._about(block, f"{_NAMES[block.kind][1]}.delta", delta=text, logprobs=new)]

    def closed(self, block: Block) -> list[Json]:
        name = f"{_NAMES[block.kind][1]}.done"
        if block.call:
            events = [self._about(block, name, name=block.call.name, **_given_to_the_tool(block))]
        else:
            events = [self._about(block, name, text=block.text, logprobs=block.logprobs)]
            events.append(self._about(block, "content_part.done", part=_part(block)))
        return [*events, self._event("output_item.done", output_index=block.index, item=self._item(block))]

    def closing(self) -> list[Json]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def failure(self, error: Json) -> list[Json]:
        reason = {"code": _ERROR_CODES.get(error["code"], "server_error"), "message": error["message"]}
        return [self._event("failed", response=self._response("failed", []) | {"error": reason})]

    def whole(self) -> Json:
        exchange, output = self.exchange, list(map(self._item, self.blocks))
        usage = {
            "input_tokens": exchange.prompt_tokens,
            "input_tokens_details": {"cached_tokens": exchange.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": exchange.new_tokens,
            "output_tokens_details": {"reasoning_tokens": exchange.reasoning_tokens},
            "total_tokens": exchange.prompt_tokens + exchange.new_tokens,
        }
        if exchange.results[0].finish_reason == "stop":
            return self._response("completed", output) | {"usage": usage}
        cut_off = {"usage": usage, "incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("incomplete", output) | cut_off

    def _response(self, status: str, output: list[Json]) -> Json:
        exchange = self.exchange
        settings = vars(exchange.jobs[0].options) if exchange.jobs else exchange.query.settings
        response = self._call.as_response(self._id, exchange.created, exchange.model, status)
        return response | {"output": output, "temperature": settings["temperature"], "top_p": settings["top_p"]}

    def _item(self, block: Block, is_done: bool = True) -> Json:
        status = "incomplete" if block.is_cut_off else "completed" if is_done else "in_progress"
        item = {"id": _item_id(block), "status": status}
        content = [_part(block)] if is_done else []
        if call := block.call:
            namespace = self._namespaces.get(call.name, "")
            named = {"name": call.name.removeprefix(prefix_of(namespace))} | (
                {"namespace": namespace} if namespace else {}
            )
            kind = "custom_tool_call" if block.kind == "custom" else "function_call"
            return item | {"type": kind, "call_id": call.id, **_given_to_the_tool(block), **named}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _about(self, block: Block, kind: str, /, **fields: Any) -> Json:
        return self._event(kind, item_id=_item_id(block), output_index=block.index, content_index=0, **fields)

    def _event(self, kind: str, /, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _item_id(block: Block) -> str:
    return _NAMES[block.kind][0] + block.id


def _part(block: Block) -> Json:
    part = {"type": _NAMES[block.kind][1], "text": block.text}
    return part | {"annotations": [], "logprobs": list(block.logprobs)} if block.kind == "content" else part


def _given_to_the_tool(block: Block) -> Json:
    return {"input" if block.kind == "custom" else "arguments": block.text}
