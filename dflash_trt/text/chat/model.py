"""One model's way of chatting, as its tokenizer and chat template show it."""

import re
from collections.abc import Hashable, Mapping, Sequence
from os.path import commonprefix
from typing import Any

from dflash_trt.base.errors import DFlashError, RequestError
from dflash_trt.text.chat.formats import Format, Harmony, Qwen4, format_of
from dflash_trt.text.chat.grammars import Opening
from dflash_trt.text.chat.history import split_after_system
from dflash_trt.text.chat.prompting import Prompter, is_qwen4
from dflash_trt.text.chat.sight import Layout, Sight
from dflash_trt.text.chat.tools import Tool
from dflash_trt.text.prompts import Entry, Message, Prompt
from dflash_trt.text.tokenizer import END_OF_PROMPT, Tokenizer, as_messages

ENDING = 16  # of a prompt's tokens, which is more than any template's opening of an answer


class ChatModel:
    def __init__(self, tokenizer: Tokenizer, layout: Layout | None = None) -> None:
        self.sight = Sight(tokenizer, layout)
        self.tokenizer, self._template = tokenizer, tokenizer.template_source
        known = Qwen4() if is_qwen4(tokenizer) else format_of(self._template)
        self.format = known or Format()
        self.prompter = Prompter(tokenizer, self._template, self.format, self.sight)
        # Ours come first, because a grammar and the history must agree with what is read.
        self.response_template = None if known else getattr(tokenizer.backend, "response_template", None)
        markup = str(self.response_template).replace("\\", "") if self.response_template else self.format.markup
        # Other special tokens are no part of the text.
        self.markup_tokens = {token: text for token, text in tokenizer.special_tokens.items() if text in markup}
        self.markup_pattern = re.compile("|".join(map(re.escape, self.markup_tokens.values())) or "(?!)")
        by_text = {text: token for token, text in tokenizer.special_tokens.items() if token < tokenizer.vocab_size}
        self.stop_ids = [by_text[text] for text in self.format.stops if known and text in by_text]

    def encode(
        self,
        prompt: Prompt,
        tools: Sequence[Tool] = (),
        options: Mapping[str, Any] | None = None,
        keep_text: bool = True,
        raw: bool = False,
        scope: Hashable = None,
    ) -> list[int]:
        """Give a prompt's token ids, for every command, the Python API and the server.

        Text is one turn of the user's unless it is `raw`, messages go through the chat template, and ids are kept.
        With `keep_text`, a control token that is spelt out in a message or a tool stays text.
        A picture that has been decoded in the same `scope` is not decoded again.
        """
        if not isinstance(prompt, str | list | tuple) or not prompt:
            fault = "is empty" if isinstance(prompt, str | list | tuple) else f"is a {type(prompt).__name__}"
            raise RequestError(f"The prompt {fault}. Give text, a list of messages or a list of token ids.", "prompt")
        if not isinstance(prompt, str) and isinstance(prompt[0], str | list | tuple):
            raise RequestError("This is a list of prompts. Give one, or use `generate_many`.", "prompt")
        if isinstance(prompt, str) and raw:
            ids = self.tokenizer.tokenize(prompt, add_special_tokens=True)
        elif messages := as_messages(prompt):
            self.sight.require_whole(messages, scope)
            ids = self.prompter.encode(messages, tools, options or {}, keep_text)
        else:
            ids = self.sight.with_their_pictures(prompt)
        if not ids or not all(type(token) is int and 0 <= token < self.tokenizer.vocab_size for token in ids):
            raise RequestError(f"The prompt needs token ids from 0 to {self.tokenizer.vocab_size - 1}.", "prompt")
        return ids

    def encode_entry(self, entry: Entry, raw: bool, options: Mapping[str, Any]) -> list[int]:
        try:
            return self.encode(entry.prompt, (), entry.template_options(options), raw=raw)
        except RequestError as error:
            raise DFlashError(f"{entry.origin}: {error}") from None

    def encode_begun(
        self, messages: list[Message], tools: Sequence[Tool], options: Mapping[str, Any], keep_text: bool
    ) -> list[int]:
        """Give the token ids of a conversation whose last message is the start of the answer, as Transformers does."""
        *history, begun = messages
        if not history or begun["role"] != "assistant" or begun.get("tool_calls"):
            raise RequestError("Only the assistant's text can be continued, after some other message.", "messages")
        self.sight.require_whole(messages)
        begun = begun | {"content": begun["content"] + END_OF_PROMPT}
        if isinstance(self.format, Harmony) and begun.get("reasoning_content"):
            begun["thinking"] = begun["reasoning_content"]  # as gpt-oss's template calls it
        return self.prompter.encode([*history, begun], tools, options, keep_text, opens_an_answer=False)

    def opening(self, prompt_ids: list[int]) -> Opening:
        start, closing = (marker.strip() for marker in self.format.reasoning)
        ending = self.tokenizer.decode(prompt_ids[-ENDING:], skip_special=False).rstrip()
        if self.format.message_ends:  # every prompt ends as reasoning does, and any message may be reasoning
            return Opening(ending.endswith(start), may_reason=True)
        # Templates build their markers from pieces, so only the first is looked for.
        knows_reasoning = start.partition(">")[0] in self._template
        is_reasoning = ending.endswith(start)
        return Opening(is_reasoning, is_reasoning or (knows_reasoning and not ending.endswith(closing)))

    def branch_points(
        self, prompt_ids: list[int], messages: list[Message], tools: Sequence[Tool], options: Mapping[str, Any]
    ) -> tuple[int, ...]:
        """Give the positions where other conversations, and this one's next question, will part from this prompt.

        A template may drop reasoning once a new question comes, however many calls have followed the last.
        """
        system, _ = split_after_system(messages)
        asked = max((at for at, message in enumerate(messages) if message["role"] == "user"), default=len(system))
        later = [{"role": "assistant", "content": "."}, {"role": "user", "content": "\0"}]
        other = self.encode([*system, later[1]], tools, options, True)
        now, then = (self.encode(messages[asked:] + more, (), options, True) for more in ([], later))
        rewritten = len(now) - len(commonprefix([now, then]))
        return len(commonprefix([prompt_ids, other])), len(prompt_ids) - rewritten
