"""Log-probabilities in the three shapes that clients read."""

from collections.abc import Sequence

from dflash_trt.decode.outcome import TokenLogprobs
from dflash_trt.text.chat.tools import Json
from dflash_trt.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity


def for_chat(tokenizer: Tokenizer, tokens: list[int], entries: list[TokenLogprobs]) -> Json:
    def described(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": _text(tokenizer, token), "logprob": max(logprob, _LOWEST), "bytes": list(data)}

    content = [
        described(token, entry.logprob) | {"top_logprobs": [described(*pair) for pair in entry.top]}
        for token, entry in zip(tokens, entries, strict=True)
    ]
    return {"content": content, "refusal": None}


class ForCompletion:
    """For one choice, since its offsets run on from chunk to chunk."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._offset = tokenizer, 0

    def __call__(self, tokens: list[int], entries: Sequence[TokenLogprobs | None]) -> Json:
        """A prompt's first token has no entry."""
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))  # characters begun
        return {
            "tokens": [_text(self._tokenizer, token) for token in tokens],
            "token_logprobs": [entry and max(entry.logprob, _LOWEST) for entry in entries],
            "top_logprobs": [entry and self._top(token, entry) for token, entry in zip(tokens, entries, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token: int, entry: TokenLogprobs) -> Json:
        """The token itself is always among them. Where several have the same text, the likeliest stands for it."""
        top: Json = {}
        for candidate, logprob in [*entry.top, (token, entry.logprob)]:
            top.setdefault(_text(self._tokenizer, candidate), max(logprob, _LOWEST))
        return top


def by_token_id(tokenizer: Tokenizer, token: int, entry: TokenLogprobs, top: int) -> Json:
    """vLLM's form for a prompt's token. Its own rank is known only if it is among the `top`."""
    ranks = {candidate: rank for rank, (candidate, _) in enumerate(entry.top[:top], 1)}
    return {
        str(own): {"logprob": max(logprob, _LOWEST), "rank": ranks.get(own), "decoded_token": _text(tokenizer, own)}
        for own, logprob in [(token, entry.logprob), *entry.top[:top]]
    }


def _text(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.token_bytes(token).decode(errors="replace")
