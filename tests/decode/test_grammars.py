"""Constrained answers are valid, and the same with any speculation as with none."""

import asyncio
import json
import re
import threading
from contextlib import ExitStack, suppress
from itertools import accumulate

import jsonschema
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from dflash_trt import Options
from dflash_trt.base.errors import DFlashError
from dflash_trt.decode import masks
from dflash_trt.ops.sampling import sampling
from tests.support.grammars import BY_TOKEN_ID, TOKEN_IDS, TRAP_FOR_DRAFTS, chain_of_arrays, chain_of_rules
from tests.support.pairs import REFERENCE, models_of, recorded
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
    models = models_of(exported(), max_num_seqs=2)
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


DEEP = {
    "arrays": lambda length: {"json_schema": chain_of_arrays(length // 2)},
    "arrays in Lark": lambda length: {"grammar": f"start: %json {json.dumps(chain_of_arrays(length // 2))}"},
    "rules": lambda length: {"grammar": chain_of_rules(length)},
    "terminals": lambda length: {"grammar": chain_of_rules(length, "R")},
    "brackets": lambda length: {"grammar": chain_of_rules(length // 4, "R", '"a" ("b" | ("c" | ({})?))')},
    "GBNF": lambda length: {"grammar": chain_of_rules(length).replace("start", "root").replace(":", " ::=")},
}


@pytest.mark.parametrize("kind", DEEP)
def test_depth_is_limited_through_references(engines, kind):
    with pytest.raises(DFlashError, match=r"limit is 2,048|recursion"):
        engines[1].generate("Hi", Options(**DEEP[kind](4000)))
    assert engines[1].generate("Hi", Options(max_new_tokens=4, **DEEP[kind](400 if kind == "GBNF" else 2000))).token_ids


def test_references_that_are_not_counted_still_cannot_end_the_process(engines):
    with suppress(DFlashError):
        engines[1].generate("Hi", Options(max_new_tokens=2, json_schema=chain_of_arrays(9000, anchored=True)))
    assert engines[1].generate("Hi", Options(max_new_tokens=2)).token_ids


def test_many_definitions_that_refer_to_each_other_are_not_deep(engines):
    definitions = {f"d{i}": {"type": "array", "items": {"$ref": f"#/$defs/d{i % 7}"}} for i in range(3000)}
    assert engines[1].generate(
        "Hi", Options(max_new_tokens=2, json_schema={"$defs": definitions, "$ref": "#/$defs/d9"})
    )


def test_a_rejected_draft_leaves_no_trace(engines):
    (x,) = engines[0].tokenizer.continuation("x")
    options = Options(grammar=TRAP_FOR_DRAFTS, logit_bias={x: 100}, max_new_tokens=24, raw=True)
    assert [engine.generate("Hi", options).text for engine in engines] == ["x" * 24] * 3


atoms = st.sampled_from(['"a"', '"é"', "/[b-y]/", "/[^a]{1,2}/", "<[254]>", "<[3]>", "<[65-122]>", "<[128-255]>"])
expressions = st.recursive(
    atoms,
    lambda inner: (
        st.builds("{} {}".format, inner, inner)
        | st.builds("({} | {})".format, inner, inner)
        | st.builds("({}){{1,3}}".format, inner)
    ),
    max_leaves=6,
)


@settings(max_examples=40)
@given(expressions.map("start: ({})+".format), st.integers(0, 9))
@example(BY_TOKEN_ID, 0)
@example('start: first "!"\nfirst[stop="e", max_tokens=9]: /[a-z]*/', 1)  # which llguidance cannot roll back
def test_any_grammar_gives_the_same_with_speculation(engines, grammar, seed):
    def outcome(engine):
        options = Options(grammar=grammar, max_new_tokens=16, seed=seed, temperature=seed % 2, raw=True)
        try:
            return engine.generate(TOKEN_IDS * 2, options).token_ids
        except DFlashError as error:
            return type(error)

    plain, *others = map(outcome, engines)
    assert others == [plain, plain] and (grammar != BY_TOKEN_ID or plain[:-1] == TOKEN_IDS)


def test_as_many_choices_as_the_manual_allows(engines):
    choices = [f"{index * 7919 % 4096} is a choice" for index in range(4096)]
    assert engines[2].generate("Hi", Options(choice=choices)).text in choices


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "integer", "exclusiveMinimum": -(2**64), "exclusiveMaximum": 2**64},
        {"type": "string", "maxLength": 20.0},
        {
            "type": "array",
            "items": {"const": {"maxItems": 1.5, "maximum": 2**53 - 1}},
            "minItems": 1.0,
            "maxItems": 2.0,
        },
    ],
)
def test_valid_schemas_in_unusual_spellings(engines, schema):
    jsonschema.validate(json.loads(engines[1].generate("Hi", Options(json_schema=schema)).text), schema)


@pytest.mark.parametrize(
    "constraint", [{"regex": r"[^\s\S]"}, {"json_schema": {"$defs": {"a": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}}]
)
def test_a_grammar_that_nothing_satisfies_is_refused_in_words(engines, constraint):
    with pytest.raises(DFlashError, match="no text can complete it"):
        engines[0].generate("Hi", Options(**constraint))
