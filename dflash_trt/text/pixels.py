"""From a picture's file to the pixels that a person sees. Pillow does the decoding."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from dflash_trt.text.pictures import MAX_PICTURE_BYTES, Picture

MAX_PIXELS = 8192 * 8192
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow has others, some of which run a program


class PictureError(ValueError):
    """A picture cannot be shown. The message goes on from "because"."""


def stated_size(picture: Picture) -> tuple[int, int]:
    """Give the width and the height in a picture's header, and decode nothing."""
    with _opened(picture) as image:
        return image.size


def decoded(picture: Picture) -> Image.Image:
    """Give the first frame in RGB, upright and on white."""
    with _opened(picture) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits, and not scale them
            return Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)).convert("RGB")
        if not image.has_transparency_data:
            return image.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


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
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_many_pixels
            yield image
    except PictureError:
        raise
    except Image.DecompressionBombError:
        raise too_many_pixels from None
    except Exception:  # each decoder fails in its own way
        raise PictureError(f"it is damaged, or not one of {', '.join(FORMATS)}. Send it again") from None


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # our own limit is lower
