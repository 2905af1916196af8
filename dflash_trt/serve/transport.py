"""HTTP itself: bodies, the key and errors."""

import asyncio
import hmac
import json

from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dflash_trt.base.errors import BusyError, DFlashError, PromptTooLongError, RequestError
from dflash_trt.base.files import parse_json
from dflash_trt.serve.service import Service, UnavailableError
from dflash_trt.text.chat.tools import Json

MAX_BODY_BYTES = 4 << 20
PROBES = ("/health", "/metrics")  # which need no key, and are not logged
_STATUSES = {RequestError: 400, PromptTooLongError: 400, BusyError: 429, UnavailableError: 503}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


def require_key(request: Request, key: str) -> None:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    offered = [token if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    if not any(hmac.compare_digest(own.encode("latin-1"), key.encode()) for own in offered):
        advice = "Send the server's key as `Authorization: Bearer KEY` or `x-api-key: KEY`."
        raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})


async def read_body(request: Request, service: Service) -> bytes:
    """A slow upload is not waited for once the server is shutting down."""
    service.require_available()
    reading = asyncio.ensure_future(_whole_body(request))
    try:
        while not (await asyncio.wait([reading], timeout=0.1))[0]:
            service.require_available()
        return reading.result()
    finally:
        reading.cancel()


async def _whole_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less.")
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


def parse_body(body: bytes) -> object:
    try:
        return parse_json(body, "The body")
    except DFlashError as error:
        raise RequestError(str(error)) from None


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # ASCII only, since an error may quote a lone surrogate from the request.
    return Response(json.dumps(body), status, headers, media_type="application/json")


def status_of(error: Exception) -> int:
    return error.status_code if isinstance(error, HTTPException) else _STATUSES.get(type(error), 500)


def described(error: Exception) -> Json:
    status = status_of(error)
    return {
        "message": error.detail if isinstance(error, HTTPException) else str(error),
        "type": _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error"),
        "param": getattr(error, "field", None),
        "code": "context_length_exceeded" if isinstance(error, PromptTooLongError) else status,
    }


def note_refusal(request: Request, error: Exception) -> None:
    """For the log, which must not quote a prompt."""
    request.state.refusal = status_of(error), getattr(error, "unquoted", None) or described(error)["message"]


def error_response(request: Request, error: Exception) -> Response:
    note_refusal(request, error)
    label = {"type": "error"} if request.url.path.startswith("/v1/messages") else {}  # as Anthropic's errors have
    return json_response({**label, "error": described(error)}, status_of(error), getattr(error, "headers", None))
