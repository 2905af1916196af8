"""Holding a backend's results against those stored at export."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

from dflash_trt.backends.base import explaining_memory_errors
from dflash_trt.backends.choice import default_threads
from dflash_trt.backends.tensor_rt import TensorRtBackend
from dflash_trt.backends.verifier import run_head
from dflash_trt.bundle.engine_sets import EngineSet
from dflash_trt.bundle.limits import DECODE_ROWS, Limits
from dflash_trt.bundle.manifest import EXPECTED, TABLES, TOKENIZER, Bundle
from dflash_trt.decode.policy import candidate_plans
from dflash_trt.decode.round import Plan
from dflash_trt.decode.trees import chain_of
from dflash_trt.errors import DFlashError
from dflash_trt.models.tree import Tree
from dflash_trt.progress import log
from dflash_trt.runtime.loading import Models, largest_tree, read_tensors
from dflash_trt.tokenizer import Tokenizer
from dflash_trt.verify.expected import CONTEXT, LENGTH, ROUNDS, draft_at, run_rounds, some_columns

# The error allowed in a row, relative to its size. Integer kernels also round the activations.
TOLERANCES = {"float32": 2e-3, "float16": 0.03, "bfloat16": 0.12}
INTEGER_KERNEL_TOLERANCE = 0.25
MAX_EXPORT_CHECK_BYTES = 1 << 30  # ONNX Runtime holds all weights in memory, which export must not


@dataclass(frozen=True)
class Finding:
    graph: str
    check: str
    verdict: Literal["ok", "near-tie", "fault"]
    detail: str

    def __str__(self) -> str:
        return f"{self.graph}, {self.check}: {self.detail}"


class Checker:
    """Each graph is fed stored inputs, so a fault shows in the graph that has it and not in the next."""

    def __init__(self, models: Models, expected: dict[str, Tensor], every_shape: bool) -> None:
        self._decoder, self._expected = models.decoder(), expected
        self._backend, manifest, decoder = models.backend, models.backend.manifest, self._decoder
        self._tokens = expected["tokens"].to(self._backend.device)
        rounds_activations = manifest.quantization in ("int8", "int4") and self._backend.name == "onnxruntime"
        self._tolerance = INTEGER_KERNEL_TOLERANCE if rounds_activations else TOLERANCES[manifest.dtype]
        self._logit_error = {"logits": 0.0, "draft_logits": 0.0}
        self._chain = Plan(manifest.drafter.depth + 1)
        slots, rows = len(decoder.slots), self._backend.limits.cache_rows
        batches = sorted({decoder.batch_for(count) for count in range(1, slots + 1)})
        spans = sorted({decoder.span_for(length) for length in range(LENGTH + DECODE_ROWS, rows + 1, 32)})
        self._plans = candidate_plans(manifest.drafter.depth, largest_tree(decoder))
        if every_shape:
            self._shapes = list(product(batches, spans))
        else:  # a backend without engines runs the same code at every size
            self._shapes = sorted({(1, spans[0]), (min(2, slots), spans[min(4, len(spans) - 1)])})
            self._plans = [self._plans[0], self._chain, self._plans[-1]]

    def run(self) -> Iterator[Finding]:
        expected = self._expected
        yield self._worst(
            "head", "logits", [("2 rows", "logits", self._head("head", "hidden"), expected["logits"][:2])]
        )
        yield self._worst("target", "prefill in one chunk", self._prefill([LENGTH]))
        yield self._worst("target", "prefill in two chunks", self._prefill([CONTEXT + 1, LENGTH - CONTEXT - 1]))
        yield self._worst("target", "chains and trees", self._steps())
        yield self._worst("drafter", "hidden states", self._drafts("draft_hidden"))
        own_head = "draft_head" if self._backend.manifest.draft_vocab_size else "drafter"
        yield self._worst(own_head, "logits", self._drafts("draft_logits"))
        yield from self._rounds()

    def _head(self, graph: str, source: str) -> Tensor:
        hidden = self._expected[source][None].to(self._backend.device, self._backend.dtype)
        return some_columns(run_head(self._backend, graph, hidden)[0])

    def _span(self, width: int) -> Tensor:
        return torch.arange(width, device=self._backend.device)

    def _prefill(self, sizes: list[int]) -> Iterator[tuple[str, str, Tensor, Tensor]]:
        start, target, width = 0, self._decoder.target, self._shapes[0][1]
        target.cache.wipe(0, 0, width)
        for size in sizes:
            logits, taps = target.prefill(0, start, self._tokens[start : start + size], self._span(width), True)
            assert logits is not None
            yield f"{size} rows", "taps", taps[0], self._expected["taps"][start : start + size]
            start += size
            yield f"{size} rows", "logits", some_columns(logits), self._expected["logits"][start - 1]

    def _steps(self) -> Iterator[tuple[str, str, Tensor, Tensor]]:
        target, device = self._decoder.target, self._backend.device
        for batch, width in self._shapes:
            starts = [CONTEXT - slot % 4 for slot in range(batch)]  # ragged
            for slot, start in enumerate(starts):
                target.cache.wipe(slot, 0, width)
                target.prefill(slot, 0, self._tokens[:start], self._span(width), False)
            position = torch.tensor(starts, device=device)
            for plan in self._plans:
                tree, places = self._layout(position, plan)
                logits, taps = target.step(tree, position, self._span(width))
                shape, real = f"{batch} slots, {plan}, span {width}", places >= 0
                yield shape, "taps", taps[real], self._expected["taps"][places[real].cpu()]
                yield shape, "logits", some_columns(logits[real]), self._expected["logits"][places[real].cpu()]

    def _layout(self, position: Tensor, plan: Plan) -> tuple[Tree, Tensor]:
        """The probe's next tokens as a step, and each row's position in the probe.

        In a tree every second row is a decoy, at position -1, which the real rows must not see.
        """
        rows = torch.arange(max(plan.rows, self._decoder.target.min_rows), device=position.device)
        if not plan.branching:
            places = position[:, None] + rows
            return chain_of(self._tokens[places]), places
        depth, is_real = (rows + 1) // 2, rows % 2 == 0
        ancestors = (is_real & (depth < depth[:, None])) | (rows == rows[:, None])
        places = torch.where(is_real, position[:, None] + depth, -1)
        parents = (2 * depth - 2).clamp(min=0)
        batched = [part.expand(len(position), *part.shape) for part in (depth, ancestors, parents)]
        return Tree(self._tokens[places], *batched), places

    def _drafts(self, name: str) -> Iterator[tuple[str, str, Tensor, Tensor]]:
        for batch, width in self._shapes:
            hidden, logits = draft_at(
                self._decoder, self._expected["taps"], self._tokens, CONTEXT, batch, self._span(width)
            )
            yield (
                f"{batch} slots, span {width}",
                name,
                hidden if name == "draft_hidden" else some_columns(logits),
                self._expected[name],
            )

    def _worst(self, graph: str, check: str, comparisons: Any) -> Finding:
        worst, shapes = 0.0, set()
        for shape, name, found, expected in comparisons:
            difference = found.float().cpu() - expected
            if not difference.isfinite().all():
                return Finding(
                    graph, check, "fault", f"{name} not finite with {shape}: an overflow, or damaged weights"
                )
            error = float((difference.norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)).max())
            if error > self._tolerance:
                return Finding(
                    graph, check, "fault", f"{name} off by {error:.2g} with {shape}; the limit is {self._tolerance:g}"
                )
            if name in self._logit_error:
                self._logit_error[name] = max(self._logit_error[name], float(difference.abs().max()))
            worst = max(worst, error)
            shapes.add(shape)
        where = f" in {len(shapes)} shapes" if len(shapes) > 1 else ""
        return Finding(graph, check, "ok", f"off by at most {worst:.1e}{where}")

    def _rounds(self) -> Iterator[Finding]:
        decoder, prompt, batch = self._decoder, self._expected["tokens"][:CONTEXT].tolist(), self._shapes[-1][0]
        captures = decoder.use_graphs
        if captures:  # record with other lengths than are then replayed
            run_rounds(decoder, prompt[:-5], self._chain, batch)
        histories = run_rounds(decoder, prompt, self._chain, batch)
        findings = [self._judge(history) for history in histories]
        yield max(findings, key=lambda finding: ("ok", "near-tie", "fault").index(finding.verdict))
        if captures and self._backend.graphs and not self._backend.graphs.failed:
            decoder.use_graphs = False
            launched = run_rounds(decoder, prompt, self._chain, batch)
            decoder.use_graphs = True
            if [[o.tokens for o in h] for h in launched] == [[o.tokens for o in h] for h in histories]:
                yield Finding("round", "CUDA graphs on and off", "ok", "the same tokens and rounds")
            else:  # without graphs the span is narrower, so each may round its own way
                worst = max((self._judge(h) for h in [*launched, *histories]), key=lambda f: f.verdict == "fault")
                yield Finding(
                    "round", "CUDA graphs on and off", "fault" if worst.verdict == "fault" else "near-tie", worst.detail
                )

    def _judge(self, history: list[Any]) -> Finding:
        """A choice may differ only where the stored margin is within the rounding error measured above."""
        expected, check = self._expected, "tokens and rounds"

        def differing(what: str, margin: float, source: str) -> Finding:
            is_tie = margin <= 4 * self._logit_error[source] + 1e-5
            detail = f"{what} differs, where the best two logits are {margin:.2g} apart"
            return Finding("round", check, "near-tie" if is_tie else "fault", detail)

        if not all(outcome.finite and outcome.drafts_finite for outcome in history):
            return Finding("round", check, "fault", "logits are not finite")
        answer = [token for outcome in history for token in outcome.tokens]
        for index, (found, stored) in enumerate(zip(answer, expected["answer"].tolist(), strict=False)):
            if found != stored:
                return differing(f"token {index + 1}", float(expected["margins"][index]), "logits")
        for index, (outcome, stored) in enumerate(zip(history[1:], expected["rounds"].tolist(), strict=True)):
            if len(outcome.tokens) != stored:
                margin = expected["draft_margins"][index, min(len(outcome.tokens), stored) - 1]
                return differing(f"round {index + 1}", float(margin), "draft_logits")
        return Finding("round", check, "ok", f"{len(answer)} tokens in {ROUNDS} rounds, as stored")


def findings(bundle: Bundle, models: Models) -> list[Finding]:
    """Everything checked, up to and including the first fault."""
    found = []
    with models.backend.active():
        every_shape = isinstance(models.backend, TensorRtBackend)
        for finding in Checker(models, read_tensors(bundle.path(EXPECTED)), every_shape).run():
            found.append(finding)
            if finding.verdict == "fault":
                break
    return found


def check_export(bundle: Bundle, tokenizer: Tokenizer) -> None:
    """Run the new graphs on ONNX Runtime, where their type and size allow it."""
    size = sum(bundle.manifest.files[f"{graph}.weights"].size for graph in bundle.manifest.graphs)
    if bundle.manifest.dtype != "float32" or size > MAX_EXPORT_CHECK_BYTES or not find_spec("onnxruntime"):
        log.info("The graphs are well-formed. `dflash-trt verify` checks their numbers.")
        return
    from dflash_trt.backends.onnx_runtime import OnnxRuntimeBackend

    limits = Limits(128, 1)
    backend = OnnxRuntimeBackend(bundle, limits, default_threads())
    _require_sound(bundle, Models(backend, read_tensors(bundle.path(TABLES)), tokenizer, limits), "The exported graphs")


def check_engines(bundle: Bundle, engines: EngineSet, device: torch.device) -> None:
    log.info("Verifying the engines on this GPU.")
    with explaining_memory_errors():
        backend = TensorRtBackend(bundle.manifest, engines, device)
        tokenizer = Tokenizer(bundle.path(TOKENIZER), bundle.manifest.target.vocab_size)
        _require_sound(
            bundle, Models(backend, read_tensors(bundle.path(TABLES), device), tokenizer, backend.limits), "The engines"
        )


def _require_sound(bundle: Bundle, models: Models, what: str) -> None:
    if (last := findings(bundle, models)[-1]).verdict == "fault":
        raise DFlashError(
            f"{what} compute the wrong thing and were not kept ({last}). Try another dtype or --kv-inject."
        )
