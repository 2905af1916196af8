"""The server's log: a line for each request, with a time, a level and an id, as text or as JSON."""

import json
import logging
import re
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from statistics import fmean
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from dflash_trt.base.progress import log, visible, without_bars
from dflash_trt.serve.access import HEALTH, METRICS
from dflash_trt.serve.dialects.base import Exchange
from dflash_trt.serve.metrics import Metrics
from dflash_trt.serve.transport import error_response
from dflash_trt.text.chat.tools import Json

_CLIENTS_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_ID_HEADERS = ("x-request-id", "request-id")  # as OpenAI's clients read it, and Anthropic's


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def formatException(self, ei: Any) -> str:
        """Give an exception's frames and its kind. Its message may quote a request."""
        return "Traceback (most recent call last):\n" + "".join(traceback.format_tb(ei[2])) + type(ei[1]).__name__

    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        message, fields = super().format(record), getattr(record, "fields", {})
        if self._as_json:
            return json.dumps({"time": moment, "level": record.levelname, "message": message, **fields})
        request = f" [{fields['request_id']}]" if fields else ""
        return f"{moment} {record.levelname}{request} {visible(message)}"


@contextmanager
def service_log(as_json: bool) -> Iterator[None]:
    """Write the log in the server's form within the block. Libraries' warnings take the same form."""
    handler, previous, root = logging.StreamHandler(), log.handlers, logging.getLogger()
    handler.setFormatter(_Lines(as_json))
    log.handlers = []
    root.addHandler(handler)
    logging.captureWarnings(True)
    try:
        with without_bars(as_json):
            yield
    finally:
        logging.captureWarnings(False)
        root.removeHandler(handler)
        log.handlers = previous


class RequestLog:
    """Middleware that logs each request with its path, but neither its query string nor any of its messages."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, status = time.perf_counter(), 0
        given = Headers(scope=scope).get(_ID_HEADERS[0], "")
        request_id = given if _CLIENTS_ID.fullmatch(given) else f"req_{uuid.uuid4().hex[:16]}"

        async def with_its_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(dict.fromkeys(_ID_HEADERS, request_id))
            await send(message)

        try:
            await self._app(scope, receive, with_its_id)
        except Exception as error:
            log.exception("A request has failed.")
            if not status:
                await error_response(Request(scope), error)(scope, receive, with_its_id)
        finally:
            if scope["path"] not in (HEALTH, METRICS):
                self._note(scope, request_id, status or 500, time.perf_counter() - started)

    def _note(self, scope: Scope, request_id: str, status: int, seconds: float) -> None:
        state, path = scope.get("state", {}), quote(scope["path"][:200], errors="replace")
        fields = {"request_id": request_id, "method": scope["method"], "path": path, "status": status}
        fields |= {"seconds": round(seconds, 4)} | (_figures(state["exchange"]) if "exchange" in state else {})
        details = _summary(fields) if "exchange" in state else ""
        verdict, reason = state.get("refusal", (status, None))  # a stream that fails has sent its 200 already
        if reason:
            fields["reason"] = details = " ".join(reason.split())
        if verdict >= 400:
            self._metrics.count_refusal(verdict)
        level = logging.INFO if verdict < 400 else logging.WARNING if verdict != 500 else logging.ERROR
        line = f"{scope['method']} {path} {status} in {seconds:.2f} s" + (f": {details}" if details else "")
        log.log(level, "%s", line, extra={"fields": fields})


def _figures(exchange: Exchange) -> Json:
    results = list(exchange.results.values())
    counts = {"prompt_tokens": exchange.prompt_tokens, "new_tokens": exchange.new_tokens}
    if len(results) < len(exchange.jobs):
        return counts
    return counts | {
        "cached_tokens": exchange.cached_tokens,
        "first_token_seconds": round(fmean(result.timings.queue_s + result.timings.prefill_s for result in results), 4),
        "acceptance_length": round(fmean(result.acceptance_length for result in results), 2),
        "finish_reason": results[0].finish_reason,
    }


def _summary(figures: Json) -> str:
    if "finish_reason" not in figures:
        return "{prompt_tokens} prompt tokens, cut off after {new_tokens} new".format_map(figures)
    return (
        "{prompt_tokens} prompt tokens ({cached_tokens} cached), {new_tokens} new, the first after "
        "{first_token_seconds:.2f} s, acceptance length {acceptance_length:.2f}, {finish_reason}"
    ).format_map(figures)
