"""One model's way of chatting, as its tokenizer and chat template show it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from dflash_trt.base.errors import RequestError
from dflash_trt.text.chat import history
from dflash_trt.text.chat.formats import Format, Harmony, format_of
from dflash_trt.text.chat.grammars import Opening
from dflash_trt.text.chat.tools import Tool
from dflash_trt.text.prompts import Message
from dflash_trt.text.tokenizer import Tokenizer

ENDING = 16  # of a prompt's tokens, which is more than any template's opening of an answer

_EFFORTS = {"minimal": "low", "low": "low", "medium": "medium"}  # any other is "high"


class ChatModel:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, templates = tokenizer, tokenizer.backend.chat_template or ""
        self._template = "".join(templates.values()) if isinstance(templates, dict) else templates
        known = format_of(self._template)
        self.format = known or Format()
        # Ours come first, because a grammar and the history must agree with what is read.
        self.own_response_template = None if known else getattr(tokenizer.backend, "response_template", None)

    @cached_property
    def has_parser(self) -> bool:
        """The Transformers 4 that TensorRT-LLM needs has none."""
        return find_spec("transformers.utils.chat_parsing") is not None

    def encode(
        self, messages: list[Message], tools: Sequence[Tool], options: Mapping[str, Any], keep_text: bool
    ) -> list[int]:
        """With `keep_text`, a control token that is spelt out in a message or a tool stays text."""
        if tools and not self.has_parser:
            raise RequestError("Tools need Transformers 5.13 or later, and so a backend other than trtllm.", "tools")
        messages, options = history.with_named_results(messages), dict(options)
        if not self._takes_later_system_messages:
            messages = history.with_one_system_message(messages)
        if self.format.one_call_a_turn:
            messages = list(history.with_one_call_a_turn(messages))
        if isinstance(self.format, Harmony):
            messages = list(map(history.with_thinking, messages))
        if "tools" not in self._template:
            messages = history.with_tools_as_text(messages, tools)
        elif tools:
            options["tools"] = [tool.for_template() for tool in tools]

        prelude = "" if "tool_calls" in self._template else self.format.template_prelude
        return self.tokenizer.encode_chat(messages, options, keep_text=keep_text, prelude=prelude)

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

    def effort_options(self, effort: str | None) -> dict[str, Any]:
        """The template's options for one of OpenAI's levels of reasoning."""
        if effort is None:
            return {}
        own = {self.format.effort_option: _EFFORTS.get(effort, "high")} if self.format.effort_option else {}
        return {"enable_thinking": effort != "none"} | (dict.fromkeys(own, "low") if effort == "none" else own)

    def opening(self, prompt_ids: list[int]) -> Opening:
        start, closing = (marker.strip() for marker in self.format.reasoning)
        ending = self.tokenizer.decode(prompt_ids[-ENDING:], skip_special=False).rstrip()
        # Templates build their markers from pieces, so only the first is looked for.
        knows_reasoning = self.format.answer_opening or start.partition(">")[0] in self._template
        return Opening(ending.endswith(start), bool(knows_reasoning) and not ending.endswith(closing))

    @cached_property
    def _takes_later_system_messages(self) -> bool:
        """Some templates refuse one that is not first, and some drop it without a word."""
        roles = ("system", "system", "user", "system")
        messages = [{"role": role, "content": f"probe {index}"} for index, role in enumerate(roles)]
        try:
            text = self.tokenizer.decode(self.tokenizer.encode(messages))
        except RequestError:
            return False
        return all(message["content"] in text for message in messages)
