"""What a request can ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dflash_trt.errors import RequestError

MAX_LOGPROBS = 20
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
_MAX_COUNT = 2**31 - 1
_REAL_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}
_WHOLE_RANGES = {
    "max_new_tokens": (1, _MAX_COUNT),
    "top_k": (0, _MAX_COUNT),
    "seed": (-(2**63), 2**64 - 1),
    "min_tokens": (0, _MAX_COUNT),
    "logprobs": (0, MAX_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to answer one prompt. The defaults decode greedily, until a stop token or the context's end."""

    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logprobs: int | None = None
    raw: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for ranges, kinds, noun in (
            (_REAL_RANGES, (int, float), "a number"),
            (_WHOLE_RANGES, (int,), "a whole number"),
        ):
            for name, (low, high) in ranges.items():
                value = getattr(self, name)
                if value is None and name in ("max_new_tokens", "seed", "logprobs"):
                    continue
                if isinstance(value, bool) or not isinstance(value, kinds) or not low <= value <= high:
                    raise RequestError(f"`{name}` is {value!r:.40}. Give {noun} from {low} to {high}.", name)
        stops = self.stop_strings if isinstance(self.stop, Sequence) else (None,)
        if len(stops) > MAX_STOPS or not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in stops):
            raise RequestError(f"`stop` takes up to {MAX_STOPS} strings of 1 to {MAX_STOP_LENGTH} characters.", "stop")
        if self.min_tokens > (self.max_new_tokens or _MAX_COUNT):
            raise RequestError("`min_tokens` is above the limit on new tokens. Lower it.", "min_tokens")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
