"""Progress bars and notes, on standard error so that standard output holds only results."""

import logging
import sys
from typing import Any

from tqdm import tqdm

log = logging.getLogger("dflash_trt")
_SPELT_OUT = {code: f"\\x{code:02x}" for code in {*range(0x20), *range(0x7F, 0xA0)} - {0x09, 0x0A}}


def progress_bar(description: str, total: float | None, **options: Any) -> Any:
    """A bar that shows when notes do. In a log file it is redrawn only twice a minute."""
    return tqdm(
        desc=visible(description),
        total=total,
        disable=not log.isEnabledFor(logging.INFO),
        mininterval=0.2 if sys.stderr.isatty() else 30,
        dynamic_ncols=True,
        **options,
    )


def visible(text: str) -> str:
    """With control characters spelt out, so that a name cannot move the cursor or retitle the terminal."""
    return text.translate(_SPELT_OUT)
