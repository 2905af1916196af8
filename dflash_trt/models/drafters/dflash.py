"""DFlash as first published: Qwen3's layers, and each depth drafted on its own."""

from typing import Any

from dflash_trt.models.drafters.base import DrafterSettings


class DFlash(DrafterSettings):
    architectures = ("DFlashDraftModel", "DFlashSpeculator")

    dflash2: None = None  # `inspect --json` has always had this key

    @classmethod
    def new_config(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config
