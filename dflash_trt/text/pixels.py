"""From a picture's file to the pixels that a person sees. Pillow does the decoding."""

import base64
import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageOps

from dflash_trt.text.pictures import MAX_PICTURE_BYTES, Picture

MAX_PIXELS, MAX_SIDE = 8192 * 8192, 65535
MAX_SCANS = 64  # of a JPEG. Each is a pass over all its pixels, however few bytes it has. Encoders write up to 20
MAX_SEGMENTS = 2048  # of a JPEG too, with its metadata
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow has others, some of which run a program
_JPEG_MARKER = re.compile(rb"\xff[\xc0-\xcf\xd9-\xfe]")
_START_OF_IMAGE, _START_OF_SCAN, _END_OF_IMAGE = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"


class PictureError(ValueError):
    """A picture cannot be shown. The message goes on from "because"."""


def stated_size(picture: Picture) -> tuple[int, int]:
    """Give the width and the height in a picture's header, and decode nothing."""
    with _opened(picture) as image:
        return image.size


def decoded(picture: Picture) -> Image.Image:
    """Give the first frame in RGB, upright and on white."""
    with _opened(picture) as image:
        image.load()
        with suppress(Exception):  # viewers pass over damaged EXIF too
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            return _in_8_bits(image).convert("RGB")
        if not image.has_transparency_data:
            return image.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Scale a picture of 16 bits or of floats, which Pillow would clip."""
    values, white = np.asarray(grey), 1.0 if grey.mode == "F" else 65535
    if grey.has_transparency_data:
        values = np.where(values == grey.info["transparency"], white, values)
    return Image.fromarray((np.nan_to_num(values.astype(np.float32)).clip(0, white) * (255.5 / white)).astype(np.uint8))


def probe_picture() -> Image.Image:
    """Draw a picture that is wider than high, and in which no two patches are alike."""
    colours = np.random.default_rng(0).integers(0, 256, (9, 14, 3), dtype=np.uint8)
    return Image.fromarray(colours).resize((336, 216), Image.Resampling.BICUBIC)


@contextmanager
def _opened(picture: Picture) -> Iterator[Image.Image]:
    too_many_pixels = PictureError(f"it has over {MAX_PIXELS:,} pixels. Scale it down")
    if len(picture.encoded) > MAX_PICTURE_BYTES * 4 // 3 + 4:
        raise PictureError(f"it is over the limit of {MAX_PICTURE_BYTES >> 20} MiB. Send a smaller file")
    try:
        data = base64.urlsafe_b64decode(picture.encoded + "==")  # which takes both alphabets, padded or not
        if data.startswith(_START_OF_IMAGE):
            _require_few_scans(data)
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_many_pixels
            if max(image.size) > MAX_SIDE:
                raise PictureError(f"it has over {MAX_SIDE:,} pixels on a side. Scale it down")
            yield image
    except PictureError:
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels from None
    except Exception:  # each decoder fails in its own way
        raise PictureError(f"it is damaged, or not one of {', '.join(FORMATS)}. Send it again") from None


def _require_few_scans(jpeg: bytes) -> None:
    """Count those of its first image. A thumbnail within it, or a video after it, may hold the same bytes."""
    scans = position = 0
    for _ in range(MAX_SEGMENTS):
        marker = _JPEG_MARKER.search(jpeg, position)
        if marker is None or (marker[0] == _END_OF_IMAGE and scans):  # decoders pass over an end before any scan
            return
        if (scans := scans + (marker[0] == _START_OF_SCAN)) > MAX_SCANS:
            break
        position = marker.end()
        position += 0 if marker[0] == _END_OF_IMAGE else int.from_bytes(jpeg[position : position + 2])
    raise PictureError(f"it has over {MAX_SCANS} scans or {MAX_SEGMENTS:,} segments. Save it again")


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower
