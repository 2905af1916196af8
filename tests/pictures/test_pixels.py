"""Files as people save them give the picture that a person sees, and the limits hold before anything is decoded."""

import base64
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dflash_trt.bench.sizes import QWEN_27B
from dflash_trt.checkpoints.config import Config, target_settings
from dflash_trt.text import pixels
from dflash_trt.text.pictures import MAX_PICTURE_BYTES, Picture
from tests.support.pictures import QWEN_PROCESSOR, encoded, noise, with_a_tower

UPRIGHT = noise(0)
GREY = UPRIGHT.convert("L")


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(UPRIGHT.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=98, subsampling=0)


def half_clear(mode):
    """Black where it is transparent, which is what dropping the alpha would show."""
    image, seen = UPRIGHT.convert("RGBA"), UPRIGHT.copy()
    image.paste((0, 0, 0, 0), (0, 0, 48, 64))
    seen.paste("white", (0, 0, 48, 64))
    return encoded(image.quantize() if mode == "P" else image.convert(mode)), seen.convert(
        "L"
    ) if mode == "LA" else seen


def clear_in_16_bits():
    values, seen = np.asarray(GREY).astype(np.uint16) * 257, GREY.copy()
    values[:, :48] = 1
    seen.paste(255, (0, 0, 48, 64))
    return encoded(Image.fromarray(values), transparency=1), seen


def progressive(more_scans=0, before=b"", after=b""):
    data = base64.b64decode(encoded(UPRIGHT, "JPEG", progressive=True, quality=98, subsampling=0))
    last_scan = data[data.rindex(b"\xff\xda") : -2]
    return base64.b64encode(before + data[:-2] + last_scan * more_scans + data[-2:] + after).decode()


FILES = {
    "a photo with a video after it": lambda: (progressive(after=b"\xff\xda\0\2" * 200), UPRIGHT),
    **{
        f"damaged EXIF in {format}": lambda format=format: (
            encoded(UPRIGHT, format, exif=b"Exif\0\0junk", lossless=True),
            UPRIGHT,
        )
        for format in ("PNG", "WEBP")
    },
    "transparency in 16 bits": clear_in_16_bits,
    "floats": lambda: (encoded(Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"), GREY),
    "EXIF rotation": lambda: (turned(), UPRIGHT),
    **{f"transparency in {mode}": lambda mode=mode: half_clear(mode) for mode in ("RGBA", "LA", "P")},
    "palette": lambda: (encoded(UPRIGHT.quantize()), UPRIGHT),
    "grey": lambda: (encoded(GREY), GREY),
    "CMYK": lambda: (encoded(UPRIGHT.convert("CMYK"), "JPEG", quality=98), UPRIGHT),
    "16 bits": lambda: (encoded(Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)), GREY),
    "WebP": lambda: (encoded(UPRIGHT, "WEBP", lossless=True), UPRIGHT),
    "a GIF's first frame": lambda: (encoded(UPRIGHT, "GIF", save_all=True, append_images=[noise(1)]), UPRIGHT),
    "base64 in lines": lambda: (base64.encodebytes(base64.b64decode(encoded(UPRIGHT))).decode(), UPRIGHT),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_what_a_person_sees(kind):
    data, seen = FILES[kind]()
    found = pixels.decoded(Picture(data))
    assert found.mode == "RGB" and found.size == seen.size
    assert np.abs(np.asarray(found, int) - np.asarray(seen.convert("RGB"), int)).mean() < 8  # a palette loses 6


@given(st.sampled_from(["PNG", "JPEG", "WEBP", "GIF"]), st.integers(0, 2000), st.binary(max_size=8), st.booleans())
def test_a_damaged_file_gives_a_picture_or_the_reason(format, place, junk, is_cut):
    data = base64.b64decode(encoded(UPRIGHT, format))
    damaged = data[:place] + junk + (b"" if is_cut else data[place + len(junk) :])
    try:
        assert pixels.decoded(Picture(base64.b64encode(damaged).decode())).mode == "RGB"
    except pixels.PictureError as error:
        assert str(error).startswith(("it is damaged", "it has over"))


@pytest.mark.parametrize("side", [8193, 60_000])
def test_too_many_pixels_are_refused_by_the_header(side):
    data = bytearray(base64.b64decode(encoded(UPRIGHT)))
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(pixels.PictureError, match="over 67,108,864 pixels"):
        pixels.stated_size(Picture(base64.b64encode(data).decode()))


DEAR = {
    "scans": lambda: progressive(60),
    "scans after an empty image": lambda: progressive(60, before=b"\xff\xd8\xff\xd9"),
    "segments": lambda: progressive(before=b"\xff\xd8" + b"\xff\xfe\0\2" * 3000),
    "side": lambda: encoded(Image.new("1", (1, 65536))),
}


@pytest.mark.parametrize("kind", DEAR)
def test_a_small_file_that_is_dear_to_decode_is_refused_by_its_headers(kind):
    with pytest.raises(pixels.PictureError, match=f"it has over .*{kind.split()[0]}"):
        pixels.stated_size(Picture(DEAR[kind]()))


def test_too_many_bytes_are_refused_unread():
    with pytest.raises(pixels.PictureError, match="32 MiB"):
        pixels.stated_size(Picture("!" * (MAX_PICTURE_BYTES * 4 // 3 + 8)))


def test_qwen_takes_1080p_as_it_is_and_scales_4k_to_the_budget():
    tower = target_settings(Config(with_a_tower(QWEN_27B[0]), "27B", QWEN_PROCESSOR)).tower
    (screen,), (large,) = tower.written(1920, 1080), tower.written(3840, 2160)
    assert screen.height * screen.width == 2040 and 2400 < large.height * large.width <= 2560
