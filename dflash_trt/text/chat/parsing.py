"""An answer's tokens as reasoning, text and tool calls. They are read one by one, so rounds make no difference."""

import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from dflash_trt.base.options import Options
from dflash_trt.text.chat.model import ENDING, ChatModel
from dflash_trt.text.chat.reasoning import ReasoningSplitter
from dflash_trt.text.chat.tools import Json, Tool, ToolCall, ToolUse
from dflash_trt.text.streaming import StopMatcher

_CALLS = "tool_calls"


@dataclass(frozen=True)
class Text:
    kind: Literal["reasoning", "content"]
    text: str


Part = Text | ToolCall


class AnswerParser:
    def __init__(
        self,
        model: ChatModel,
        prompt_ids: list[int],
        options: Options,
        use: ToolUse,
        stop_ids: Collection[int],
        is_begun: bool = False,
    ) -> None:
        """An answer `is_begun` if the prompt ends with the start of its text."""
        self._stop_ids, self._is_begun = stop_ids, is_begun
        self._model, self._options, self._use = model, options, use
        self._count, self._stops = 0, StopMatcher(options.stop_strings)
        self._kind: Any = "content"  # of the text that came last
        self._space, self._has_text = "", False  # that is held back, since it may belong to a tag that follows
        self._after_tag = model.opening(prompt_ids).is_reasoning
        self._call_text, self._calls = "", 0
        self._has_ended = False  # by the model's own choice, and not at a limit or a stop string
        self.reasoning_tokens = 0  # up to the last one that gave any reasoning
        self._may_reason = self._after_tag or not options.is_constrained or model.opening(prompt_ids).may_reason
        if model.has_parser:
            self._parser = self._new_parser(prompt_ids)
        else:
            self._splitter = ReasoningSplitter(model.tokenizer.decode(prompt_ids[-ENDING:], skip_special=False))

    def push(self, tokens: list[int], text: str, ending: str | None) -> list[Part]:
        """Take an update's tokens and text. With the last comes why the answer ended."""
        if not self._model.has_parser:
            reasoning, content = self._splitter.push(text, last=ending is not None)
            return [part for part in (Text("reasoning", reasoning), Text("content", content)) if part.text]
        parts: list[Part] = []
        for token in tokens:
            self._count, self._has_ended = self._count + 1, token in self._stop_ids
            if token not in self._silent_tokens:
                parts += self._parts(partial(self._parser.feed, [token]))
        if ending:
            parts += self._parts(lambda: self._parser.finalize()[1], is_cut_off=not self._has_ended)
            parts += self._passed("" if self._calls else self._space, last=True)
        return _joined(parts)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer."""
        return self._stops.stopped

    def _new_parser(self, prompt_ids: list[int]) -> Any:
        from transformers.utils.chat_parsing import ResponseParser

        model, tokenizer = self._model, self._model.tokenizer
        template, prefix = model.own_response_template, prompt_ids[-4 * ENDING :]
        if template is None:
            regions = model.format.regions()
            unwanted = [_CALLS] * (not self._use.callable) + ["reasoning"] * (not self._may_reason)
            template = {"start_anchor": "\0", "fields": {k: v for k, v in regions.items() if k not in unwanted}}
            opened = model.format.reasoning[0] if self._after_tag else self._is_begun and model.format.answer_opening
            prefix = tokenizer.continuation(opened or "")
        markup = str(template).replace("\\", "") + model.format.call_opening * bool(self._use.callable)
        # Special tokens are no part of the text, but the format's own must reach the parser.
        self._silent_tokens = {token for token, text in tokenizer.special_tokens.items() if text not in markup}
        self._silent_tokens.update(self._stop_ids)
        typed = [_with_plain_types(tool).for_template() for tool in self._use.callable]
        return ResponseParser(template, prefix, tools=typed, tokenizer=tokenizer.backend)

    def _parts(self, read: Callable[[], list[Json]], is_cut_off: bool = False) -> Iterator[Part]:
        try:
            events = read()
        except (ValueError, KeyError, RecursionError):  # the parser cannot go on after a call that it cannot read
            self._use, self._after_tag, events = ToolUse(), False, []
            yield from self._text("content", self._call_text)
            self._parser = self._new_parser([])
        for event in events:
            kind = _CALLS if event["field"] == _CALLS else "content" if event["field"] == "content" else "reasoning"
            if event["type"] == "region_open":
                self._call_text = ""
            elif event["type"] == "region_chunk" and kind == _CALLS:
                self._call_text += event["text"]
            elif event["type"] == "region_chunk":
                yield from self._text(kind, event["text"])
            elif kind == _CALLS:
                yield from self._finished_calls(None if is_cut_off else event["value"])
            if kind != "content" and event["type"] != "region_chunk":
                self._after_tag = True

    def _finished_calls(self, value: object) -> Iterator[Part]:
        """What is no call, or only the start of one, is passed on as text."""
        calls = [_as_call(item) for item in (value if isinstance(value, list) else [value])]
        if not self._model.format.call_opening:  # with no tag, only a tool's name tells a call from an answer in JSON
            names = {tool.name for tool in self._use.tools}
            calls = [call if call and call.name in names else None for call in calls]
        if not calls or None in calls:
            yield from self._text("content", self._call_text)
            return
        yield from self._passed("", last=True)
        for call in filter(None, calls):
            self._calls += 1
            if self._use.parallel or self._calls == 1:
                yield call

    def _text(self, kind: Any, text: str) -> Iterator[Part]:
        """Blank lines after a tag belong to the tag, and so does space before the reasoning or a call."""
        if kind != self._kind:
            yield from self._passed("", last=True)
            self._kind, self._space = kind, ""
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        text, self._space = self._space + text, ""
        if kind == "content" and (self._use.callable or not self._has_text):
            text, self._space = text.rstrip(), text[len(text.rstrip()) :]
        if kind == "reasoning":
            self.reasoning_tokens = self._count
        self._has_text |= kind == "content" and bool(text)
        yield from self._passed(text)

    def _passed(self, text: str, last: bool = False) -> Iterator[Part]:
        """The engine ends an answer at a stop string, but its last tokens still hold that string."""
        if not self._stops.stopped:
            text = self._stops.push(text, armed=self._count >= self._options.min_tokens)
            if text := text + (self._stops.flush() if last else ""):
                yield Text(self._kind, text)


def _with_plain_types(tool: Tool) -> Tool:
    """The parser casts a bare value by its `type`, and follows no reference to find that."""
    properties = {name: {"anyOf": tool.forms(schema)} for name, schema in tool.properties().items()}
    return replace(tool, parameters={"properties": properties})


def _as_call(value: Any) -> ToolCall | None:
    fields = value.get("function", value) if isinstance(value, dict) else None
    if isinstance(fields, str):  # Llama may write {"type": "function", "function": NAME, "parameters": ...}
        fields = value | {"name": fields}
    if not isinstance(fields, dict) or not isinstance(fields.get("name"), str):
        return None
    arguments = fields.get("arguments", fields.get("parameters", {}))
    return ToolCall(f"call_{uuid.uuid4().hex[:24]}", fields["name"], arguments) if isinstance(arguments, dict) else None


def _joined(parts: list[Part]) -> list[Part]:
    joined: list[Part] = []
    for part in parts:
        if isinstance(part, Text) and joined and isinstance(last := joined[-1], Text) and last.kind == part.kind:
            joined[-1] = Text(part.kind, last.text + part.text)
        else:
            joined.append(part)
    return joined
