"""Constrained answers are valid, and the same with any speculation as with none."""

import asyncio
import json
import re
import threading
from contextlib import ExitStack
from itertools import accumulate

import jsonschema
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt import Options
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.decode import masks
from dflash_trt.ops.sampling import sampling
from dflash_trt.runtime.loading import Models
from tests.support.pairs import REFERENCE, recorded
from tests.support.serving import wait_until

leaves = st.sampled_from(
    [
        {"type": "boolean"},
        {"type": "integer", "minimum": -5, "maximum": 500},
        {"type": "string", "maxLength": 4},
        {"type": "string", "pattern": "^[a-c]{2,3}$"},
        {"enum": ["alpha alpha alpha", "é", None, 1.5]},
    ]
)
schemas = st.recursive(
    leaves,
    lambda inner: (
        st.builds(lambda item: {"type": "array", "items": item, "minItems": 1, "maxItems": 2}, inner)
        | st.builds(
            lambda own: {"type": "object", "properties": own, "required": list(own), "additionalProperties": False},
            st.dictionaries(st.sampled_from(["name", "a b", "ü"]), inner, min_size=1, max_size=2),
        )
        | st.builds(lambda a, b: {"anyOf": [a, b]}, inner, inner)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def engines(exported):
    """Without speculation first."""
    models = Models.open(Bundle.open(exported()), max_num_seqs=2)
    with ExitStack() as stack:
        plans = [("off", None, None), ("chain", None, None), ("tree", 12, True)]
        yield [stack.enter_context(models.start(kind, rows, lookup=lookup)) for kind, rows, lookup in plans]


@settings(max_examples=25)
@given(schemas, st.integers(0, 999), st.sampled_from([0.0, 1.0]))
def test_answers_are_valid_and_the_same_with_speculation(engines, schema, seed, temperature):
    options = Options(json_schema=schema, seed=seed, temperature=temperature, top_p=0.9)
    plain, *others = (engine.generate(f"Case {seed}", options) for engine in engines)
    jsonschema.validate(json.loads(plain.text), schema)
    assert plain.finish_reason == "stop" and all(other.token_ids == plain.token_ids for other in others)


def test_reasoning_and_the_grammar_may_end_inside_a_block(engines, monkeypatch):
    """Lookup drafts this answer from the prompt, and drafts on past its end."""
    answer, tokenizer = 'Hm, so.</think>{"abc":true}', engines[0].tokenizer
    prompt = tokenizer.continuation(f"<think>{answer}}}, and more. <think>")
    # The model is made to copy its prompt wherever the grammar lets it.
    choose = sampling.choose

    def copying(logits, tree, slots, *others):
        places = (slots.length[:, None] + tree.depth + 1 - len(prompt) + len("<think>")).clamp(0, len(prompt) - 1)
        return choose(logits.scatter(2, torch.tensor(prompt)[places, None], 99.0), tree, slots, *others)

    monkeypatch.setattr(sampling, "choose", copying)
    options = Options(json_schema={"type": "object"})
    results = [engine.generate(prompt, options) for engine in engines]
    assert [(result.text, result.finish_reason) for result in results] == [(answer, "stop")] * 3
    ends = list(accumulate([1, *results[2].rounds]))
    assert len("Hm, so.</think>") not in ends and results[2].rounds[-1] > 1


def test_regexes_choices_and_bias_beside_an_unconstrained_request(engines):
    row, tree = recorded("qwen3")[0], engines[2]
    free = tree.stream(row["prompt_ids"], Options(max_new_tokens=48))
    assert re.fullmatch(r"\d{3}-[A-Z]{20}", tree.generate("Hi", Options(regex=r"[0-9]{3}-[A-Z]{20}")).text)
    assert free.result().token_ids == row["token_ids"]
    assert tree.generate("Hi", Options(choice=['say "a"', "b|c"])).text in ('say "a"', "b|c")
    assert tree.generate("Hi", Options(grammar='root ::= "x" ("y" | "z")')).text in ("xy", "xz")
    assert tree.generate("Hi", Options(logit_bias={7: 100}, max_new_tokens=9)).token_ids == [7] * 9


def test_a_slow_grammar_holds_nobody_up(engines, monkeypatch):
    """The grammar's thread is held until the other request has ended."""
    tree, row, gate = engines[2], recorded("qwen3")[0], threading.Event()
    options = Options(regex="[a-z]{30}")
    expected = tree.generate("Hi", options).token_ids
    monkeypatch.setattr(masks, "SLOW_MASK_S", -1)
    masks._SLOW_WORK.submit(gate.wait, 60)
    slow = tree.stream("Hi", options)
    assert tree.generate(row["prompt_ids"], Options(max_new_tokens=48)).token_ids == row["token_ids"]
    assert not slow._sequence.is_done
    gate.set()
    assert slow.result().token_ids == expected


def test_the_prompts_log_probabilities_are_those_of_transformers(engines):
    from transformers import AutoModelForCausalLM

    prompt = (recorded("qwen3")[3]["prompt_ids"] * 30)[:300]  # more than one chunk
    model = AutoModelForCausalLM.from_pretrained(REFERENCE / "qwen3" / "target", dtype=torch.float32)
    expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    for _ in range(2):  # the second time, the prompt is in the cache
        scored = engines[1].generate(prompt, Options(max_new_tokens=1, prompt_logprobs=1)).prompt_logprobs
        assert [entry.logprob for entry in scored] == pytest.approx(expected[range(299), prompt[1:]].tolist(), abs=2e-3)
        assert [entry.top[0][0] for entry in scored] == expected.argmax(-1).tolist()


def test_the_async_stream_and_its_cancellation(engines):
    row, engine = recorded("qwen3")[0], engines[1]

    async def read():
        endless = engine.astream("Hi", Options(ignore_eos=True))
        await anext(endless)
        await endless.aclose()
        return [update async for update in engine.astream(row["prompt_ids"], Options(max_new_tokens=48))]

    assert asyncio.run(read())[-1].result.token_ids == row["token_ids"]
    wait_until(lambda: engine.load().running == 0)


def test_generate_takes_a_schema_or_a_regex(run, exported, tmp_path):
    schema = {"enum": ["é", "ü"]}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema, ensure_ascii=False), encoding="utf-16")
    flags = (exported(), "Hi", "--speculation", "chain")
    assert json.loads(run("generate", *flags, "--json-schema", path).stdout) in schema["enum"]
    path.write_text(json.dumps({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}))
    assert json.loads(run("generate", *flags, "--json-schema", path).stdout) in schema["enum"]
    assert re.fullmatch("[0-9]{4}\n", run("generate", *flags, "--regex", "[0-9]{4}").stdout)
