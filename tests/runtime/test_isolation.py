"""No request may end the engine, or change another's text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt import DFlashError, Options, load
from dflash_trt.decode.masks import Constraint
from dflash_trt.ops.slots import Slots
from dflash_trt.runtime.answer import Answer
from tests.support.pairs import recorded

ROW = recorded("qwen3")[0]


@pytest.fixture(scope="module")
def engine(exported):
    with load(exported(), speculation="tree", verify_rows=6, max_num_seqs=3) as loaded:
        yield loaded


def beside_an_ordinary_request(engine, work):
    ordinary = engine.stream(ROW["prompt_ids"], Options(max_new_tokens=16))
    try:
        return work()
    finally:
        assert ordinary.result().token_ids == ROW["token_ids"][:16] and engine.failure is None


odd = st.sampled_from([True, None, -1, 0, 1, 271, 272, 2**31 - 1, 2**64, 1.0, 1e-45, 100, float("nan"), "1", (), [1]])
numbers = ("temperature", "top_k", "top_p", "min_p", "seed", "min_tokens", "logprobs", "prompt_logprobs")
values = {
    **dict.fromkeys((*numbers, "presence_penalty", "frequency_penalty", "repetition_penalty", "stop"), odd),
    "stop_token_ids": odd | st.lists(odd, max_size=2),
    "logit_bias": odd
    | st.dictionaries(odd.filter(lambda key: key != [1]), st.sampled_from([1.0, -100, 100]), max_size=2),
}


@settings(max_examples=150)
@given(st.lists(st.sampled_from(sorted(values)), min_size=1, max_size=2, unique=True), st.data())
def test_any_options_get_an_answer_or_a_refusal(engine, names, data):
    try:
        options = Options(max_new_tokens=3, **{name: data.draw(values[name]) for name in names})
        assert beside_an_ordinary_request(engine, lambda: engine.generate("Hi", options)).token_ids
    except DFlashError as error:
        assert any(name in str(error) for name in names)


def test_a_switch_is_no_token_id():
    with pytest.raises(DFlashError, match="logit_bias"):
        Options(logit_bias={True: 1.0})


def test_a_generator_of_stop_tokens_applies_to_every_prompt(engine):
    options = Options(stop_token_ids=(token for token in ROW["token_ids"][:1]), max_new_tokens=9)
    assert [len(result.token_ids) for result in engine.generate_many([ROW["prompt_ids"]] * 3, options)] == [1] * 3


@pytest.mark.parametrize(
    ("owner", "method", "is_the_one"),
    [
        (Slots, "configure", lambda slots, slot, options, *_: options.seed == 13),
        (Answer, "_read", lambda answer, tokens: answer.options.seed == 13 and answer._count > 1),
        (Answer, "_result", lambda answer, *_: answer.options.seed == 13),
        (Constraint, "advance", lambda *_: True),
    ],
)
def test_a_fault_in_the_work_for_one_request_ends_only_that_one(engine, monkeypatch, owner, method, is_the_one):
    real = getattr(owner, method)

    def faulty(*arguments):
        if is_the_one(*arguments):
            raise KeyError("planted")
        return real(*arguments)

    monkeypatch.setattr(owner, method, faulty)
    with pytest.raises(RuntimeError, match=r"request has failed.*planted"):
        beside_an_ordinary_request(engine, lambda: engine.generate("Hi", Options(seed=13, regex="[a-z]{20}")))
    assert engine.generate(ROW["prompt_ids"], Options(max_new_tokens=16)).token_ids == ROW["token_ids"][:16]
