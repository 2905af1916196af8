"""A conversation as a prompt. Probes show a template's habits, and what it still refuses is put more plainly."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from dflash_trt.base.errors import RequestError
from dflash_trt.text.chat import history
from dflash_trt.text.chat.formats import Format, Harmony, Muse
from dflash_trt.text.chat.tools import Json, Tool, ToolCall, types_of
from dflash_trt.text.prompts import Message
from dflash_trt.text.tokenizer import Tokenizer, require_unicode

_QUESTION = {"role": "user", "content": "probe question"}
_TOOL = Tool("probe", "probe description", {"properties": {"a": {"type": "string", "description": ""}}})
_EFFORT_OPTIONS = ("reasoning_effort", "reasoning_strength")
_LEVELS = {"none": "low", "minimal": "low", "max": "xhigh"}

Rewrite = Callable[[list[Message]], Iterator[Message]]


class Prompter:
    def __init__(self, tokenizer: Tokenizer, template: str, format: Format) -> None:
        self._tokenizer, self._template, self._format = tokenizer, template, format
        self._knows_tools = "tools" in template

    def encode(
        self, messages: list[Message], tools: Sequence[Tool], options: Mapping[str, Any], keep_text: bool
    ) -> list[int]:
        """With `keep_text`, a control token that is spelt out in a message or a tool stays text."""
        if messages and messages[-1]["role"] == "user":  # which its client can still mend
            require_unicode(messages[-1]["content"])
        messages = history.with_named_results(list(history.without_billing_line(messages)))
        if not self._takes_later_system_messages:
            messages = history.with_one_system_message(messages)
        if isinstance(self._format, Harmony):
            tools = list(map(_with_defaults_as_text, tools))
        refusals = []
        for own_messages, own_tools in self._ways_to_put(messages, tools):
            try:
                return self._render(own_messages, own_tools, options, keep_text)
            except RequestError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _ways_to_put(
        self, messages: list[Message], tools: Sequence[Tool]
    ) -> Iterator[tuple[list[Message], Sequence[Tool]]]:
        """Each plainer than the last. A client sends its history again with every request, and cannot mend it."""
        if not self._knows_tools:
            messages, tools = history.with_tools_as_text(messages, tools), ()
        arranged = self._arranged(messages, self._text_beside_calls)
        yield arranged, tools
        for own_tools in (tools, list(map(_with_schemas_as_text, tools)))[: 1 + bool(tools)]:
            yield history.with_a_question(arranged), own_tools
        for has_system in (True, False):
            yield history.as_plain_dialogue(messages, has_system), own_tools

    def _arranged(self, messages: list[Message], text_beside_calls: Rewrite) -> list[Message]:
        if self._format.pairs_results:
            messages = list(history.with_paired_results(messages))
        if self._format.one_call_a_turn:
            messages = list(history.with_one_call_a_turn(messages))
        return list(text_beside_calls(messages))

    def _render(
        self, messages: list[Message], tools: Sequence[Tool], options: Mapping[str, Any], keep_text: bool
    ) -> list[int]:
        options = {**options, "tools": [tool.for_template() for tool in tools]} if tools else options
        prelude = "" if "tool_calls" in self._template else self._format.template_prelude
        return self._tokenizer.encode_chat(messages, options, keep_text=keep_text, prelude=prelude)

    def _probe(self, messages: list[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        """Gives no text if the template refuses."""
        with suppress(RequestError):
            return self._tokenizer.decode(self._render(messages, tools, options, False), skip_special=False)
        return ""

    @cached_property
    def _takes_later_system_messages(self) -> bool:
        """Some templates refuse one that is not first, some drop it, and some repeat all the tools with it."""
        roles = ("system", "system", "user", "system")
        messages = [{"role": role, "content": f"probe {index}"} for index, role in enumerate(roles)]
        text = self._probe(messages, [_TOOL] * self._knows_tools)
        return all(message["content"] in text for message in messages) and text.count(_TOOL.description) <= 1

    @cached_property
    def _text_beside_calls(self) -> Rewrite:
        """The first way by which it comes before the call, and the model's turn stays open after the result."""
        call = ToolCall("a", _TOOL.name, {"a": "probe argument"}).for_template()
        said = {"role": "assistant", "content": "probe text", "tool_calls": [call]}
        messages: list[Message] = [_QUESTION, said, {"role": "tool", "tool_call_id": "a", "content": "probe result"}]

        def works(rewrite: Rewrite) -> bool:
            text = self._probe(self._arranged(messages, rewrite), [_TOOL])
            between = text[text.find("probe text") : text.find("probe argument")]
            opens_each_turn = between.count("<turn|>") <= between.count("<|turn>")  # Gemma's older ones do not
            return "probe text" in between and opens_each_turn

        if isinstance(self._format, Harmony):
            return history.with_text_as_reasoning
        rewrites: list[Rewrite] = [iter, history.with_text_apart, history.with_text_as_reasoning]
        return next(filter(works, rewrites), rewrites[0])

    def effort_options(self, effort: str) -> dict[str, str]:
        """For one of OpenAI's levels of reasoning, the nearest that the template takes."""
        level = _LEVELS.get(effort, effort)
        if level in ("high", "xhigh"):
            level = self._high_levels[level == "xhigh"]
        return {name: level for name in _EFFORT_OPTIONS if name in self._template}

    @cached_property
    def _high_levels(self) -> tuple[str, str]:
        """What `high` and `xhigh` become."""
        highest = "xhigh" if "xhigh" in self._template or isinstance(self._format, Muse) else "high"
        return "high" if self._probe([_QUESTION], (), **dict.fromkeys(_EFFORT_OPTIONS, "high")) else highest, highest

    def schema_options(self, schema: Mapping[str, Any] | None) -> Json:
        """For a template that tells the model which schema its answer is held to."""
        if schema is None or "response_format" not in self._template:
            return {}
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def _with_defaults_as_text(tool: Tool) -> Tool:
    """gpt-oss's template joins the default of an enum or a oneOf to a string."""

    def shown(own: Json) -> Json:
        is_joined = "default" in own and (own.get("enum") or own.get("oneOf")) and not isinstance(own["default"], str)
        return own | {"default": json.dumps(own["default"])} if is_joined else own

    return _with_properties(tool, {name: shown(own) for name, own in tool.properties().items()})


def _with_schemas_as_text(tool: Tool) -> Tool:
    """Each parameter keeps a plain type, and its description holds its whole schema."""

    def shown(own: Json) -> Json:
        kinds = {kind for form in tool.forms(own) for kind in types_of(form)} & {"integer", "number", "boolean"}
        return {"type": min(kinds, default="string"), "description": json.dumps(own, ensure_ascii=False)}

    plain = replace(tool, parameters={"required": sorted(tool.required())})
    return _with_properties(plain, {name: shown(own) for name, own in tool.properties().items()})


def _with_properties(tool: Tool, properties: Json) -> Tool:
    return replace(tool, parameters=tool.parameters | {"properties": properties})
