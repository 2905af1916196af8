"""/v1/messages, which is Anthropic's dialect."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from dflash_trt.base.errors import RequestError
from dflash_trt.base.options import MAX_TOOLS
from dflash_trt.base.validation import Foreign, checked_request
from dflash_trt.serve.dialects.base import Call, Exchange, Reply, TokenLimit, new_id
from dflash_trt.serve.dialects.blocks import Block, BlockReply
from dflash_trt.serve.dialects.content import as_json, content_of, require_readable_question
from dflash_trt.serve.dialects.conversation import (
    MAX_MESSAGES,
    AnswerFormat,
    Effort,
    ThinkingSwitch,
    listed,
)
from dflash_trt.serve.query import Query, Thinking
from dflash_trt.text.chat.history import past_call
from dflash_trt.text.chat.offers import ToolName, tool_use
from dflash_trt.text.chat.tools import Json, Tool, ToolUse
from dflash_trt.text.prompts import Message

# Clients add fields with every release, so unknown ones are ignored. These would change the answer.
_UNSUPPORTED = ("mcp_servers", "container", "compaction", "thread", "resumption")
# The client runs these tools, but only Anthropic's own models know their parameters.
_UNDESCRIBED_TOOLS = ("bash_", "text_editor_", "memory_", "computer_", "browser_")
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class _Block(Foreign):
    type: str
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Any = None

    def result(self) -> Message:
        others = self.model_extra or {}
        has_failed = others.get("is_error") or others.get("status") == "failed"
        return content_of(self.content, prefix="Error: " if has_failed else "")


def _as_blocks(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_Blocks = Annotated[list[_Block], listed(MAX_MESSAGES), BeforeValidator(_as_blocks)]


def _as_parts(blocks: list[_Block]) -> list[Json]:
    return [block.model_dump(exclude_unset=True) for block in blocks]


class _Message(Foreign):
    role: Literal["system", "user", "assistant"]
    content: _Blocks = Field(default_factory=list)

    def for_template(self) -> Iterator[Message]:
        """Yield this message as a template's turns. Each tool result inside the user's message becomes a turn."""
        results, calls, thoughts = (self.blocks_of(kind) for kind in ("tool_result", "tool_use", "thinking"))
        for block in results:
            yield {"role": "tool", "tool_call_id": block.tool_use_id, **block.result()}
        handled = ("tool_result", "tool_use", "thinking", "redacted_thinking")
        rest = [block for block in self.content if block.type not in handled]
        optional = {
            "tool_calls": [past_call(block.id, block.name, block.input) for block in calls],
            "reasoning_content": "".join(block.thinking for block in thoughts),
        }
        if rest or not results:
            yield {"role": self.role, **content_of(_as_parts(rest)), **{k: v for k, v in optional.items() if v}}

    def blocks_of(self, kind: str) -> list[_Block]:
        return [block for block in self.content if block.type == kind]


class _Tool(Foreign):
    type: str = "custom"  # any other is one that Anthropic's own servers define
    name: ToolName | None = None  # a set of tools has none
    description: str = ""
    input_schema: Json = Field(default_factory=dict)
    input_examples: Any = None
    strict: bool = False

    def tool(self) -> Tool:
        if self.name is None:
            raise RequestError("Each of the `tools` needs a `name`. Add it.", "tools")
        examples = f"\nExamples of its input: {as_json(self.input_examples)}" if self.input_examples else ""
        return Tool(self.name, self.description + examples, self.input_schema, self.strict)


class _ChangedTool(Foreign):
    """What a `tool_addition` or a `tool_removal` in the history refers to."""

    name: str | None = None
    definition: _Tool | None = None


class _ToolChoice(Foreign):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _OutputConfig(Foreign):
    effort: Effort | None = None
    format: AnswerFormat | None = None


class MessagesCall(Call):
    messages: Annotated[list[_Message], listed(MAX_MESSAGES, least=1)]
    system: _Blocks = Field(default_factory=list)
    tools: Annotated[list[_Tool], listed(MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: ThinkingSwitch = ThinkingSwitch()
    output_config: _OutputConfig = _OutputConfig()
    output_format: AnswerFormat = AnswerFormat()
    max_tokens: TokenLimit | None = None

    def query(self) -> Query:
        others = self.model_extra or {}
        for name in filter(others.get, _UNSUPPORTED):
            raise RequestError(f"`{name}` is not supported. Leave it out.", name)
        settings = self.sampling()
        schema = (self.output_config.format or self.output_format).enforced_schema()
        stop = others.get("stop_sequences", settings["stop"])
        settings |= {"max_new_tokens": self.max_tokens, "stop": stop, "json_schema": schema}
        # A message with a tool's result is the agent's own, and the next one may be the user's again.
        turns = [("assistant" if m.blocks_of("tool_result") else m.role, _as_parts(m.content)) for m in self.messages]
        continues = self.messages[-1].role == "assistant"
        require_readable_question(turns, "messages", continues)
        messages = [turn for message in self.messages for turn in message.for_template()]
        if self.system:
            messages.insert(0, {"role": "system", **content_of(_as_parts(self.system))})
        # Its effort counts only where the model would think anyway.
        thinking = self.thinking.thinking().or_else(
            Thinking(None, self.output_config.effort, self.thinking_token_budget)
        )
        return Query(settings, messages=messages, use=self._tool_use(), thinking=thinking, continues=continues)

    def reply(self, exchange: Exchange) -> Reply:
        return _MessagesReply(exchange)

    def _tool_use(self) -> ToolUse:
        defined, withdrawn = self._tools_after_the_history()
        for kind in (tool.type for tool in defined if tool.type.startswith(_UNDESCRIBED_TOOLS)):
            raise RequestError(f"A `{kind:.40}` tool is not supported. Describe it with an `input_schema`.", "tools")
        tools = [tool.tool() for tool in defined if tool.type == "custom"]
        choice = self.tool_choice
        if choice.type == "tool" and choice.name in withdrawn:
            raise RequestError("`tool_choice` names a tool that the history withdraws. Choose another.", "tool_choice")
        if choice.type == "tool":
            return tool_use(tools, "required", False, [choice.name])
        mode = "required" if choice.type == "any" else choice.type
        allowed = {tool.name for tool in tools} - withdrawn
        return tool_use(tools, mode, not choice.disable_parallel_tool_use, allowed)

    def _tools_after_the_history(self) -> tuple[list[_Tool], set[str | None]]:
        """Give the tools, and the names of those that are withdrawn. These stay in the prompt, and so in the cache."""
        added, withdrawn = dict[str | None, _Tool](), set[str | None]()
        for block in (block for message in self.messages for block in message.content):
            if block.type in ("tool_addition", "tool_removal"):
                changed = checked_request(_ChangedTool, (block.model_extra or {}).get("tool"), "messages")
                name = (changed.definition or changed).name
                if changed.definition:
                    added[name] = changed.definition
                if block.type == "tool_removal":
                    withdrawn.add(name)
                else:
                    withdrawn.discard(name)
        return [tool for tool in self.tools if tool.name not in added] + list(added.values()), withdrawn


class _MessagesReply(BlockReply):
    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": exchange.model}

    def opening(self) -> list[Json]:
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return [{"type": "message_start", "message": message}]

    def heartbeat(self) -> list[Json]:
        """Give a ping. The opening holds the count of cached tokens, so it cannot come before that is known."""
        return super().heartbeat() if self.exchange.has_begun else [self.sign_of_life()]

    def sign_of_life(self) -> Json:
        return {"type": "ping"}

    def opened(self, block: Block) -> list[Json]:
        empty: Json = _content(block) | ({"input": {}} if block.call else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def grew(self, block: Block, text: str) -> list[Json]:
        kind, key = _DELTAS[block.kind]
        return [{"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}]

    def closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def closing(self) -> list[Json]:
        return [{"type": "message_delta", "delta": self._ending(), "usage": self._usage()}, {"type": "message_stop"}]

    def failure(self, error: Json) -> list[Json]:
        return [{"type": "error", "error": error}]

    def whole(self) -> Json:
        return self._head | {"content": list(map(_content, self.blocks)), **self._ending(), "usage": self._usage()}

    def _ending(self) -> Json:
        reason = "tool_use" if any(block.call for block in self.blocks) else "end_turn"
        if self.exchange.results[0].finish_reason == "length":
            reason = "max_tokens"
        stop = self.exchange.results[0].stop_string
        return {"stop_reason": "stop_sequence" if stop else reason, "stop_sequence": stop}

    def _usage(self) -> Json:
        """Give the token counts. Unlike OpenAI's, these input tokens leave out the cached ones."""
        exchange = self.exchange
        return {
            "input_tokens": exchange.prompt_tokens - exchange.cached_tokens,
            "cache_read_input_tokens": exchange.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": exchange.new_tokens,
        }


def _content(block: Block) -> Json:
    if call := block.call:
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
