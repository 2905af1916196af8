"""Stops, limits and the end of the cache, with a drafter that is right for exactly k tokens."""

import pytest

from dflash_trt import DFlashError, Options, load
from dflash_trt.decode.plan import PLAIN
from tests.support.driving import Driver, script_drafter
from tests.support.pairs import REFERENCE, copy_pair, edit_json, recorded, torch_models

ROW = recorded("qwen3")[1]
PROMPT, ANSWER, BLOCK = ROW["prompt_ids"], ROW["token_ids"], 8
every_k = pytest.mark.parametrize("right", range(BLOCK))


@pytest.fixture(scope="module")
def models():
    return torch_models(REFERENCE / "qwen3")


def scripted(models, right, wrong=None):
    driver = Driver(models)
    script_drafter(driver.decoder.drafter, PROMPT + ANSWER, right, wrong)
    return driver


def rounds_for(tokens, right):
    whole, rest = divmod(tokens - 1, right + 1)
    return [right + 1] * whole + [rest] * (rest > 0)


@every_k
def test_the_limit_falls_anywhere_in_a_block(models, right):
    driver = scripted(models, right)
    for limit in range(1, BLOCK + 4):
        result = driver.answer(PROMPT, limit=limit)
        assert (result.token_ids, result.finish_reason) == (ANSWER[:limit], "length")
        assert result.rounds == rounds_for(limit, right)


@every_k
def test_a_stop_token_falls_anywhere_in_a_block(models, right):
    driver = scripted(models, right)
    for token in dict.fromkeys(ANSWER[: BLOCK + 4]):
        count = ANSWER.index(token) + 1
        result = driver.answer(PROMPT, limit=40, stop_ids=[token, 270])
        assert (result.token_ids, result.finish_reason) == (ANSWER[:count], "stop")
        assert result.rounds == rounds_for(count, right)
        assert result.text == models.tokenizer.decode(ANSWER[: count - 1])


@every_k
def test_a_rejected_stop_token_stops_nothing(models, right):
    assert 258 not in ANSWER
    result = scripted(models, right, wrong=258).answer(PROMPT, limit=20, stop_ids=[258])
    assert (result.token_ids, result.rounds) == (ANSWER[:20], rounds_for(20, right))


@every_k
@pytest.mark.parametrize("stop", [{"stop_ids": [ANSWER[6]]}, {"stop": "M0"}])
def test_of_a_stop_and_the_limit_the_earlier_decides(models, right, stop):
    assert models.tokenizer.decode(ANSWER[6:8]) == "M0"
    ends_at = 7 if "stop_ids" in stop else 8
    for limit in (ends_at - 1, ends_at, ends_at + 1):
        found, plain = (
            d.answer(PROMPT, limit=limit, logprobs=2, **stop) for d in (scripted(models, right), Driver(models, PLAIN))
        )
        assert (found.token_ids, found.finish_reason) == (
            ANSWER[: min(limit, ends_at)],
            "length" if limit < ends_at else "stop",
        )
        assert found.text == plain.text
        assert [e.logprob for e in found.logprobs] == pytest.approx([e.logprob for e in plain.logprobs], abs=1e-4)


@every_k
def test_no_piece_of_a_stop_string_is_streamed(models, right):
    driver = scripted(models, right)
    request = driver.submit(PROMPT, stop=["M0", "never"])
    result = driver.finish(request)
    assert "".join(update.text for update in request.sent) == result.text == models.tokenizer.decode(ANSWER[:6])


@every_k
def test_the_end_of_the_cache_beside_a_live_neighbour(right):
    limit, neighbour = 64, recorded("qwen3")[0]
    sequence = PROMPT + ANSWER
    models = torch_models(REFERENCE / "qwen3", slots=2, length=limit)
    decoder = models.decoder()
    script_drafter(decoder.drafter, sequence, right)
    models.decoder = lambda **_: decoder
    with models.start("chain") as engine:
        for length in range(limit - BLOCK - 1, limit):
            beside = engine.stream(neighbour["prompt_ids"], Options(max_new_tokens=6))
            result = engine.generate(sequence[:length], Options(max_new_tokens=None if length % 2 else 100))
            assert (result.token_ids, result.finish_reason) == (sequence[length:limit], "length")
            assert beside.result().token_ids == neighbour["token_ids"][:6]
        for length in (limit, limit + 1):
            with pytest.raises(DFlashError, match=f"has {length} tokens.*--max-model-len"):
                engine.generate(sequence[:length])


def test_drafting_goes_on_past_the_drafters_positions(tmp_path):
    pair = copy_pair("qwen3", tmp_path)
    edit_json(pair / "drafter", max_position_embeddings=len(PROMPT) + 20)
    driver = Driver(torch_models(pair))
    request = driver.submit(PROMPT, limit=48)
    assert driver.finish(request).token_ids == ANSWER
    assert {update.drafted for update in request.sent[1:]} == {BLOCK - 1}


def test_the_targets_own_stop_tokens(tmp_path):
    from dflash_trt import export_bundle

    pair = copy_pair("qwen3", tmp_path)
    edit_json(pair / "target" / "generation_config.json", eos_token_id=[258, ANSWER[5]])
    with load(
        export_bundle(pair / "target", pair / "drafter", tmp_path / "b", dtype="float32"), speculation="chain"
    ) as engine:
        assert engine.generate(PROMPT).token_ids == ANSWER[:6]
        assert engine.generate(PROMPT, Options(ignore_eos=True, max_new_tokens=9)).token_ids == ANSWER[:9]
        held = engine.generate(PROMPT, Options(min_tokens=7, max_new_tokens=7))
        assert held.token_ids[:5] == ANSWER[:5] and len(held.token_ids) == 7 and ANSWER[5] not in held.token_ids
