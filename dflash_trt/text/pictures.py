"""Pictures in a prompt. In a message's text each is a mark, so that a history can be rewritten as plain text."""

import base64
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import refuse_large_file

MAX_PICTURE_BYTES = 32 << 20
PICTURES = "_pictures"  # the key under which a message has the pictures that its text marks
_KINDS = ("image", "image_url", "input_image", "computer_screenshot")
# No client knows either, so none can write a mark or make two pictures collide.
_MARK, _SECRET = str(secrets.randbits(128)), secrets.token_bytes(32)
MARKS = re.compile(f"({_MARK}[0-9a-f]{{64}})")
_DATA_URL = re.compile("data:[^,]{0,200};base64,", re.IGNORECASE)


class BulkyText(str):
    """Encoded data in a request. As text it is a short note, so that it fills no prompt if it is not a picture."""

    data: str


@dataclass(eq=False, repr=False)
class Picture:
    encoded: str  # a file, in base64
    fault: str | None = None  # why it cannot be shown, if that is known
    size: tuple[int, int] | None = None  # its width and its height, once its header has been read
    is_decoded: bool = False  # so it is known to be whole, and `size` is that of the upright picture

    @cached_property
    def digest(self) -> bytes:
        return blake2b(self.encoded.encode(errors="replace"), key=_SECRET, digest_size=32).digest()

    @property
    def mark(self) -> str:
        return _MARK + self.digest.hex()

    def without_data(self) -> "Picture":
        bare = Picture("", "it has been let go of")
        bare.digest = self.digest
        return bare


class Grid(NamedTuple):
    """The rows of a prompt that one run of the tower gives, as they lie in the picture."""

    height: int
    width: int


@dataclass(frozen=True)
class Tile:
    """A picture in a prompt, or one part of it if its model cuts it up."""

    picture: Picture
    number: int  # among the picture's tiles
    start: int
    grid: Grid

    @property
    def end(self) -> int:
        return self.start + self.grid.height * self.grid.width


class PromptIds(list[int]):
    """A prompt's token ids with its pictures, whose rows all have the same id."""

    def __init__(self, ids: Iterable[int], tiles: Sequence[Tile]) -> None:
        super().__init__(ids)
        self.tiles = tuple(tiles)

    def __add__(self, later: list[int]) -> "PromptIds":  # type: ignore[override]
        return PromptIds([*self, *later], self.tiles)

    def __radd__(self, earlier: list[int]) -> "PromptIds":
        return PromptIds([*earlier, *self], [replace(tile, start=tile.start + len(earlier)) for tile in self.tiles])


def tiles_of(ids: Sequence[int]) -> tuple[Tile, ...]:
    return ids.tiles if isinstance(ids, PromptIds) else ()


def is_picture(part: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(part, dict) and part.get("type") in _KINDS


def picture_in(part: dict[str, Any]) -> Picture:
    """Read a picture's part as any of the APIs spells it. No URL is fetched, and no path is opened."""
    source = next((part[key] for key in ("source", "image_url") if part.get(key)), part)
    url, data = (source.get("url"), source.get("data")) if isinstance(source, dict) else (source, None)
    url, data = (value.data if isinstance(value, BulkyText) else value for value in (url, data))
    if isinstance(url, str) and (header := _DATA_URL.match(url)):
        return Picture(url[header.end() :])
    return Picture(data) if isinstance(data, str) else Picture("", "it is not inline. Send its data in base64")


def picture_part(path: Path) -> dict[str, Any]:
    """Make the part of a message for a file that the user has named."""
    refuse_large_file(path := path.expanduser(), MAX_PICTURE_BYTES)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DFlashError(f"Cannot read {path}: {error.strerror}. Give a picture's file.") from None
    return {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(data).decode()}"}}


def question_about(picture_parts: Sequence[dict[str, Any]], text: str) -> dict[str, Any]:
    return {"role": "user", "content": [*picture_parts, {"type": "text", "text": text}] if picture_parts else text}


def content_fields(parts: Sequence[str | Picture]) -> dict[str, Any]:
    """Give a message's `content` and any pictures. Texts that follow each other get a line each."""
    pieces = []
    for previous, part in zip([None, *parts], parts, strict=False):
        pieces.append(part.mark if isinstance(part, Picture) else "\n" * isinstance(previous, str) + part)
    pictures = tuple(part for part in parts if isinstance(part, Picture))
    return {"content": "".join(pieces)} | ({PICTURES: pictures} if pictures else {})


def pictures_in(messages: Iterable[object]) -> list[Picture]:
    listed = (message.get(PICTURES) for message in messages if isinstance(message, dict))
    return [picture for some in listed if isinstance(some, tuple) for picture in some if isinstance(picture, Picture)]
