"""What every dialect has: a call, which is a request's body, and a reply, which is streamed or whole."""

import json
import re
import threading
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import Field

from dflash_trt.base.errors import UnwantedError
from dflash_trt.base.validation import Foreign, checked_request
from dflash_trt.decode.outcome import TokenLogprobs
from dflash_trt.runtime.answer import Result, Update
from dflash_trt.runtime.jobs import Job
from dflash_trt.serve.dialects.conversation import Budget
from dflash_trt.serve.query import MAX_CHOICES, Query
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.chat.tools import Json

# These go to Options under the same names, and are checked there.
SAMPLING = {
    "temperature", "top_p", "min_p", "seed", "stop", "presence_penalty", "frequency_penalty", "repetition_penalty",
}  # fmt: skip
TokenLimit = Annotated[int, Field(ge=1, lt=2**31)]
# Claude Code's `user_id` goes on with its conversation's id, by which each new one would lose the cached prefix.
_CLAUDE_CODE_USER = re.compile(r'(\{"device_id":"[^"]+","account_uuid":"[^"]*"),"session_id":"[^"]*"')


@dataclass
class Exchange:
    """One request, from its query to the results of its jobs."""

    model: str  # as the client named it
    query: Query
    chat: ChatModel
    jobs: Sequence[Job] = ()  # a stream may begin before they are made
    results: dict[int, Result] = field(default_factory=dict)  # by job
    new_tokens: int = 0
    logprob_entries: int = 0
    rounds: list[tuple[int, int]] = field(default_factory=list)  # (drafted, accepted), for those that drafted
    created: int = field(default_factory=lambda: int(time.time()))
    _cached: dict[int, int] = field(default_factory=dict)  # by job, from its first update on
    _held: list[tuple[int, Update]] = field(default_factory=list)

    def count(self, index: int, update: Update) -> list[tuple[int, Update]]:
        """Count an update, and give those that are now ready. A choice's last waits until its prompt is scored."""
        self.new_tokens += len(update.token_ids)
        self.logprob_entries += _entries(update.logprobs)
        self._cached[index] = update.cached_tokens
        if update.drafted:
            self.rounds.append((update.drafted, len(update.token_ids) - 1))
        if not update.result:
            return [(index, update)]
        self.results[index] = update.result
        self.logprob_entries += _entries(update.result.prompt_logprobs) * self.query.n
        self._held.append((index, update))
        if self.jobs[0].options.prompt_logprobs is not None and self.first_choice(index) not in self.results:
            return []
        ready = [held for held in self._held if self.first_choice(held[0]) == self.first_choice(index)]
        self._held = [held for held in self._held if self.first_choice(held[0]) != self.first_choice(index)]
        return ready

    def first_choice(self, index: int) -> int:
        """Give the first job for the same prompt as that one. Only it scores the prompt."""
        return index - index % self.query.n

    @property
    def choices(self) -> int:
        """Count the jobs that it will have, unless it is refused."""
        return min(self.query.n * max(1, len(self.query.prompts)), MAX_CHOICES)

    @property
    def has_begun(self) -> bool:
        return bool(self._cached)

    @property
    def prompt_tokens(self) -> int:
        return sum(len(job.prompt_ids) for job in self.jobs[:: self.query.n])

    @property
    def cached_tokens(self) -> int:
        return sum(count for index, count in self._cached.items() if index == self.first_choice(index))

    @property
    def reasoning_tokens(self) -> int:
        return sum(result.reasoning_tokens for result in self.results.values())


def _entries(logprobs: Sequence[TokenLogprobs]) -> int:
    return len(logprobs) * (1 + len(logprobs[0].top)) if logprobs else 0


class Reply(ABC):
    """A call's reply. Its stream is the events of `opening`, of each `add`, and of `closing` or else `failure`."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange
        self._unsent: list[Json] | None = None  # the opening, once it is made

    def take(self, index: int, update: Update) -> list[Json]:
        """Give the events for an update. The opening waits for the first of them, by which clients time a token."""
        return self._after_the_opening(lambda: self.add(index, update))

    def heartbeat(self) -> list[Json]:
        return self._after_the_opening(lambda: [self.sign_of_life()])

    def fail(self, error: Json) -> list[Json]:
        return self._after_the_opening(lambda: self.failure(error))

    def _after_the_opening(self, make: Callable[[], list[Json]]) -> list[Json]:
        if self._unsent is None:
            self._unsent = self.opening()
        if events := make():
            events, self._unsent = self._unsent + events, []
        return events

    @abstractmethod
    def sign_of_life(self) -> Json:
        """Give an event that adds nothing. Some agents do not count a comment."""

    @abstractmethod
    def opening(self) -> list[Json]: ...

    @abstractmethod
    def add(self, index: int, update: Update) -> list[Json]:
        """Take an update of that job, and give the events to stream for it."""

    @abstractmethod
    def closing(self) -> list[Json]: ...

    @abstractmethod
    def failure(self, error: Json) -> list[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """Give the reply to a call that is not streamed, after the last `add`."""

    def as_text(self, events: list[Json], is_last: bool = False) -> str:
        return named_events(events)


def to_json(value: object, is_unwanted: threading.Event | None = None) -> str:
    """Write JSON in which a function stands for its result.

    So a long list of log-probabilities is never in memory whole, and other threads run between its entries.
    """

    def result_of(function: Callable[[], object]) -> object:
        if is_unwanted and is_unwanted.is_set():
            raise UnwantedError
        return function()

    return json.dumps(value, default=result_of)


def named_events(events: list[Json]) -> str:
    return "".join(f"event: {event['type']}\ndata: {to_json(event)}\n\n" for event in events)


class Call(Foreign):
    model: str | None = None
    stream: bool = False
    cache_salt: Any = None
    thinking_token_budget: Budget | None = None

    def sampling(self) -> Json:
        """Give the fields that go to Options as they are, for a dialect that declares none of them."""
        names = SAMPLING | {"top_k", "min_tokens", "ignore_eos", "chat_template_kwargs"}
        return {name: (self.model_extra or {}).get(name) for name in names} | {"cache_salt": self.cache_salt}

    def end_users(self) -> list[str]:
        """List the end users whom the request names, in any API's field."""
        others = self.model_extra or {}
        metadata = others["metadata"] if isinstance(others.get("metadata"), dict) else {}
        user_id = metadata.get("user_id")
        if isinstance(user_id, str) and (found := _CLAUDE_CODE_USER.match(user_id)):
            user_id = found[1] + user_id[found.end() :]
        names = (others.get("user"), others.get("safety_identifier"), user_id)
        return sorted({json.dumps(name) for name in names if name is not None})

    def overflow_as_a_stream(self, error: Json) -> str | None:
        """Give the error for too long a prompt as a stream, if this dialect's clients look for it there."""
        return None

    @abstractmethod
    def query(self) -> Query: ...

    @abstractmethod
    def reply(self, exchange: Exchange) -> Reply: ...


def read_call(kind: type[Call], body: object, key: object) -> tuple[Call, Query]:
    """Read a body that came with that API key."""
    call = checked_request(kind, body)
    return call, replace(call.query(), owner=(key, *call.end_users()))


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
