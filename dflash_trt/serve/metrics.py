"""Prometheus metrics, under vLLM's names so that its dashboards work."""

import time
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from dflash_trt.runtime.answer import Update
from dflash_trt.runtime.async_answers import Observer
from dflash_trt.runtime.engine import Engine

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKENS = (1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10000, 20000, 50000, 100000)
_COUNTERS = {
    "prompt_tokens": "Prompt tokens taken.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens looked for in the caches.",
    "prefix_cache_hits": "Prompt tokens found there.",
    "spec_decode_num_drafts": "Rounds that verified drafts, counted for each request.",
    "spec_decode_num_draft_tokens": "Draft tokens verified.",
    "spec_decode_num_accepted_tokens": "Draft tokens accepted.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between outputs, each of which may hold a block of tokens.",
    "request_time_per_output_token_seconds": "Decode time over the tokens after the first.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "Waiting for a slot.",
    "request_prefill_time_seconds": "From getting a slot to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "The length of a finished request's prompt.",
    "request_generation_tokens": "The length of its answer.",
}


class _EngineCounts(Collector):
    """A collector of the counts that the engine's thread keeps itself."""

    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model = engine, model

    def collect(self) -> Iterator[CounterMetricFamily]:
        load, labels = self._engine.load(), ["model_name"]
        preemptions = CounterMetricFamily(
            "vllm:num_preemptions", "Requests preempted for want of pages.", labels=labels
        )
        preemptions.add_metric([self._model], load.preemptions)
        hits = CounterMetricFamily("vllm:prefix_cache_hits_per_tier", "Tokens reused.", labels=[*labels, "tier"])
        for tier, tokens in load.hits.items():
            hits.add_metric([self._model, tier], tokens)
        yield from (preemptions, hits)


class Metrics:
    def __init__(self, engine: Engine, model: str) -> None:
        self.registry, self._model = CollectorRegistry(), model
        for name, text, read in (
            ("num_requests_running", "Requests that hold a slot.", lambda: engine.load().running),
            ("num_requests_waiting", "Requests in the queue.", lambda: engine.load().waiting),
            ("kv_cache_usage_perc", "The share of the caches in use.", lambda: engine.load().cache_usage),
            ("host_cache_usage_bytes", "What the host tier holds.", lambda: engine.load().host_bytes),
        ):
            self._make(Gauge, name, text).labels(model).set_function(read)
        self.registry.register(_EngineCounts(engine, model))
        self._counters = {name: self._make(Counter, name, text).labels(model) for name, text in _COUNTERS.items()}
        self._histograms = {
            name: self._make(Histogram, name, text, buckets=_SECONDS if name.endswith("seconds") else _TOKENS).labels(
                model
            )
            for name, text in _HISTOGRAMS.items()
        }
        self._finished = self._make(Counter, "request_success", "Requests finished.", "finished_reason")
        self._refused = self._make(Counter, "request_refused", "Requests that got an error.", "status")
        self._by_position = self._make(
            Counter, "spec_decode_num_accepted_tokens_per_pos", "Drafts accepted.", "position"
        )

        by_source = self._make(Counter, "spec_decode_num_accepted_tokens_per_source", "Drafts accepted.", "source")
        self._by_source = {source: by_source.labels(model, source) for source in ("drafter", "lookup")}

    def observer(self, prompt_lengths: list[int]) -> Observer:
        """Give the function that counts the updates of some requests, which arrive now."""
        arrived, last_updates = time.perf_counter(), dict[int, float]()

        def observe(index: int, update: Update) -> None:
            self._observe(update, prompt_lengths[index], last_updates.get(index, arrived), index not in last_updates)
            last_updates[index] = time.perf_counter()

        return observe

    def _observe(self, update: Update, prompt_tokens: int, since: float, is_first: bool) -> None:
        latency = "time_to_first_token_seconds" if is_first else "inter_token_latency_seconds"
        self._histograms[latency].observe(time.perf_counter() - since)
        self._count(generation_tokens=len(update.token_ids), prompt_tokens=prompt_tokens * is_first)
        if update.drafted:
            accepted = len(update.token_ids) - 1
            self._count(
                spec_decode_num_drafts=1,
                spec_decode_num_draft_tokens=update.drafted,
                spec_decode_num_accepted_tokens=accepted,
            )
            self._by_source["drafter"].inc(accepted - update.looked_up)
            self._by_source["lookup"].inc(update.looked_up)
            for position in range(accepted):
                self._by_position.labels(self._model, position).inc()
        if result := update.result:
            self._finished.labels(self._model, result.finish_reason).inc()
            self._count(prefix_cache_queries=prompt_tokens, prefix_cache_hits=result.cached_tokens)
            timings, generated = result.timings, len(result.token_ids)
            for name, value in {
                "request_time_per_output_token_seconds": timings.decode_s / max(1, generated - 1),
                "e2e_request_latency_seconds": timings.queue_s + timings.prefill_s + timings.decode_s,
                "request_queue_time_seconds": timings.queue_s,
                "request_prefill_time_seconds": timings.prefill_s,
                "request_decode_time_seconds": timings.decode_s,
                "request_prompt_tokens": prompt_tokens,
                "request_generation_tokens": generated,
            }.items():
                self._histograms[name].observe(value)

    def count_refusal(self, status: int) -> None:
        self._refused.labels(self._model, status).inc()

    def _count(self, **amounts: int) -> None:
        for name, amount in amounts.items():
            self._counters[name].inc(amount)

    def _make(self, kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
        return kind(f"vllm:{name}", text, ["model_name", *labels], registry=self.registry, **options)
