"""How bundles of format 1 differ from today's. They are read as they are, and never rewritten."""

import re
from typing import Any

from dflash_trt.models.settings import MAX_LAYERS


def manifest(values: dict[str, Any]) -> dict[str, Any]:
    """The manifest with the fields that format 2 added."""
    try:
        kind = "dflash2" if values["drafter"]["dflash2"] else "dflash"
        state = {graph: _full_caches(values[graph]) for graph in ("target", "drafter")}
    except (KeyError, TypeError):
        return values  # which validation then refuses, naming the field
    return values | {"drafter": values["drafter"] | {"kind": kind}, "state": state}


def _full_caches(stack: dict[str, Any]) -> list[dict[str, Any]]:
    """Every layer had one, even a layer with a sliding window."""
    cache = {"kind": "cache", "kv_heads": stack["kv_heads"], "head_size": stack["head_size"]}
    return [cache] * min(stack["layers"], MAX_LAYERS)


def weight_name(name: str) -> str:
    """Its layers held their matrices directly, and not in an attention module and an MLP."""
    return re.sub(r"\.(self_attn|mlp)\.", ".", name)
