"""Prompts to token ids and back: the one rendering that every command and the server share."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dflash_trt.errors import DFlashError, RequestError
from dflash_trt.files import read_text
from dflash_trt.prompts import Entry, Prompt

# Template options that would replace the template or its inputs instead of steering it.
_RESERVED_OPTIONS = {
    "chat_template", "conversation", "messages", "tokenize", "add_generation_prompt", "return_dict",
    "continue_final_message", "return_tensors", "return_assistant_tokens_mask", "tokenizer_kwargs",
    "padding", "truncation", "max_length", "self",
}  # fmt: skip
# Byte-level BPE writes each printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int, *, checkpoint: str | None = None) -> None:
        """A bundle's tokenizer.json is complete. That of a `checkpoint` may need the model's own class."""
        import transformers  # takes seconds, which `inspect` should not pay

        try:
            # Transformers 4 knows neither this class nor a list of extra tokens, both of which 5 writes.
            if not checkpoint or "TokenizersBackend" in _configuration(folder):
                self.backend: Any = transformers.PreTrainedTokenizerFast.from_pretrained(
                    folder, extra_special_tokens={}
                )
            else:
                self.backend = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the library raises many types, and plain Exception
            raise DFlashError(
                f"Cannot load the tokenizer of {checkpoint or folder}: {str(error)[:200]}. Restore its tokenizer.json."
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

    def continuation(self, text: str) -> list[int]:
        """Text that follows a prompt, and so gets no opening token."""
        return self._tokenize(text, add_special_tokens=False)

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str:
        return str(self.backend.backend_tokenizer.decode(ids, skip_special_tokens=skip_special))

    def token_bytes(self, token: int) -> bytes:
        """A token's own bytes, which need not be a whole character."""
        text = self.decode([token], skip_special=False)
        piece = self.backend.convert_ids_to_tokens(token) or ""
        if "\ufffd" not in text:
            return (" " * (piece.startswith("\u2581") and not text.startswith(" ")) + text).encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else text.encode()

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


def _configuration(folder: Path) -> str:
    path = folder / "tokenizer_config.json"
    return read_text(path) if path.is_file() else ""
