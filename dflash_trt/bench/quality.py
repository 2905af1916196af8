"""What quantising cost: the distance from a float32 bundle, along that bundle's own greedy answers."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from dflash_trt.bundle.limits import PREFILL_ROWS
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.trees import chain_of
from dflash_trt.errors import DFlashError
from dflash_trt.options import Options
from dflash_trt.runtime.loading import Models


def quantisation_cost(
    models: Models, exact: Models, prompts: Sequence[list[int]], max_new_tokens: int | None
) -> dict[str, Any]:
    if models.backend.manifest.target != exact.backend.manifest.target:
        raise DFlashError("--against is a bundle of another target. Export the same pair in float32.")
    results = []
    for side in (exact, models):
        with side.start("chain") as engine:
            results.append(list(engine.generate_many(prompts, Options(max_new_tokens=max_new_tokens))))
    decoders = [side.decoder(drafting=False, slots=1) for side in (exact, models)]
    divergences, agreements = [], []
    for result in results[0]:
        reference, found = (
            _answer_log_probabilities(decoder, result.prompt_ids, result.token_ids) for decoder in decoders
        )
        divergences += (reference.exp() * (reference - found)).sum(-1).tolist()
        agreements += (reference.argmax(-1) == found.argmax(-1)).tolist()
    lengths = [fmean(result.acceptance_length for result in side) for side in results]
    return {
        "positions": len(divergences),
        "kl_divergence": fmean(divergences),
        "top1_agreement": fmean(agreements),
        "reference_acceptance_length": lengths[0],
        "acceptance_length": lengths[1],
    }


def _answer_log_probabilities(decoder: Decoder, prompt: list[int], answer: list[int]) -> Tensor:
    """[len(answer), V]: what the target predicts for each of the answer's tokens."""
    backend, fed, rows = decoder.backend, [prompt[-1], *answer[:-1]], decoder.backend.manifest.drafter.depth + 1
    with backend.active():
        decoder.claim(0, 0, 0)
        for start in range(0, len(prompt) - 1, PREFILL_ROWS):
            decoder.prefill(0, prompt[:-1][start : start + PREFILL_ROWS], None)
        parts = []
        for start in range(0, len(fed), rows):
            position = len(prompt) - 1 + start
            tokens = torch.tensor([(fed[start:] + [0] * rows)[:rows]], device=backend.device)
            span = torch.arange(decoder.span_for(position + rows), device=backend.device)
            logits, _ = decoder.target.step(chain_of(tokens), torch.tensor([position], device=backend.device), span)
            parts.append(logits[0].log_softmax(-1).cpu())
    return torch.cat(parts)[: len(answer)]
