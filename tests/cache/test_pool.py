"""The pool, the prefix index and the host tier. Whatever they do, a request gets what it would alone."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt import DFlashError, Options, load
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.cache.holdings import BLOCK_TOKENS, Stored
from dflash_trt.decode.plan import PLAIN, Plan
from tests.support.driving import Cycling, Driver, record_drafts, same_answer
from tests.support.effort import examples
from tests.support.pairs import HYBRID, REFERENCE, models_of, recorded, torch_models

TEXT = random.Random(0).choices(range(256), k=500)
TREE = Plan(8, branching=True, lookup=True)
KINDS = ["qwen3", HYBRID, "gemma4"]  # caches alone, with recurrent layers, and with rings
PLENTY = 10**9


def other_text(seed, length):
    return random.Random(seed + 1).choices(range(256), k=length)


@pytest.fixture(
    scope="module", params=[(name, backend) for name in KINDS for backend in ("torch", "onnxruntime")], ids=str
)
def opened(request, exported):
    name, backend = request.param
    bundle = Bundle.open(exported(name))
    return lambda slots, total=None: models_of(bundle, backend, 400, slots, max_total_tokens=total)


def assert_nothing_leaks(driver):
    placement = driver.scheduler.placement
    pool, index = placement.pool, placement.index
    blocks = list(index._roots.values())
    for block in blocks:
        blocks += block.children
    held = Counter([page for pages in pool.of_slot for page in pages] + [b.page for b in blocks if b.page is not None])
    assert held == pool.holders and len({*pool.free, *held}) == len(pool.free) + len(held) == pool.size
    copies = [item.copy for block in blocks for item in (block, *block.points.values()) if item.copy]
    assert (
        len(copies) == len(index._on_host)
        and sum(copy.nbytes for copy in copies) <= index.host_bytes <= index.host_budget
    )


class Router:
    """Follows the events, and refuses one that makes no sense."""

    def __init__(self):
        self.prefixes = {None: ()}

    def __call__(self, event):
        if isinstance(event, Stored):
            prefix = self.prefixes[event.parent]
            for count, own in enumerate(event.hashes, 1):
                assert own not in self.prefixes
                self.prefixes[own] = prefix + tuple(event.tokens[: count * BLOCK_TOKENS])
        else:
            for own in event.hashes:
                del self.prefixes[own]


@settings(max_examples=examples(4))
@given(st.randoms(use_true_random=True), st.sampled_from([0, 300_000, PLENTY]))
@pytest.mark.exhaustive(but=[*(str((name, "torch")) for name in KINDS), str((HYBRID, "onnxruntime"))])
def test_any_mix_of_arrivals_choices_cancellations_and_a_pool_that_runs_out(opened, rng, host_bytes):
    models = opened(3)
    models = opened(3, 400) if models.limits.max_total_tokens else models
    driver = Driver(models, policy=Cycling([TREE, PLAIN, Plan(4)]), host_bytes=host_bytes, listener=Router())
    requests = []
    for _ in range(9):
        earlier = rng.choice([TEXT, other_text(rng.randrange(2), 200), *(request.tokens for request in requests[-4:])])
        prompt = (earlier[: rng.choice([3, 70, 100, 128, 999])] + rng.choices(range(256), k=rng.choice([1, 40])))[:330]
        options = rng.choice([{}, {"temperature": 1, "seed": 5, "frequency_penalty": 0.5, "min_tokens": 9}])
        requests += driver.submit_together([prompt] * rng.choice([1, 1, 2]), rng.choice([9, 50]), **options)
        driver.step(rng.choice([0, 2, 12]))
        if rng.random() < 0.15:
            driver.scheduler.cancel(rng.choice(requests[-3:]))
        assert_nothing_leaks(driver)
    driver.answer(TEXT[:9], limit=1)
    assert_nothing_leaks(driver)

    alone = Driver(models, Plan(4), prefix_caching=False)
    for request in requests:
        tokens = [token for update in request.sent for token in update.token_ids]
        options = {name: value for name, value in vars(request.options).items() if value != getattr(Options, name)}
        assert not tokens or tokens == alone.answer(request.prompt, limit=len(tokens), **options).token_ids


@pytest.mark.parametrize("rewritten", [0, 20])
def test_with_one_slot_a_conversation_comes_back_from_the_host_with_its_drafts(opened, rewritten):
    models = opened(1)
    driver, cold = Driver(models, host_bytes=PLENTY), Driver(models)
    first = driver.answer(TEXT[:300], limit=12)
    for side in range(2):  # which need the pages too
        driver.answer(other_text(side, 380), limit=2)
    turn = (TEXT[:300] + first.token_ids)[: 312 - rewritten] + TEXT[:30]
    seen, expected = record_drafts(driver.decoder.drafter), record_drafts(cold.decoder.drafter)
    result = driver.answer(turn)
    assert result.cached_tokens >= 256 and same_answer(result, cold.answer(turn))
    assert driver.scheduler.load().hits["host"] > 200
    torch.testing.assert_close(seen, expected, atol=5e-4, rtol=1e-4)


def test_without_a_host_tier_nothing_is_kept_there_and_a_salt_keeps_prefixes_apart(opened):
    models = opened(1)
    for host_bytes, salts, is_reused in ((0, "aa", False), (PLENTY, "ab", False), (PLENTY, "aa", True)):
        driver = Driver(models, host_bytes=host_bytes)
        driver.answer(TEXT[:300], limit=2, cache_salt=salts[0])
        driver.answer(other_text(0, 390), limit=2)
        assert (driver.answer(TEXT[:340], limit=2, cache_salt=salts[1]).cached_tokens > 128) == is_reused
        assert bool(driver.scheduler.load().host_bytes) == bool(host_bytes)
    assert driver.answer(TEXT[:340], limit=2).cached_tokens == 0  # not from a slot either


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("host_bytes", [0, PLENTY])
@pytest.mark.exhaustive(but=["0-qwen3", "1000000000-qwen3_5"])
def test_requests_are_preempted_and_go_on_with_the_same_tokens(name, host_bytes):
    models = torch_models(REFERENCE / name, slots=3, length=256, max_total_tokens=256)
    options = {"limit": 90, "temperature": 1, "seed": 1, "presence_penalty": 1, "prompt_logprobs": 0}
    driver = Driver(models, TREE, host_bytes=host_bytes)
    requests = [driver.submit(other_text(seed, 50), **options) for seed in range(3)]
    for request in requests:
        result, alone = driver.finish(request), Driver(models, TREE).answer(request.prompt, **options)
        assert result.token_ids == alone.token_ids and len(result.prompt_logprobs) == 49
    assert driver.scheduler.load().preemptions > 0


def test_a_request_with_a_grammar_goes_on_after_it_was_preempted():
    models = torch_models(REFERENCE / "qwen3", slots=3, length=256, max_total_tokens=256)
    prompts, options = [other_text(seed, 50) for seed in range(3)], Options(regex="([a-m]{5} ){15}")
    with models.start("tree") as engine:
        together = [result.text for result in engine.generate_many(prompts, options)]
        assert engine.load().preemptions > 0
        assert together == [engine.generate(prompt, options).text for prompt in prompts]


def test_a_shared_prefix_is_stored_once_and_a_request_moves_without_its_pages():
    driver = Driver(torch_models(REFERENCE / "qwen3", slots=3, max_total_tokens=600))
    requests = [driver.submit([*TEXT[:384], number], limit) for number, limit in enumerate((12, 12, 60))]
    driver.step(3)
    pool = driver.scheduler.placement.pool
    assert driver.scheduler.load().running == 3 and len(pool.holders) <= 12 + 3 * 3
    pages = list(pool.of_slot[2])
    while requests[2].slot == 2:
        driver.step()
    assert pool.of_slot[requests[2].slot][: len(pages)] == pages


def test_a_long_prompt_is_not_overtaken_for_ever_while_it_waits_for_pages():
    driver = Driver(torch_models(REFERENCE / "qwen3", slots=3, max_total_tokens=512), prefix_caching=False)
    driver.submit(other_text(0, 100), limit=9)
    long = driver.submit(TEXT[:490], limit=1)
    for step in range(20):
        driver.submit(other_text(step, 100), limit=9)
        driver.step()
    assert long.sent


def test_a_router_hears_of_what_is_held_and_of_nothing_salted():
    router, models = Router(), torch_models(REFERENCE / "qwen3")
    driver = Driver(models, listener=router)
    driver.answer(TEXT[:100], limit=2)
    assert set(router.prefixes.values()) == {tuple(TEXT[:end]) for end in (0, 32, 64, 96)}
    driver.answer(other_text(0, 510), limit=2, cache_salt="a")
    assert len(router.prefixes) <= 3  # the pool has a page or two to spare


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_total_tokens": 100, "max_model_len": 200}, "one request of 200 tokens would not fit"),
        ({"kv_cache_dtype": "fp8"}, "Choose from auto, int8"),
        ({"kv_cache_dtype": "int8", "backend": "onnxruntime"}, "--backend torch"),
        ({"cache_ram": -1}, "--cache-ram is -1"),
        ({"cache_ram": float("nan")}, "--cache-ram is nan"),
    ],
)
def test_flags_that_cannot_work(exported, flags, message):
    with pytest.raises(DFlashError, match=message):
        load(exported(), **flags)


def test_with_dense_caches_a_smaller_pool_means_fewer_slots(exported):
    with load(exported(), backend="onnxruntime", speculation="off", max_num_seqs=4, max_total_tokens=1100) as engine:
        assert engine.max_num_seqs == 2


@pytest.mark.parametrize("name", ["qwen3", HYBRID])
def test_an_int8_cache_gives_transformers_logits_with_the_same_rounding(name):
    from scipy.linalg import hadamard
    from transformers import AttentionInterface, AutoModelForCausalLM

    def rounded(heads):
        rotation = torch.from_numpy(hadamard(heads.shape[-1])).float() / heads.shape[-1] ** 0.5
        scale = (heads @ rotation).abs().amax(-1, keepdim=True) / 127
        return ((heads @ rotation / scale).round() * scale) @ rotation

    def attend(module, query, key, value, mask, scaling, **_):
        attention = torch.nn.functional.scaled_dot_product_attention
        mixed = attention(query, rounded(key), rounded(value), is_causal=True, scale=scaling, enable_gqa=True)
        return mixed.transpose(1, 2).contiguous(), None

    AttentionInterface.register("rounded", attend)
    models, prompt = torch_models(REFERENCE / name, kv_cache_dtype="int8"), recorded(name)[0]["prompt_ids"]
    plain, tree = (
        Driver(models, plan).answer(prompt, limit=40, logprobs=5) for plan in (PLAIN, replace(TREE, rows=16))
    )
    assert plain.token_ids == tree.token_ids
    found, errors = torch.tensor([[logprob for _, logprob in entry.top] for entry in tree.logprobs]), []
    for attention in ("rounded", "eager"):
        oracle = AutoModelForCausalLM.from_pretrained(REFERENCE / name / "target", attn_implementation=attention)
        logits = oracle(torch.tensor([prompt + tree.token_ids[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
        errors.append(float((logits.detach().log_softmax(-1).topk(5).values - found).abs().mean()))
    assert errors[0] < 5e-4 and errors[0] < errors[1] / 5
