"""Checking a conversation's pictures, and giving each its rows in the prompt."""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import chain, pairwise
from typing import Any, Protocol

from dflash_trt.base.errors import RequestError
from dflash_trt.text import pixels
from dflash_trt.text.pictures import MARKS, PICTURES, Grid, Picture, PromptIds, Tile, pictures_in, tiles_of
from dflash_trt.text.prompts import Message
from dflash_trt.text.tokenizer import Tokenizer

MAX_PICTURES, MAX_PIXELS_TOGETHER = 1500, 4 * 10**9  # of a request
LARGE_PIXELS = 4096 * 4096  # larger pictures are decoded one at a time, since the largest takes a gigabyte
REMEMBERED = 1 << 14  # pictures that need not be decoded again
_BLIND = "this model is given only text. Leave it out, or export a model with its vision tower"

Written = Sequence[int | str | Grid]  # token ids, text and the rows of tiles


class Layout(Protocol):
    """How a family writes a picture into a prompt."""

    @property
    def image_token(self) -> int:
        """What its template writes for a picture, and the id of each of its rows."""

    @property
    def template_markers(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """What its template writes before that token and after it."""

    def written(self, width: int, height: int) -> Written:
        """Give what takes that token's place. A ValueError says that a picture of that size cannot be shown."""


class Sight:
    """What a model sees of pictures. Without a `layout`, it sees none. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, layout: Layout | None) -> None:
        self._tokenizer, self.layout = tokenizer, layout
        self._sizes: OrderedDict[Hashable, tuple[int, int]] = OrderedDict()
        self._remembering, self._decoding = threading.Lock(), threading.Lock()

    def rows_in(self, messages: Sequence[Message]) -> int:
        """Count the rows of a conversation's pictures by their headers, and refuse it if it is over a limit."""
        if len(pictures := pictures_in(messages)) > MAX_PICTURES and self.layout:
            raise RequestError(f"The request has over {MAX_PICTURES:,} pictures. Send fewer.", "messages")
        rows = area = 0
        for picture in pictures:
            with self._noting_faults(picture):
                picture.size = picture.size or pixels.stated_size(self._shown(picture))
                rows += sum(part.height * part.width for part in self._written(picture) if isinstance(part, Grid))
                area += picture.size[0] * picture.size[1]
        if area > MAX_PIXELS_TOGETHER:
            raise RequestError(
                f"The pictures have over {MAX_PIXELS_TOGETHER:,} pixels together. Send fewer.", "messages"
            )
        return rows

    def check(self, picture: Picture, scope: Hashable) -> None:
        """Find out whether a picture is whole. Each scope decodes it, or the time would show who else has sent it."""
        if picture.is_decoded:
            return
        with self._noting_faults(picture):
            key = scope, self._shown(picture).digest
            if (size := self._sizes.get(key)) is None:
                with self._decoding if math.prod(picture.size or ()) > LARGE_PIXELS else nullcontext():
                    size = pixels.decoded(picture).size
                with self._remembering:
                    self._sizes[key] = size
                    if len(self._sizes) > REMEMBERED:
                        self._sizes.popitem(last=False)
            picture.size, picture.is_decoded = size, True
            self._written(picture)

    def require_whole(self, messages: Sequence[Message], scope: Hashable = None) -> None:
        self.rows_in(messages)
        for number, picture in enumerate(pictures_in(messages), 1):
            self.check(picture, scope)
            if picture.fault:
                which = f"Image {number}" + " of the last message" * (len(messages) == 1)
                raise RequestError(f"{which} cannot be shown, because {picture.fault}.", "messages")

    def with_their_pictures(self, ids: Sequence[Any]) -> list[int]:
        """Copy a prompt of token ids. Refuse one that has a picture's rows and has lost the picture."""
        if (tiles := tiles_of(ids)) and self.layout and len(ids) > tiles[-1].end:
            return PromptIds(ids, tiles)
        if tiles or (self.layout and (self.layout.image_token,) * 2 in pairwise(ids)):
            raise RequestError("These token ids hold a picture's rows, but not the picture. Give messages.", "prompt")
        return list(ids)

    def encode(
        self, messages: list[Message], pictures: Sequence[Picture], render: Callable[[list[Any]], str]
    ) -> list[int]:
        """Render and tokenise messages whose text has those pictures' marks."""
        if not (pictures and self.layout):
            return self._tokenizer.tokenize_rendered(render(messages))
        by_mark, ids, tiles = {picture.mark: picture for picture in pictures}, list[int](), list[Tile]()
        for piece in MARKS.split(self._with_marks(messages, render, self.layout)):
            picture, first = by_mark.get(piece), len(tiles)
            for part in self._written(picture) if picture else [piece]:
                if picture and isinstance(part, Grid):
                    tiles.append(Tile(picture, len(tiles) - first, len(ids), part))
                    ids += [self.layout.image_token] * (part.height * part.width)
                else:
                    ids += [part] if isinstance(part, int) else self._tokenizer.tokenize_rendered(str(part))
        return PromptIds(ids, tiles)

    def _with_marks(self, messages: list[Message], render: Callable[[list[Any]], str], layout: Layout) -> str:
        """Render with a mark where each picture belongs. The template places them, unless it refuses or loses one."""
        marks = [mark for message in messages for mark in MARKS.findall(message["content"])]
        try:
            texts = render(list(map(_with_parts, messages))).split(self._spelt([layout.image_token]))
        except RequestError:
            texts = []
        if len(texts) == len(marks) + 1:
            return "".join(chain.from_iterable(zip(texts, [*marks, ""], strict=True)))
        before, after = map(self._spelt, layout.template_markers)
        return MARKS.sub(lambda mark: before + mark[0] + after, render(messages))

    def _spelt(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(list(tokens), skip_special=False)

    def _shown(self, picture: Picture) -> Picture:
        if not self.layout or picture.fault:
            raise pixels.PictureError(picture.fault if self.layout else _BLIND)
        return picture

    def _written(self, picture: Picture) -> Written:
        assert self.layout is not None and picture.size is not None
        try:
            return self.layout.written(*picture.size)
        except ValueError:
            raise pixels.PictureError("it is too narrow for this model. Crop it or pad it") from None

    @contextmanager
    def _noting_faults(self, picture: Picture) -> Iterator[None]:
        try:
            yield
        except pixels.PictureError as error:
            picture.fault = str(error)


def with_notes(message: Message) -> Message:
    """Put a note in the place of each picture that cannot be shown, for a message that its client cannot mend."""
    pictures, content = pictures_in([message]), message["content"]
    notes = {
        picture.mark: f"\n[An image stood here. It cannot be shown, because {picture.fault.partition('. ')[0]}.]\n"
        for picture in pictures
        if picture.fault
    }
    if not notes:
        return message
    content = MARKS.sub(lambda mark: notes.get(mark[0], mark[0]), content)
    return message | {"content": content.strip("\n"), PICTURES: tuple(shown for shown in pictures if not shown.fault)}


def _with_parts(message: Message) -> Message:
    """Give a message with pictures the list of parts that templates take."""
    if len(pieces := MARKS.split(message["content"])) == 1:
        return message
    parts = [{"type": "image"} if MARKS.match(piece) else {"type": "text", "text": piece} for piece in pieces if piece]
    return message | {"content": parts}
