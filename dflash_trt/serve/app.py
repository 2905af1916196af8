"""The HTTP routes."""

import asyncio
import hmac
import json
import time
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from dflash_trt.errors import BusyError, DFlashError, RequestError
from dflash_trt.files import parse_json
from dflash_trt.serve.protocol import Call, parse_call
from dflash_trt.serve.replies import Reply
from dflash_trt.serve.service import Service, UnavailableError

MAX_BODY_BYTES = 4 << 20
_STATUSES = {RequestError: 400, BusyError: 429, UnavailableError: 503}
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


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
    async def chat(request: Request) -> Response:
        return await _start(service, request, chat=True)

    @api.post("/completions")
    async def completions(request: Request) -> Response:
        return await _start(service, request, chat=False)

    app.include_router(api)
    for kind in (DFlashError, HTTPException):
        app.add_exception_handler(kind, lambda _request, error: _error_response(error))
    return app


async def _start(service: Service, request: Request, chat: bool) -> Response:
    service.require_available()
    body = await _read_body(request)

    def prepare() -> tuple[Call, list[list[int]]]:
        try:
            document = parse_json(body, "The body")
        except DFlashError as error:
            raise RequestError(str(error)) from None
        call = parse_call(document, chat, service.template_defaults)
        _known(service, call.model)
        return call, [service.engine.encode(prompt, call.options) for prompt in call.prompts]

    # Off the loop, since a long prompt takes a while to parse and tokenise.
    return _Answering(service, *await asyncio.to_thread(prepare))


class _Answering(Response):
    """Sends a call's answer, whole or as events, and gives the call up the moment its client leaves."""

    def __init__(self, service: Service, call: Call, prompts: list[list[int]]) -> None:
        super().__init__()
        self._service, self._call, self._prompts = service, call, prompts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnected() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.ensure_future(self._answer(scope, receive, send)), asyncio.ensure_future(disconnected())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, call, streaming = self._service, self._call, False
        each_choice = [ids for ids in self._prompts for _ in range(call.n)]
        reply = Reply(call, _known(service, call.model), each_choice, service.engine._tokenizer)

        async def event(data: dict[str, Any]) -> None:
            await send(
                {"type": "http.response.body", "body": f"data: {json.dumps(data)}\n\n".encode(), "more_body": True}
            )

        try:
            async with service.answering(self._prompts, call.options, call.n) as answers:
                if streaming := call.stream:
                    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
                # The role waits for the first token, since clients time that by the first chunk.
                opening = reply.opening_chunks()
                async for index, update in answers:
                    if (chunk := reply.add(index, update)) and streaming:
                        while opening:
                            await event(opening.pop(0))
                        await event(chunk)
            response = None if streaming else _json(reply.whole())
            closing = reply.closing_chunks()
        except (DFlashError, RuntimeError) as error:
            response, closing = None if streaming else _error_response(error), [_error_body(error)]
        if response:
            await response(scope, receive, send)
            return
        for chunk in closing:
            await event(chunk)
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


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
