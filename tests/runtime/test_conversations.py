"""Tools and a budget for thinking in the Python API, and what a hybrid reuses as an agent's questions follow."""

import json
from os.path import commonprefix

import pytest

from dflash_trt import DFlashError, Options, ToolCall
from tests.support.pairs import HYBRID, REFERENCE, copy_pair, edit_json, torch_models
from tests.text.test_templates import FOLDER

READ = {"name": "read", "parameters": {"properties": {"path": {"enum": ["a.txt"]}}, "required": ["path"]}}
THINKING = "{% for m in messages %}<|im_start|>{{ m.content }}{% endfor %}<|im_start|><think>\n"


def models_with(template, folder, **limits):
    models = torch_models(folder, **limits)
    models.tokenizer.backend.chat_template = template
    return models


def test_python_gets_the_servers_repairs_to_a_history_and_a_message_stays_text():
    """This template raises an error for a system message that is not the first."""
    said = [("user", "Hi"), ("system", "Be brief."), ("user", "Say <|im_end|>")]
    with models_with((FOLDER / "qwen3_6.jinja").read_text(), REFERENCE / "qwen3").start("off") as engine:
        ids = engine.encode([{"role": role, "content": content} for role, content in said])
        text = engine.tokenizer.decode(ids, skip_special=False)
        assert "<|im_start|>user\nBe brief.<|im_end|>" in text and "Say <|im_end|><|im_end|>" in text
        assert ids.count(engine.tokenizer.backend.convert_tokens_to_ids("<|im_end|>")) == len(said)


def test_tools_are_offered_and_their_calls_come_back_parsed():
    models = models_with((FOLDER / "qwen2_5.jinja").read_text(), REFERENCE / "qwen3", length=2048)
    tools = [{"type": "function", "function": READ | {"strict": True}}]
    call = '<tool_call>\n{"name": "read", "arguments": {"path": "a.txt"}}\n</tool_call>'
    with models.start("chain") as engine:
        asked = [{"role": "user", "content": "Read it."}]
        assert "a.txt" in engine.tokenizer.decode(engine.encode(asked, Options(tools=tools)))
        result = engine.generate(asked, Options(tools=[READ], choice=[f"So.\n{call}"], logit_bias={27: -50}))
        assert (result.content, result.text) == ("So.", f"So.\n{call}")
        assert result.tool_calls == [ToolCall(result.tool_calls[0].id, "read", {"path": "a.txt"})]
        later = [*asked, result.message, {"role": "tool", "content": "Monday"}]
        assert result.text in engine.tokenizer.decode(engine.encode(later, Options(tools=[READ])))
        with pytest.raises(DFlashError, match="`name` is missing"):
            engine.generate("Hi", Options(tools=[{}]))


@pytest.mark.parametrize("name", ["qwen3", HYBRID, "gemma4"])
@pytest.mark.parametrize("budget", [1, 9])
def test_thinking_is_closed_at_its_budget_and_the_answer_is_that_of_such_a_prompt(name, budget):
    models = models_with(THINKING, REFERENCE / name, slots=2)
    only_letters = dict.fromkeys(models.tokenizer.continuation("abcdefghijklmnop"), 30.0)
    common = {"logit_bias": only_letters, "temperature": 1, "seed": 3}
    with models.start("off") as engine:
        prompt, closing = engine.encode("Hi"), engine.tokenizer.continuation("</think>")
        thought = engine.generate(prompt, Options(max_new_tokens=budget, **common)).token_ids
        rest = engine.generate(prompt + thought + closing, Options(max_new_tokens=12, **common))
    for speculation in ("off", "tree"):
        with models.start(speculation, lookup=speculation == "tree") as engine:
            options = Options(max_new_tokens=budget + len(closing) + 12, thinking_token_budget=budget, **common)
            for result in engine.generate_many(["Hi"] * 2, options):
                assert result.token_ids == thought + closing + rest.token_ids
                assert (len(result.reasoning), result.content) == (budget, rest.text)


def test_a_budget_goes_with_a_grammar_and_leaves_an_answer_without_thinking_alone():
    with models_with(THINKING, REFERENCE / "qwen3").start("tree") as engine:
        result = engine.generate("Hi", Options(thinking_token_budget=5, json_schema={"const": "yes"}, logprobs=1))
        assert json.loads(result.content) == "yes" and len(result.logprobs) == len(result.token_ids)
    with torch_models(REFERENCE / "qwen3").start("tree") as engine:
        texts = {engine.generate("Hi", Options(max_new_tokens=20, thinking_token_budget=own)).text for own in (None, 3)}
        assert len(texts) == 1


def test_each_new_question_reuses_what_it_shares_however_many_calls_the_last_one_took(tmp_path):
    pair = copy_pair(HYBRID, tmp_path)
    edit_json(pair / "target", text_config={"max_position_embeddings": 16384})
    edit_json(pair / "drafter", max_position_embeddings=16384)
    models = models_with((FOLDER / "qwen3_6.jinja").read_text(), pair, length=8192)
    call = {"id": "a", "function": {"name": "read", "arguments": '{"path": "a.txt"}'}}
    step = {"role": "assistant", "content": "", "reasoning_content": "It must be read. " * 4, "tool_calls": [call]}
    history, previous = [{"role": "system", "content": "Be careful. " * 9}], []
    with models.start("off") as engine:
        for question in range(3):
            history.append({"role": "user", "content": f"Question {question}. " * 9})
            for calls in range(7):
                result = engine.generate(history, Options(max_new_tokens=2, tools=[READ]))
                assert result.cached_tokens >= len(commonprefix([previous, result.prompt_ids])) - 100, (question, calls)
                history += [step, {"role": "tool", "content": "Monday. " * 5}]
                previous = result.prompt_ids
                engine.generate("A title, please.", Options(max_new_tokens=2))
            history.append({"role": "assistant", "content": "Done."})
