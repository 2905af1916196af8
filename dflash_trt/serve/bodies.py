"""Reading a request's body, within limits. Pictures may take most of it, and do not count as its text."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dflash_trt.base.errors import DFlashError, RequestError
from dflash_trt.base.files import parse_json
from dflash_trt.serve.service import Service
from dflash_trt.serve.visits import Visit
from dflash_trt.text.chat.tools import Json
from dflash_trt.text.pictures import BulkyText

MAX_BODY_BYTES, MAX_TEXT_BYTES = 64 << 20, 8 << 20
MAX_VALUES = 2 << 20  # counted by commas and opening brackets
BYTES_A_VALUE = 40  # once it is a Python object
SMALLEST_MEDIA = 16 << 10  # characters
_URLS = ("url", "image_url", "audio_url", "video_url", "file_data")


async def read_json(visit: Visit, service: Service) -> object:
    """Read and parse a body. Neither is waited for once the server is shutting down."""
    service.require_available()
    chunks, values = await visit.wait_for(_read(visit), service.require_available)
    visit.is_read, visit.heard_at = True, time.monotonic()
    keeps_pictures = service.engine.chat.sight.layout is not None
    parsing = service.lanes.run(visit.size + BYTES_A_VALUE * values, partial(_parsed, chunks, keeps_pictures))
    body, kept_bytes = await visit.wait_for(parsing, service.require_available)
    visit.hold(kept_bytes + BYTES_A_VALUE * values)
    return body


async def _read(visit: Visit) -> tuple[list[bytes], int]:
    too_large = HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB. Send less.")
    if int(visit.request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    chunks, values = list[bytes](), 0
    with suppress(ClientDisconnect):
        async for chunk in visit.request.stream():
            if not chunks or len(chunks[-1]) > SMALLEST_MEDIA:
                chunks.append(b"")
            chunks[-1] += chunk  # a piece of a few bytes would take many times its size
            values += sum(map(chunk.count, (b",", b"[", b"{")))
            visit.hold(visit.size + len(chunk))
            if visit.size > MAX_BODY_BYTES:
                raise too_large
            if values > MAX_VALUES:
                raise HTTPException(413, f"The body holds over {MAX_VALUES:,} values. Send fewer.")
        return chunks, values
    raise RequestError("The body was cut off.", for_log="The body was cut off.")


def _parsed(chunks: list[bytes], keeps_pictures: bool) -> tuple[object, int]:
    """Give a body's JSON with a note for the data of each picture or file, and the size of what it holds."""
    body, left_out = b"".join(chunks), list[int]()
    chunks.clear()

    def without_media(part: Json) -> Json:
        for key in _media_in(part):
            left_out.append(len(part[key]))
            note = BulkyText(f"[{left_out[-1]:,} characters of encoded data]")
            part[key], note.data = note, part[key] if keeps_pictures else ""
        return part

    try:
        # Both hooks also let other threads run, which a long parse in C would not.
        value = parse_json(body, "The body", object_hook=without_media, parse_int=lambda digits: int(digits))
    except DFlashError as error:
        raise RequestError(str(error), for_log="The body is not valid JSON.") from None
    if (text_bytes := len(body) - sum(left_out)) > MAX_TEXT_BYTES:
        raise HTTPException(413, f"The body's text is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Send less.")
    return value, len(body) if keeps_pictures else text_bytes


def _media_in(part: Json) -> Sequence[str]:
    """List the keys under which an object holds a picture, a sound or a file, as any of the APIs encodes one."""
    long = [key for key, value in part.items() if isinstance(value, str) and len(value) >= SMALLEST_MEDIA]
    is_encoded = part.get("type") in ("base64", "image_generation_call") or part.get("format") in ("wav", "mp3")
    encoded = ("data", "result") if is_encoded else ()
    return [key for key in long if key in encoded or (key in _URLS and part[key].startswith("data:"))]
