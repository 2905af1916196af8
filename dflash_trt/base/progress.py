"""Progress bars and notes, on standard error so that standard output holds only results."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

log = logging.getLogger("dflash_trt")
ESTIMATED_FROM = 0.05  # of the work
_SPELT_OUT = {code: f"\\x{code:02x}" for code in {*range(0x20), *range(0x7F, 0xA0)} - {0x09, 0x0A}}


class _Bar(tqdm):  # type: ignore[type-arg]
    are_hidden = False

    @property
    def format_dict(self) -> Any:
        """The first steps often include some setting up, and would give an absurd estimate."""
        fields = super().format_dict
        is_early = self.total and self.n < ESTIMATED_FROM * self.total
        return {**fields, "bar_format": "{l_bar}{bar}| [{elapsed}]"} if is_early else fields


@contextmanager
def without_bars(are_hidden: bool) -> Iterator[None]:
    _Bar.are_hidden = are_hidden
    try:
        yield
    finally:
        _Bar.are_hidden = False


def progress_bar(description: str, total: float | None, **options: Any) -> Any:
    """A bar that shows when notes do. In a log file it is redrawn only twice a minute."""
    return _Bar(
        desc=visible(description),
        total=total,
        disable=_Bar.are_hidden or not log.isEnabledFor(logging.INFO),
        smoothing=0,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        dynamic_ncols=True,
        **options,
    )


def visible(text: str) -> str:
    """With control characters spelt out, so that a name cannot move the cursor or retitle the terminal."""
    return text.translate(_SPELT_OUT)
