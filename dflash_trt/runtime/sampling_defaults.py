"""How to sample when a request says little or nothing about it."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field

from dflash_trt.base.files import read_json_object
from dflash_trt.base.validation import Foreign, checked, without_nulls
from dflash_trt.bundle.manifest import TOKENIZER, Bundle

_FILE = f"{TOKENIZER}/generation_config.json"


class _GenerationConfig(Foreign):
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


def has_generation_config(bundle: Bundle) -> bool:
    return (bundle.folder / _FILE).is_file()


def checkpoints_sampling(bundle: Bundle) -> dict[str, Any]:
    """The fields of Options that the target's generation_config.json sets."""
    if not has_generation_config(bundle):
        return {"temperature": 1.0}  # as the APIs have it. Greedy thinking is known to loop
    config = checked(_GenerationConfig, read_json_object(path := bundle.folder / _FILE), path)
    stated = config.model_dump(include=_GenerationConfig.model_fields.keys() - {"do_sample"}, exclude_none=True)
    if config.do_sample is False:
        return {name: value for name, value in stated.items() if name == "repetition_penalty"}
    return with_sampling_defaults(stated, {"temperature": 1.0} if config.do_sample else {})


def with_sampling_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """`given` has None for what was not set. A filter with no temperature samples, since it would else do nothing."""
    settings = {**defaults, **without_nulls(dict(given))}
    if settings.get("top_k") == -1:  # vLLM's way to say none
        settings["top_k"] = 0
    if "top_p" in settings or settings.get("top_k") or settings.get("min_p"):
        settings.setdefault("temperature", 1.0)
    return settings
