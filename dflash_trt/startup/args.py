"""The one record of the engine's arguments, for the command line, `load`, `inspect` and Dynamo."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any

from dflash_trt.base.errors import SettingError, require_choice
from dflash_trt.bundle.limits import LimitArgs
from dflash_trt.quant.kinds import QUANTIZE_CHOICES
from dflash_trt.runtime.engine import DEFAULT_QUEUE
from dflash_trt.runtime.loading import SPECULATIONS
from dflash_trt.startup.bundle_cache import Variant

ENGINE_BACKENDS = ("tensorrt", "trtllm")
BACKENDS = (*ENGINE_BACKENDS, "onnxruntime", "torch")
_COUNTS = ("max_model_len", "max_num_seqs", "max_total_tokens", "draft_window", "threads", "verify_rows", "max_queued")


@dataclass(frozen=True, kw_only=True)
class EngineArgs(LimitArgs):
    """The engine's arguments. The fields are the command line's flags, which docs/command-line.md explains."""

    draft: str | Path | None = None
    quantize: str | None = None
    revision: str | None = None
    draft_revision: str | None = None
    language_model_only: bool = False
    draft_window: int | None = None
    backend: str = "auto"
    tensor_parallel_size: int = 1
    threads: int | None = None
    cuda_graphs: bool = True
    quantize_activations: bool = False
    chat_template: str | Path | None = None
    speculation: str = "auto"
    verify_rows: int | None = None
    lookup: bool | None = None
    max_queued: int = DEFAULT_QUEUE
    prefix_caching: bool = True
    cache_ram: float | None = None
    default_num_seqs: int | None = 1  # where `max_num_seqs` is not given. A server has None, and takes what fits

    def __post_init__(self) -> None:
        for name in _COUNTS:
            if not isinstance(value := getattr(self, name), Integral | None):
                raise SettingError(f"`{name}` is {value!r}. Give a whole number.")
        super().__post_init__()
        if self.quantize:
            require_choice("--quantize", self.quantize, QUANTIZE_CHOICES)
        require_choice("--backend", self.backend, ("auto", *BACKENDS))
        require_choice("--speculation", self.speculation, SPECULATIONS)
        if self.threads is not None and not 1 <= self.threads <= 1024:
            raise SettingError(f"--threads is {self.threads}. Give a number from 1 to 1024.")
        if self.quantize_activations and self.backend not in ("auto", "torch"):
            raise SettingError("--quantize-activations needs --backend torch.")

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], **others: Any) -> "EngineArgs":
        """Take those of a command's flags that concern the engine."""
        return cls(**{field.name: flags[field.name] for field in fields(cls) if field.name in flags} | others)

    @property
    def variant(self) -> Variant:
        given = {field.name: getattr(self, field.name) for field in fields(Variant)}
        return replace(Variant(**given), draft=str(self.draft) if self.draft else None)

    @property
    def num_seqs(self) -> int | None:
        return self.default_num_seqs if self.max_num_seqs is None else self.max_num_seqs
