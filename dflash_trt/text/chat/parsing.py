"""An answer's tokens as reasoning, text and tool calls. They are read one by one, so rounds make no difference."""

import json
from collections.abc import Iterable
from itertools import groupby

from dflash_trt.base.options import Options
from dflash_trt.text.chat.described_turn import DescribedTurn
from dflash_trt.text.chat.messages_turn import MessagesTurn
from dflash_trt.text.chat.model import ENDING, ChatModel
from dflash_trt.text.chat.tools import ToolCall, ToolUse
from dflash_trt.text.chat.turns import Kind, Part, Text, Turn
from dflash_trt.text.chat.values import SPELT_OUT
from dflash_trt.text.streaming import LONGEST_PARTIAL, Detokenizer, StopMatcher

_LONGEST_CONTROL_TOKEN = 64
_TOKENS_BETWEEN_LOOKS = 32


class AnswerParser:
    def __init__(
        self, model: ChatModel, prompt_ids: list[int], options: Options, use: ToolUse, is_begun: bool = False
    ) -> None:
        """Start reading an answer. It `is_begun` if the prompt ends with the start of its text."""
        self._model, self._options, self._use = model, options, use
        self._turn = _new_turn(model, prompt_ids, options, use, is_begun)
        self._detokenizer, self._last_text = Detokenizer(model.tokenizer.decode), ""
        self._stops = StopMatcher(options.stop_strings)
        self._space = ""  # that is held back, since a call may follow
        self._after_tag = self._has_answered = False
        self._count = self._calls = self._tokens_thought = 0
        self.reasoning_tokens = 0  # up to the last one that gave any reasoning

    def push(self, token: int) -> list[Part]:
        """Take any token but one that ends the turn, and give the parts that it completes."""
        self._count += 1
        self._tokens_thought += self._turn.kind == "reasoning"
        if marker := self._model.markup_tokens.get(token):
            self._turn.push(self._unfinished_character() + marker)
            self._last_text = ""
        else:
            self._turn.push(self._marked(self._detokenizer.push(token)))
        return self._parts()

    def end(self, is_cut_off: bool) -> list[Part]:
        """End the answer and give its last parts. It `is_cut_off` unless the model has ended it."""
        self._turn.push(self._unfinished_character())
        self._turn.end(is_cut_off)
        parts = self._parts() + self._spaced(self._stops.flush())
        return [*parts, Text("content", self._space)] if self._space and not self._calls else parts

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the answer. None counts in reasoning or a call, which no client can foresee."""
        return self._stops.stopped

    @property
    def has_made_its_call(self) -> bool:
        """Whether the turn ends here, since it may hold only one call."""
        return bool(self._calls) and not self._use.parallel

    @property
    def is_answering(self) -> bool:
        """Whether the next token's text is known to be the answer's."""
        return self._turn.kind == "content" and not self._after_tag

    def thinking_left(self) -> int | None:
        """Count the tokens that are certain to be within the budget. Give None once it has no more bearing."""
        budget = self._options.thinking_token_budget
        if budget is None or self._has_answered or self._turn.kind == "content":
            return None
        if self._turn.kind is None and not self._tokens_thought:
            return max(1, budget)
        if self._turn.kind is None:  # a call or an answer is on its way, or else reasoning that looks like a call
            return None if self._after_tag else _TOKENS_BETWEEN_LOOKS
        left = budget - self._tokens_thought
        is_inside_a_character = bool(self._detokenizer.flush()) and left > -LONGEST_PARTIAL
        return max(left, int(not self._count or is_inside_a_character))

    def end_of_thinking(self) -> list[int]:
        format = self._model.format
        opening = "" if self._use.callable else format.answer_opening or ""
        return self._model.tokenizer.continuation(format.reasoning[1] + opening)

    def _unfinished_character(self) -> str:
        text, self._detokenizer = self._detokenizer.flush(), Detokenizer(self._model.tokenizer.decode)
        return text

    def _marked(self, text: str) -> str:
        """Mark each control token that ordinary tokens spell out, before its last character, so that it stays text."""
        known, text = len(self._last_text), self._last_text + text
        self._last_text = text[-_LONGEST_CONTROL_TOKEN:]
        return self._model.markup_pattern.sub(
            lambda found: found[0] if found.end() <= known else found[0][:-1] + SPELT_OUT + found[0][-1], text
        )[known:]

    def _parts(self) -> list[Part]:
        found, self._turn.found, parts = self._turn.found, [], list[Part]()
        for item in found:
            if self._stops.stopped:
                break
            if isinstance(item, Text):
                parts += self._text(item.kind, item.text.replace(SPELT_OUT, ""))
                continue
            parts += self._spaced(self._stops.flush())
            self._after_tag = True
            if isinstance(item, ToolCall):
                self._calls, self._has_answered = self._calls + 1, True
                is_allowed = self._use.parallel or self._calls == 1
                parts.append(item if is_allowed else Text("content", json.dumps(item.for_template()["function"])))
        return parts

    def _text(self, kind: Kind, text: str) -> list[Part]:
        """Give the parts for some text, without the blank lines after a tag, which belong to the tag."""
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        if not text:
            return []
        if kind == "reasoning":
            self.reasoning_tokens = self._count
            return [Text(kind, text)]
        self._has_answered = True
        return self._spaced(self._stops.push(text, armed=self._count >= self._options.min_tokens))

    def _spaced(self, text: str) -> list[Part]:
        """Give text as content, but hold back its trailing space, which belongs to any call that follows."""
        text, self._space = self._space + text, ""
        if self._use.callable:
            text, self._space = text.rstrip(), text[len(text.rstrip()) :]
        return [Text("content", text)] if text else []


def _new_turn(
    model: ChatModel, prompt_ids: list[int], options: Options, use: ToolUse, is_begun: bool
) -> Turn | DescribedTurn:
    if model.response_template:
        ending = model.tokenizer.decode(prompt_ids[-4 * ENDING :], skip_special=False)
        return DescribedTurn(model.response_template, ending, use)
    opening, has_headers = model.opening(prompt_ids), bool(model.format.message_ends)
    # A grammar's text may look like the opening tag.
    may_reason = not is_begun and (opening.may_reason or not options.is_constrained)
    begins_in: Kind | None = None if may_reason and opening.may_reason else "content"
    if may_reason and opening.is_reasoning:
        begins_in = "reasoning"
    return (MessagesTurn if has_headers else Turn)(model.format, use, begins_in, may_reason)


def joined(parts: Iterable[Part]) -> list[Part]:
    """Join adjacent texts of one kind into one."""
    whole: list[Part] = []
    for kind, group in groupby(parts, lambda part: part.kind if isinstance(part, Text) else None):
        adjacent = list(group)
        whole += [Text(kind, text_of_kind(adjacent, kind))] if kind else adjacent
    return whole


def text_of_kind(parts: Iterable[Part], kind: Kind) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text) and part.kind == kind)
