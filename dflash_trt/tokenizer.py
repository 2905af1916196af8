"""Prompts to token ids and back: the one rendering that every command and the server share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dflash_trt.errors import DFlashError, RequestError
from dflash_trt.prompts import Entry, Prompt

# Template options that would replace the template or its inputs instead of steering it.
_RESERVED_OPTIONS = {
    "chat_template", "conversation", "messages", "tokenize", "add_generation_prompt", "return_dict",
    "continue_final_message", "return_tensors", "return_assistant_tokens_mask", "tokenizer_kwargs",
    "padding", "truncation", "max_length", "self",
}  # fmt: skip


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        from transformers import AutoTokenizer  # takes seconds, which `inspect` should not pay

        try:
            self.backend: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the library raises many types, and plain Exception
            raise DFlashError(
                f"Cannot load the tokenizer in {folder}: {str(error)[:200]}. Restore its tokenizer.json."
            ) from None
        self.vocab_size = vocab_size

    def encode(
        self, prompt: Prompt, *, raw: bool = False, template_options: Mapping[str, Any] | None = None
    ) -> list[int]:
        """Text is one user turn unless `raw`; messages go through the chat template; ids are kept."""
        if not isinstance(prompt, str | list | tuple) or not prompt:
            raise RequestError("The prompt is empty. Give text, chat messages or token ids.", "prompt")
        if isinstance(prompt, str) and raw:
            ids = self._tokenize(prompt, add_special_tokens=True)
        elif isinstance(prompt, str) or isinstance(prompt[0], dict):
            messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
            ids = self._tokenize(self._render(messages, template_options or {}), add_special_tokens=False)
        else:
            ids = list(prompt)
        if not ids or not all(type(token) is int and 0 <= token < self.vocab_size for token in ids):
            raise RequestError(f"The prompt needs token ids from 0 to {self.vocab_size - 1}.", "prompt")
        return ids

    def encode_entry(self, entry: Entry, **options: Any) -> list[int]:
        try:
            return self.encode(entry.prompt, **options)
        except RequestError as error:
            raise DFlashError(f"{entry.origin}: {error}") from None

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False))

    def _tokenize(self, text: str, *, add_special_tokens: bool) -> list[Any]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The prompt is not valid Unicode text. Send it as UTF-8.", "prompt") from None
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _render(self, messages: Sequence[Any], options: Mapping[str, Any]) -> str:
        from jinja2 import TemplateError

        if not self.backend.chat_template:
            raise RequestError("This model has no chat template. Send a raw prompt (--raw).", "messages")
        if reserved := _RESERVED_OPTIONS & options.keys():
            raise RequestError(f"`{min(reserved)}` is not a template option. Remove it.", "chat_template_kwargs")
        try:
            return str(
                self.backend.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise RequestError(f"The chat template refuses these messages: {error}", "messages") from None
