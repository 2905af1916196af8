"""A checkpoint's generation_config.json is honoured as Transformers honours it, or the start says what is not."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers import GenerationConfig as TransformersConfig

from dflash_trt import Options, load
from dflash_trt.runtime.generation_config import GenerationConfig
from tests.support.pairs import REFERENCE, edit_json, recorded, rehash
from tests.support.serving import serving

ROW = recorded("qwen3")[0]
FIRST, *_, LATER = ROW["token_ids"][:4]


@pytest.mark.parametrize("speculation", ["off", "chain", "tree"])
def test_suppressed_tokens_and_bad_words_never_come(own_bundle, speculation):
    settings = {"suppress_tokens": [FIRST], "bad_words_ids": [[LATER]]}
    edit_json((bundle := own_bundle()) / "tokenizer" / "generation_config.json", **settings)
    rehash(bundle)
    oracle, prompt = AutoModelForCausalLM.from_pretrained(REFERENCE / "qwen3" / "target"), ROW["prompt_ids"]
    expected = oracle.generate(torch.tensor([prompt]), max_new_tokens=24, **settings)[0, len(prompt) :].tolist()
    with load(bundle, speculation=speculation) as engine:
        assert engine.generate(prompt, Options(max_new_tokens=24)).token_ids == expected != ROW["token_ids"][:24]
        eager = Options(max_new_tokens=24, temperature=1, logit_bias={FIRST: 100, LATER: 100})
        assert not {FIRST, LATER} & set(engine.generate(prompt, eager).token_ids)


def test_every_setting_that_changes_transformers_text_is_used_or_named():
    defaults = TransformersConfig._get_default_generation_params()
    assert GenerationConfig.model_validate(defaults | {"max_length": None}).unused() == []
    named = ["no_repeat_ngram_size", "begin_suppress_tokens", "sequence_bias", "typical_p", "num_beams", "stop_strings"]
    named += ["min_new_tokens", "max_new_tokens", "forced_eos_token_id", "epsilon_cutoff", "top_h", "presence_penalty"]
    config = GenerationConfig.model_validate(dict.fromkeys(named, 2) | {"bad_words_ids": [[1, 2]]})
    assert config.unused() == [*named, "bad_words_ids of several tokens"]
    assert GenerationConfig.model_validate({"forced_eos_token_id": 0}).unused() == ["forced_eos_token_id"]


def test_a_bundle_is_served_as_its_checkpoint_says_and_the_start_names_the_rest(own_bundle):
    settings = {"do_sample": True, "temperature": 0.5, "top_k": 20, "no_repeat_ngram_size": 3}
    edit_json((bundle := own_bundle()) / "tokenizer" / "generation_config.json", **settings)
    rehash(bundle)
    with serving(bundle, "--speculation", "off") as server:

        def text(**given):
            return json.loads(server.fetch("/v1/completions", {"prompt": "Hi", "seed": 1} | given)[1])["choices"]

        assert text() == text(temperature=0.5, top_k=20) != text(temperature=0)
        assert "not used: no_repeat_ngram_size." in server.log.read_text()
