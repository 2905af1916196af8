"""The HTTP routes."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.versions import VERSION
from dflash_trt.serve import tokens, transport
from dflash_trt.serve.access import HEALTH, METRICS, Access
from dflash_trt.serve.answering import answer
from dflash_trt.serve.bodies import read_json
from dflash_trt.serve.dialects.base import Call
from dflash_trt.serve.dialects.chat import ChatCall
from dflash_trt.serve.dialects.completions import CompletionCall
from dflash_trt.serve.dialects.messages import MessagesCall
from dflash_trt.serve.dialects.responses import ResponsesCall
from dflash_trt.serve.logs import RequestLog
from dflash_trt.serve.service import Service
from dflash_trt.serve.transport import json_response
from dflash_trt.serve.visits import Visit, visiting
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


def create_app(service: Service, access: Access) -> FastAPI:
    async def authorise(request: Request) -> None:
        request.state.key = access.admit(request, request.scope["route"].path)

    app = FastAPI(openapi_url=None, dependencies=[Depends(authorise)])
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "dflash-trt",
        "max_model_len": service.engine.max_model_len,
    }

    @app.get(HEALTH)
    async def health() -> Response:
        service.require_available()
        return Response()

    @app.get(METRICS)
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
        return json_response({"id": service.known_name(name), **card})

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        return json_response(tokens.tokenizer_info(service))

    visits: set[Visit] = set()
    for path, kind in DIALECTS.items():
        app.post(path)(_answering(service, kind, visits))
    for path, work in TOKEN_ROUTES.items():
        app.post(path)(_tokenising(service, work, visits))
    for error in (DFlashError, HTTPException):
        app.add_exception_handler(error, transport.error_response)
    if access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id"],
        )
    app.add_middleware(RequestLog, metrics=service.metrics)
    return app


def _tokenising(
    service: Service, work: Callable[[Service, Visit, object], Awaitable[Json]], visits: set[Visit]
) -> Handler:
    async def handle(request: Request) -> Response:
        with visiting(request, visits) as visit:
            body = await read_json(visit, service)
            found = await visit.wait_for(work(service, visit, body), service.require_available)
            return await service.lanes.run(visit.size, partial(json_response, found))

    return handle


def _answering(service: Service, kind: type[Call], visits: set[Visit]) -> Handler:
    async def handle(request: Request, until_sent: UntilSent) -> Response:
        return await answer(service, kind, until_sent.enter_context(visiting(request, visits)), until_sent)

    return handle


async def _until_sent() -> AsyncIterator[AsyncExitStack]:
    """Yield an exit stack that FastAPI closes once the response has been sent, or its client has left."""
    async with AsyncExitStack() as stack:
        yield stack


UntilSent = Annotated[AsyncExitStack, Depends(_until_sent)]
