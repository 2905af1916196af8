"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from dflash_trt.base.errors import DFlashError, PromptTooLongError, RequestError
from dflash_trt.base.validation import checked_request
from dflash_trt.base.versions import VERSION
from dflash_trt.serve import tokens, transport
from dflash_trt.serve.answers import Answers
from dflash_trt.serve.dialects.base import Call, Exchange, Reply
from dflash_trt.serve.dialects.chat import ChatCall
from dflash_trt.serve.dialects.completions import CompletionCall
from dflash_trt.serve.dialects.messages import MessagesCall
from dflash_trt.serve.dialects.responses import ResponsesCall
from dflash_trt.serve.logs import RequestLog
from dflash_trt.serve.service import Service
from dflash_trt.serve.transport import json_response
from dflash_trt.text.chat.tools import Json

DIALECTS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/responses": ResponsesCall,
    "/v1/messages": MessagesCall,
}
TOKEN_ROUTES = {
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/v1/messages/count_tokens": tokens.count_tokens,
}
Handler = Callable[..., Awaitable[Response]]


def create_app(service: Service, api_key: str | None, allowed_origins: Sequence[str] = ()) -> FastAPI:
    async def authorise(request: Request) -> None:
        if api_key and request.scope["route"].path not in transport.PROBES:
            transport.require_key(request, api_key)

    app = FastAPI(openapi_url=None, dependencies=[Depends(authorise)])
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "dflash-trt",
        "max_model_len": service.engine.max_model_len,
    }

    @app.get("/health")
    async def health() -> Response:
        service.require_available()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": VERSION})

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [{"id": service.names[0], **card}]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response({"id": _known(service, name), **card})

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokens.tokenizer_info(service))

    for path, kind in DIALECTS.items():
        app.post(path)(_answering(service, kind))
    for path, work in TOKEN_ROUTES.items():
        app.post(path)(_tokenising(service, work))
    for error in (DFlashError, HTTPException):
        app.add_exception_handler(error, transport.error_response)
    if allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id"],
        )
    app.add_middleware(RequestLog, metrics=service.metrics)
    return app


def _tokenising(service: Service, work: Callable[[Service, object], Json]) -> Handler:
    async def handle(request: Request) -> Response:
        body = await transport.read_body(request, service)
        return await asyncio.to_thread(lambda: json_response(work(service, transport.parse_body(body))))

    return handle


def _answering(service: Service, kind: type[Call]) -> Handler:
    async def handle(request: Request, until_sent: UntilSent) -> Response:
        body = await transport.read_body(request, service)
        call = await asyncio.to_thread(lambda: checked_request(kind, transport.parse_body(body)))
        try:
            reply = await asyncio.to_thread(_prepare, service, call)
        except PromptTooLongError as error:
            if not (call.stream and (text := call.overflow_as_a_stream(transport.described(error)))):
                raise
            transport.note_refusal(request, error)
            return Response(text, media_type="text/event-stream")
        answers = await until_sent.enter_async_context(service.answering(reply.exchange.jobs))
        request.state.exchange = reply.exchange
        if call.stream:
            events = _events(request, reply, answers)
            return StreamingResponse(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})
        watcher = asyncio.create_task(_close_when_client_leaves(request, answers))
        until_sent.callback(watcher.cancel)
        try:
            async for index, update in answers:
                reply.exchange.count(index, update)
                reply.add(index, update)
        except RuntimeError as error:  # the request or the engine has failed, and the log says why
            return transport.error_response(request, error)
        return json_response(reply.whole())

    return handle


def _prepare(service: Service, call: Call) -> Reply:
    query, name = call.query(), _known(service, call.model)
    return call.reply(Exchange(name, query, service.jobs(query), service.engine.chat))


async def _events(request: Request, reply: Reply, answers: Answers) -> AsyncIterator[str]:
    # The opening waits for the first token, since clients time that by the first event.
    events = reply.opening()
    try:
        async for index, update in answers:
            reply.exchange.count(index, update)
            if new := reply.add(index, update):
                yield reply.as_text(events + new)
                events = []
        events += reply.closing()
    except (DFlashError, RuntimeError) as error:
        transport.note_refusal(request, error)
        events += reply.failure(transport.described(error))
    yield reply.as_text(events, is_last=True)


async def _close_when_client_leaves(request: Request, answers: Answers) -> None:
    """A StreamingResponse does this for itself."""
    while not await request.is_disconnected():
        await asyncio.sleep(0.1)
    answers.close(RequestError("The client has left."))


async def _until_sent() -> AsyncIterator[AsyncExitStack]:
    """FastAPI ends this once the response has been sent, or its client has left."""
    async with AsyncExitStack() as stack:
        yield stack


UntilSent = Annotated[AsyncExitStack, Depends(_until_sent)]


def _known(service: Service, name: str | None) -> str:
    if name and name not in service.names:
        raise HTTPException(
            404,
            f"The model {name!r:.80} is not served here. Ask for {service.names[0]!r}, "
            "or start the server with --served-model-name.",
        )
    return name or service.names[0]
