"""Each family's markup, and the grammar of its calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from dflash_trt.base.errors import RequestError
from dflash_trt.text.chat.calls import CallMarkup
from dflash_trt.text.chat.lark import SPACE, Lark, any_of, literal
from dflash_trt.text.chat.parameters import QWEN4S
from dflash_trt.text.chat.schemas import respelt
from dflash_trt.text.chat.string_formats import PATTERNS
from dflash_trt.text.chat.tools import Json, Tool, listed_values
from dflash_trt.text.chat.values import GEMMAS_QUOTE

# With the same spaces as a template would write, the next turn's prompt matches the cache.
SPACED_AS_TEMPLATES = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
# What a schema may say about a parameter that is written as bare text.
_ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "nullable"}
_OF_BARE_TEXT = {"type", "enum", "const", "minLength", "maxLength", "pattern", "format", *_ANNOTATIONS}
_END_ANCHOR = re.compile(r"(?<!\\)(?:\\\\)*\$\Z")  # a final $ that no backslash escapes
_QWEN4S_EFFORTS = {"none": "off", "minimal": "low", "medium": "high", "max": "xhigh"}  # for the levels that it lacks


class Format:
    """The format of Qwen2.5 and Qwen3: JSON between tags. A model whose template knows no tools is taught it."""

    sign: ClassVar[str] = ""  # what a chat template of this format holds
    reasoning: ClassVar[tuple[str, str]] = ("<think>", "</think>")
    call_opening: ClassVar[str] = "<tool_call>"
    misspelt_call_openings: ClassVar[tuple[str, ...]] = ()  # that the family's models write in its place
    between_calls: ClassVar[str | None] = f"{SPACE}?"  # None if the opening stands only once
    answer_opening: ClassVar[str | None] = None  # if set, a message is either calls or an answer
    one_call_a_turn: ClassVar[bool] = False
    calls: ClassVar[CallMarkup] = CallMarkup(("<tool_call>",), "</tool_call>", bare=("{", "<function="))
    message_ends: ClassVar[tuple[str, ...]] = ()  # if a turn is a series of messages
    stops: ClassVar[tuple[str, ...]] = ("<|im_end|>",)  # which a checkpoint's configs may leave out
    other_markup: ClassVar[str] = ""  # control tokens that reading needs, besides those above
    may_reason_again: ClassVar[bool] = False  # after its answer has begun
    pairs_results: ClassVar[bool] = False  # whether its template needs each call's result straight after it
    template_prelude: ClassVar[str] = ""

    @property
    def markup(self) -> str:
        """All the markup that a reader looks for."""
        return "".join(
            [*self.reasoning, *self.calls.openings, self.calls.closing, *self.message_ends, self.other_markup]
        )

    def after_opening(self, g: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Give the grammar of what follows `call_opening`."""
        return f"{SPACE}? {_call_as_json(g, tools)} {SPACE}? {g.markup('</tool_call>')}"

    def template_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Give the options as the family's template takes them."""
        return options


class QwenXml(Format):
    """The format of Qwen3-Coder and Qwen3.5. A value is bare text on lines of its own, typed by the schema."""

    sign = "<function="

    def after_opening(self, g: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        calls = (
            literal(f"\n<function={tool.name}>\n") + _parameters(g, tool, "<parameter={}>\n", "\n</parameter>\n")
            for tool in tools
        )
        return any_of(calls) + " " + g.markup("</function>\n</tool_call>")


class Qwen4(QwenXml):
    """Qwen3.5's calls, read strictly: none is bare, and a parameter's tag counts only on a line of its own."""

    effort_line = "Reasoning effort is set to "
    calls = CallMarkup(("<tool_call>\n",), "</tool_call>", tags=(QWEN4S,))
    pairs_results = True

    def template_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Make the effort one of off, low, high and xhigh, and make it agree with `enable_thinking`, which prevails."""
        is_on, effort = options.get("enable_thinking"), options.get("reasoning_effort")
        effort = _QWEN4S_EFFORTS.get(str(effort), effort)
        if is_on is False:
            effort = "off"
        elif is_on and effort in (None, "off"):
            effort = "high"
        if effort is None:
            return options
        return {**options, "enable_thinking": effort != "off", "reasoning_effort": effort}


class Granite(Format):
    """Granite's format: a token, then a JSON list of calls. The prelude writes past calls, as its template won't."""

    sign = call_opening = "<|tool_call|>"
    misspelt_call_openings = ("<tool_call>",)
    between_calls = None
    calls = CallMarkup((call_opening, *misspelt_call_openings), "</tool_call>")
    stops = ("<|end_of_text|>",)
    template_prelude = (
        "{%- set rewritten = namespace(messages=[]) -%}"
        "{%- for message in messages -%}"
        "{%- set calls = message.get('tool_calls', []) | map(attribute='function') | list -%}"
        "{%- set content = message.content ~ ('<|tool_call|>' ~ calls | tojson if calls else '') -%}"
        "{%- set role = 'tool_response' if message.role == 'tool' else message.role -%}"
        "{%- set rewritten.messages = rewritten.messages + [dict(message, role=role, content=content)] -%}"
        "{%- endfor -%}"
        "{%- set messages = rewritten.messages -%}"
    )

    def after_opening(self, g: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        call = g.named(_call_as_json(g, tools))
        return f'"[" {call} ' + (f'(", " {call})* ' if parallel else "") + '"]"'


class Llama(Format):
    """Llama's format, in which a call is a message that is nothing but JSON."""

    sign = "<|start_header_id|>"
    call_opening = answer_opening = ""
    between_calls = None
    one_call_a_turn = pairs_results = True
    calls = CallMarkup(("<|python_tag|>",), bare=("{", "<function="))
    stops = ("<|eot_id|>", "<|eom_id|>")

    def after_opening(self, g: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        """Give each call as one schema. A lexer never backs up, so a literal `{"name"` would bar a JSON answer."""

        def one(tool: Tool) -> str:
            parts = {"name": {"const": tool.name}, "parameters": _closed(tool.schema)}
            return _as_json(g, tool, {"type": "object", "properties": parts, "required": list(parts)})

        return any_of(map(one, tools))


class Gemma(Format):
    """Gemma's format, with bare keys and a token for a quote. Enforced arguments are JSON, which reads the same."""

    sign = call_opening = "<|tool_call>"
    reasoning = ("<|channel>thought\n", "<channel|>")
    calls = CallMarkup((call_opening,), "<tool_call|>", bare=("call:",))
    stops = ("<turn|>", "<|tool_response>")
    other_markup = GEMMAS_QUOTE
    may_reason_again = pairs_results = True

    def after_opening(self, g: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        calls = (f"{literal(f'call:{tool.name}')} {_as_json(g, tool, tool.schema)}" for tool in tools)
        return f"{any_of(calls)} {g.markup('<tool_call|>')}"


class Harmony(Format):
    """gpt-oss's format: messages on channels. A call's recipient may stand before its channel or after it."""

    sign = "<|channel|>"
    reasoning = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
    call_opening, answer_opening = "<|channel|>commentary to=functions.", "<|channel|>final<|message|>"
    between_calls = None
    one_call_a_turn = pairs_results = True
    calls = CallMarkup()
    message_ends = ("<|end|>", "<|call|>", "<|return|>")
    stops = ("<|return|>", "<|call|>")
    other_markup = "<|constrain|>"

    def after_opening(self, g: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        header = g.markup(" <|constrain|>json<|message|>")
        return any_of(f"{literal(tool.name)} {header} {_as_json(g, tool, tool.schema)}" for tool in tools)


class Muse(Format):
    """Muse's format: messages to itself, to a tool or to the user. A call's values are bare text."""

    sign = "<atem:function_calls>"
    reasoning = (" to=self<|message|>", "<|eom|><|start|>assistant")
    call_opening, answer_opening = " to=", " to=user<|message|>"
    between_calls = None
    calls = CallMarkup((sign,), "</atem:function_calls>", bare=("<atem:invoke",))
    message_ends = ("<|eom|>", "<|eot|>")
    stops = ("<|eot|>",)

    def after_opening(self, g: Lark, tools: Sequence[Tool], parallel: bool) -> str:
        def one(tool: Tool) -> str:
            opening = f"{literal(tool.name)} " + g.markup('<|message|><atem:function_calls>\n<atem:invoke name="')
            values = _parameters(g, tool, '<atem:parameter name="{}">', "</atem:parameter>\n")
            return opening + " " + literal(f'{tool.name}">\n') + values

        call = g.named(any_of(map(one, tools)) + " " + g.markup("</atem:invoke>\n</atem:function_calls>"))
        return call + (f" ({g.markup('<|eom|><|start|>assistant to=')} {call})*" if parallel else "")


def format_of(chat_template: str) -> Format | None:
    """Give the format that a chat template shows, or None if it shows no known one."""
    for kind in (Muse, Harmony, Gemma, QwenXml, Granite):
        if kind.sign in chat_template:
            return kind()
    if Format.call_opening in chat_template:
        return Format()
    return Llama() if Llama.sign in chat_template and "tools" in chat_template else None


def _as_json(g: Lark, tool: Tool, schema: Json) -> str:
    options = SPACED_AS_TEMPLATES | {"lenient": not tool.strict, "coerce_one_of": not tool.strict}
    definitions = {name: tool.parameters[name] for name in ("$defs", "definitions") if name in tool.parameters}
    return g.inner({"json_schema": respelt(_closed(schema) | definitions) | {"x-guidance": options}})


def _closed(schema: Json) -> Json:
    """Forbid other properties by default, since a forced call should not make up arguments."""
    return {"additionalProperties": False} | schema if schema.get("properties") else schema


def _call_as_json(g: Lark, tools: Sequence[Tool]) -> str:
    openings = (literal(f'{{"name": {literal(tool.name)}, "arguments": ') for tool in tools)
    return any_of(
        f'{opening} {_as_json(g, tool, tool.schema)} "}}"' for opening, tool in zip(openings, tools, strict=True)
    )


def _parameters(g: Lark, tool: Tool, opening: str, closing: str) -> str:
    """Give the grammar of the parameters, each between tags, in the schema's order. `opening` has {} for the name."""
    expression, required = "", tool.required()
    for name, schema in tool.properties.items():
        value = _bare_value(g, tool, name, schema, closing)
        expression += f" ({literal(opening.format(name))} {value})" + ("" if name in required else "?")
    return expression


def _bare_value(g: Lark, tool: Tool, name: str, schema: Json, closing: str) -> str:
    forms = respelt(tool.forms(schema))
    texts = [form for form in forms if "string" in str(form.get("type", "string")) and "$ref" not in form]
    if not texts:
        return f"{_as_json(g, tool, schema)} {g.markup(closing)}"
    unknown = {keyword for form in texts for keyword in form} - _OF_BARE_TEXT
    unknown |= {f"format: {form['format']}" for form in texts if str(form.get("format", "date")) not in PATTERNS}
    if tool.strict and unknown:
        raise RequestError(
            f"This model writes the text of `{name:.40}` without quotes, where `{min(unknown):.40}` cannot be "
            "enforced. Leave that out, or do not make the tool strict.",
            "tools",
        )
    others = (
        # As one piece, or a pattern that goes on matching would take the start of the closing from it.
        g.markup(f"null{closing}") if form.get("type") == "null" else f"{_as_json(g, tool, form)} {g.markup(closing)}"
        for form in forms
        if form not in texts
    )
    by_form = [_bare_text(g, form, closing, tool.strict) for form in texts]
    # Free text already allows whatever the other forms would write.
    return g.until(closing) if None in by_form else any_of([*filter(None, by_form), *others])


def _bare_text(g: Lark, form: Json, closing: str, strict: bool) -> str | None:
    """Give the grammar of the text that a form allows and then `closing`, or None if it allows any text."""
    if values := listed_values(form):
        return f"{any_of(literal(v if isinstance(v, str) else json.dumps(v)) for v in values)} {g.markup(closing)}"
    patterns = [PATTERNS[name]] if (name := str(form.get("format"))) in PATTERNS else []
    if "minLength" in form or "maxLength" in form:
        patterns.append(f"(?s:.){{{form.get('minLength', 0)},{form.get('maxLength', '')}}}")
    if isinstance(pattern := form.get("pattern"), str):  # JSON Schema's may match anywhere, unless it is anchored
        before, pattern = ("", pattern[1:]) if pattern.startswith("^") else ("(?s:.*)", pattern)
        pattern, after = (pattern[:-1], "") if _END_ANCHOR.search(pattern) else (pattern, "(?s:.*)")
        patterns.append(f"{before}(?:{pattern}){after}")
    return g.matching(patterns, closing) if patterns and strict else None
