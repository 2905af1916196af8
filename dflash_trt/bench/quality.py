"""What quantising cost: the distance from a float32 bundle, along that bundle's own greedy answers."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.options import Options
from dflash_trt.decode.scoring import answer_logits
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
            answer_logits(decoder, result.prompt_ids, result.token_ids).log_softmax(-1) for decoder in decoders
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
