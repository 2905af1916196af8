import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM
from transformers.generation import logits_process

from dflash_trt import DFlashError, Options
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.ops.sampling import filters, ranking, sampling
from dflash_trt.ops.slots import Slots
from dflash_trt.ops.tree.layout import Tree
from tests.support.driving import Driver
from tests.support.pairs import REFERENCE, recorded, torch_models

ROWS = recorded("qwen3")
SETTINGS = [{}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.1}, {"top_k": 40, "top_p": 0.9, "min_p": 0.02}]
PENALTIES = [{"presence_penalty": 1.5}, {"frequency_penalty": 0.7}, {"repetition_penalty": 1.4}]


@pytest.fixture(scope="module")
def models():
    return torch_models(REFERENCE / "qwen3", slots=64, length=128)


@pytest.fixture(scope="module")
def oracle():
    return AutoModelForCausalLM.from_pretrained(REFERENCE / "qwen3" / "target").requires_grad_(False)


def exact(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    """The distribution according to Transformers."""
    logits = logits[None] / temperature
    for setting, warper in ((top_k, "TopK"), (top_p if top_p < 1 else 0, "TopP"), (min_p, "MinP")):
        if setting:
            logits = getattr(logits_process, f"{warper}LogitsWarper")(setting)(None, logits)
    return logits[0].double().softmax(-1)


def assert_drawn_from(tokens, probabilities):
    counts, expected = torch.bincount(tokens, minlength=len(probabilities)).double(), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    rare = expected < 5
    found, wanted = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts, expected))
    assert chisquare(found[wanted > 0], wanted[wanted > 0]).pvalue > 1e-3


def draw(logits, count, **settings):
    options = Options(**settings)
    state = Slots.empty(1, len(logits), torch.device("cpu"))
    state.configure(0, options, 7, [0], [])
    rows = Tree(None, torch.arange(count)[None], None, None)
    return sampling.choose(logits.expand(1, count, -1), rows, state, sampling.SamplingFeatures.of([options]))[0][0]


@pytest.mark.parametrize("vocab_size", [101, 4096])
@pytest.mark.parametrize("filters", SETTINGS)
def test_draws_follow_the_distribution(vocab_size, filters):
    logits = 2 * torch.randn(vocab_size, generator=torch.Generator().manual_seed(0))
    assert_drawn_from(draw(logits, 5000, temperature=1.3, **filters), exact(logits, 1.3, **filters))


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-6}, {"temperature": 1e-44}, {"temperature": 99, "top_k": 1}, {"temperature": 1, "top_p": 0}],
)
def test_extreme_settings_are_greedy(settings):
    logits = 30 * torch.randn(272, generator=torch.Generator().manual_seed(0))
    assert (draw(logits, 200, **settings) == logits.argmax()).all()


def test_noise_is_finite_and_unrelated_between_seeds_and_positions():
    seeds = torch.tensor([[0, 0], [1, 0], [0, 1], [2**32 - 1, 2**32 - 1]])
    noise = sampling.gumbel(seeds, torch.arange(8).expand(4, -1), torch.arange(100_000)).flatten(0, 1)
    assert noise.isfinite().all() and abs(noise.mean() - 0.5772) < 0.005
    assert (torch.corrcoef(noise) - torch.eye(32)).abs().max() < 0.02


@pytest.mark.parametrize(("plan", "filters"), [(Plan(3), {}), (Plan(4, branching=True), {"top_k": 4})])
@pytest.mark.exhaustive(but=["plan1-filters1"])
def test_speculation_keeps_the_distribution_beyond_the_first_token(models, oracle, plan, filters):
    prompt, driver = ROWS[0]["prompt_ids"], Driver(models, plan)
    requests = [driver.submit(prompt, limit=3, temperature=0.6, seed=seed, **filters) for seed in range(700)]
    results = [driver.finish(request) for request in requests]
    assert {result.rounds[0] for result in results} == {1, 2}
    # Given each answer's own beginning, the next token's place in the exact distribution must be uniform.
    answers = torch.tensor([result.token_ids for result in results])
    logits = oracle(torch.cat([torch.tensor(prompt).expand(len(answers), -1), answers[:, :2]], dim=1)).logits[:, -3:]
    rng = torch.Generator().manual_seed(0)
    for index in range(3):
        chances, order = torch.stack([exact(row, 0.6, **filters) for row in logits[:, index]]).sort(descending=True)
        drawn = order == answers[:, index, None]
        assert (chances[drawn] > 0).all()
        places = chances.cumsum(-1)[drawn] - chances[drawn] * torch.rand(len(answers), generator=rng)
        assert_drawn_from((places * 10).long().clamp(max=9), torch.full((10,), 0.1, dtype=torch.float64))


def test_a_seed_gives_the_same_tokens_however_it_is_run(models):
    jobs = [{"temperature": 0.8, "seed": seed, **extra} for seed, extra in enumerate(SETTINGS + PENALTIES)] + [{}]
    plain = Driver(models, PLAIN)
    alone = [plain.answer(ROWS[n % 4]["prompt_ids"], **job).token_ids for n, job in enumerate(jobs)]
    assert alone[0] != plain.answer(ROWS[0]["prompt_ids"], temperature=0.8, seed=2**32).token_ids
    assert alone[-1] == ROWS[0]["token_ids"][:24]
    for plan in (Plan(8), Plan(16, branching=True)):
        driver = Driver(models, plan)
        requests = [driver.submit(ROWS[n % 4]["prompt_ids"], **job) for n, job in enumerate(jobs)]
        assert [driver.finish(request).token_ids for request in requests] == alone


def test_without_a_seed_answers_differ(models):
    driver = Driver(models)
    assert len({tuple(driver.answer(ROWS[0]["prompt_ids"], temperature=2).token_ids) for _ in range(3)}) == 3


@pytest.mark.parametrize("plan", [PLAIN, Plan(8), Plan(16, branching=True)])
@pytest.mark.parametrize("penalty", PENALTIES)
def test_penalties_and_logprobs_follow_their_definitions(models, oracle, plan, penalty):
    prompt = ROWS[0]["prompt_ids"]
    result = Driver(models, plan).answer(prompt, limit=32, logprobs=3, **penalty)
    assert result.token_ids != ROWS[0]["token_ids"][:32]
    every = oracle(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 :]
    repetition = logits_process.RepetitionPenaltyLogitsProcessor(penalty.get("repetition_penalty", 1.0))
    for index, (token, entry) in enumerate(zip(result.token_ids, result.logprobs, strict=True)):
        counts = torch.bincount(torch.tensor(result.token_ids[:index], dtype=torch.long), minlength=272)
        logits = repetition(torch.tensor([prompt + result.token_ids[:index]]), every[None, index])[0]
        logits = (
            logits - counts * penalty.get("frequency_penalty", 0) - (counts > 0) * penalty.get("presence_penalty", 0)
        )
        assert token == logits.argmax()
        assert entry.logprob == pytest.approx(float(every[index].log_softmax(-1)[token]), abs=1e-3)
        assert [top for top, _ in entry.top] == every[index].topk(3).indices.tolist()


@given(st.sampled_from([7, 272, 4096, 4160, 5001]), st.integers(1, 40), st.integers(0, 99), st.booleans())
def test_ranking_equals_torchs(vocab_size, k, seed, with_ties):
    logits = torch.randn(2, 3, vocab_size, generator=torch.Generator().manual_seed(seed))
    logits, k = logits.round() if with_ties else logits, min(k, vocab_size)
    assert all(map(torch.equal, ranking.argmax(logits), logits.max(-1)))
    values, tokens = ranking.top_k(logits, k)
    assert torch.equal(values, logits.topk(k).values) and torch.equal(logits.gather(-1, tokens), values)
    assert len(tokens[0, 0].unique()) == k


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 1.5},
        {"seed": 2**64},
        {"stop": ""},
        {"stop": 3},
        {"logprobs": 21},
        {"max_new_tokens": 0},
        {"min_p": True},
    ],
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(DFlashError, match=f"`{next(iter(bad))}`"):
        Options(**bad)


@given(
    st.integers(0, 99), st.sampled_from([0.3, 3, 30]), st.sampled_from([0, 1, 9]), st.sampled_from([0, 0.5, 0.99, 1])
)
def test_the_search_for_a_threshold_keeps_what_sorting_keeps(seed, spread, top_k, top_p):
    logits = (spread * torch.randn(1, 3, 5000, generator=torch.Generator().manual_seed(seed))).bfloat16().float()
    scaled = logits - logits.amax(-1, keepdim=True)
    arguments = (scaled, scaled.clamp(min=-60).exp(), torch.tensor([top_k]), torch.tensor([float(top_p)]))
    assert torch.equal(scaled >= filters.thresholds(*arguments), scaled >= filters.by_sorting(*arguments))
