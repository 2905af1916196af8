"""Checking whole rounds through an engine, once each graph is known to be right."""

from collections.abc import Iterator
from dataclasses import replace

from dflash_trt.base.options import Options
from dflash_trt.decode.scoring import answer_logits
from dflash_trt.runtime.answer import Result
from dflash_trt.runtime.loading import Models
from dflash_trt.verify.graphs import Finding

GREEDY = Options(max_new_tokens=12, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=0.8, top_p=0.9, presence_penalty=0.5, seed=1)


def check_rounds(models: Models, probe: list[int], logit_error: float) -> Iterator[Finding]:
    """Check an engine's answers. `logit_error` is the rounding error that the graphs have shown."""
    limits = replace(models.limits, max_model_len=max(models.limits.max_model_len, 64))  # no cache is smaller
    models, runner = replace(models, limits=limits), models.backend.runner
    prompts = [probe[: len(probe) - shorter] for shorter in range(3)]
    greedy, sampled = _answers(models, prompts)
    yield _judge_tokens(models, greedy, logit_error)
    if runner.captures and not runner.failed_stages:
        with runner.without_graphs():
            launched = _answers(models, prompts)
        yield _judge_graphs([*greedy, *sampled], [*launched[0], *launched[1]])


def _answers(models: Models, prompts: list[list[int]]) -> tuple[list[Result], list[Result]]:
    """Generate greedy and sampled answers, from chains, and then from trees with lookup."""
    greedy, sampled = list[Result](), list[Result]()
    for speculation in ("chain", "tree") if models.backend.capabilities.verifies_trees else ("chain",):
        with models.start(speculation, lookup=speculation == "tree" or None, prefix_caching=False) as engine:
            greedy += engine.generate_many(prompts, GREEDY)
            sampled += engine.generate_many(prompts, SAMPLED) if models.backend.runner.captures else []
    return greedy, sampled


def _judge_tokens(models: Models, results: list[Result], logit_error: float) -> Finding:
    """Check that each token is the target's best when the text is simply fed to it, but for rounding."""
    decoder, gap = models.decoder(drafting=False, slots=1), 0.0
    for result in results:
        logits = answer_logits(decoder, result.prompt_ids, result.token_ids)
        chosen = logits[range(len(logits)), result.token_ids]
        gap = max(gap, float((logits.amax(-1) - chosen).max()))
    if gap == 0:
        tokens, rounds = sum(len(r.token_ids) for r in results), sum(len(r.rounds) for r in results)
        return Finding("round", "tokens and rounds", "ok", f"{tokens} tokens in {rounds} rounds, all the target's own")
    is_tie = gap <= 4 * logit_error + 1e-5
    detail = f"a token differs from the target's best, whose logit is {gap:.2g} higher"
    return Finding("round", "tokens and rounds", "near-tie" if is_tie else "fault", detail)


def _judge_graphs(replayed: list[Result], launched: list[Result]) -> Finding:
    """Compare answers with and without CUDA graphs. The shapes are the same, so only near-ties may differ."""
    check = "CUDA graphs on and off"
    differing = sum((a.token_ids, a.rounds) != (b.token_ids, b.rounds) for a, b in zip(replayed, launched, strict=True))
    if not differing:
        return Finding("round", check, "ok", "the same tokens and rounds")
    # A graph that has frozen a value spoils all three answers of its kind.
    detail = f"{differing} of {len(replayed)} answers differ"
    return Finding("round", check, "near-tie" if differing < 3 else "fault", detail)
