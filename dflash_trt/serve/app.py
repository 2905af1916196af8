"""The HTTP routes."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dflash_trt.errors import BusyError, DFlashError, RequestError
from dflash_trt.files import parse_json
from dflash_trt.options import Options
from dflash_trt.serve.answers import Answers
from dflash_trt.serve.protocol import Call, ChatCall, CompletionCall, parse_call
from dflash_trt.serve.replies import Reply
from dflash_trt.serve.service import Service, UnavailableError

MAX_BODY_BYTES = 4 << 20
_STATUSES = {RequestError: 400, BusyError: 429, UnavailableError: 503}


def create_app(service: Service, api_key: str | None) -> FastAPI:
    async def authorise(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if api_key and not (
            hmac.compare_digest(token.encode("latin-1"), api_key.encode()) and scheme.lower() == "bearer"
        ):
            raise HTTPException(
                401, "Send the server's key as `Authorization: Bearer KEY`.", {"WWW-Authenticate": "Bearer"}
            )

    app = FastAPI(openapi_url=None)
    api = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])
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

    @api.get("/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [{"id": service.names[0], **card}]})

    @api.get("/models/{name:path}")
    async def model(name: str) -> Response:
        return _json({"id": _known(service, name), **card})

    @api.post("/chat/completions")
    async def chat(request: Request, until_sent: UntilSent) -> Response:
        return await _answer(service, request, ChatCall, until_sent)

    @api.post("/completions")
    async def completions(request: Request, until_sent: UntilSent) -> Response:
        return await _answer(service, request, CompletionCall, until_sent)

    app.include_router(api)
    for kind in (DFlashError, HTTPException):
        app.add_exception_handler(kind, lambda _request, error: _error_response(error))
    return app


async def _answer(service: Service, request: Request, kind: type[Call], until_sent: AsyncExitStack) -> Response:
    service.require_available()
    body = await _read_body(request)
    # Off the loop, since a long prompt takes a while to parse and tokenise.
    call, options, prompts = await asyncio.to_thread(_prepare, service, kind, body)
    answers = await until_sent.enter_async_context(service.answering(prompts, options, call.n))
    each_choice = [ids for ids in prompts for _ in range(call.n)]
    reply = Reply(call, _known(service, call.model), each_choice, service.engine.tokenizer)
    if call.stream:
        events = _events(reply, answers)
        return StreamingResponse(events, media_type="text/event-stream", headers={"cache-control": "no-cache"})
    watcher = asyncio.create_task(_close_when_client_leaves(request, answers))
    until_sent.callback(watcher.cancel)
    try:
        async for index, update in answers:
            reply.add(index, update)
    except RuntimeError as error:  # the engine has failed, and has logged why
        return _error_response(error)
    return _json(reply.whole())


def _prepare(service: Service, kind: type[Call], body: bytes) -> tuple[Call, Options, list[list[int]]]:
    try:
        document = parse_json(body, "The body")
    except DFlashError as error:
        raise RequestError(str(error)) from None
    call = parse_call(kind, document)
    options = call.options(service.template_defaults)
    _known(service, call.model)
    return call, options, [service.engine.encode(prompt, options) for prompt in call.prompts()]


async def _events(reply: Reply, answers: Answers) -> AsyncIterator[str]:
    # The role waits for the first token, since clients time that by the first chunk.
    opening = reply.opening_chunks()
    try:
        async for index, update in answers:
            if chunk := reply.add(index, update):
                yield _event_text([*opening, chunk])
                opening = []
        closing = reply.closing_chunks()
    except (DFlashError, RuntimeError) as error:
        closing = [_error_body(error)]
    yield _event_text(closing) + "data: [DONE]\n\n"


def _event_text(chunks: list[dict[str, Any]]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)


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


async def _read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise RequestError("The body was cut off.") from None
    return bytes(body)


def _known(service: Service, name: str | None) -> str:
    if name and name not in service.names:
        raise HTTPException(404, f"The model {name!r:.80} is not served here. Ask for {service.names[0]!r}.")
    return name or service.names[0]


def _error_body(error: Exception) -> dict[str, Any]:
    status = error.status_code if isinstance(error, HTTPException) else _STATUSES.get(type(error), 500)
    kind = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}.get(status)
    return {
        "error": {
            "message": error.detail if isinstance(error, HTTPException) else str(error),
            "type": kind or ("invalid_request_error" if status < 500 else "server_error"),
            "param": getattr(error, "field", None),
            "code": status,
        }
    }


def _error_response(error: Exception) -> Response:
    body = _error_body(error)
    return _json(body, body["error"]["code"], getattr(error, "headers", None))


def _json(body: dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # ASCII only, since an error may quote a lone surrogate from the request.
    return Response(json.dumps(body), status, headers, media_type="application/json")
