"""Holding each of a backend's graphs against the results that were stored at export."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from dflash_trt.bundle.limits import DECODE_ROWS
from dflash_trt.decode.policy import candidate_plans
from dflash_trt.decode.round import Plan
from dflash_trt.decode.trees import chain_of
from dflash_trt.models.tree import Tree
from dflash_trt.runtime.loading import Models, largest_tree
from dflash_trt.verify.expected import CONTEXT, LENGTH, TOLERANCES, draft_after, relative_error, stored_columns

INTEGER_KERNEL_TOLERANCE = 0.25  # ONNX Runtime's also round the activations
# The shape that was run, the name of a stored tensor, what was found, and the rows of it that were expected.
Comparison = tuple[str, str, Tensor, Tensor | slice | int]


@dataclass(frozen=True)
class Finding:
    graph: str
    check: str
    verdict: Literal["ok", "near-tie", "fault"]
    detail: str

    def __str__(self) -> str:
        return f"{self.graph}, {self.check}: {self.detail}"


class GraphChecks:
    """Each graph is fed stored inputs, so a fault shows in the graph that has it and not in the next."""

    def __init__(self, models: Models, expected: dict[str, Tensor]) -> None:
        self._backend = backend = models.backend
        self._expected = expected
        self._decoder = decoder = models.decoder()
        self._tokens, manifest = expected["tokens"].to(backend.device), backend.manifest
        rounds_activations = manifest.quantization in ("int8", "int4") and backend.name == "onnxruntime"
        self._tolerance = INTEGER_KERNEL_TOLERANCE if rounds_activations else TOLERANCES[manifest.dtype]
        self.logit_error = 0.0  # the largest seen so far
        batches = sorted({decoder.batch_for(count + 1) for count in range(decoder.slot_count)})
        lengths = range(LENGTH + DECODE_ROWS, backend.limits.cache_rows + 1, 32)
        widths = sorted(set(map(backend.runner.span_for, lengths)))
        self._plans = candidate_plans(manifest.drafter.depth, largest_tree(decoder))
        self._shapes = list(product(batches, widths))
        if backend.name != "tensorrt":  # which alone may run other code at each size
            self._shapes = sorted({(1, widths[0]), (batches[:2][-1], widths[:5][-1])})
            self._plans = [self._plans[0], Plan(manifest.drafter.depth + 1), self._plans[-1]]

    def run(self) -> Iterator[Finding]:
        hidden = self._expected["hidden"][None].to(self._backend.device, self._backend.dtype)
        yield self._worst("head", "logits", [("2 rows", "logits", self._backend.logits("head", hidden)[0], slice(2))])
        yield self._worst("target", "prefill in one chunk", self._prefill([LENGTH]))
        yield self._worst("target", "prefill in two chunks", self._prefill([CONTEXT + 1, LENGTH - CONTEXT - 1]))
        yield self._worst("target", "chains and trees", self._steps())
        yield self._worst("drafter", "hidden states", self._drafts("draft_hidden"))
        own_head = "draft_head" if self._backend.manifest.draft_vocab_size else "drafter"
        yield self._worst(own_head, "logits", self._drafts("draft_logits"))

    def _prefill(self, sizes: list[int]) -> Iterator[Comparison]:
        self._decoder.restart(0)
        start, span = 0, self._decoder.span_for(LENGTH)
        for size in sizes:
            rows = slice(start, start + size)
            logits, taps = self._decoder.target.prefill(0, start, self._tokens[rows], span, is_last=True)
            assert logits is not None
            yield f"{size} rows", "taps", taps[0], rows
            yield f"{size} rows", "logits", logits, rows.stop - 1
            start += size

    def _steps(self) -> Iterator[Comparison]:
        target = self._decoder.target
        for batch, width in self._shapes:
            span = self._decoder.span_for(width)
            starts = [CONTEXT - slot % 4 for slot in range(batch)]  # slots of different lengths
            for slot, start in enumerate(starts):
                self._decoder.restart(slot)
                target.prefill(slot, 0, self._tokens[:start], span, is_last=False)
            position = torch.tensor(starts, device=span.device)
            for plan in self._plans:  # none is committed, so each starts from the same state
                tree, places = self._layout(position, plan)
                logits, taps = target.step(tree, position, span)
                shape, is_real = f"{batch} slots, {plan}, span {width}", places >= 0
                yield shape, "taps", taps[is_real], places[is_real].cpu()
                yield shape, "logits", logits[is_real], places[is_real].cpu()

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

    def _drafts(self, name: str) -> Iterator[Comparison]:
        taps, anchor = self._expected["taps"][:CONTEXT], int(self._tokens[CONTEXT])
        for batch, width in self._shapes:
            hidden, logits = draft_after(self._decoder, taps, anchor, batch, self._decoder.span_for(width))
            yield f"{batch} slots, span {width}", name, hidden if name == "draft_hidden" else logits, slice(None)

    def _worst(self, graph: str, check: str, comparisons: Iterable[Comparison]) -> Finding:
        worst, shapes, limit = 0.0, set(), self._tolerance
        for shape, name, found, rows in comparisons:
            if not found.isfinite().all():
                return Finding(
                    graph, check, "fault", f"{name} not finite with {shape}: an overflow, or damaged weights"
                )
            if name.endswith("logits"):
                found = found[..., stored_columns(found.shape[-1])]
            expected = self._expected[name][rows]
            if (error := relative_error(found, expected)) > limit:
                return Finding(graph, check, "fault", f"{name} off by {error:.2g} with {shape}; the limit is {limit:g}")
            if name == "logits":
                self.logit_error = max(self.logit_error, float((found.cpu() - expected).abs().max()))
            worst = max(worst, error)
            shapes.add(shape)
        where = f" in {len(shapes)} shapes" if len(shapes) > 1 else ""
        return Finding(graph, check, "ok", f"off by at most {worst:.1e}{where}")
