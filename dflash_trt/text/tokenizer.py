"""Text to token ids and back, and rendering a chat template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from dflash_trt.base.errors import DFlashError, RequestError, SettingError
from dflash_trt.base.files import read_text
from dflash_trt.text.prompts import TEMPLATE_ROLES, Message, Prompt, message_content

# Template options that would replace the template or its inputs instead of steering it.
_RESERVED_OPTIONS = {
    "chat_template", "conversation", "messages", "tokenize", "add_generation_prompt", "return_dict",
    "continue_final_message", "return_tensors", "return_assistant_tokens_mask", "tokenizer_kwargs",
    "padding", "truncation", "max_length", "self", "sanitize_control_tokens",
}  # fmt: skip
# Byte-level BPE writes each printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


# Text is far too long for a prompt if it has this many times the tokens. A template may leave much of it out.
FAR_OVER = 4
MAX_TEMPLATE_BYTES = 1 << 20
COUNTED_AT_ONCE = 1 << 14  # characters
# Where a prompt is tokenised apart. It passes through a template's filters unchanged, and no client can know it.
_CUT = str(secrets.randbits(128))
END_OF_PROMPT = str(secrets.randbits(128))  # in the same way, where an answer that is begun goes on
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


class Tokenizer:
    def __init__(self, folder: Path, vocab_size: int, *, checkpoint: str | None = None) -> None:
        """Load a tokenizer. A bundle's tokenizer.json is complete, but a `checkpoint` may need its model's class."""
        import transformers  # takes seconds, which `inspect` should not pay

        config = folder / "tokenizer_config.json"
        try:
            # Transformers 4 knows neither this class nor a list of extra tokens, both of which 5 writes.
            if not checkpoint or (config.is_file() and "TokenizersBackend" in read_text(config)):
                self.backend: Any = transformers.PreTrainedTokenizerFast.from_pretrained(
                    folder, extra_special_tokens={}
                )
            else:
                self.backend = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the library raises many types, and plain Exception
            raise DFlashError(
                f"Cannot load the tokenizer of {checkpoint or folder}: {str(error)[:200]}. Restore its tokenizer.json."
            ) from None
        self.vocab_size, self.token_bytes = vocab_size, cache(self._token_bytes)

    def use_chat_template(self, path: Path) -> None:
        """Replace the chat template with the one in a file. Call this before anything is encoded."""
        self.backend.chat_template = read_text(path, MAX_TEMPLATE_BYTES)
        probe = "a question to try the template on"
        try:
            is_shown = probe in self.decode(self.encode_chat(as_messages(probe), {}))
        except RequestError as error:
            raise SettingError(f"{path} does not work as a chat template. {error}") from None
        if not is_shown:
            raise SettingError(f"{path} leaves the user's message out. Give a Jinja chat template.")

    def continuation(self, text: str, *, keep_text: bool = False) -> list[int]:
        """Tokenise text that follows a prompt, and so gets no opening token."""
        return self.tokenize_rendered(self._as_text(text) if keep_text else text)

    @property
    def template_source(self) -> str:
        """The chat template's source, or that of all of them if there are several."""
        templates = self.backend.chat_template or ""
        return "".join(templates.values()) if isinstance(templates, dict) else templates

    def decode(self, ids: Sequence[int], *, skip_special: bool = True) -> str:
        return str(self.backend.backend_tokenizer.decode(ids, skip_special_tokens=skip_special))

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        return {token: added.content for token, added in self.backend.added_tokens_decoder.items() if added.special}

    def _token_bytes(self, token: int) -> bytes:
        """Give a token's own bytes, which need not be a whole character."""
        text = self.decode([token], skip_special=False)
        piece = self.backend.convert_ids_to_tokens(token) or ""
        if "\ufffd" not in text:
            return (" " * (piece.startswith("\u2581") and not text.startswith(" ")) + text).encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(_BYTE_OF.__getitem__, piece)) if set(piece) <= _BYTE_OF.keys() else text.encode()

    def tokenize(self, text: str, *, add_special_tokens: bool) -> list[Any]:
        require_unicode(text)
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def has_far_over(self, most: int, text: str) -> bool:
        """Whether text has far over `most` tokens. It counts in pieces, so the limit bounds a refusal's cost."""
        allowed = FAR_OVER * most + COUNTED_AT_ONCE
        if len(text) <= 2 * allowed:  # tokenising it for real is cheap enough
            return False
        for start in range(0, len(text), COUNTED_AT_ONCE):
            piece = text[start : start + COUNTED_AT_ONCE].encode(errors="replace").decode()
            allowed -= len(self.backend.backend_tokenizer.encode_batch_fast([piece], add_special_tokens=False)[0])
            if allowed < 0:
                return True
        return False

    def encode_chat(self, messages: Sequence[Any], options: Mapping[str, Any], **settings: Any) -> list[int]:
        return self.tokenize_rendered(self.render_chat(messages, options, **settings))

    def render_chat(
        self,
        messages: Sequence[Any],
        options: Mapping[str, Any],
        *,
        keep_text: bool = False,
        prelude: str = "",
        opens_an_answer: bool = True,
    ) -> str:
        """Render a chat, with the Jinja `prelude` first. With `keep_text`, spelt-out control tokens stay text."""
        if not self.backend.chat_template:
            raise RequestError("This model has no chat template. Give --chat-template, or a raw prompt.", "messages")
        if reserved := _RESERVED_OPTIONS & options.keys():
            raise RequestError(f"`{min(reserved)}` is not a template option. Remove it.", "chat_template_kwargs")
        if keep_text:
            messages, options = self._as_text([list(messages), dict(options)])
        try:
            template = prelude + self.backend.get_chat_template(tools=options.get("tools"))
            text = self.backend.apply_chat_template(
                messages, chat_template=template, add_generation_prompt=opens_an_answer, tokenize=False, **options
            )
        except Exception as error:  # a template is a program, and can fail as any can
            raise RequestError(f"The chat template refuses these messages: {error!s:.300}", "messages") from None
        text, is_found, _ = text.partition(END_OF_PROMPT)
        if not is_found and END_OF_PROMPT in str(messages[-1]["content"]):
            raise RequestError("The chat template leaves out the answer that is begun. Do not continue it.", "messages")
        # A client that shortens a tool's output in UTF-16 can leave half a character.
        return _HALF_A_CHARACTER.sub("\ufffd", text)

    def _as_text(self, value: Any) -> Any:
        """Put a cut inside each control token that a value's strings or keys spell out."""
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self._as_text, value))
        if isinstance(value, str):
            return self._control_tokens.sub(lambda found: found[0][0] + _CUT + found[0][1:], value)
        return value

    @cached_property
    def _control_tokens(self) -> re.Pattern[str]:
        """The special tokens, and those others that the template writes."""
        added, template = self.backend.added_tokens_decoder.values(), self.template_source
        texts = [tok.content for tok in added if tok.special or (tok.content.strip() and tok.content in template)]
        return re.compile("|".join(map(re.escape, texts)) or "(?!)")

    def tokenize_rendered(self, text: str) -> list[int]:
        return [token for piece in text.split(_CUT) for token in self.tokenize(piece, add_special_tokens=False)]


def as_messages(prompt: Prompt) -> list[Message]:
    """Give a prompt as messages. There are none if it is token ids, or no prompt at all."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}] if prompt else []
    is_a_conversation = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], dict)
    return list(map(_for_templates, prompt)) if is_a_conversation else []


def with_read_messages(prompt: Prompt) -> Prompt:
    """Give messages as `as_messages` does, which may then read them again, and any other prompt as it is."""
    are_messages = isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], dict)
    return as_messages(prompt) if are_messages else prompt


def _for_templates(message: Any) -> Message:
    """Give a message the form that templates know. Most would fail on a list of parts, or print it."""
    fields = message_content(message.get("content") or "") if isinstance(message, dict) and "role" in message else None
    if fields is None:
        raise RequestError("Each message needs a `role`, and a `content` of text or of text and images.", "messages")
    if call := message.get("function_call"):  # the older form of a call, whose result has the role `function`
        fields["tool_calls"] = message.get("tool_calls") or [{"function": call}]
    return message | fields | {"role": TEMPLATE_ROLES.get(str(message["role"]), message["role"])}


def require_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise RequestError("The prompt is not valid Unicode text. Send it as UTF-8.", "prompt") from None
