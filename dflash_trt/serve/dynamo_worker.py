"""A worker behind NVIDIA Dynamo's frontend, which owns HTTP, chat templates, text and routing.

python -m dflash_trt.serve.dynamo_worker BUNDLE
"""

import argparse
import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from typing import Any

from dflash_trt.base.errors import BusyError, DFlashError, RequestError, UnwantedError
from dflash_trt.base.progress import log
from dflash_trt.bundle.limits import KV_CACHE_DTYPES
from dflash_trt.bundle.manifest import TOKENIZER, Bundle
from dflash_trt.cache.holdings import BLOCK_TOKENS, Removed, Stored
from dflash_trt.ops.launch import ceil_div
from dflash_trt.runtime.answer import Update
from dflash_trt.runtime.async_answers import Answers
from dflash_trt.runtime.generation_config import checkpoints_sampling
from dflash_trt.runtime.loading import SPECULATIONS
from dflash_trt.serve.dialects.content import question_in
from dflash_trt.serve.query import Query, Thinking
from dflash_trt.serve.service import Defaults, Service, UnavailableError, default_names
from dflash_trt.startup.args import BACKENDS, EngineArgs
from dflash_trt.startup.launch import start_engine
from dflash_trt.startup.preparing import bundle_for

try:
    from dynamo.common.backend import EngineConfig, LLMEngine, LlmRegistration, WorkerConfig
    from dynamo.common.backend.health_check import build_health_check_payload
    from dynamo.common.backend.metrics import register_engine_registry
    from dynamo.common.backend.publisher import PushSource
    from dynamo.common.backend.run import run
    from dynamo.common.utils.token_ids import normalize_request_token_ids
    from dynamo.llm.exceptions import EngineShutdown, InvalidArgument
except ImportError as missing:
    sys.exit(f'Dynamo does not load ({missing}). In a venv of its own, run `pip install ".[dynamo]"` in the checkout.')

DRAIN_S = 20
FAILURE_NOTICE_S = 1  # for the requests that a dead engine has failed to be told so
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
_GROUPS = ("sampling_options", "stop_conditions", "output_options")
_GUIDED = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
# Fields that are refused, and the value of each that asks for nothing.
_UNSUPPORTED: dict[str, object] = {
    "n": 1,
    "best_of": 1,
    "length_penalty": 1,
    "use_beam_search": False,
    "prompt_logprobs": None,
    "allowed_token_ids": [],
    "bad_words_token_ids": [],
    "logprob_token_ids": [],
}


class DFlashWorker(LLMEngine):  # type: ignore[misc]
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags, self._bundle = flags, Bundle.open(flags.bundle)
        self._name = flags.served_model_name or default_names(flags.bundle, self._bundle.manifest)[0]
        self._folder = str(self._bundle.path(TOKENIZER).resolve())  # a path that is not there is taken for a hub id
        self._service: Service | None = None
        self._answers: dict[str, Answers] = {}
        self._unwanted: dict[str, threading.Event] = {}
        self._publisher: Any = None

    @classmethod
    async def from_args(cls, argv: list[str] | None = None) -> tuple["DFlashWorker", Any]:
        flags = _parser().parse_args(argv)
        worker = cls(flags)
        drafter = worker._bundle.manifest.drafter
        thinking = drafter.thinking if drafter and flags.thinking is None else flags.thinking
        return worker, WorkerConfig(
            namespace=flags.namespace,
            model_name=worker._folder,
            served_model_name=worker._name,
            discovery_backend=flags.discovery_backend,
            event_plane=flags.event_plane,
            reasoning_parser=flags.reasoning_parser,
            tool_call_parser=flags.tool_call_parser,
            default_thinking_mode={True: "enabled", False: "disabled", None: None}[thinking],
        )

    async def start(self, worker_id: int) -> Any:
        self._service = await asyncio.to_thread(self._load)
        engine = self._service.engine
        self._watcher = asyncio.create_task(_exit_on_failure(self._service))
        limits = LlmRegistration(
            context_length=engine.max_model_len,
            max_num_seqs=engine.max_num_seqs,
            kv_cache_block_size=BLOCK_TOKENS,
            total_kv_blocks=ceil_div(engine.max_total_tokens, BLOCK_TOKENS),
        )
        return EngineConfig(model=self._folder, served_model_name=self._name, llm=limits)

    async def kv_event_sources(self) -> list[Any]:
        return [PushSource(on_ready=partial(setattr, self, "_publisher"))]

    def _publish(self, event: Stored | Removed) -> None:
        """Tell Dynamo's router of blocks that were stored or removed. This runs on the engine's thread.

        What came before the publisher was only the warm-up, which fills no block.
        """
        if (publisher := self._publisher) and isinstance(event, Stored):
            publisher.publish_stored(event.tokens, [BLOCK_TOKENS] * len(event.hashes), event.hashes, event.parent)
        elif publisher:
            publisher.publish_removed(event.hashes)

    async def health_check_payload(self) -> dict[str, Any]:
        return build_health_check_payload(0)

    async def register_prometheus(self, metrics: Any) -> None:
        assert self._service is not None
        register_engine_registry(metrics, self._service.metrics.registry)

    async def generate(self, request: dict[str, Any], context: Any) -> AsyncIterator[dict[str, Any]]:
        if (service := self._service) is None:
            raise EngineShutdown("The worker is shutting down.")
        normalize_request_token_ids(request)
        is_unwanted = self._unwanted[context.id()] = threading.Event()
        try:
            thinking = Thinking(budget=(request.get("stop_conditions") or {}).get("max_thinking_tokens"))
            query = Query(_settings(request), prompts=[list(request["token_ids"])], thinking=thinking)
            jobs = await service.jobs(query, 8 * len(request["token_ids"]), is_unwanted)
            async with service.answering(jobs) as answers:
                self._answers[context.id()] = answers
                async for _, update in answers:
                    if context.is_stopped():
                        raise UnwantedError
                    yield _chunk(update, service)
        except RequestError as error:  # the frontend logs what it tells the client, so that must quote nothing
            raise InvalidArgument(error.for_log) from None
        except (UnavailableError, BusyError, RuntimeError) as error:  # another worker may still take it
            raise EngineShutdown(str(error)) from None
        except UnwantedError:
            yield {"index": 0, "token_ids": [], "finish_reason": "cancelled"}
        finally:
            is_unwanted.set()
            self._answers.pop(context.id(), None)
            self._unwanted.pop(context.id(), None)

    async def abort(self, context: Any) -> None:
        if is_unwanted := self._unwanted.get(context.id()):
            is_unwanted.set()
        if answers := self._answers.get(context.id()):
            answers.close(UnwantedError())

    async def cleanup(self) -> None:
        service, self._service = self._service, None
        if service:
            self._watcher.cancel()
            await service.drain(DRAIN_S)
            service.engine.close()

    def _load(self) -> Service:
        flags, args = (
            self._flags,
            EngineArgs.from_flags(vars(self._flags), default_num_seqs=None, language_model_only=True),
        )
        engine = start_engine(bundle_for(self._bundle.folder, args), args, self._publish)
        defaults = Defaults(checkpoints_sampling(self._bundle) if flags.generation_config == "auto" else {})
        service = Service(engine, [self._name], defaults)
        service.warm_up()
        return service


async def _exit_on_failure(service: Service) -> None:
    """End the process if the engine fails. A worker that stayed registered would get requests, and fail them all."""
    while not service.engine.failure:
        await asyncio.sleep(0.1)
    await asyncio.sleep(FAILURE_NOTICE_S)
    log.error("%s", service.engine.failure)
    os._exit(1)  # Dynamo's runtime would catch an exception, and go on


def _settings(request: dict[str, Any]) -> dict[str, Any]:
    """Turn a request into fields of Options, and refuse what is not supported.

    Any group, and any value in one, may be null. The frontend matches stop strings itself.
    """
    extra = request.get("extra_args") or {}
    if request.get("multi_modal_data"):
        _refuse_media_in_the_question(extra.get("messages") or [])
    groups = [extra.get("sampling_options"), *map(request.get, _GROUPS)]
    given = {name: value for group in groups for name, value in (group or {}).items() if value is not None}
    for name, neutral in _UNSUPPORTED.items():
        if given.get(name, neutral) != neutral:
            raise _unsupported(f"`{name}`")
    guided = {name: value for name, value in given.get("guided_decoding", {}).items() if value is not None}
    if unknown := guided.keys() - _GUIDED.keys() - {"backend"}:
        raise _unsupported(f"`{min(unknown)}`")
    salt = (request.get("routing") or {}).get("cache_salt") or (extra.get("nvext") or {}).get("cache_salt")
    stops = [token for kind in ("", "_hidden", "_visible") for token in given.get(f"stop_token_ids{kind}", ())]
    return (
        {name: given.get(name) for name in (*_SAMPLING, "min_tokens", "ignore_eos", "logprobs")}
        | {ours: guided.get(theirs) for theirs, ours in _GUIDED.items()}
        | {"max_new_tokens": given.get("max_tokens"), "stop_token_ids": stops, "cache_salt": salt}
    )


def _refuse_media_in_the_question(messages: list[dict[str, Any]]) -> None:
    question = question_in([message.get("role", "") for message in messages])
    parts = None if question is None else messages[question].get("content")
    if isinstance(parts, list) and any(isinstance(part, dict) and part.get("type") != "text" for part in parts):
        raise _unsupported("A picture, sound or file")


def _unsupported(what: str) -> RequestError:
    message = f"{what} is not supported behind Dynamo. Leave it out."
    return RequestError(message, for_log=message)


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
        usage: dict[str, Any] = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
        usage["prompt_tokens_details"] = {"cached_tokens": result.cached_tokens}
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
    parser.add_argument("--tool-call-parser", help="one of Dynamo's, such as hermes or qwen3_coder")
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction, help="unless a request says otherwise")
    parser.add_argument("--generation-config", choices=["auto", "none"], default="auto")
    parser.add_argument("--backend", choices=("auto", *BACKENDS), default="auto")
    parser.add_argument("--speculation", choices=SPECULATIONS, default="auto")
    parser.add_argument("--kv-cache-dtype", choices=KV_CACHE_DTYPES, default="auto")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--cache-ram", type=float, metavar="GB")
    for flag in ("--max-model-len", "--max-num-seqs", "--max-total-tokens", "--threads"):
        parser.add_argument(flag, type=int)
    return parser


if __name__ == "__main__":
    try:
        run(DFlashWorker)
    except DFlashError as error:
        sys.exit(f"Error: {error}")
