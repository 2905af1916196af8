"""One request's way from its body to its reply, streamed or whole."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import TypeVar

from fastapi import Response
from fastapi.responses import StreamingResponse

from dflash_trt.base.errors import DFlashError, PromptTooLongError
from dflash_trt.runtime.answer import Update
from dflash_trt.runtime.async_answers import Answers
from dflash_trt.serve import transport
from dflash_trt.serve.bodies import read_json
from dflash_trt.serve.dialects.base import Call, Exchange, Reply, read_call, to_json
from dflash_trt.serve.service import Service
from dflash_trt.serve.visits import Visit
from dflash_trt.text.chat.tools import Json

HEARTBEAT_S = 5  # agents take a silent stream for a dead one
BYTES_A_LOGPROB = 100  # in memory, or in a reply
LARGE_BYTES = 1 << 20  # of a request, which some of its reply's events may repeat
Value = TypeVar("Value")


async def answer(service: Service, kind: type[Call], visit: Visit, until_sent: AsyncExitStack) -> Response:
    request, body = visit.request, await read_json(visit, service)

    def read() -> tuple[Call, Reply]:
        call, query = read_call(kind, body, request.state.key)
        return call, call.reply(Exchange(service.known_name(call.model), query, service.engine.chat))

    call, reply = await visit.wait_for(service.lanes.run(visit.size, read), service.require_available)
    if not call.stream:
        answers = await _submit(service, visit, reply.exchange, until_sent)
        try:
            return await visit.wait_for(_whole(service, visit, reply, answers))
        except RuntimeError as error:  # the request or the engine has failed, and the log says why
            return transport.error_response(request, error)
    submitting = asyncio.ensure_future(_submit(service, visit, reply.exchange, until_sent))
    until_sent.callback(submitting.cancel)
    try:
        await _within(submitting, visit.heard_at + HEARTBEAT_S)  # a refusal until then has its own status
        events = _stream(service, visit, reply, submitting)
        return StreamingResponse(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})
    except PromptTooLongError as error:
        overflow = partial(call.overflow_as_a_stream, transport.described(error))
        if not (text := await _by_its_size(service, visit, overflow)):
            raise
        transport.note_refusal(request, error)
        return Response(text, media_type="text/event-stream")
    finally:
        del submitting  # its error's traceback holds this frame, which would keep the request in a cycle


async def _submit(service: Service, visit: Visit, exchange: Exchange, until_sent: AsyncExitStack) -> Answers:
    """Make a request's jobs, and give them to the engine."""
    making = service.jobs(exchange.query, visit.size, visit.is_unwanted)
    exchange.jobs = await visit.wait_for(making, service.require_available)
    visit.is_answered = True
    visit.hold(visit.size)
    answers = await until_sent.enter_async_context(service.answering(exchange.jobs))
    visit.request.state.exchange = exchange
    return answers


async def _within(task: asyncio.Future[Value], deadline: float) -> Value | None:
    """Give a task's result, or None if it has none by then. The task goes on."""
    try:
        await asyncio.wait([task], timeout=deadline - time.monotonic())
        return task.result() if task.done() else None
    finally:
        del task


async def _by_its_size(service: Service, visit: Visit, work: Callable[[], Value]) -> Value:
    """Write events that may grow with the request: at once if that is small, and else in a lane for events."""
    return work() if visit.size < LARGE_BYTES else await service.event_lanes.run(visit.size, work)


async def _whole(service: Service, visit: Visit, reply: Reply, answers: Answers) -> Response:
    updates = [ready async for found in answers for ready in _counted(visit, reply.exchange, *found)]

    def write() -> bytes:
        for index, update in updates:
            reply.add(index, update)
        return to_json(reply.whole(), visit.is_unwanted).encode()

    size = visit.size + BYTES_A_LOGPROB * len(updates)  # the first counts its log-probabilities
    return Response(await service.lanes.run(size, write), media_type="application/json")


async def _stream(
    service: Service, visit: Visit, reply: Reply, submitting: asyncio.Future[Answers]
) -> AsyncIterator[str]:
    """Yield a reply's events, with a heartbeat whenever there has been none for a while."""
    due, exchange, is_open = visit.heard_at + HEARTBEAT_S, reply.exchange, False

    def written(updates: list[tuple[int, Update]]) -> str:
        events: list[Json] = [event for index, update in updates for event in reply.take(index, update)]
        if not answers.unfinished:
            return reply.as_text(events + reply.closing(), is_last=True)
        return reply.as_text(events or (reply.heartbeat() if time.monotonic() >= due else []))

    try:
        while not (ready := await _within(submitting, due)):
            yield await _by_its_size(service, visit, lambda: reply.as_text(reply.heartbeat()))
            due = time.monotonic() + HEARTBEAT_S
        answers = ready
        while answers.unfinished:
            found = await answers.next(within=max(0, due - time.monotonic()))
            visit.require_room()
            updates = _counted(visit, exchange, *found) if found else []
            if found and found[1].result and exchange.logprob_entries:  # which a last event may hold all of
                text = await service.lanes.run(visit.size, partial(written, updates))
            elif is_open and found and answers.unfinished and time.monotonic() < due:  # only the new tokens
                text = written(updates)
            else:
                text = await _by_its_size(service, visit, partial(written, updates))
            if text:
                yield text
                due, is_open = time.monotonic() + HEARTBEAT_S, True
    except (DFlashError, RuntimeError) as error:
        transport.note_refusal(visit.request, error)
        failure = transport.described(error)
        yield await _by_its_size(service, visit, lambda: reply.as_text(reply.fail(failure), is_last=True))
    finally:
        del submitting


def _counted(visit: Visit, exchange: Exchange, index: int, update: Update) -> list[tuple[int, Update]]:
    before, ready = exchange.logprob_entries, exchange.count(index, update)
    if exchange.logprob_entries > before:
        visit.hold(visit.size + BYTES_A_LOGPROB * (exchange.logprob_entries - before))
    return ready
