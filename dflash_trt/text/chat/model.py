"""One model's way of chatting, as its tokenizer and chat template show it."""

import re
from collections.abc import Mapping, Sequence
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from dflash_trt.base.errors import RequestError
from dflash_trt.text.chat.formats import Format, format_of
from dflash_trt.text.chat.grammars import Opening
from dflash_trt.text.chat.prompting import Prompter
from dflash_trt.text.chat.tools import Tool
from dflash_trt.text.prompts import Message
from dflash_trt.text.tokenizer import Tokenizer

ENDING = 16  # of a prompt's tokens, which is more than any template's opening of an answer


class ChatModel:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._template = tokenizer, tokenizer.template_source
        known = format_of(self._template)
        self.format = known or Format()
        self.prompter = Prompter(tokenizer, self._template, self.format)
        self.encode = self.prompter.encode
        # Ours come first, because a grammar and the history must agree with what is read.
        self.response_template = None if known else getattr(tokenizer.backend, "response_template", None)
        markup = str(self.response_template).replace("\\", "") if self.response_template else self.format.markup
        # Other special tokens are no part of the text.
        self.markup_tokens = {token: text for token, text in tokenizer.special_tokens.items() if text in markup}
        self.markup_pattern = re.compile("|".join(map(re.escape, self.markup_tokens.values())) or "(?!)")
        by_text = {text: token for token, text in tokenizer.special_tokens.items() if token < tokenizer.vocab_size}
        self.stop_ids = [by_text[text] for text in self.format.stops if known and text in by_text]

    def encode_begun(
        self, messages: list[Message], tools: Sequence[Tool], options: Mapping[str, Any], keep_text: bool
    ) -> list[int]:
        """As `encode`, where the last message is the start of the answer."""
        *history, begun = messages
        if not history or begun["role"] != "assistant" or begun.get("tool_calls"):
            raise RequestError("Only the assistant's text can be continued, after some other message.", "messages")
        opening = self.tokenizer.continuation(self.format.answer_opening or "")
        start = self.tokenizer.continuation(begun["content"], keep_text=keep_text)
        return self.encode(history, tools, options, keep_text) + opening + start

    def opening(self, prompt_ids: list[int]) -> Opening:
        start, closing = (marker.strip() for marker in self.format.reasoning)
        ending = self.tokenizer.decode(prompt_ids[-ENDING:], skip_special=False).rstrip()
        if self.format.message_ends:  # every prompt ends as reasoning does, and any message may be reasoning
            return Opening(ending.endswith(start), may_reason=True)
        # Templates build their markers from pieces, so only the first is looked for.
        knows_reasoning = start.partition(">")[0] in self._template
        is_reasoning = ending.endswith(start)
        return Opening(is_reasoning, is_reasoning or (knows_reasoning and not ending.endswith(closing)))

    def partings(
        self, prompt_ids: list[int], messages: list[Message], tools: Sequence[Tool], options: Mapping[str, Any]
    ) -> tuple[int, ...]:
        """Where other conversations will part from this prompt, and where its own next question will.

        A template may drop reasoning once a new question comes, however many calls have followed the last.
        """
        system = list(takewhile(lambda message: message["role"] == "system", messages))
        asked = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=len(system))
        later = [{"role": "assistant", "content": "."}, {"role": "user", "content": "\0"}]
        other = self.encode([*system, later[1]], tools, options, True)
        now, then = (self.encode(messages[asked:] + more, (), options, True) for more in ([], later))
        rewritten = len(now) - len(commonprefix([now, then]))
        return len(commonprefix([prompt_ids, other])), len(prompt_ids) - rewritten
