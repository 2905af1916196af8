"""The real clients' packages, and what coding agents send, against a real server process."""

import asyncio
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Literal

import anthropic
import openai
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from dflash_trt.serve.app import DIALECTS as DIALECT_CALLS
from dflash_trt.serve.dialects.chat import ChatCall
from dflash_trt.serve.dialects.messages import MessagesCall
from dflash_trt.serve.service import Defaults, Service
from tests.support.chat_models import chat_model
from tests.support.grammars import BY_TOKEN_ID, TRAP_FOR_DRAFTS, chain_of_arrays, chain_of_rules
from tests.support.pairs import copy_pair, edit_json
from tests.support.serving import serving
from tests.support.stand_ins.scripted_model import say
from tests.support.strategies import mutated

CHAT, RESPONSES, MESSAGES = DIALECTS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
KEY = {"x-api-key": "secret"}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "Today's weather.", "parameters": CITY}
CALLS = "".join(
    f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>' for city in ("Oslo", "Lima")
)
QUESTION = {"role": "user", "content": say(f"<think>Hm.</think>Checking.{CALLS}")}
RESULT = say("It rains.")
TOOLS = {
    CHAT: [{"type": "function", "function": WEATHER}],
    RESPONSES: [{"type": "function", **WEATHER}],
    MESSAGES: [{"name": "weather", "input_schema": CITY}],
}


class Report(BaseModel):
    sky: Literal["clear", "cloudy"]
    is_windy: bool


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Today's weather."""
    return RESULT


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Served by the target's folder, with room for the tools' descriptions."""
    pair = copy_pair("qwen3", tmp_path_factory.mktemp("pair"))
    edit_json(pair / "target", max_position_embeddings=8192)
    edit_json(pair / "target" / "generation_config.json", do_sample=True, temperature=0.5, top_k=20)
    flags = ("--draft", pair / "drafter", "--speculation", "tree", "--lookup", "--api-key", "secret")
    flags += ("--allowed-origins", "http://page.test", "--cache-ram", 0.004)
    with serving(pair / "target", *flags, module="tests.support.stand_ins.scripted_model", key="secret") as started:
        yield started
        started.process.terminate()  # a first start has imported Triton, which reports what the exit did not free
        assert started.process.wait(60) == 0 and "leaked" not in started.log.read_text()


def post(server, path, body):
    status, text = server.fetch(path, body, KEY)
    assert status == 200, text
    return json.loads(text)


def body_for(path, messages, **others):
    if path == RESPONSES:
        return {"input": messages, "max_output_tokens": others.pop("max_tokens", None), **others}
    return {"messages": messages, **others}


@pytest.mark.parametrize("stream", [False, True])
def test_openais_chat_completions(server, stream):
    def ask(**call):
        if not stream:
            return server.client.chat.completions.create(model="tiny", **call).choices[0]
        with server.client.chat.completions.stream(model="tiny", **call) as events:
            return events.get_final_completion().choices[0]

    first = ask(messages=[QUESTION], tools=TOOLS[CHAT])
    calls = first.message.tool_calls
    assert (first.finish_reason, first.message.reasoning, first.message.content) == ("tool_calls", "Hm.", "Checking.")
    assert [json.loads(call.function.arguments) for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]
    second = ask(messages=[QUESTION, first.message.model_dump(), *results], tools=TOOLS[CHAT])
    assert (second.finish_reason, second.message.content) == ("stop", "It rains.")
    named = ask(messages=[QUESTION], tools=TOOLS[CHAT], tool_choice=TOOLS[CHAT][0])
    assert [call.function.name for call in named.message.tool_calls] == ["weather"]
    assert CALLS in ask(messages=[QUESTION], tools=TOOLS[CHAT], tool_choice="none").message.content
    typed = server.client.chat.completions.parse(model="tiny", messages=[QUESTION], response_format=Report)
    assert isinstance(typed.choices[0].message.parsed, Report)


@pytest.mark.parametrize("stream", [False, True])
def test_openais_responses(server, stream):
    def ask(items):
        if not stream:
            return server.client.responses.create(model="tiny", input=items, tools=TOOLS[RESPONSES])
        with server.client.responses.stream(model="tiny", input=items, tools=TOOLS[RESPONSES]) as events:
            text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert text == events.get_final_response().output_text
            return events.get_final_response()

    first = ask([QUESTION])
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call", "function_call"]
    assert (first.output[0].content[0].text, first.output_text) == ("Hm.", "Checking.")
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": RESULT} for call in first.output[2:]]
    assert ask([QUESTION, *(item.to_dict() for item in first.output), *results]).output_text == "It rains."
    assert isinstance(server.client.responses.parse(model="tiny", input="Hi", text_format=Report).output_parsed, Report)


def test_responses_and_their_events_are_whole_by_openais_own_types(server):
    from openai.types.responses import Response, ResponseStreamEvent
    from pydantic import TypeAdapter

    body = {"input": [QUESTION], "tools": [TOOLS[RESPONSES][0] | {"strict": False}]}
    Response.model_validate(post(server, RESPONSES, body))
    lines = server.fetch(RESPONSES, body | {"stream": True, "max_output_tokens": 100}, KEY)[1].splitlines()
    events = [TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.incomplete")


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_messages(server, stream):
    client = anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="secret", max_retries=0)

    def ask(messages, **others):
        call = {"model": "tiny", "max_tokens": 999, "messages": messages, "tools": TOOLS[MESSAGES], **others}
        if not stream:
            return client.messages.create(**call)
        with client.messages.stream(**call) as events:
            return events.get_final_message()

    first = ask([QUESTION])
    thought, text, *calls = first.content
    assert (first.stop_reason, thought.thinking, text.text) == ("tool_use", "Hm.", "Checking.")
    assert [call.input for call in calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    counted = client.messages.count_tokens(model="tiny", messages=[QUESTION], tools=TOOLS[MESSAGES])
    assert counted.input_tokens == first.usage.input_tokens + first.usage.cache_read_input_tokens
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT} for call in calls]
    history = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second, stopped = ask(history), ask(history, stop_sequences=["rain"])
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "It rains.")
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "rain")
    typed = client.messages.parse(model="tiny", max_tokens=99, messages=[QUESTION], output_format=Report)
    assert isinstance(typed.parsed_output, Report)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask([{"role": "user", "content": "x" * 9000}])


@pytest.mark.parametrize("route", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk(server, route):
    import agents

    agents.set_tracing_disabled(True)
    client = openai.AsyncOpenAI(base_url=server.url, api_key="secret", max_retries=0)
    agent = agents.Agent(
        "forecaster",
        model=getattr(agents, route)("tiny", client),
        model_settings=agents.ModelSettings(tool_choice="required", parallel_tool_calls=False),
        tools=[agents.function_tool(weather)],
        output_type=Report,
    )
    result = asyncio.run(agents.Runner.run(agent, "And today?"))
    assert [item.output for item in result.new_items if item.type == "tool_call_output_item"] == [RESULT]
    assert isinstance(result.final_output, Report)


def test_langchain(server, monkeypatch):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    model = ChatOpenAI(model="tiny", base_url=server.url, api_key="secret", max_retries=0)
    called = model.bind_tools([weather], tool_choice="required", parallel_tool_calls=False).invoke("And today?")
    (call,) = called.tool_calls
    assert model.bind_tools([weather]).invoke(["And today?", called, tool(weather).invoke(call)]).content == "It rains."
    assert isinstance(model.with_structured_output(Report).invoke("And today?"), Report)
    with pytest.raises(ContextOverflowError):
        model.invoke("x" * 9000)


def test_what_codex_and_claude_code_add(server):
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "sky", "tools": TOOLS[RESPONSES]}]
    leading = [{"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]}] * 2
    question = {"role": "user", "content": say(CALLS.replace('"weather"', '"sky.weather"'))}
    extras = {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    call = post(server, RESPONSES, {"input": [*leading, question], "tools": tools, "client_metadata": {}} | extras)
    assert [(item["namespace"], item["name"]) for item in call["output"]] == [("sky", "weather")] * 2

    def tokens(billing):
        system = [{"type": "text", "text": f"x-anthropic-billing-header: {billing}"}, {"type": "text", "text": "Go."}]
        messages = [QUESTION, {"role": "system", "content": "Late."}]
        body = {"system": system, "messages": messages, "thinking": {"type": "adaptive"}, "context_management": {}}
        return post(server, f"{MESSAGES}/count_tokens?beta=true", body)["input_tokens"]

    plain = [{"role": "system", "content": "Go."}, QUESTION, {"role": "system", "content": "Late."}]
    assert tokens("a") == tokens("longer") == post(server, "/tokenize", {"messages": plain})["count"]


@pytest.mark.parametrize("path", DIALECTS)
def test_ten_turns_come_from_the_cache(server, path):
    history, previous = [{"role": "user", "content": f"{path} {say(CALLS)}"}], 0
    for _ in range(10):
        reply = post(server, path, body_for(path, history, tools=TOOLS[path]))
        usage, result = reply["usage"], say(CALLS[: len(CALLS) // 2])
        if path == CHAT:
            calls = (message := reply["choices"][0]["message"])["tool_calls"]
            history += [message, *({"role": "tool", "tool_call_id": c["id"], "content": result} for c in calls)]
            hits, total = usage["prompt_tokens_details"]["cached_tokens"], usage["total_tokens"]
        elif path == RESPONSES:
            outputs = (
                {"type": "function_call_output", "call_id": c["call_id"], "output": result} for c in reply["output"]
            )
            history += [*reply["output"], *outputs]
            hits, total = usage["input_tokens_details"]["cached_tokens"], usage["total_tokens"]
        else:
            results = [{"type": "tool_result", "tool_use_id": c["id"], "content": result} for c in reply["content"]]
            history += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": results}]
            hits, total = usage["cache_read_input_tokens"], sum(usage.values())
        assert hits >= (previous - 1) // 32 * 32
        previous = total


@pytest.mark.parametrize(("path", "kind"), [(MESSAGES, "memory_20250818"), (RESPONSES, "apply_patch")])
def test_a_clients_own_tool_that_has_no_schema_is_refused(server, path, kind):
    status, text = server.fetch(path, body_for(path, [QUESTION], tools=[{"type": kind, "name": "own"}]), KEY)
    assert status == 400 and kind in text


def template_of(call, template="{{ reasoning_effort }}|{{ enable_thinking }}"):
    model = chat_model("{# tools #}" + template)
    service = Service.__new__(Service)
    service.engine = SimpleNamespace(chat=model, template_defaults={}, require_room=lambda *_: None)
    service.defaults = Defaults()
    return model.tokenizer.decode(service.encode_chat(call.query()))


@pytest.mark.parametrize(
    ("thinking", "expected"), [("adaptive", "low|"), ("enabled", "low|True"), ("disabled", "low|False")]
)
def test_anthropics_effort_counts_without_turning_thinking_on(thinking, expected):
    call = MessagesCall(messages=[QUESTION], thinking={"type": thinking}, output_config={"effort": "low"})
    assert template_of(call) == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"thinking": {"type": "enabled", "keep": "all"}, "session_id": "a", "promptId": "b"}, "|True"),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, "low|False"),
        ({"enable_thinking": False}, "low|False"),
        ({"reasoning": {"effort": "medium"}}, "medium|True"),
        ({"reasoning": False}, "low|False"),
        ({"thinking_token_budget": 0}, "low|False"),
    ],
)
def test_other_providers_switches_and_labels_in_chat(fields, expected):
    assert template_of(ChatCall(messages=[QUESTION], **fields)) == expected


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
BILLING = "x-anthropic-billing-header: cc_version=1; cch=0a1b2;"


@pytest.mark.parametrize("path", DIALECTS)
def test_the_billing_line_alone_is_left_out(path):
    def prompt(system):
        turns = [QUESTION] if path == MESSAGES else [{"role": "system", "content": system}, QUESTION]
        body = body_for(path, turns, **({"system": system} if path == MESSAGES else {}))
        return template_of(DIALECT_CALLS[path].model_validate(body), "{{ messages }}")

    in_parts = [{"type": "text", "text": text} for text in (BILLING, "Go.")]
    assert prompt(f"{BILLING}\nGo.") == prompt(in_parts) == prompt("Go.")


@pytest.mark.parametrize(
    ("path", "history"),
    [
        (CHAT, [{"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": '{"ci'}}]}]),
        (
            CHAT,
            [{"role": "assistant", "function_call": {"name": "weather"}}, {"role": "function", "content": {"a": 1}}],
        ),
        (CHAT, [{"role": "tool", "content": [{"type": "image_url"}]}, {"role": "user", "content": [IMAGE]}][::-1]),
        (RESPONSES, [{"type": "function_call", "name": "weather", "arguments": "null"}]),
        (RESPONSES, [{"type": "function_call_output", "output": [{"type": "input_image"}]}]),
        (RESPONSES, [{"type": "web_search_call"}, {"type": "local_shell_call", "call_id": "a", "action": {}}]),
        (MESSAGES, [{"role": "user", "content": [{"type": "tool_result", "content": [IMAGE]}, IMAGE]}]),
        (MESSAGES, [{"role": "assistant", "content": [{"type": "server_tool_use", "input": "x"}]}]),
    ],
)
def test_a_history_that_its_client_cannot_mend_is_answered(server, path, history):
    post(server, path, body_for(path, [QUESTION, *history, {"role": "user", "content": "Go on."}], max_tokens=2))


@pytest.mark.parametrize("path", DIALECTS)
def test_an_image_that_the_user_has_just_sent_is_refused(server, path):
    status, text = server.fetch(path, body_for(path, [{"role": "user", "content": [IMAGE]}]), KEY)
    assert status == 400 and "only text" in text


@pytest.mark.parametrize("is_added_later", [False, True])
def test_a_custom_tool_takes_one_text(server, is_added_later):
    tools = [{"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "x"}}]
    asked = [{"role": "user", "content": say('<tool_call>{"name": "patch", "arguments": {"input": "-a\\n+b"}}')}]
    asked, tools = ([{"type": "additional_tools", "tools": tools}, *asked], []) if is_added_later else (asked, tools)
    with server.client.responses.stream(model="tiny", input=asked, tools=tools) as events:
        streamed = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
        (call,) = events.get_final_response().output
    assert (call.type, call.name, [call.input], call.input) == ("custom_tool_call", "patch", streamed, "-a\n+b")
    output = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": RESULT}
    later = server.client.responses.create(model="tiny", input=[*asked, call.to_dict(), output], tools=tools)
    assert later.output_text == "It rains."


def test_a_streamed_response_reports_overflow_as_codex_reads_it(server):
    (event,) = server.client.responses.create(model="tiny", input="x" * 9000, stream=True)
    assert (event.type, event.response.error.code) == ("response.failed", "context_length_exceeded")


@pytest.mark.parametrize("path", DIALECTS)
def test_a_salt_keeps_prefixes_apart(server, path):
    def cached(salt):
        body = body_for(path, [{"role": "user", "content": "salted " * 20}], max_tokens=1, cache_salt=salt)
        return int(re.search(r'"(?:cached|cache_read_input)_tokens": (\d+)', json.dumps(post(server, path, body)))[1])

    assert (cached(f"a{path}"), cached(f"b{path}")) == (0, 0) and cached(f"a{path}") >= 128


def test_what_llama_cpps_clients_send(server):
    def usage(**fields):
        return post(server, "/v1/completions", {"prompt": "again " * 9 + say("x" * 30)} | fields)["usage"]

    assert usage(max_tokens=-1, cache_prompt=True)["completion_tokens"] > 30
    assert usage(cache_prompt=False)["prompt_tokens_details"]["cached_tokens"] == 0

    def text(**fields):
        return post(server, "/v1/completions", {"prompt": "Hi", "temperature": 0, "ignore_eos": True} | fields)[
            "choices"
        ]

    assert text(repeat_penalty=9) == text(repetition_penalty=9) != text()


def test_a_models_own_sampling_is_the_default(server):
    def text(**settings):
        return post(server, "/v1/completions", {"prompt": "Hi", "seed": 1, "max_tokens": 40} | settings)["choices"]

    assert text() == text(temperature=0.5, top_k=20) != text(temperature=0)


def test_the_key_guards_every_route_but_a_browsers_question(server):
    for path in (*DIALECTS, "/v1/completions", f"{MESSAGES}/count_tokens", "/tokenize", "/detokenize"):
        assert server.fetch(path, {})[0] == 401
    assert [server.fetch(path)[0] for path in ("/tokenizer_info", "/v1/models", "/health")] == [401, 401, 200]
    for origin, allowed in (("http://page.test", "http://page.test"), ("http://other.test", None)):
        connection = server.send(CHAT, None, {"origin": origin, "access-control-request-method": "POST"}, "OPTIONS")
        assert connection.getresponse().getheader("access-control-allow-origin") == allowed


PAST = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
SCHEMA = {"type": "json_schema", "schema": {"type": "boolean"}}
BODIES = {
    CHAT: {
        "messages": [
            QUESTION,
            {"role": "assistant", "tool_calls": [PAST]},
            {"role": "tool", "content": [{"text": "a"}]},
        ],
        "tools": TOOLS[CHAT],
        "tool_choice": {"function": {"name": "weather"}},
        "response_format": {"type": "json_schema", "json_schema": SCHEMA},
        "logit_bias": {"5": 1},
        "max_tokens": 2,
    },
    RESPONSES: {
        "input": [
            QUESTION,
            {"type": "function_call", "name": "weather"},
            {"type": "function_call_output", "output": "a"},
        ],
        "tools": [{"type": "namespace", "name": "sky", "tools": TOOLS[RESPONSES]}],
        "tool_choice": {"type": "allowed_tools", "tools": [{"name": "sky.weather"}]},
        "text": {"format": SCHEMA},
        "chat_template_kwargs": {"a": 1},
        "top_k": 3,
        "max_output_tokens": 2,
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "a"}],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "name": "weather", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "a"}]}]},
        ],
        "tools": [TOOLS[MESSAGES][0] | {"strict": True}],
        "output_config": {"format": SCHEMA},
        "stop_sequences": ["a"],
        "max_tokens": 2,
    },
    "/v1/completions": {
        "prompt": [[1, 2]],
        "echo": True,
        "logprobs": 1,
        "structured_outputs": {"choice": ["a", "b"]},
        "max_tokens": 2,
    },
    "/tokenize": {"prompt": "a", "return_token_strs": True},
    "/detokenize": {"tokens": [1, 2]},
}


@pytest.mark.parametrize("path", BODIES)
@settings(max_examples=100)
@given(data=st.data())
def test_any_body_gets_an_answer_or_a_reason(server, path, data):
    body = data.draw(st.just(BODIES[path]) | mutated(BODIES[path]))
    body = body | {name: 2 for name in ("max_tokens", "max_output_tokens") if name in BODIES[path]}
    status, text = server.fetch(path, body, KEY)
    assert status == 200 or (
        status == 400 and str(body) != str(BODIES[path]) and json.loads(text)["error"]["message"]
    ), text


def test_a_soak_loses_nothing_and_keeps_its_memory(server):
    def one(number):
        rng, path = random.Random(number), [*DIALECTS, "/v1/completions", "/tokenize"][number % 5]
        words, is_long = f"secret words {number}", rng.random() < 0.1
        body = body_for(
            path, [{"role": "user", "content": say(f"<{number}>")}], max_tokens=400, stream=rng.random() < 0.5
        )
        if path == "/v1/completions":
            body = {"prompt": words + say(f"<{number}>") * (not is_long), "max_tokens": 400, "stream": body["stream"]}
        if is_long:
            server.send(path, body, KEY).close()
        elif rng.random() < 0.1:
            assert server.fetch(path, json.dumps(body)[:-9].encode(), KEY)[0] == 400
        else:
            status, text = server.fetch(path, body, KEY)
            ending = ('"finish_reason": "stop"', '"status": "completed"', "end_turn", '"count"')
            assert status == 200 and any(sign in text for sign in ending)
            assert body["stream"] or path == "/tokenize" or f"<{number}>" in text

    def memory_after(numbers):
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(one, numbers))
        server.wait_for_load(0)
        return psutil.Process(server.process.pid).memory_info().rss

    warm, lines = memory_after(range(300)), server.log.read_text().count("\n")
    assert memory_after(range(300, 2000)) < warm + (8 << 20)
    assert 2e6 < server.metric("host_cache_usage_bytes") <= 4e6
    log = server.log.read_text()
    assert "Traceback" not in log and " 500 in " not in log and "secret" not in log
    assert log.count("\n") - lines == 1700


HUGE = "word " * 700_000


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"tools": [{"type": "function", "function": WEATHER | {"description": HUGE}}]}),
        (CHAT, {"tools": [{"type": "function", "function": WEATHER | {"parameters": {"title": HUGE}}}]}),
        (CHAT, {"chat_template_kwargs": {"note": HUGE}}),
        (CHAT, {"messages": [{"role": "assistant", "content": "", "reasoning_content": HUGE}, QUESTION]}),
        ("/tokenize", {"prompt": HUGE}),
        ("/tokenize", {"messages": [{"role": "user", "content": HUGE}]}),
        (f"{MESSAGES}/count_tokens", {"system": HUGE}),
    ],
)
def test_far_too_much_text_in_any_field_is_refused_before_it_is_tokenised(server, path, body):
    status, text = server.fetch(path, {"messages": [QUESTION]} | body, KEY)
    assert status == 400 and "far too many tokens" in text


def test_1000_hostile_requests_leave_the_server_up_and_ordinary_answers_unchanged(exported):
    kinds = [
        (
            400,
            {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": chain_of_arrays(2000)}}},
        ),
        (400, {"structured_outputs": {"grammar": chain_of_rules(4000)}}),
        (400, {"structured_outputs": {"regex": r"[^\s\S]"}}),
        (400, {"structured_outputs": {"json": {"$defs": {"a": {"$ref": "#/$defs/a"}}, "$ref": "#/$defs/a"}}}),
        (400, {"logit_bias": {"true": 1}}),
        (400, {"tools": [{"type": "function", "function": WEATHER | {"description": HUGE[:200_000]}}]}),
        (200, {"structured_outputs": {"grammar": TRAP_FOR_DRAFTS}, "logit_bias": {"87": 100}}),  # which is x
        (200, {"structured_outputs": {"grammar": BY_TOKEN_ID}}),
        (200, {"structured_outputs": {"choice": [f"w{index}" for index in range(4096)]}}),
        (200, {"structured_outputs": {"json": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}}}),
    ]

    def ordinary(number):
        body = {"prompt": list(range(number % 9, 124)), "max_tokens": 8, "seed": number % 9, "temperature": number % 2}
        return post(server, "/v1/completions", body)["choices"][0]["text"]

    def hostile(number):
        status, fields = random.Random(number).choice(kinds)
        body = {"messages": [{"role": "user", "content": f"Hi {number}"}], "max_tokens": 3} | fields
        assert (reply := server.fetch(CHAT, body))[0] == status, reply
        return number % 10 or ordinary(number // 10) == alone[number // 10 % 18]

    with (
        serving(exported(quantize="int8"), "--no-lookup", "--max-num-seqs", 7) as server,
        ThreadPoolExecutor(10) as pool,
    ):
        alone = list(map(ordinary, range(18)))
        assert all(pool.map(hostile, range(1000)))
        assert server.fetch("/health")[0] == 200 and "Traceback" not in server.log.read_text()


def events_of(server, path, body):
    lines = server.fetch(path, body | {"stream": True}, KEY)[1].splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_a_streams_first_event_knows_the_cached_tokens(server):
    body = {"messages": [{"role": "user", "content": "twice " * 20 + RESULT}]}
    post(server, MESSAGES, body)
    start, *_, delta, _ = events_of(server, MESSAGES, body)
    for name in ("input_tokens", "cache_read_input_tokens"):
        assert start["message"]["usage"][name] == delta["usage"][name] > 0
    chunks = events_of(server, CHAT, body | {"stream_options": {"continuous_usage_stats": True}})
    assert len({chunk["usage"]["prompt_tokens_details"]["cached_tokens"] for chunk in chunks} - {0}) == 1
    assert chunks[0]["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


def test_chat_counts_reasoning_tokens_as_responses_does(server):
    counted = post(server, RESPONSES, {"input": [QUESTION]})["usage"]["output_tokens_details"]
    streamed = events_of(server, CHAT, {"messages": [QUESTION], "stream_options": {"include_usage": True}})[-1]
    for reply in (post(server, CHAT, {"messages": [QUESTION]}), streamed):
        assert reply["usage"]["completion_tokens_details"] == counted != {"reasoning_tokens": 0}


@pytest.mark.parametrize("top", [0, 2])
def test_responses_give_the_log_probabilities_of_the_text_alone(server, top):
    call = {"model": "tiny", "input": say("<think>think</think>think é"), "top_logprobs": top}
    with server.client.responses.stream(**call, include=["message.output_text.logprobs"]) as events:
        streamed = [entry for event in events if event.type == "response.output_text.delta" for entry in event.logprobs]
        (part,) = events.get_final_response().output[1].content
    assert bytes(byte for entry in part.logprobs for byte in entry.bytes).decode() == part.text == "think é"
    assert [entry.logprob for entry in streamed] == [entry.logprob for entry in part.logprobs]
    assert {len(entry.top_logprobs) for entry in part.logprobs} == {top}


def test_responses_truncate_when_asked_and_mark_a_message_that_is_cut_off(server):
    history = [{"role": role, "content": "x" * 900} for role in ("user", "assistant") * 6]
    body = {"input": [*history, {"role": "user", "content": RESULT}], "instructions": "Go.", "max_output_tokens": 4}
    assert server.fetch(RESPONSES, body, KEY)[0] == 400
    reply = post(server, RESPONSES, body | {"truncation": "auto"})
    assert 8192 - 1000 < reply["usage"]["input_tokens"] < 8192
    assert [(item["status"], item["content"][0]["text"]) for item in reply["output"]] == [("incomplete", "It r")]


def test_a_long_argument_of_a_past_call_is_not_taken_for_a_sound(server):
    call = {"type": "tool_use", "id": "a", "name": "speak", "input": {"format": "mp3", "text": "word " * 4000}}
    history = [QUESTION, {"role": "assistant", "content": [call]}, QUESTION]
    assert post(server, f"{MESSAGES}/count_tokens", {"messages": history})["input_tokens"] > 4000


@pytest.mark.parametrize("path", DIALECTS)
def test_screenshots_in_a_history_are_taken(server, path):
    data = "QUJD" * (3 << 20)
    url = {"url": f"data:image/png;base64,{data}"}
    part = {
        CHAT: {"type": "image_url", "image_url": url},
        RESPONSES: {"type": "input_image", "image_url": url["url"]},
        MESSAGES: {"type": "image", "source": IMAGE["source"] | {"data": data}},
    }[path]
    history = [{"role": "user", "content": [part, part]}, {"role": "assistant", "content": "So?"}, QUESTION]
    post(server, path, body_for(path, history, max_tokens=1))
    status, text = server.fetch(path, body_for(path, [{"role": "user", "content": data}]), KEY)
    assert status == 413 and "text is over the limit of 8 MiB" in text
