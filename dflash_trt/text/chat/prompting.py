"""A conversation as a prompt. Probes show a template's habits, and what it still refuses is put more plainly."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from dflash_trt.base.errors import RequestError
from dflash_trt.text.chat import history
from dflash_trt.text.chat.formats import Format, Harmony, Muse, Qwen4
from dflash_trt.text.chat.sight import Sight
from dflash_trt.text.chat.tools import Json, Tool, ToolCall, types_of
from dflash_trt.text.pictures import PICTURES, pictures_in
from dflash_trt.text.prompts import Message
from dflash_trt.text.tokenizer import Tokenizer, require_unicode

_QUESTION = {"role": "user", "content": "probe question"}
_TOOL = Tool("probe", "probe description", {"properties": {"a": {"type": "string", "description": ""}}})
_EFFORT_OPTIONS = ("reasoning_effort", "reasoning_strength")
_LEVELS = {"none": "low", "minimal": "low", "max": "xhigh"}

Rewrite = Callable[[list[Message]], Iterator[Message]]


class Prompter:
    def __init__(self, tokenizer: Tokenizer, template: str, format: Format, sight: Sight) -> None:
        self._sight = sight
        self._tokenizer, self._template, self._format = tokenizer, template, format
        self._knows_tools = "tools" in template

    def encode(
        self,
        messages: list[Message],
        tools: Sequence[Tool],
        options: Mapping[str, Any],
        keep_text: bool,
        opens_an_answer: bool = True,
    ) -> list[int]:
        """Render a conversation in the first form that the template takes."""
        if messages and messages[-1]["role"] == "user":  # which its client can still mend
            require_unicode(messages[-1]["content"])
        pictures = pictures_in(messages)
        messages = [{key: value for key, value in message.items() if key != PICTURES} for message in messages]
        messages = list(map(history.with_parsed_calls, history.without_billing_line(messages)))
        messages = history.with_named_results(messages)
        if not self._takes_later_system_messages:
            messages = history.with_one_system_message(messages)
        if isinstance(self._format, Harmony):
            tools = list(map(_with_defaults_as_text, tools))
        refusals = []
        for shown_messages, shown_tools in self._ways_to_put(messages, tools):
            try:
                render = partial(self._render, shown_tools, options, keep_text, opens_an_answer)
                return self._sight.encode(shown_messages, pictures, render)
            except RequestError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _ways_to_put(
        self, messages: list[Message], tools: Sequence[Tool]
    ) -> Iterator[tuple[list[Message], Sequence[Tool]]]:
        """Yield ever plainer forms of a conversation. A client resends its history every time, and cannot mend it."""
        if not self._knows_tools:
            messages, tools = history.with_tools_as_text(messages, tools), ()
        arranged = self._arranged(messages, self._text_beside_calls)
        yield arranged, tools
        for shown_tools in (tools, list(map(_with_schemas_as_text, tools)))[: 1 + bool(tools)]:
            yield history.with_a_question(arranged), shown_tools
        for has_system in (True, False):
            yield history.as_plain_dialogue(messages, has_system), shown_tools

    def _arranged(self, messages: list[Message], text_beside_calls: Rewrite) -> list[Message]:
        if self._format.pairs_results:
            messages = list(history.with_paired_results(messages))
        if self._format.one_call_a_turn:
            messages = list(history.with_one_call_a_turn(messages))
        return list(text_beside_calls(messages))

    def _render(
        self, tools: Sequence[Tool], options: Mapping[str, Any], keep_text: bool, opens: bool, messages: list[Message]
    ) -> str:
        options = self._format.template_options(options)
        options = {**options, "tools": [tool.for_template() for tool in tools]} if tools else options
        prelude = "" if "tool_calls" in self._template else self._format.template_prelude
        return self._tokenizer.render_chat(
            messages, options, keep_text=keep_text, prelude=prelude, opens_an_answer=opens
        )

    def _probe(self, messages: list[Message], tools: Sequence[Tool] = (), **options: Any) -> str:
        """Render the messages as text, which is empty if the template refuses them."""
        with suppress(RequestError):
            return self._render(tools, options, False, True, messages)
        return ""

    @cached_property
    def _takes_later_system_messages(self) -> bool:
        """Whether the template takes a later system message. Some refuse it, drop it or repeat the tools with it."""
        roles = ("system", "system", "user", "system")
        messages = [{"role": role, "content": f"probe {index}"} for index, role in enumerate(roles)]
        text = self._probe(messages, [_TOOL] * self._knows_tools)
        return all(message["content"] in text for message in messages) and text.count(_TOOL.description) <= 1

    @cached_property
    def _text_beside_calls(self) -> Rewrite:
        """The first rewrite that puts text before its call, and keeps the model's turn open after the result."""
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
        """Give the options for the template's nearest level to one of OpenAI's levels of reasoning."""
        level = _LEVELS.get(effort, effort)
        if level in ("high", "xhigh"):
            level = self._high_levels[level == "xhigh"]
        return {name: level for name in _EFFORT_OPTIONS if name in self._template}

    @cached_property
    def _high_levels(self) -> tuple[str, str]:
        """The levels that `high` and `xhigh` become."""
        highest = "xhigh" if "xhigh" in self._template or isinstance(self._format, Muse | Qwen4) else "high"
        return "high" if self._probe([_QUESTION], (), **dict.fromkeys(_EFFORT_OPTIONS, "high")) else highest, highest

    def schema_options(self, schema: Mapping[str, Any] | None) -> Json:
        """Give the options for a template that tells the model which schema its answer is held to."""
        if schema is None or "response_format" not in self._template:
            return {}
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def is_qwen4(tokenizer: Tokenizer) -> bool:
    """Whether the template is Qwen4's. Qwen3.8's holds the same words, and differs in how it turns thinking off."""
    if not all(words in tokenizer.template_source for words in (Qwen4.sign, Qwen4.effort_line)):
        return False
    with suppress(RequestError):
        ids = tokenizer.encode_chat([_QUESTION], Qwen4().template_options({"enable_thinking": False}))
        text = tokenizer.decode(ids, skip_special=False)
        return Qwen4.effort_line in text or text.endswith("<think></think>")
    return False


def _with_defaults_as_text(tool: Tool) -> Tool:
    """Write the default of an enum or a oneOf as text, since gpt-oss's template joins it to a string."""

    def shown(prop: Json) -> Json:
        joined = "default" in prop and (prop.get("enum") or prop.get("oneOf")) and not isinstance(prop["default"], str)
        return prop | {"default": json.dumps(prop["default"])} if joined else prop

    properties = {name: shown(prop) for name, prop in tool.properties.items()}
    return replace(tool, parameters=tool.parameters | {"properties": properties})


def _with_schemas_as_text(tool: Tool) -> Tool:
    """Give each parameter a plain type, and put its whole schema in its description."""

    def shown(prop: Json) -> Json:
        kinds = {kind for form in tool.forms(prop) for kind in types_of(form)} & {"integer", "number", "boolean"}
        return {"type": min(kinds, default="string"), "description": json.dumps(prop, ensure_ascii=False)}

    properties = {name: shown(prop) for name, prop in tool.properties.items()}
    return replace(tool, parameters={"required": sorted(tool.required()), "properties": properties})
