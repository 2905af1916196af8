"""`make test-all` runs every case of the slow tests, and `make test` a few of each, so that CI stays short."""

import os

EXHAUSTIVE = bool(os.environ.get("EXHAUSTIVE"))


def examples(count):
    return count if EXHAUSTIVE else max(2, count // 3)


def is_wanted(item):
    """Of a test that is marked `exhaustive`, the short run has only the cases whose ids the mark lists."""
    mark = item.get_closest_marker("exhaustive")
    if EXHAUSTIVE or not mark:
        return True
    return hasattr(item, "callspec") and item.callspec.id in mark.kwargs.get("but", ())
