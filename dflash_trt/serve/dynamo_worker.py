"""A worker behind NVIDIA Dynamo's frontend, which owns HTTP, chat templates, text and routing.

python -m dflash_trt.serve.dynamo_worker BUNDLE
"""

import argparse
import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from dflash_trt.bundle.manifest import TOKENIZER, Bundle
from dflash_trt.errors import DFlashError, RequestError
from dflash_trt.options import Options
from dflash_trt.runtime.answer import Update
from dflash_trt.runtime.loading import BACKENDS, SPECULATIONS, Models
from dflash_trt.serve.answers import Answers
from dflash_trt.serve.service import Service, default_names

try:
    from dynamo.common.backend import EngineConfig, LLMEngine, LlmRegistration, WorkerConfig
    from dynamo.common.backend.metrics import register_engine_registry
    from dynamo.common.backend.run import run
    from dynamo.common.utils.token_ids import normalize_request_token_ids
    from dynamo.llm.exceptions import InvalidArgument
except ImportError as missing:
    sys.exit(f'Dynamo does not load ({missing}). In a venv of its own, run `pip install ".[dynamo]"` in the checkout.')

DRAIN_S = 20
_SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
)
# Fields that are refused, and the value of each that asks for nothing.
_UNSUPPORTED = {
    "n": 1,
    "best_of": 1,
    "length_penalty": 1,
    "use_beam_search": False,
    "guided_decoding": {},
    "prompt_logprobs": None,
}


class DFlashWorker(LLMEngine):  # type: ignore[misc]
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags, self._bundle = flags, Bundle.open(flags.bundle)
        self._name = flags.served_model_name or default_names(flags.bundle, self._bundle.manifest)[0]
        self._folder = str(self._bundle.path(TOKENIZER).resolve())  # a path that is not there is taken for a hub id
        self._service: Service | None = None
        self._answers: dict[str, Answers] = {}

    @classmethod
    async def from_args(cls, argv: list[str] | None = None) -> tuple["DFlashWorker", Any]:
        flags = _parser().parse_args(argv)
        worker = cls(flags)
        return worker, WorkerConfig(
            namespace=flags.namespace,
            model_name=worker._folder,
            served_model_name=worker._name,
            discovery_backend=flags.discovery_backend,
            event_plane=flags.event_plane,
            reasoning_parser=flags.reasoning_parser,
            enable_kv_routing=False,  # our prefixes are whole slots, not the hashed blocks that its router tracks
        )

    async def start(self, worker_id: int) -> Any:
        self._service = await asyncio.to_thread(self._load)
        engine = self._service.engine
        limits = LlmRegistration(context_length=engine.max_model_len, max_num_seqs=engine.max_num_seqs)
        return EngineConfig(model=self._folder, served_model_name=self._name, llm=limits)

    async def register_prometheus(self, metrics: Any) -> None:
        assert self._service is not None
        register_engine_registry(metrics, self._service.metrics.registry)

    async def generate(self, request: dict[str, Any], context: Any) -> AsyncIterator[dict[str, Any]]:
        service = self._service
        assert service is not None
        normalize_request_token_ids(request)
        try:
            options = _options(request)
            ids = service.engine.encode(list(request["token_ids"]), options)
            async with service.answering([ids], options, 1) as answers:
                self._answers[context.id()] = answers
                async for _, update in answers:
                    if context.is_stopped():
                        raise _AbortedError
                    yield _chunk(update, service)
        except RequestError as error:
            raise InvalidArgument(str(error)) from None
        except _AbortedError:
            yield {"index": 0, "token_ids": [], "finish_reason": "cancelled"}
        finally:
            self._answers.pop(context.id(), None)

    async def abort(self, context: Any) -> None:
        if answers := self._answers.get(context.id()):
            answers.close(_AbortedError())

    async def cleanup(self) -> None:
        service, self._service = self._service, None
        if service:
            await service.drain(DRAIN_S)
            service.engine.close()

    def _load(self) -> Service:
        flags = self._flags
        limits = (flags.max_model_len, flags.max_num_seqs, flags.threads)
        models = Models.open(self._bundle, flags.backend, *limits, default_slots=None)
        service = Service(models.start(flags.speculation, serving=True), [self._name], {})
        service.warm_up()
        return service


class _AbortedError(Exception):
    """The frontend no longer wants this answer."""


def _options(request: dict[str, Any]) -> Options:
    """Any group, and any value in one, may be null. The frontend matches stop strings itself."""
    groups = (request.get(name) or {} for name in ("sampling_options", "stop_conditions", "output_options"))
    given = {name: value for group in groups for name, value in group.items() if value is not None}
    for name, neutral in _UNSUPPORTED.items():
        if given.get(name, neutral) != neutral:
            raise RequestError(f"`{name}` is not supported behind Dynamo. Leave it out.", name)
    sampling = {name: given[name] for name in _SAMPLING if name in given}
    sampling["top_k"] = max(0, given.get("top_k", 0))
    return Options(
        max_new_tokens=given.get("max_tokens"),
        min_tokens=given.get("min_tokens", 0),
        ignore_eos=given.get("ignore_eos", False),
        stop_token_ids=[*given.get("stop_token_ids", []), *given.get("stop_token_ids_hidden", [])],
        logprobs=given.get("logprobs"),
        **sampling,
    )


def _chunk(update: Update, service: Service) -> dict[str, Any]:
    chunk: dict[str, Any] = {"index": 0, "token_ids": update.token_ids}
    if update.logprobs:
        decode = service.engine.tokenizer.decode
        chunk["log_probs"] = [entry.logprob for entry in update.logprobs]
        chunk["top_logprobs"] = [
            [
                {"rank": rank, "token_id": token, "token": decode([token], skip_special=False), "logprob": logprob}
                for rank, (token, logprob) in enumerate(entry.top, 1)
            ]
            for entry in update.logprobs
        ]
    if result := update.result:
        prompt, answer = len(result.prompt_ids), len(result.token_ids)
        usage = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
        chunk |= {"finish_reason": result.finish_reason, "completion_usage": usage}
    return chunk


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m dflash_trt.serve.dynamo_worker", description="Serve a bundle behind Dynamo."
    )
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--served-model-name")
    parser.add_argument("--namespace", default="dynamo")
    parser.add_argument("--discovery-backend", choices=["file", "etcd", "kubernetes"], default="file")
    parser.add_argument("--event-plane", choices=["zmq", "nats"], default="zmq")
    parser.add_argument("--reasoning-parser", help="one of Dynamo's, such as qwen3")
    parser.add_argument("--backend", choices=BACKENDS, default="auto")
    parser.add_argument("--speculation", choices=SPECULATIONS, default="auto")
    for flag in ("--max-model-len", "--max-num-seqs", "--threads"):
        parser.add_argument(flag, type=int)
    return parser


if __name__ == "__main__":
    try:
        run(DFlashWorker)
    except DFlashError as error:
        sys.exit(f"Error: {error}")
