"""The things compared. Each answers token ids and times itself."""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit
from uuid import uuid4

import torch

from dflash_trt.backends.base import Backend
from dflash_trt.base.device import is_gpu
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.options import Options
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.runtime.engine import Engine
from dflash_trt.verify.reference import transformers_class


@dataclass(frozen=True)
class Sample:
    tokens: int
    first_token_s: float
    decode_s: float
    token_ids: list[int] | None = None
    text: str | None = None
    rounds: list[int] | None = None
    looked_up: int | None = None
    prompt_tokens: int = 0
    cached_tokens: int | None = None  # of those, if a server says

    @property
    def token_s(self) -> float:
        """Give the seconds per token, as the reference defines them: decode time over all new tokens."""
        return self.decode_s / self.tokens


class Arm(ABC):
    name: str
    takes_concurrent_requests = False

    @abstractmethod
    def answer(self, prompt_ids: list[int], options: Options) -> Sample: ...


class OurArm(Arm):
    takes_concurrent_requests = True

    def __init__(self, name: str, engine: Engine) -> None:
        self.name, self.engine = name, engine

    def answer(self, prompt_ids: list[int], options: Options) -> Sample:
        result = self.engine.generate(prompt_ids, options)
        ids, timings = result.token_ids, result.timings
        first_token_s = timings.queue_s + timings.prefill_s
        return Sample(len(ids), first_token_s, timings.decode_s, ids, result.text, result.rounds, result.looked_up)


class TransformersArm(Arm):
    name = "Transformers"

    def __init__(self, checkpoint: Checkpoint, backend: Backend, suppressed: Sequence[int]) -> None:
        self._backend, self._suppressed = backend, list(suppressed)
        self.model = _load(transformers_class(backend.manifest.target.family), checkpoint, backend)

    def answer(self, prompt_ids: list[int], options: Options) -> Sample:
        from transformers import GenerationConfig

        filters = {name: getattr(options, name) for name in ("temperature", "top_k", "top_p", "min_p")}
        # A fresh config, since the checkpoint's own may ask for sampling or penalties.
        self.model.generation_config = GenerationConfig(
            max_new_tokens=options.max_new_tokens,
            eos_token_id=self.stop_ids(options),
            pad_token_id=0,
            suppress_tokens=self._suppressed or None,
            do_sample=options.temperature > 0,
            **(filters if options.temperature else {}),
        )
        clock = _Clock()
        with self.setting(prompt_ids, options) as ids:
            started = time.perf_counter()
            output = self.model.generate(ids, attention_mask=torch.ones_like(ids), streamer=clock)
        new = output[0, len(prompt_ids) :].tolist()
        return Sample(len(new), clock.moments[1] - started, clock.moments[-1] - clock.moments[1], new)

    def stop_ids(self, options: Options) -> list[int] | None:
        return None if options.ignore_eos else list(self._backend.manifest.stop_token_ids) or None

    @contextmanager
    def setting(self, prompt_ids: list[int], options: Options) -> Iterator[torch.Tensor]:
        """Use our backend's threads and the request's seed, and yield the prompt on the device."""
        usual = torch.get_num_threads()
        torch.set_num_threads(getattr(self._backend, "threads", usual))
        torch.manual_seed(options.seed or 0)
        try:
            yield torch.tensor([prompt_ids], device=self._backend.device)
        finally:
            torch.set_num_threads(usual)


class ReferenceArm(Arm):
    """The authors' `dflash` package, on the Transformers arm's model."""

    name = "dflash package"

    def __init__(self, checkpoint: Checkpoint, target: TransformersArm, backend: Backend) -> None:
        self._module: Any = import_module("dflash.model")
        if not is_gpu(backend.device):  # its clock synchronises CUDA
            vars(self._module)["_cuda_time"] = time.perf_counter
        settings = backend.manifest.drafter
        assert settings is not None
        kind = getattr(self._module, settings.architectures[0])
        self._drafter, self._target, self._block_size = _load(kind, checkpoint, backend), target, settings.block_size

    def answer(self, prompt_ids: list[int], options: Options) -> Sample:
        with self._target.setting(prompt_ids, options) as ids:
            run = self._module.dflash_generate(
                *(self._drafter, self._target.model, ids, options.max_new_tokens, self._target.stop_ids(options)),
                *(options.temperature, options.top_p, options.top_k, self._block_size),
                return_stats=True,
            )
        new = run.output_ids[0, len(prompt_ids) :].tolist()
        decode_s = run.time_per_output_token * len(new)
        return Sample(len(new), run.time_to_first_token, decode_s, new, rounds=run.acceptance_lengths)


class ServerArm(Arm):
    """An OpenAI-compatible server. It is sent token ids, so its own chat template plays no part."""

    name, takes_concurrent_requests = "server", True

    def __init__(self, base_url: str) -> None:
        try:
            self._openai: Any = import_module("openai")
        except ImportError:
            raise DFlashError(
                '--base-url needs the bench extra: in the checkout, run `pip install ".[bench]"`.'
            ) from None
        if not base_url.startswith(("http://", "https://")):
            raise DFlashError(f"--base-url is {base_url!r}. Give an address such as http://127.0.0.1:8000/v1.")
        self._url = base_url.rstrip("/").removesuffix("/v1") + "/v1"
        self._client = self._openai.OpenAI(
            base_url=self._url, api_key=os.environ.get("OPENAI_API_KEY") or "none", max_retries=0
        )
        with self._explaining_errors():
            self._model = next(iter(self._client.models.list())).id
        self.description = f"{self._model} at {urlsplit(self._url).netloc.rpartition('@')[2]}"
        self._takes_cache_fields = True

    def answer(self, prompt_ids: list[int], options: Options) -> Sample:
        """Time an answer, asking for no prefix cache as llama.cpp or vLLM is asked, since our own arms have none."""
        extras = {name: value for name in ("ignore_eos", "top_k", "min_p") if (value := getattr(options, name))}
        with self._explaining_errors():
            if self._takes_cache_fields:
                uncached = {"cache_prompt": False, "cache_salt": uuid4().hex}
                with suppress(self._openai.BadRequestError, self._openai.UnprocessableEntityError):
                    return self._answer(prompt_ids, options, extras | uncached)
                self._takes_cache_fields = False
            return self._answer(prompt_ids, options, extras)

    def _answer(self, prompt_ids: list[int], options: Options, extras: dict[str, Any]) -> Sample:
        moments, text, usage, started = [], "", None, time.perf_counter()
        for chunk in self._client.completions.create(
            model=self._model,
            prompt=prompt_ids,
            max_tokens=options.max_new_tokens,
            temperature=options.temperature,
            top_p=options.top_p,
            seed=options.seed,
            stream=True,
            stream_options={"include_usage": True},
            extra_body=extras,
        ):
            if chunk.choices and (chunk.choices[0].text or chunk.choices[0].finish_reason):  # or else it is a heartbeat
                moments.append(time.perf_counter())
                text += chunk.choices[0].text
            usage = chunk.usage or usage
        if not usage or not usage.completion_tokens or not moments:  # chunks are not tokens
            raise DFlashError(f"{self._url} reports no usage in its stream, so its tokens cannot be counted.")
        cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
        seconds = (moments[0] - started, moments[-1] - moments[0])
        return Sample(usage.completion_tokens, *seconds, text=text, prompt_tokens=len(prompt_ids), cached_tokens=cached)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (self._openai.OpenAIError, StopIteration) as error:
            raise DFlashError(f"The server at {self._url} failed: {str(error)[:200]} Check --base-url.") from None


class _Clock:
    """A Transformers streamer, which is handed the prompt and then each token, on the host."""

    def __init__(self) -> None:
        self.moments: list[float] = []

    def put(self, _tokens: object) -> None:
        self.moments.append(time.perf_counter())

    def end(self) -> None:
        pass


def _load(kind: Any, checkpoint: Checkpoint, backend: Backend) -> Any:
    folder = checkpoint.weight_files[0].parent
    try:
        model = kind.from_pretrained(folder, dtype=backend.dtype, use_safetensors=True, trust_remote_code=False)
        return model.to(backend.device).eval()
    except torch.OutOfMemoryError:
        raise DFlashError("The GPU cannot hold a second copy of the models. Use --baselines none.") from None
    except (OSError, ValueError) as error:
        raise DFlashError(
            f"Transformers cannot load {checkpoint.source} ({error!s:.200}). Use --baselines none."
        ) from None
