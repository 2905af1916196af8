"""Holding each of a backend's graphs against the results that were stored at export."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Literal

import torch
from torch import Tensor

from dflash_trt.decode.plan import Plan
from dflash_trt.decode.scoring import prefill_anew
from dflash_trt.models.state import GroupKeys, update_width
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.tree.layout import Tree
from dflash_trt.ops.tree.trees import chain_of
from dflash_trt.policy.choice import candidate_plans
from dflash_trt.runtime.loading import Models, largest_tree
from dflash_trt.verify.expected import CONTEXT, STEP_ROWS, TOLERANCES, draft_after, relative_error, stored_columns

INTEGER_KERNEL_TOLERANCE = 0.25  # ONNX Runtime's also round the activations
INT8_CACHE_TOLERANCE = 0.12
ROWS_FOR_AN_OUTLIER = 8
FEW_ROWS, OUTLIER_FACTOR = 5, 4  # among so few, none is left out, and all get that much more room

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


def _slots_with_room(models: Models, tokens: int) -> int:
    """Count the slots that can each hold that many tokens in an equal share of the pool."""
    limits, slots = models.backend.limits, models.limits.max_num_seqs
    if not limits.max_total_tokens:
        return slots
    return max(1, min(slots, limits.usable_pages // limits.pages_for(min(tokens, models.limits.max_model_len))))


class GraphChecks:
    """The checks of a backend's graphs. Each is fed stored inputs, so a fault shows in its graph and not the next."""

    def __init__(self, models: Models, expected: dict[str, Tensor]) -> None:
        self._backend = backend = models.backend
        self._expected = expected
        self._decoder = decoder = models.decoder(slots=_slots_with_room(models, len(expected["tokens"])))
        self._tokens, manifest = expected["tokens"].to(backend.device), backend.manifest
        is_rounded = backend.capabilities.quantizes_activations
        self._tolerance = INTEGER_KERNEL_TOLERANCE if is_rounded else TOLERANCES[manifest.dtype]
        if backend.limits.has_int8_cache:
            self._tolerance = max(self._tolerance, INT8_CACHE_TOLERANCE)
        # Rounding can send a row to another expert, and a recurrent layer's norm can magnify it in a row whose
        # output nearly cancels. Such rows are off by ten times as much as the rest, in Transformers too.
        is_sensitive = bool(manifest.target.experts or update_width(manifest.all_state))
        self._has_outliers = is_sensitive and manifest.dtype != "float32"
        # Where sparse attention has to choose within the probe, rounding also changes what many rows attend to.
        budgets = [state.chosen * state.ratio for state in manifest.all_state if isinstance(state, GroupKeys)]
        if self._has_outliers and min(budgets, default=len(self._tokens)) < len(self._tokens):
            self._tolerance *= OUTLIER_FACTOR
        self.logit_error = 0.0  # the largest seen so far
        self._length = min(len(self._tokens), max(models.limits.max_model_len, CONTEXT + STEP_ROWS))
        self._plans = candidate_plans(manifest.depth, largest_tree(decoder))
        self._shapes = self._shapes_after(CONTEXT)
        if not backend.capabilities.specialises_shapes:
            self._plans = [self._plans[0], Plan(manifest.depth + 1), self._plans[-1]]
        if (long := self._length - STEP_ROWS) > CONTEXT:
            self._shapes += self._shapes_after(long)[:1]

    def _shapes_after(self, context: int) -> list[tuple[int, int, int]]:
        """List the context with each batch and span that can follow it."""
        decoder, backend = self._decoder, self._backend
        batches = sorted({decoder.batch_for(count + 1) for count in range(decoder.slot_count)})
        lengths = range(context + STEP_ROWS + DECODE_ROWS, backend.limits.cache_rows + 1, 32)
        widths = sorted(set(map(backend.runner.span_for, lengths)))
        if backend.capabilities.specialises_shapes:
            return list(product([context], batches, widths))
        return sorted({(context, 1, widths[0]), (context, batches[:2][-1], widths[:5][-1])})

    def run(self) -> Iterator[Finding]:
        hidden = self._expected["hidden"][None].to(self._backend.device, self._backend.dtype)
        yield self._worst("head", "logits", [("2 rows", "logits", self._backend.target_logits(hidden)[0], slice(2))])
        most = self._backend.chunk_rows
        yield self._worst("target", "prefill in one chunk", self._prefill([0, min(most, self._length)]))
        ends = sorted({0, CONTEXT + 1, *range(CONTEXT + STEP_ROWS, self._length - 1, most - 1), self._length})
        yield self._worst("target", "prefill in several chunks", self._prefill(ends))
        yield self._worst("target", "chains and trees", self._steps())
        if self._backend.tower:
            features = self._backend.features(self._expected["patches"], self._expected["places"])
            yield self._worst(
                "tower", "a picture's rows", [(f"{len(features)} rows", "features", features, slice(None))]
            )
        if not self._decoder.drafter:
            return
        yield self._worst("drafter", "hidden states", self._drafts("draft_hidden"))
        head_graph = "draft_head" if self._backend.manifest.draft_vocab_size else "drafter"
        yield self._worst(head_graph, "logits", self._drafts("draft_logits"))

    def _prefill(self, ends: list[int]) -> Iterator[Comparison]:
        """Prefill the probe in chunks that end there. Short ones also go to two slots at once, as packed prompts do."""
        limits = self._backend.limits
        for batch in range(1, 1 + min(2, limits.prefill_slots, self._decoder.slot_count)):
            for slot in range(batch):
                self._decoder.restart(slot)
            for start, end in pairwise(ends):
                end = end if batch == 1 else min(end, self._backend.packed_rows)
                if end - start < 2:
                    break
                tokens, position = self._tokens[start:end].expand(batch, -1), self._tokens.new_full((batch,), start)
                count, span = torch.full_like(position, end - start), self._decoder.span_for(end)
                logits, taps = self._decoder.target.prefill(slice(batch), tokens, position, count, span, True)
                assert logits is not None
                yield f"{batch} slots of {end - start} rows", "taps", taps, slice(start, end)
                yield f"{batch} slots of {end - start} rows", "logits", logits, end - 1

    def _steps(self) -> Iterator[Comparison]:
        for context, batch, width in self._shapes:
            span = self._decoder.span_for(width)
            for slot in range(batch):
                prefill_anew(self._decoder, slot, self._tokens[: context - slot % 4].tolist())  # of different lengths
            position = self._decoder.slots.length[:batch]
            for plan in self._plans:  # none is committed, so each starts from the same state
                tree, places = self._layout(position, plan)
                hidden, taps = self._decoder.target.step(tree, position, span)
                logits = self._decoder.target.logits(hidden)
                shape, is_real = f"{batch} slots, {plan}, {context} tokens, span {width}", places >= 0
                yield shape, "taps", taps[is_real], places[is_real].cpu()
                yield shape, "logits", logits[is_real], places[is_real].cpu()

    def _layout(self, position: Tensor, plan: Plan) -> tuple[Tree, Tensor]:
        """Lay out the probe's next tokens as a step, and give each row's position in the probe.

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
        for context, batch, width in self._shapes:
            if context not in (CONTEXT, len(self._tokens) - STEP_ROWS):  # no draft was stored for that one
                continue
            taps = self._expected["taps"][:context]
            hidden, logits = draft_after(self._decoder, taps, self._tokens, batch, self._decoder.span_for(width))
            shape = f"{batch} slots, {context} tokens, span {width}"
            stored = name if context == CONTEXT else f"long_{name}"
            yield shape, stored, hidden if name == "draft_hidden" else logits, slice(None)

    def _worst(self, graph: str, check: str, comparisons: Iterable[Comparison]) -> Finding:
        worst, shapes = 0.0, set()
        for shape, name, found, rows in comparisons:
            if not found.isfinite().all():
                detail = f"{name} not finite with {shape}: an overflow, or damaged weights"
                return Finding(graph, check, "fault", detail)
            if name.endswith("logits"):
                found = found[..., stored_columns(found.shape[-1])]
            expected = self._expected[name][rows]
            limit, outliers, count = self._tolerance, 0, found.shape[:-1].numel()
            if graph == "target" and self._has_outliers and count < FEW_ROWS:
                limit *= OUTLIER_FACTOR
            elif (graph == "target" and self._has_outliers) or (graph == "tower" and found.dtype != torch.float32):
                outliers = 1 + count // ROWS_FOR_AN_OUTLIER
            if (error := relative_error(found, expected, outliers)) > limit:
                return Finding(graph, check, "fault", f"{name} off by {error:.2g} with {shape}; the limit is {limit:g}")
            if name == "logits":
                self.logit_error = max(self.logit_error, float((found.cpu() - expected).abs().max()))
            worst = max(worst, error)
            shapes.add(shape)
        where = f" in {len(shapes)} shapes" if len(shapes) > 1 else ""
        return Finding(graph, check, "ok", f"off by at most {worst:.1e}{where}")
