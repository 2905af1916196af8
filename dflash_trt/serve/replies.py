"""A call's updates as OpenAI's chunks, or joined into one reply."""

import time
import uuid
from collections import Counter
from typing import Any

from dflash_trt.runtime.answer import Update
from dflash_trt.serve.protocol import Call
from dflash_trt.serve.reasoning import ReasoningSplitter
from dflash_trt.tokenizer import Tokenizer

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


class Reply:
    def __init__(self, call: Call, model: str, prompts: list[list[int]], tokenizer: Tokenizer) -> None:
        """`prompts` has the prompt of each choice."""
        self._call, self._tokenizer = call, tokenizer
        self._head = {
            "id": f"{'chatcmpl' if call.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._splitters = [ReasoningSplitter(tokenizer.decode(ids[-8:], skip_special=False)) for ids in prompts]
        self._offsets = [0] * len(prompts)
        self._parts: list[list[Json]] = [[] for _ in prompts]
        self._prompt_tokens = sum(map(len, prompts[:: call.n]))
        self._completion_tokens = self._cached_tokens = 0
        self._rounds: list[tuple[int, int]] = []  # (drafted, accepted)

    def opening_chunks(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk([{"index": index, **role}]) for index in range(len(self._parts)) if self._call.chat]

    def add(self, index: int, update: Update) -> Json | None:
        """Take an update, and give its chunk unless that would be empty."""
        self._completion_tokens += len(update.token_ids)
        if update.drafted:
            self._rounds.append((update.drafted, len(update.token_ids) - 1))
        if update.result and index % self._call.n == 0:
            self._cached_tokens += update.result.cached_tokens
        logprobs = self._logprobs(index, update) if update.logprobs else None
        choice: Json = {
            "index": index,
            "logprobs": logprobs,
            "finish_reason": update.result and update.result.finish_reason,
        }
        if self._call.chat:
            reasoning, answer = self._splitters[index].push(update.text, last=update.result is not None)
            texts = choice["delta"] = {key: text for key, text in _message(reasoning, answer).items() if text}
        else:
            texts = choice["text"] = update.text  # type: ignore[assignment]
        self._parts[index].append(choice)
        return self._chunk([choice]) if texts or logprobs or update.result else None

    def closing_chunks(self) -> list[Json]:
        return [self._chunk([]) | self._totals()] if self._call.stream_options.include_usage else []

    def whole(self) -> Json:
        choices = []
        for index, parts in enumerate(self._parts):
            logprobs = parts[0]["logprobs"] and {
                key: [item for part in parts for item in part["logprobs"][key]] for key in parts[0]["logprobs"]
            }
            choice = {"index": index, "logprobs": logprobs, "finish_reason": parts[-1]["finish_reason"]}
            if self._call.chat:
                reasoning, answer = (
                    "".join(part["delta"].get(key, "") for part in parts) for key in ("reasoning", "content")
                )
                choice["message"] = {"role": "assistant", **_message(reasoning or None, answer)}
            else:
                choice["text"] = "".join(part["text"] for part in parts)
            choices.append(choice)
        kind = "chat.completion" if self._call.chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices, **self._totals()}

    def _chunk(self, choices: list[Json]) -> Json:
        kind = "chat.completion.chunk" if self._call.chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices} | (
            {"usage": self._usage()} if self._call.stream_options.continuous_usage_stats else {}
        )

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _totals(self) -> Json:
        """Usage, and the speculation figures in the form that aiperf reads."""
        if not self._rounds:
            return {"usage": self._usage()}
        drafted, accepted = zip(*self._rounds, strict=True)
        histogram = Counter(accepted)
        speculation = {
            "mean_acceptance_length": 1 + sum(accepted) / len(accepted),
            "draft_acceptance_rate": sum(accepted) / sum(drafted),
            "num_accepted_draft_tokens": sum(accepted),
            "num_draft_tokens": sum(drafted),
            "num_spec_steps": len(drafted),
            "num_spec_tokens": max(drafted),
            "acceptance_histogram": [histogram[count] for count in range(max(drafted) + 1)],
        }
        return {"usage": self._usage(), "metrics": {"speculative_decoding": speculation}}

    def _logprobs(self, index: int, update: Update) -> Json:
        def described(token: int, logprob: float) -> Json:
            data = self._tokenizer.token_bytes(token)
            return {
                "token": data.decode(errors="replace"),
                "logprob": max(logprob, _LOWEST_LOGPROB),
                "bytes": list(data),
            }

        entries: list[Json] = [
            described(token, entry.logprob) | {"top_logprobs": [described(*pair) for pair in entry.top]}
            for token, entry in zip(update.token_ids, update.logprobs, strict=True)
        ]
        if self._call.chat:
            return {"content": entries}
        offsets = []
        for entry in entries:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry["bytes"])  # characters begun
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in reversed(entry["top_logprobs"])} for entry in entries
            ],
            "text_offset": offsets,
        }


def _message(reasoning: str | None, answer: str) -> Json:
    """Clients differ in which of the two names they read the reasoning under."""
    return {"content": answer, "reasoning": reasoning, "reasoning_content": reasoning}
