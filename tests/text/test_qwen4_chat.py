"""Qwen4's chat. Its released template was not found, so ours behaves as SGLang 1.0.1 and vLLM 0.36 say it does."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest

from dflash_trt import Options
from dflash_trt.serve.dialects.chat import ChatCall
from dflash_trt.serve.dialects.messages import MessagesCall
from dflash_trt.serve.dialects.responses import ResponsesCall
from dflash_trt.serve.service import Defaults, Service
from dflash_trt.text.chat.formats import Qwen4, QwenXml
from tests.support.chat_models import chat_model, is_allowed, job_maker, parsed
from tests.support.families import ARGUMENTS, CALL, EDIT, HI, TAGS, USE
from tests.text.test_templates import NAMES, model_of

# It refuses what SGLang never passes on. It leaves results unsorted, since the released one may too.
STAND_IN = r"""
{%- set effort = reasoning_effort | default('off' if enable_thinking is false else 'high') -%}
{%- if effort not in ('off', 'low', 'high', 'xhigh') -%}{{ raise_exception('No such effort.') }}{%- endif -%}
{%- if enable_thinking is defined and enable_thinking == (effort == 'off') -%}
    {{ raise_exception('The settings conflict.') }}
{%- endif -%}
{{ '<|im_start|>system\nReasoning effort is set to ' ~ effort ~ '.' ~ (tools | tojson if tools else '') }}
{{- '<|im_end|>\n' -}}
{%- for message in messages -%}
    {{ '<|im_start|>' ~ message.role ~ '\n' }}
    {%- if message.role == 'assistant' -%}<think>{{ message.reasoning_content }}</think>{%- endif -%}
    {{ message.content }}
    {%- for call in message.tool_calls -%}
        {{ '<tool_call>\n<function=' ~ call.function.name ~ '>\n' }}
        {%- for key, value in call.function.arguments | items -%}
            {{ '<parameter=' ~ key ~ '>\n' ~ value ~ '\n</parameter>\n' }}
        {%- endfor -%}
        {{ '</function>\n</tool_call>' }}
    {%- endfor -%}
    {{ '<|im_end|>\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{ '<|im_start|>assistant\n<think>' ~ ('</think>' if effort == 'off' else '') }}
{%- endif -%}
"""
# Whether the released tokenizer marks its tags as special is not known.
either_tokenizer = pytest.mark.parametrize("tags", ["control", "added"])


@cache
def qwen4(tags="control"):
    return chat_model(STAND_IN, **{tags: TAGS})


def prompt_of(call, **server_defaults):
    engine = SimpleNamespace(chat=qwen4(), template_defaults={}, require_room=lambda *_: None)
    service = Service.__new__(Service)
    service.engine, service.defaults = engine, Defaults(template=server_defaults)
    return qwen4().tokenizer.decode(service.encode_chat(call.query()), skip_special=False)


def is_at(level, prompt):
    return f"set to {level}." in prompt and prompt.endswith("<think></think>" if level == "off" else "<think>")


def written(**changes):
    values = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in (ARGUMENTS | changes).items())
    return f"<tool_call>\n<function=edit-file>\n{values}</function>\n</tool_call>"


def test_it_is_told_from_qwen3_8_whose_template_holds_the_same_words():
    assert type(qwen4().format) is Qwen4
    assert qwen4().tokenizer.decode(qwen4().stop_ids, skip_special=False) == "<|im_end|>"
    assert {type(model_of(name).format) for name in NAMES if name.startswith("qwen3_8")} == {QwenXml}


@pytest.mark.parametrize(
    ("effort", "level"),
    [
        *(("none", "off"), ("minimal", "low"), ("low", "low"), ("medium", "high")),
        *(("high", "high"), ("xhigh", "xhigh"), ("max", "xhigh")),
    ],
)
def test_each_apis_effort_becomes_one_of_its_four(effort, level):
    thinking = {"type": "disabled" if level == "off" else "adaptive"}
    for call in (
        ChatCall(messages=HI, reasoning_effort=effort),
        ChatCall(messages=HI, chat_template_kwargs={"reasoning_effort": effort}),
        ResponsesCall(input="Hi", reasoning={"effort": effort}),
        MessagesCall(messages=HI, thinking=thinking, output_config={"effort": effort}),
    ):
        assert is_at(level, prompt_of(call))


@pytest.mark.parametrize(
    ("call", "server_defaults", "level"),
    [
        (ChatCall(messages=HI), {"enable_thinking": False}, "off"),
        (ChatCall(messages=HI), {"reasoning_effort": "off"}, "off"),
        (ChatCall(messages=HI, enable_thinking=True), {"reasoning_effort": "off"}, "high"),
        (ChatCall(messages=HI, enable_thinking=True), {"reasoning_effort": "low"}, "low"),
        (ChatCall(messages=HI, reasoning_effort="low"), {"enable_thinking": False}, "low"),
        (ChatCall(messages=HI, reasoning_effort="high", chat_template_kwargs={"enable_thinking": False}), {}, "off"),
        (MessagesCall(messages=HI, output_config={"effort": "max"}), {"enable_thinking": False}, "off"),
    ],
)
def test_the_effort_never_contradicts_the_switch(call, server_defaults, level):
    assert is_at(level, prompt_of(call, **server_defaults))


def test_results_are_put_in_their_calls_order_in_each_api():
    calls = [{"id": id, "function": {"name": "read", "arguments": "{}"}} for id in "ab"]
    results = [{"role": "tool", "tool_call_id": id, "content": f"Result {id}"} for id in "ba"]
    items = [{"type": "function_call", "call_id": id, "name": "read", "arguments": "{}"} for id in "ab"]
    items += [{"type": "function_call_output", "call_id": id, "output": f"Result {id}"} for id in "ba"]
    uses = [{"type": "tool_use", "id": id, "name": "read", "input": {}} for id in "ab"]
    blocks = [{"type": "tool_result", "tool_use_id": id, "content": f"Result {id}"} for id in "ba"]
    (prompt,) = {
        prompt_of(ChatCall(messages=[*HI, {"role": "assistant", "tool_calls": calls}, *results])),
        prompt_of(ResponsesCall(input=[*HI, *items])),
        prompt_of(
            MessagesCall(messages=[*HI, {"role": "assistant", "content": uses}, {"role": "user", "content": blocks}])
        ),
    }
    assert prompt.index("Result a") < prompt.index("Result b")


@either_tokenizer
@pytest.mark.parametrize("thought", ["Hm.", ""])
def test_answers_and_calls_follow_the_reasoning_with_no_newline(tags, thought):
    model, start = qwen4(tags), thought and f"{thought}</think>"
    prompt, maker = model.encode(HI, [EDIT], {"enable_thinking": bool(thought)}), job_maker(model)
    assert parsed(model, prompt, start + "391", USE) == (thought, "391", [])
    assert parsed(model, prompt, start + "So." + written() * 2, USE, cuts=range(0, 400, 3)) == (
        thought,
        "So.",
        [CALL] * 2,
    )
    assert is_allowed(maker, model, prompt, start + written() * 2, replace(USE, required=True))
    assert is_allowed(maker, model, prompt, start + "391", USE, Options(json_schema={"type": "integer"}))


@either_tokenizer
@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize(
    "text",
    [
        "a</parameter><parameter=line>b",
        "a</parameter>\n<parameter=line> b",
        "</parameter> </function></tool_call>",
        "see <parameter=path> and <function=edit-file>",
        "<parameter=path>\nb",
        "",
    ],
)
def test_a_tag_within_a_line_is_part_of_the_value(tags, parallel, text):
    model, use = qwen4(tags), replace(USE, parallel=parallel)
    answer = parsed(model, model.encode(HI, [EDIT]), "</think>" + written(text=text), use)
    assert answer == ("", "", [("edit-file", ARGUMENTS | {"text": text})])


@either_tokenizer
@pytest.mark.parametrize(
    "text", ["Write <tool_call><function=edit-file> first.", written().partition("\n")[2].rpartition("\n")[0]]
)
def test_what_only_looks_like_a_call_is_text(tags, text):
    model = qwen4(tags)
    assert parsed(model, model.encode(HI, [EDIT]), f"</think>{text}{written()}", USE) == ("", text, [CALL])


def test_each_api_takes_off_as_the_name_of_no_effort():
    assert is_at("off", prompt_of(ChatCall(messages=HI, reasoning_effort="off")))
    assert is_at("off", prompt_of(ResponsesCall(input="Hi", reasoning={"effort": "off"})))
    assert is_at("off", prompt_of(MessagesCall(messages=HI, thinking={"effort": "off"})))
