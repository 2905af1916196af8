"""/v1/responses, without stored state: each request carries its whole history."""

from collections.abc import Iterator
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import Field

from dflash_trt.base.errors import RequestError
from dflash_trt.base.validation import Foreign, checked_request, expecting
from dflash_trt.serve.dialects.base import Call, Exchange, Reply, TokenLimit, new_id
from dflash_trt.serve.dialects.blocks import Block, BlockReply
from dflash_trt.serve.dialects.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    AnswerFormat,
    Effort,
    Function,
    ToolName,
    listed,
    past_call,
    text_of,
    tool_use,
)
from dflash_trt.serve.query import Query
from dflash_trt.text.chat.tools import Json, Tool, ToolUse
from dflash_trt.text.prompts import Message

# Clients add fields with every release, so unknown ones are ignored. These would change the answer.
_UNSUPPORTED = ("previous_response_id", "conversation", "prompt", "background", "top_logprobs")
# For each kind of block: its item's id, and the names of its content part and of its events.
_NAMES = {
    "reasoning": ("rs_", "reasoning_text"),
    "content": ("msg_", "output_text"),
    "call": ("fc_", "function_call_arguments"),
}


class _Item(Foreign):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Any = None
    summary: Any = None
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: str = ""
    output: Any = None

    @property
    def is_the_models(self) -> bool:
        return self.type in ("reasoning", "function_call") or (self.type == "message" and self.role == "assistant")


class _Tool(Foreign):
    type: str
    name: ToolName | None = None
    tools: Annotated[list["_Tool"], listed(MAX_TOOLS)] = Field(default_factory=list)

    def functions(self, namespace: str = "") -> Iterator[tuple[str, Tool]]:
        """Each with its namespace. Tools that OpenAI's own servers would run, such as web_search, are left out."""
        if self.type in ("custom", "apply_patch", "local_shell", "computer", "computer_use_preview"):
            raise RequestError(f"A `{self.type}` tool is not supported. Describe it as a function.", "tools")
        if self.type == "function":
            function = checked_request(Function, self.model_dump(exclude={"tools"}), "tools")
            yield namespace, function.tool(_prefix(namespace))
        for tool in self.tools:
            yield from tool.functions(self.name or "")


class _ToolChoice(Foreign):
    type: Literal["function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[Function], listed(MAX_TOOLS)] = Field(default_factory=list)


class _Reasoning(Foreign):
    effort: Effort | None = None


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
    reasoning: _Reasoning = _Reasoning()
    text: _TextOptions = _TextOptions()
    max_output_tokens: TokenLimit | None = None

    def query(self) -> Query:
        others = self.model_extra or {}
        for name in filter(others.get, _UNSUPPORTED):
            raise RequestError(f"`{name}` is not supported, and nothing is stored. Send the history as `input`.", name)
        names = ("temperature", "top_p", "top_k", "min_p", "seed", "chat_template_kwargs")
        settings = {name: others.get(name) for name in names}
        settings |= {"max_new_tokens": self.max_output_tokens, "json_schema": self.text.format.enforced_schema()}
        return Query(settings, messages=self._messages(), use=self._tool_use(), effort=self.reasoning.effort)

    def reply(self, exchange: Exchange) -> Reply:
        return _ResponsesReply(exchange, self)

    def functions(self) -> list[tuple[str, Tool]]:
        return [function for tool in self.tools for function in tool.functions()]

    def _tool_use(self) -> ToolUse:
        tools, choice = [tool for _, tool in self.functions()], self.tool_choice
        if isinstance(choice, str):
            return tool_use(tools, choice, self.parallel_tool_calls)
        if choice.type == "function":
            return tool_use(tools, "required", False, [choice.name])
        return tool_use(tools, choice.mode, self.parallel_tool_calls, [tool.name for tool in choice.tools])

    def _messages(self) -> list[Message]:
        items = [{"content": self.input}] if isinstance(self.input, str) else self.input
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in checked_request(_Input, {"input": items}).input:
            if item.is_the_models:
                # One turn of the model comes as several items, of which its reasoning is the first.
                last = messages[-1] if messages else {}
                if last.get("role") != "assistant" or item.type == "reasoning":
                    messages.append({"role": "assistant", "content": ""})
                _add_to_turn(messages[-1], item)
            elif item.type == "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": text_of(item.output, "input")}
                )
            else:
                role = "system" if item.role == "developer" else item.role
                messages.append({"role": role, "content": text_of(item.content, "input")})
        return messages


class _Input(Foreign):
    input: Annotated[list[_Item], listed(MAX_MESSAGES, least=1)]


def _add_to_turn(turn: Message, item: _Item) -> None:
    if item.type == "reasoning":
        turn["reasoning_content"] = text_of(item.content or item.summary, "input")
    elif item.type == "function_call":
        call = past_call(item.call_id, _prefix(item.namespace) + item.name, item.arguments, "input")
        turn.setdefault("tool_calls", []).append(call)
    else:
        turn["content"] += text_of(item.content, "input")


def _prefix(namespace: str) -> str:
    return f"{namespace}." if namespace else ""


class _ResponsesReply(BlockReply):
    def __init__(self, exchange: Exchange, call: ResponsesCall) -> None:
        super().__init__(exchange)
        self._call, self._id, self._numbers = call, new_id("resp_"), count()
        self._namespaces = {tool.name: namespace for namespace, tool in call.functions()}

    def opening(self) -> list[Json]:
        return [self._event(name, response=self._response("in_progress", [])) for name in ("created", "in_progress")]

    def opened(self, block: Block) -> list[Json]:
        added = self._event("output_item.added", output_index=block.index, item=self._item(block, is_done=False))
        return [added] if block.call else [added, self._about(block, "content_part.added", part=_part(block))]

    def grew(self, block: Block, text: str) -> list[Json]:
        return [self._about(block, f"{_NAMES[block.kind][1]}.delta", delta=text, logprobs=[])]

    def closed(self, block: Block) -> list[Json]:
        name = f"{_NAMES[block.kind][1]}.done"
        if block.call:
            events = [self._about(block, name, name=block.call.name, arguments=block.text)]
        else:
            events = [self._about(block, name, text=block.text, logprobs=[])]
            events.append(self._about(block, "content_part.done", part=_part(block)))
        return [*events, self._event("output_item.done", output_index=block.index, item=self._item(block))]

    def closing(self) -> list[Json]:
        response = self.whole()
        return [self._event(response["status"], response=response)]

    def failure(self, error: Json) -> list[Json]:
        reason = {"code": "server_error", "message": error["message"]}
        return [self._event("failed", response=self._response("failed", []) | {"error": reason})]

    def whole(self) -> Json:
        exchange, output = self.exchange, list(map(self._item, self.blocks))
        usage = {
            "input_tokens": exchange.prompt_tokens,
            "input_tokens_details": {"cached_tokens": exchange.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": exchange.new_tokens,
            "output_tokens_details": {"reasoning_tokens": self.parser.reasoning_tokens},
            "total_tokens": exchange.prompt_tokens + exchange.new_tokens,
        }
        if exchange.results[0].finish_reason == "stop":
            return self._response("completed", output) | {"usage": usage}
        cut_off = {"usage": usage, "incomplete_details": {"reason": "max_output_tokens"}}
        return self._response("incomplete", output) | cut_off

    def _response(self, status: str, output: list[Json]) -> Json:
        call, options = self._call, self.exchange.jobs[0].options
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.exchange.created,
            "model": self.exchange.model,
            "status": status,
            "output": output,
            **dict.fromkeys(("error", "incomplete_details", "usage", "metadata")),
            "temperature": options.temperature,
            "top_p": options.top_p,
            "tools": [tool.model_dump(exclude_unset=True) for tool in call.tools],
            **call.model_dump(include={"instructions", "tool_choice", "parallel_tool_calls", "max_output_tokens"}),
        }

    def _item(self, block: Block, is_done: bool = True) -> Json:
        item = {"id": _item_id(block), "status": "completed" if is_done else "in_progress"}
        content = [_part(block)] if is_done else []
        if call := block.call:
            namespace = self._namespaces.get(call.name, "")
            named = {"name": call.name.removeprefix(_prefix(namespace))} | (
                {"namespace": namespace} if namespace else {}
            )
            return item | {"type": "function_call", "call_id": call.id, "arguments": block.text, **named}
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
    return part | {"annotations": [], "logprobs": []} if block.kind == "content" else part
