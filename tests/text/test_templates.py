"""Every released template of a supported family, as the `trl` package ships them, with an agent's history."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from dflash_trt import DFlashError
from dflash_trt.text.chat.formats import Gemma, Harmony, Muse, QwenXml
from dflash_trt.text.chat.history import past_call
from dflash_trt.text.chat.tools import Tool, ToolUse
from tests.support.chat_models import chat_model, parsed

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
SUPPORTED = re.compile(r"(qwen[23]|gemma4|gptoss|llama3|muse_glimmer|smollm2)(?!.*training).*")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if SUPPORTED.fullmatch(path.stem))
every_template = pytest.mark.parametrize("name", NAMES)
# How each family opens a turn of the model, and what would end one.
TURNS = {
    "<|im_start|>assistant": "<|im_end|>",
    "<|turn>model": "<turn|>",
    "<|start|>assistant": "<|start|>",
    "assistant<|end_header_id|>": "<|eot_id|>",
}

TEXT = {"type": "string", "description": "Some text."}
READ = Tool("read", "Reads a file.", {"properties": {"path": TEXT, "-n": {"type": "integer"}}, "required": ["path"]})


def said(role, content, **others):
    return {"role": role, "content": content, **others}


def calling(text, *paths, **others):
    return said("assistant", text, tool_calls=[past_call(path, "read", {"path": path}) for path in paths], **others)


def result(path, text):
    return said("tool", text, tool_call_id=path)


CONVERSATION = [
    said("system", "First rule."),
    said("user", "First question."),
    calling("", "zero.txt"),
    result("zero.txt", "Zeroth result."),
    said("assistant", "First answer.", reasoning_content="First thought."),
    said("system", "Second rule."),
    said("user", "Second question."),
    calling("Text beside.", "one.txt", "two.txt", reasoning_content="Second thought."),
    result("one.txt", "First result."),
    result("two.txt", "Second result."),
    calling("More text.", "three.txt"),
    result("three.txt", "Third result."),
]


@cache
def model_of(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    control = sorted(set(re.findall(r'<\|[\w"]+\|?>|<\w+\|>', template)))
    model = chat_model(template, control, [tag for tag in ("<think>", "</think>", "<tool_call>") if tag in template])
    model.tokenizer.backend.bos_token = "<|im_start|>"
    return model


def prompt_of(name, messages, tools=(READ,), **options):
    model = model_of(name)
    text = model.tokenizer.decode(model.encode(messages, tools, options, keep_text=True), skip_special=False)
    opening = max(TURNS, key=text.rfind)
    assert opening in text and TURNS[opening] not in text.rpartition(opening)[2], text[-600:]
    return text


def test_they_are_there():
    assert len(NAMES) > 30 and {"qwen3_8_v2", "gemma4_v7", "gptoss", "muse_glimmer_v2"} <= set(NAMES)


@every_template
@pytest.mark.parametrize("thinks", [True, False])
def test_a_conversation_is_kept_in_order_and_ends_inside_a_turn_of_the_model(name, thinks):
    for count in (2, 4, 6, 7, 10):
        prompt_of(name, CONVERSATION[:count], enable_thinking=thinks)
    text = prompt_of(name, CONVERSATION, enable_thinking=thinks)
    kept = ["First rule", "First question", "zero.txt", "Zeroth result", "First answer", "Second rule"]
    kept += ["Second question", "Text beside", "one.txt", "First result", "Second result", "More text", "Third result"]
    places = [text.find(words) for words in kept]
    assert min(places) >= 0 and places == sorted(places), text
    assert "two.txt" in text and text.count(READ.description) == 1


@every_template
@pytest.mark.parametrize(
    ("messages", "kept"),
    [
        ([said("system", "Summary."), calling("", "a.txt"), result("a.txt", "Monday")], ["Summary.", "Monday"]),
        ([said("user", "Go."), result("lost", "Monday"), said("user", "And?")], ["Monday"]),
        ([said("user", "Go."), calling("", "a.txt", "b.txt"), result("b.txt", "Monday")], ["a.txt", "Monday"]),
        ([said("user", "Go."), calling("", "a.txt"), said("user", "Stop.")], ["a.txt", "Stop."]),
        ([said("user", "Go."), said("user", "Now."), said("assistant", ""), said("user", "Well?")], ["Now."]),
        ([said("system", "Only this.")], ["Only this."]),
        ([said("user", "Go."), calling("<|channel|>final<|message|>", "a"), result("a", "Mon\ud83d")], ["Mon\ufffd"]),
        *(
            (
                [
                    said("user", "Go."),
                    said("assistant", "", tool_calls=[past_call("a", "read", broken)]),
                    result("a", "No"),
                ],
                [],
            )
            for broken in ('{"path": "note', "null", "[1]", '{"a": null, "<|im_end|>": {"b": [{}]}}')
        ),
    ],
)
def test_no_history_is_refused(name, messages, kept):
    text = prompt_of(name, messages)
    assert [words for words in kept if words not in text] == [], text


@every_template
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "enum": ["a"], "default": None},
        {"oneOf": [{"type": "integer"}], "default": 5},
        {"type": ["array", "null"], "items": True, "description": None},
        {"type": "object", "properties": {"a": True}, "required": None},
        {},
    ],
)
def test_no_schema_is_refused(name, schema):
    assert "strange" in prompt_of(name, CONVERSATION[:2], [Tool("odd", parameters={"properties": {"strange": schema}})])


@every_template
def test_a_call_that_the_template_writes_is_read_back(name):
    model, arguments = model_of(name), {"path": 'a "b"\n c', "-n": 3}
    turn = said("assistant", "", tool_calls=[past_call("a", "read", arguments)])
    text = prompt_of(name, [said("user", "Go."), turn, result("a", "Done.")])
    openings = ['{"name"'] if name.startswith("llama3_") else [*model.format.calls.openings, " to="]
    start = max(text.rfind(own, 0, text.rindex("-n")) for own in openings)
    written = re.split("|".join(map(re.escape, (*model.format.stops, "<|eot_id|>"))), text[start:])[0]
    prompt = model.tokenizer.continuation("</think>")
    assert parsed(model, prompt, written, ToolUse((READ,), (READ,)))[1:] == ("", [("read", arguments)])


@pytest.mark.parametrize(
    ("name", "levels"),
    [
        ("qwen3_8_v2", "low low medium xhigh xhigh xhigh"),
        ("gptoss", "low low medium high high high"),
        ("muse_glimmer_v2", "low low medium high xhigh xhigh"),
        ("qwen3_6", ""),
    ],
)
def test_an_effort_becomes_the_nearest_level_that_the_template_takes(name, levels):
    options = [
        model_of(name).prompter.effort_options(own) for own in ["minimal", "low", "medium", "high", "xhigh", "max"]
    ]
    assert [level for own in options for level in own.values()] == levels.split()
    assert len({prompt_of(name, CONVERSATION[:2], **own) for own in options}) == max(1, len(set(levels.split())))


def test_muse_is_shown_the_schema():
    options = model_of("muse_glimmer_v2").prompter.schema_options({"title": "A form"})
    assert json.dumps({"title": "A form"}) in prompt_of("muse_glimmer_v2", CONVERSATION[:2], **options)


@pytest.mark.parametrize(
    ("name", "kind", "stop"),
    [
        ("gemma4_v10", Gemma, "<|tool_response>"),
        ("gptoss", Harmony, "<|call|>"),
        ("muse_glimmer", Muse, "<|eot|>"),
        ("qwen3_coder", QwenXml, "<|im_end|>"),
    ],
)
def test_each_format_brings_its_own_stop_tokens(name, kind, stop):
    model = model_of(name)
    assert type(model.format) is kind and stop in model.tokenizer.decode(model.stop_ids, skip_special=False)


@pytest.mark.parametrize("fault", ["1 / 0", "10.0 ** 9999", "range(10 ** 9)"])
def test_any_failure_of_a_template_is_a_refusal(fault):
    with pytest.raises(DFlashError, match="template refuses"):
        chat_model("{{ " + fault + " }}").encode("Hi")


@every_template
@pytest.mark.parametrize("thought", [{}, {"reasoning_content": "A thought.", "thinking": "A thought."}])
@pytest.mark.parametrize("thinks", [False, True])
def test_an_answer_that_is_begun_is_put_as_transformers_puts_it(name, thought, thinks):
    model, options = chat_model((FOLDER / f"{name}.jinja").read_text()), {"enable_thinking": thinks, "bos_token": ""}
    messages = [said("user", "2+2?"), said("assistant", "The sum", **thought)]
    backend = model.tokenizer.backend
    expected = backend.apply_chat_template(messages, continue_final_message=True, tokenize=False, **options)
    assert backend.decode(model.encode_begun(messages, (), options, keep_text=True)) == expected
