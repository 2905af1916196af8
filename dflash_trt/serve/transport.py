"""Replies in JSON, and errors as the APIs word them."""

import json

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from dflash_trt.base.errors import BusyError, PromptTooLongError, RequestError
from dflash_trt.serve.service import UnavailableError, UnknownModelError
from dflash_trt.text.chat.tools import Json

_STATUSES = {RequestError: 400, PromptTooLongError: 400, UnknownModelError: 404, BusyError: 429, UnavailableError: 503}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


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
    """Keep an error's status and reason for the log, which must quote nothing that a client has sent."""
    if isinstance(error, RequestError):
        reason = error.for_log
    else:
        reason = "The request has failed." if status_of(error) == 500 else described(error)["message"]
    request.state.refusal = status_of(error), reason


def error_response(request: Request, error: Exception) -> Response:
    note_refusal(request, error)
    label = {"type": "error"} if request.url.path.startswith("/v1/messages") else {}  # as Anthropic's errors have
    return json_response({**label, "error": described(error)}, status_of(error), getattr(error, "headers", None))
