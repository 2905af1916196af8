"""The tools that a request offers, checked."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any

from pydantic import AliasChoices, Field

from dflash_trt.base.errors import RequestError
from dflash_trt.base.options import MAX_TOOLS
from dflash_trt.base.validation import Foreign, checked_request
from dflash_trt.text.chat.tools import Json, Tool, ToolCall, ToolUse

ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class Function(Foreign):
    name: ToolName
    description: str = ""
    parameters: Json = Field(default_factory=dict, validation_alias=AliasChoices("parameters", "input_schema"))
    strict: bool = False

    def tool(self, prefix: str = "") -> Tool:
        return Tool(prefix + self.name, self.description, self.parameters, self.strict)


class CustomTool(Foreign):
    """A tool that takes a single text, which OpenAI calls custom. The model sees a function with one parameter."""

    name: ToolName
    description: str = ""
    format: Json = Field(default_factory=dict)

    def tool(self, prefix: str = "") -> Tool:
        grammar = self.format.get("grammar", self.format)
        definition = grammar.get("definition") if isinstance(grammar, dict) else None
        about = f"The tool's whole input, by this grammar:\n{definition}" if definition else "The tool's whole input."
        parameters = {"properties": {"input": {"type": "string", "description": about}}, "required": ["input"]}
        return Tool(prefix + self.name, self.description, parameters, is_custom=True)


def custom_input(call: ToolCall, use: ToolUse) -> str | None:
    """Give a custom tool's input, or None for another tool's call. Arguments that are not one text come as JSON."""
    if not (call.name in use.by_name and use.by_name[call.name].is_custom):
        return None
    values = list(call.arguments.values())
    return values[0] if len(values) == 1 and isinstance(values[0], str) else call.arguments_text


def tool_use(
    tools: Iterable[Tool], mode: str, parallel: bool, allowed: Collection[str | None] | None = None
) -> ToolUse:
    """Check a request's tools. `mode` is auto, required or none. If `allowed` is given, only those may be called."""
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


def offered(tools: Sequence[Mapping[str, Any]] | None) -> ToolUse:
    """Check the tools of `Options`. Each is OpenAI's description of a function, with or without its wrapper."""
    functions = (checked_request(Function, tool.get("function", dict(tool)), "tools") for tool in tools or ())
    return tool_use((function.tool() for function in functions), "auto", parallel=True)
