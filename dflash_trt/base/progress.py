"""Progress bars and notes, on standard error so that standard output holds only results."""

import logging
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

log = logging.getLogger("dflash_trt")
ESTIMATED_FROM = 0.05  # of the work
_SPELT_OUT = {code: f"\\x{code:02x}" for code in {*range(0x20), *range(0x7F, 0xA0)} - {0x09, 0x0A}}


class _Bar(tqdm):  # type: ignore[type-arg]
    are_hidden = False
    latest: "tuple[str, weakref.ref[_Bar]] | None" = None

    @property
    def format_dict(self) -> Any:
        """The bar's fields, with no estimate at first: early steps often include setting up, which makes it absurd."""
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
    """Make a bar that shows when notes do. In a log file it is redrawn only twice a minute."""
    bar = _Bar(
        desc=visible(description),
        total=total,
        disable=_Bar.are_hidden or not log.isEnabledFor(logging.INFO),
        smoothing=0,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        dynamic_ncols=True,
        **options,
    )
    _Bar.latest = description.partition(" ")[0], weakref.ref(bar)
    return bar


def activity() -> str | None:
    """Say what the newest unfinished bar is for, and how far it is. Only its verb is given, and no path or name."""
    verb, bar = (_Bar.latest[0], _Bar.latest[1]()) if _Bar.latest else ("", None)
    return f"{verb}: {bar.n / bar.total:.0%}" if bar is not None and bar.total and bar.n < bar.total else None


def visible(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or retitle the terminal."""
    return text.translate(_SPELT_OUT)
