"""What every dialect has: a call, which is a request's body, and a reply, which is streamed or whole."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from dflash_trt.base.validation import Foreign
from dflash_trt.runtime.answer import Result, Update
from dflash_trt.runtime.jobs import Job
from dflash_trt.serve.dialects.conversation import Budget
from dflash_trt.serve.query import Query
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.chat.tools import Json

TokenLimit = Annotated[int, Field(ge=1, lt=2**31)]


@dataclass
class Exchange:
    """One request, from its query to the results of its jobs."""

    model: str  # as the client named it
    query: Query
    jobs: Sequence[Job]
    chat: ChatModel
    results: dict[int, Result] = field(default_factory=dict)  # by job
    new_tokens: int = 0
    rounds: list[tuple[int, int]] = field(default_factory=list)  # (drafted, accepted), for those that drafted
    created: int = field(default_factory=lambda: int(time.time()))

    def count(self, index: int, update: Update) -> None:
        self.new_tokens += len(update.token_ids)
        if update.drafted:
            self.rounds.append((update.drafted, len(update.token_ids) - 1))
        if update.result:
            self.results[index] = update.result

    @property
    def prompt_tokens(self) -> int:
        return sum(len(job.prompt_ids) for job in self.jobs[:: self.query.n])

    @property
    def cached_tokens(self) -> int:
        return sum(result.cached_tokens for index, result in self.results.items() if index % self.query.n == 0)


class Reply(ABC):
    """A streamed reply is the events of `opening`, of each `add`, and of `closing` or else `failure`."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange = exchange

    @abstractmethod
    def opening(self) -> list[Json]: ...

    @abstractmethod
    def add(self, index: int, update: Update) -> list[Json]:
        """Take an update of that job."""

    @abstractmethod
    def closing(self) -> list[Json]: ...

    @abstractmethod
    def failure(self, error: Json) -> list[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """The reply to a call that is not streamed, after the last `add`."""

    def as_text(self, events: list[Json], is_last: bool = False) -> str:
        return named_events(events)


def named_events(events: list[Json]) -> str:
    return "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)


class Call(Foreign):
    model: str | None = None
    stream: bool = False
    cache_salt: Any = None
    thinking_token_budget: Budget | None = None

    def overflow_as_a_stream(self, error: Json) -> str | None:
        """For a dialect whose clients look there for a prompt that is too long."""
        return None

    @abstractmethod
    def query(self) -> Query: ...

    @abstractmethod
    def reply(self, exchange: Exchange) -> Reply: ...


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex
