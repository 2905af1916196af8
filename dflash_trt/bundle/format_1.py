"""How bundles of format 1 differ from today's. They are read as they are, and never rewritten."""

import re
from typing import Any


def manifest(values: dict[str, Any]) -> dict[str, Any]:
    """The manifest with the fields that format 2 added."""
    drafter = values.get("drafter")
    if not isinstance(drafter, dict):
        return values  # which validation then refuses
    return values | {"drafter": drafter | {"kind": "dflash2" if drafter.get("dflash2") else "dflash"}}


def weight_name(name: str) -> str:
    """Its layers held their matrices directly, and not in an attention module and an MLP."""
    return re.sub(r"\.(self_attn|mlp)\.", ".", name)
