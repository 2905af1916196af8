"""Reuse shows in usage and in time. It must tell a client nothing about another's prompt."""

import random

import pytest

from dflash_trt.cache.holdings import BLOCK_TOKENS
from tests.support.driving import Driver, record_prefills
from tests.support.pairs import REFERENCE, torch_models

PAIRS = ["qwen3", "qwen3_5"]
SECRET = 6


@pytest.fixture(scope="module", params=PAIRS)
def models(request):
    return torch_models(REFERENCE / request.param, slots=2)


def seen_by_a_prober(models, prompt, probes, is_evicted):
    """All that each probe can observe: the count of cached tokens, and how many rows its prefill has to run."""
    driver = Driver(models, host_bytes=10**8)
    driver.answer(prompt, limit=2)
    for token in (1, 2) if is_evicted else ():
        driver.answer([token] * 70, limit=1)
    steps, seen = record_prefills(driver), []
    for probe in probes:
        seen.append((driver.answer(probe, limit=1).cached_tokens, steps.copy()))
    return seen


@pytest.mark.parametrize("offset", range(96, 96 + BLOCK_TOKENS))
def test_a_secret_shows_only_to_one_who_guesses_the_rest_of_its_block(models, offset):
    rng = random.Random(offset)
    prompt = [rng.randrange(3, 200) for _ in range(offset + SECRET + rng.choice([0, 9, 70]))]
    other = prompt[:offset] + [201] * SECRET + prompt[offset + SECRET :]
    # It guesses all but the last token of the block, or of the prompt. It asks twice, since a parting saves a point.
    right = min(len(prompt), 96 + BLOCK_TOKENS - 1)
    probes = [prompt[:right] + [filler] * 50 for filler in (202, 203)]
    seen = [seen_by_a_prober(models, victim, probes, is_evicted=offset % 2) for victim in (prompt, other)]
    assert seen[0] == seen[1] and seen[0][1][0] in (64, 96)


def test_a_whole_block_that_is_right_is_reused_but_not_with_another_salt(models):
    driver, prompt = Driver(models, host_bytes=10**8), list(range(200))
    driver.answer(prompt, limit=2, cache_salt="a")
    counts = [driver.answer([*prompt[:170], 9], limit=1, cache_salt=salt).cached_tokens for salt in ("b", None, "a")]
    assert counts == [0, 0, 160]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.exhaustive(but=["qwen3-1", "qwen3_5-0"])
def test_later_turns_reuse_all_but_100_of_the_tokens_that_they_share(models, seed):
    rng, driver, prompt = random.Random(seed), Driver(models, host_bytes=10**8), list(range(90))
    shared = 0
    for limit in [110, *rng.sample([1, 5, 20, 31, 40, 60], 6)]:
        result = driver.answer(prompt, limit=limit)
        assert shared - 100 < result.cached_tokens <= shared
        for token in rng.choice([(), (1, 2)]):  # side requests, which take both slots
            driver.answer([token] * 70, limit=1)
        shared = len(prompt) + limit
        prompt = prompt + result.token_ids + [rng.randrange(200) for _ in range(rng.choice([1, 8, 25]))]
