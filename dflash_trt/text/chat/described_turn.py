"""A turn in a format that only its tokenizer describes."""

import json
from collections.abc import Callable
from typing import Any

from dflash_trt.text.chat.calls import CallMarkup, read_calls
from dflash_trt.text.chat.tools import Json, ToolUse
from dflash_trt.text.chat.turns import Kind, Part, Text


class DescribedTurn:
    """A reader of a format that we do not know, but that its tokenizer describes to Transformers' own parser."""

    def __init__(self, template: Json, prompt_ending: str, use: ToolUse) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        self._parser: Any = ResponseParser(template, prompt_ending, tools=[t.for_template() for t in use.callable])
        self._use, self._call_text = use, ""
        self.found: list[Part | None] = []
        self.kind: Kind | None = None

    def push(self, text: str) -> None:
        self._follow(lambda: self._parser.feed(text), text, is_cut_off=False)

    def end(self, is_cut_off: bool) -> None:
        self._follow(lambda: self._parser.finalize()[1], "", is_cut_off)

    def _follow(self, read: Callable[[], list[Json]], text: str, is_cut_off: bool) -> None:
        try:
            events = read()
        except (ValueError, KeyError, AttributeError, RecursionError):  # it cannot go on after an unreadable call
            self.found.append(Text("content", self._call_text + text))
            self._parser, self._call_text, events = None, "", []
        for event in events:
            kind: Kind = "content" if event["field"] == "content" else "reasoning"
            self.kind = None if event["field"] == "tool_calls" else kind
            if event["type"] == "region_chunk" and self.kind:
                self.found.append(Text(kind, event["text"]))
            elif event["type"] == "region_chunk":
                self._call_text += event["text"]
            elif event["type"] == "region_close" and not self.kind:
                calls, _ = read_calls(f"<>{json.dumps(event['value'])}", CallMarkup(("<>",)), self._use, False)
                is_call = calls and self._use.callable and not is_cut_off
                self.found += [*calls, None] if is_call else [Text("content", self._call_text)]
                self._call_text = ""
            elif kind == "reasoning":
                self.found.append(None)
