"""DFlash as first published: Qwen3's layers, and each depth drafted on its own."""

from dflash_trt.models.drafters.base import DrafterSettings


class DFlash(DrafterSettings):
    architectures = ("DFlashDraftModel", "DFlashSpeculator", "Qwen3DFlashDraftModel")

    dflash2: None = None  # `inspect --json` has always had this key
