"""What a checkpoint's generation_config.json asks for, and how to sample when a request says little about it."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field, NonNegativeInt

from dflash_trt.base.files import read_json_object
from dflash_trt.base.progress import log
from dflash_trt.base.validation import Foreign, checked, without_nulls
from dflash_trt.bundle.manifest import TOKENIZER, Bundle

_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}
# Export has taken the stop tokens, and the others cannot change the text.
_HARMLESS = (
    "eos_token_id", "bos_token_id", "pad_token_id", "_", "transformers_version", "use_cache", "cache_", "output_",
    "return_dict", "compile_", "disable_compile", "assistant_", "num_assistant_", "target_lookbehind", "trust_remote_",
)  # fmt: skip
# These ask for nothing when they are 1.
_FACTORS = (
    "num_beams", "num_beam_groups", "num_return_sequences", "length_penalty", "typical_p", "guidance_scale",
    "encoder_repetition_penalty",
)  # fmt: skip


class GenerationConfig(Foreign):
    do_sample: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    suppress_tokens: list[NonNegativeInt] = Field(default_factory=list)
    bad_words_ids: list[list[NonNegativeInt]] = Field(default_factory=list)

    @classmethod
    def of(cls, bundle: Bundle) -> "GenerationConfig | None":
        path = bundle.folder / TOKENIZER / "generation_config.json"
        return checked(cls, read_json_object(path), path) if path.is_file() else None

    def sampling(self) -> dict[str, Any]:
        """Give the fields of Options that it sets."""
        stated = self.model_dump(include=_SAMPLING, exclude_none=True)
        if self.do_sample is False:
            return {name: value for name, value in stated.items() if name == "repetition_penalty"}
        return with_sampling_defaults(stated, {"temperature": 1.0} if self.do_sample else {})

    def suppressed(self, bundle: Bundle) -> list[int]:
        """List the tokens that are never written. As in Transformers, a stop token is never a bad word."""
        words = {word[0] for word in self.bad_words_ids if len(word) == 1} - set(bundle.manifest.stop_token_ids)
        return sorted(token for token in {*self.suppress_tokens, *words} if token < bundle.manifest.target.vocab_size)

    def unused(self) -> list[str]:
        """Name the settings that ask for something which is not done."""
        others = {name: value for name, value in (self.model_extra or {}).items() if not name.startswith(_HARMLESS)}
        names = [name for name, value in others.items() if _asks_for_something(name, value)]
        return names + ["bad_words_ids of several tokens"] * any(len(word) > 1 for word in self.bad_words_ids)


def _asks_for_something(name: str, value: object) -> bool:
    return value != 1 if name in _FACTORS else name.endswith("_token_id") or bool(value)


def checkpoints_sampling(bundle: Bundle) -> dict[str, Any]:
    """Give the fields of Options that a server or a chat takes by default, and say what they are."""
    if (config := GenerationConfig.of(bundle)) is None:
        log.info("The checkpoint has no generation_config.json, so sampling is at temperature 1 unless a request says.")
        return {"temperature": 1.0}  # as the APIs have it. Greedy thinking is known to loop
    if settings := config.sampling():
        log.info("Sampling as the checkpoint says: %s.", ", ".join(f"{name} {n:g}" for name, n in settings.items()))
    return settings


def with_sampling_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in what `given` has as None. A filter with no temperature samples, since it would else do nothing."""
    settings = {**defaults, **without_nulls(dict(given))}
    if settings.get("top_k") == -1:  # vLLM's way to say none
        settings["top_k"] = 0
    if "top_p" in settings or settings.get("top_k") or settings.get("min_p"):
        settings.setdefault("temperature", 1.0)
    return settings
