"""Progress bars and notes, on standard error so that standard output holds only results."""

import logging
import sys
from typing import Any

from tqdm import tqdm

from dflash_trt.text import visible

log = logging.getLogger("dflash_trt")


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
