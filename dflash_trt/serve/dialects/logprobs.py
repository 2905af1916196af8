"""Log-probabilities in the shapes that clients read. A token's entry is a function, which `to_json` calls."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import partial
from itertools import accumulate

from dflash_trt.decode.outcome import TokenLogprobs
from dflash_trt.text.chat.tools import Json
from dflash_trt.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # JSON has no infinity


def for_chat(tokenizer: Tokenizer, tokens: list[int], entries: list[TokenLogprobs]) -> Json:
    content = [partial(with_bytes, tokenizer, *pair) for pair in zip(tokens, entries, strict=True)]
    return {"content": content, "refusal": None}


def with_bytes(tokenizer: Tokenizer, token: int, entry: TokenLogprobs) -> Json:
    def described(token: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token)
        return {"token": _text(tokenizer, token), "logprob": max(logprob, _LOWEST), "bytes": list(data)}

    return described(token, entry.logprob) | {"top_logprobs": [described(*pair) for pair in entry.top]}


class ForText:
    """The log-probabilities of an answer's text alone, without those of its reasoning, its tags and its calls."""

    def __init__(self, tokenizer: Tokenizer, stop_ids: frozenset[int]) -> None:
        self._tokenizer, self._stop_ids = tokenizer, stop_ids
        self._untaken: list[tuple[int, TokenLogprobs]] = []

    def add(self, tokens: list[int], entries: list[TokenLogprobs]) -> None:
        self._untaken += [pair for pair in zip(tokens, entries, strict=False) if pair[0] not in self._stop_ids]

    def take(self, text: str) -> list[object]:
        """Give the entries of the latest tokens that spell that text. One that an earlier text took is not repeated."""
        pieces = [self._tokenizer.token_bytes(token) for token, _ in self._untaken]
        ends, written, wanted = list(accumulate(map(len, pieces))), b"".join(pieces), text.encode()
        first, last = 0, len(pieces)
        if (start := written.rfind(wanted)) >= 0:
            first, last = bisect_right(ends, start), bisect_left(ends, start + len(wanted)) + 1
        taken, self._untaken = self._untaken[first:last], self._untaken[last:]
        return [partial(with_bytes, self._tokenizer, *pair) for pair in taken]


class ForCompletion:
    """A formatter of one choice's log-probabilities, whose text offsets run on from chunk to chunk."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._offset = tokenizer, 0

    def __call__(self, tokens: list[int], entries: Sequence[TokenLogprobs | None]) -> Json:
        """Give a chunk's log-probabilities. A prompt's first token has no entry."""
        offsets, pairs = [], zip(tokens, entries, strict=True)
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in self._tokenizer.token_bytes(token))  # characters begun
        return {
            "tokens": [_text(self._tokenizer, token) for token in tokens],
            "token_logprobs": [entry and max(entry.logprob, _LOWEST) for entry in entries],
            "top_logprobs": [entry and partial(self._top, token, entry) for token, entry in pairs],
            "text_offset": offsets,
        }

    def _top(self, token: int, entry: TokenLogprobs) -> Json:
        """Give the top tokens by text, always with the token itself. Of several with one text, the likeliest wins."""
        top: Json = {}
        for candidate, logprob in [*entry.top, (token, entry.logprob)]:
            top.setdefault(_text(self._tokenizer, candidate), max(logprob, _LOWEST))
        return top


def by_token_id(tokenizer: Tokenizer, token: int, entry: TokenLogprobs, top: int) -> Json:
    """Give a prompt token's log-probabilities in vLLM's form. Its rank is known only if it is among the `top`."""
    ranks = {candidate: rank for rank, (candidate, _) in enumerate(entry.top[:top], 1)}
    return {
        str(id_): {"logprob": max(logprob, _LOWEST), "rank": ranks.get(id_), "decoded_token": _text(tokenizer, id_)}
        for id_, logprob in [(token, entry.logprob), *entry.top[:top]]
    }


def _text(tokenizer: Tokenizer, token: int) -> str:
    return tokenizer.token_bytes(token).decode(errors="replace")
