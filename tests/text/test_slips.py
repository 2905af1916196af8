"""What real models write beside the rules. No text vanishes, no call changes, and rounds make no difference."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_trt import Options
from dflash_trt.text.chat.tools import NO_TOOLS, Tool, ToolUse
from tests.support.chat_models import answered, chat_model, is_allowed, parsed
from tests.support.families import CALL, EDIT, HI, TURNS, USE, every_family, opened

TYPES = {"path": {"type": "string"}, "count": {"type": "integer"}}
READ = Tool("read", parameters={"properties": TYPES})
NOTES = ("read", {"path": "notes.txt", "count": 5})
PATH, COUNT = "<parameter=path>\nnotes.txt\n</parameter>\n", "<parameter=count>\n5\n</parameter>\n"
FUNCTION = f"<function=read>\n{PATH}{COUNT}</function>"
BLOCK = f"<tool_call>\n{FUNCTION}\n</tool_call>"
JSON = json.dumps(NOTES[1])
HERMES = f'{{"name": "read", "arguments": {JSON}}}'
ATEM = (
    '<atem:invoke name="{}">\n<atem:parameter name="path">notes.txt{}\n<atem:parameter name="count">5{}\n</atem:invoke>'
)
END_OF_VALUE = "</atem:parameter>"


def read(name, text, tool=READ, **others):
    _, model, _, prompt = opened(name)
    return parsed(model, prompt, text, ToolUse((tool,), (tool,)), **others)


def as_xml(**values):
    listed = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"</think><tool_call>\n<function=read>\n{listed}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "text", "content", "count"),
    [
        ("qwen3.5", f"Hm.\n{BLOCK}", "", 1),
        ("qwen3.5", f"Hm.\n{BLOCK}\n{BLOCK}\n</think>\n", "", 2),
        ("qwen3.5", f"I could write\n{BLOCK}\nbut no.\n</think>\n\nA date.", "A date.", 0),
        ("qwen3.5", f"Say\n{BLOCK}\n</think>\n\n{BLOCK}", "", 1),
        ("qwen3.5", f"</think>\n\nI will.\n\n{FUNCTION}\n</tool_call>", "I will.", 1),
        ("qwen3.5", f"</think>{FUNCTION}", "", 1),
        ("qwen3.5", f"</think>Use <function=read> so.\n{BLOCK}", "Use <function=read> so.", 1),
        ("qwen3.5", f"</think>Use <tool_call> so.\n{BLOCK}\nDone.", "Use <tool_call> so.\nDone.", 1),
        ("qwen3.5", f"</think>```\n{FUNCTION}\n```", f"```\n{FUNCTION}\n```", 0),
        ("qwen3.5", f"</think><tool_call>\n{FUNCTION}\n{FUNCTION}\n</tool_call>", "", 2),
        ("qwen3.5", f"</think><tool_call>\n{FUNCTION}\n{BLOCK}", "", 2),
        ("qwen3.5", "</think>" + BLOCK.replace("5\n</parameter>", "5") + BLOCK, "", 2),
        ("qwen3.5", "</think>" + BLOCK.replace("\n</parameter>", ""), "", 1),
        ("qwen3.5", "</think>" + BLOCK.replace("</function>\n", ""), "", 1),
        ("qwen3.5", f"</think><tool_call>{HERMES}</tool_call>", "", 1),
        ("qwen3.5", "Easy.</think>\n\nIt writes <think> first.", "It writes <think> first.", 0),
        ("qwen3", f"<think>Hm.<tool_call>{HERMES}</tool_call>", "", 1),
        ("qwen3", f"I will.\n{HERMES}\n</tool_call>", "I will.", 1),
        ("qwen3", f"{HERMES}\nis how.", f"{HERMES}\nis how.", 0),
        ("qwen3", f"<tool_call>{HERMES}\n{HERMES}", "", 2),
        ("qwen3", f'<tool_call>{{"name": "read", "arguments": {json.dumps(JSON)}}}</tool_call>', "", 1),
        ("qwen3", "<tool_call>{'name': 'read', 'path': 'notes.txt', 'count': 5,}</tool_call>", "", 1),
        ("granite", f"<|tool_call|>[{HERMES}, {HERMES}] Done.", " Done.", 2),
        ("llama", f"{HERMES}; {HERMES}", "", 2),
        ("gemma4", '<|channel>thought\nHm.<|tool_call>call:read{count:5,path:<|"|>notes.txt<|"|>}<tool_call|>', "", 1),
        ("gemma4", "So:\ncall:read{count:5,path:'notes.txt'}", "So:", 1),
        ("gpt-oss", f"<|channel|>commentary to=read <|constrain|>json<|message|>{JSON}", "", 1),
        ("gpt-oss", f"<|channel|>analysis to=functions.read code<|message|>{JSON}", "", 1),
        ("gpt-oss", f"<|channel|>commentary to=functions.read<|channel|>commentary json<|message|>{JSON}", "", 1),
        ("gpt-oss", f"<|channel|>commentary to=functions.read {JSON}", "", 1),
        ("gpt-oss", "<|channel|>commentary!<|message|>Monday.", "Monday.", 0),
        ("gpt-oss", '<|channel|>final json<|message|>{"a": 1}', '{"a": 1}', 0),
        ("gpt-oss", "<|channel|>analysis<|message|>Hm.<|channel|>final It is Monday.", "It is Monday.", 0),
        ("gpt-oss", "Monday. " * 40, "Monday. " * 40, 0),
        ("gpt-oss", "<|channel|>analysis to=python code<|message|>print(1)", "to=python print(1)", 0),
        ("muse", " to=read.read<|message|>" + ATEM.format("read.read", END_OF_VALUE, END_OF_VALUE), "", 1),
        ("muse", " to=self<|message|>Hm.<atem:function_calls>\n" + ATEM.format("read", "", ""), "", 1),
        ("muse", " to=User!<|message|>Monday.", "Monday.", 0),
    ],
)
def test_a_slip_loses_neither_a_call_nor_any_text(name, text, content, count):
    assert read(name, text)[1:] == (content, [NOTES] * count)


@pytest.mark.parametrize(
    "value",
    [
        "a </parameter> and </tool_call> b",
        f"An example:\n{BLOCK}\nIts end.",
        "a\n</parameter>\n</function>\n</tool_call>\nb",
        "use <parameter=count> here",
        "a\n<parameter=count>\nis no number",
        "a\n<parameter=other>\nb",
        "</think>\n\n  indented\n",
    ],
)
def test_tags_in_a_value_are_data(value):
    assert read("qwen3.5", as_xml(path=value, count=5))[1:] == ("", [("read", {"path": value, "count": 5})])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3.5", "<tool_call>\n<function=read>\n<parameter=path>\nnot"),
        ("qwen3.5", f"<tool_call>\n<function=read>\n{PATH}{PATH.replace('notes', 'other')}</function>\n</tool_call>"),
        ("qwen3.5", f"<tool_call>\n<function=read>\n{PATH}and\n{COUNT}</function>\n</tool_call>"),
        ("qwen3", '<tool_call>{"name": "read", "arguments": {"count": 1e999}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "read", "arguments": {"count": 1, "count": 2}}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "read", "args": {"count": 1}}</tool_call>'),
        ("qwen3", "<tool_call>" + "[" * 500),
        ("gemma4", "<|tool_call>call:read{path:two words}<tool_call|>"),
    ],
)
def test_what_has_no_certain_reading_comes_back_whole_as_text(name, text):
    assert read(name, "</think>" * (name == "qwen3.5") + text)[1:] == (text, [])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "null"]}, "None", "None"),
        ({"type": "string"}, "[1]", "[1]"),
        ({"type": "array"}, "['a', True, None, {'b': 1.5}]", ["a", True, None, {"b": 1.5}]),
        ({"type": "boolean"}, "False", False),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer"}, "5.5", "5.5"),
        ({"allOf": [{"minimum": 1}, {"type": "number"}]}, "2", 2),
    ],
)
def test_a_bare_value_gets_the_type_that_its_schema_gives(schema, text, value):
    inner = {"properties": {"a": schema}}
    for root in (inner, {"$ref": "#/$defs/A", "$defs": {"A": inner}}, {"oneOf": [{}, inner]}, {"allOf": [inner]}):
        ((_, arguments),) = read("qwen3.5", as_xml(a=text), Tool("read", parameters=root))[2]
        assert json.dumps(arguments) == json.dumps({"a": value})


def test_gemmas_keys_are_bare_whatever_they_hold():
    written = """{-n:true,Order number:12,a:{http://x:None,b:['it\\'s']},c:<|"|>d:1,e}<|"|>}"""
    arguments = {"-n": True, "Order number": 12, "a": {"http://x": None, "b": ["it's"]}, "c": "d:1,e}"}
    assert read("gemma4", f"<|tool_call>call:read{written}<tool_call|>")[2] == [("read", arguments)]


def test_a_recipient_that_was_not_offered_is_passed_on():
    text = '<|channel|>analysis to=container.exec code<|message|>{"cmd": ["ls"]}'
    assert read("gpt-oss", text)[2] == [("container.exec", {"cmd": ["ls"]})]


def test_a_control_token_that_is_only_spelt_out_is_text():
    _, model, _, prompt = opened("gpt-oss")
    said, tokenizer = "It ends in <|end|> or <|channel|>.", model.tokenizer
    tokens = tokenizer.continuation("<|channel|>final<|message|>") + tokenizer.continuation(said, keep_text=True)
    assert parsed(model, prompt, tokens, USE) == ("", said, [])


@every_family
@pytest.mark.parametrize(("stop", "content"), [("\n\n", "42. Hm"), ("Hm", "42. ")])
def test_stop_strings_count_only_in_the_answer(name, stop, content):
    family, model, _, prompt = opened(name)
    text = family.thought.replace("Hm.", "Hm.\n\nSo.") + family.answer.format("42. Hm\n\nMore?")
    for use in (USE, NO_TOOLS):
        result = answered(model, prompt, text, use, Options(stop=stop))
        assert (result.content, result.stop_string, result.text.endswith(content)) == (content, stop, True)


@pytest.mark.parametrize("name", ["gpt-oss", "muse"])
def test_a_prompt_that_ends_as_reasoning_does_leaves_it_open_under_a_grammar(name):
    family, model, maker, _ = opened(name)
    prompt, typed = model.tokenizer.continuation("Hi" + model.format.reasoning[1]), Options(regex="1")
    assert is_allowed(maker, model, prompt, family.thought + family.answer.format(1), NO_TOOLS, typed)
    call = family.thought + (family.enforced_call or family.call)
    assert is_allowed(maker, model, prompt, call, replace(USE, required=True))


def test_a_format_that_only_its_tokenizer_describes():
    model = chat_model(TURNS)
    calls = {"open": "[CALL]", "close": "[/CALL]", "content": "json", "repeats": True}
    fields = {"thinking": {"open": "[T]", "close": "[/T]"}, "tool_calls": calls, "content": {}}
    model.tokenizer.backend.response_template = {"start_anchor": "assistant\n", "fields": fields}
    model = type(model)(model.tokenizer)
    prompt, use = model.encode(HI, [READ], {}, True), ToolUse((READ,), (READ,))
    assert parsed(model, prompt, f"[T]Hm.[/T]So.[CALL]{HERMES}[/CALL]", use) == ("Hm.", "So.", [NOTES])
    assert parsed(model, prompt, "[CALL]{oops[/CALL] More.", use)[1].replace("]", "") == "{oops More."


TAG = re.compile(r"</?(?:think|tool_call|function|parameter|atem:\w+)[^>]*>\n?|<\|[\w]+\|?>|<\w+\|>")


@every_family
@settings(max_examples=60)
@given(data=st.data())
def test_the_three_rules_hold_for_damaged_answers(name, data):
    family, model, _, prompt = opened(name)
    start = (
        "<|eom|><|start|>assistant" if name == "muse" else "<|end|><|start|>assistant" if name == "gpt-oss" else "\n"
    )
    text = family.thought.replace("Hm.", "Thought.") + family.answer.format("Said.") + start + family.call
    for _ in range(data.draw(st.integers(0, 2))):
        if tags := list(TAG.finditer(text)):
            tag = data.draw(st.sampled_from(tags))
            is_an_opening_of_a_value = "parameter" in tag[0] and "/" not in tag[0]
            if not is_an_opening_of_a_value:  # without which nothing says that a value was one
                # A value may end in a closing tag, so only other tags are doubled. Muse's line break is no margin.
                others = [""] if "parameter" in tag[0] else ["", "", tag[0] * 2]
                kept = "\n" * tag[0].startswith("</atem:parameter")
                text = text[: tag.start()] + data.draw(st.sampled_from(others)) + kept + text[tag.end() :]
    ending = data.draw(st.sampled_from(["stop", "stop", "length"]))
    text = text[: data.draw(st.integers(1, len(text)))] if ending == "length" else text
    reasoning, content, calls = whole = parsed(model, prompt, text, USE, ending=ending)

    assert parsed(model, prompt, text, USE, cuts=data.draw(st.lists(st.integers(0, 300))), ending=ending) == whole
    assert calls in ([], [CALL]), text
    words = ["Thought", "Said", *([] if calls else ["é", EDIT.name] if "é" in text else [])]
    assert [word for word in words if word in text and word not in reasoning + content] == [], text
