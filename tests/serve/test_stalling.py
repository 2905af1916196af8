"""No client's work holds another's, and no healthy stream looks dead."""

import asyncio
import http.client
import json
import re
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import anthropic
import openai
import psutil
import pytest
from fastapi.testclient import TestClient

from dflash_trt import load
from dflash_trt.base.errors import BusyError
from dflash_trt.serve import answering
from dflash_trt.serve.access import Access
from dflash_trt.serve.app import create_app
from dflash_trt.serve.dialects.responses import ResponsesCall
from dflash_trt.serve.lanes import Lanes
from dflash_trt.serve.service import Defaults, Service
from dflash_trt.serve.visits import Visit
from tests.support.grammars import slow_gbnf
from tests.support.serving import Server, serving, wait_until
from tests.support.stand_ins.impatient import GATE
from tests.support.stand_ins.scripted_model import say

CHAT, RESPONSES, MESSAGES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
ASKED = [{"role": "user", "content": say('<tool_call>{"name": "a", "arguments": {"b": "c"}}</tool_call>')}]
SCORED = {"prompt": list(range(200)) * 2, "n": 16, "prompt_logprobs": 20, "max_tokens": 1}
FLAGS = ("--speculation", "off", "--max-num-seqs", 2, "--max-model-len", 512)
MODULE = "tests.support.stand_ins.impatient"


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(GATE, str(path := tmp_path_factory.mktemp("gate") / "shut"))
        yield path


@pytest.fixture(scope="module")
def server(exported, gate):
    """While it starts, it says so."""

    def probe(log):
        port = wait_until(lambda: re.search(r"127\.0\.0\.1:(\d+)/health", log.read_text()))[1]
        status, text = Server(None, int(port), log).fetch("/health")
        gate.unlink()
        assert status == 503 and "is starting" in text

    gate.touch()
    with serving(exported(), *FLAGS, module=MODULE, while_starting=probe) as started:
        yield started


def connected(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    with suppress(ConnectionError):
        connection.sendall(sent)
    return connection


def endless_upload(server, megabytes):
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {60 << 20}\r\n\r\n"
    return connected(server, head.encode() + b" " * (megabytes << 20))


def until_closed(connection):
    received = b""
    with suppress(ConnectionError), connection:
        while data := connection.recv(1 << 16):
            received += data
    return received


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, COMPLETIONS])
def test_a_stream_has_events_while_its_prompt_is_read(server, gate, path):
    body = {RESPONSES: {"input": "Hi", "max_output_tokens": 2}, COMPLETIONS: {"prompt": "Hi"}}.get(path, HI)
    gate.touch()
    try:
        response = server.send(path, body | {"stream": True}).getresponse()
        lines = (line for line in iter(response.readline, b"") if line.startswith(b"data: "))
        events = [json.loads(next(lines)[6:]) for _ in range(5)]
    finally:
        gate.unlink()
    kinds = {RESPONSES: "response.in_progress", MESSAGES: "ping", CHAT: "chat.completion.chunk"}
    assert events[-1].get("type", events[-1].get("object")) == kinds.get(path, "text_completion")
    assert b'error"' not in response.read().replace(b'"error": null', b"")


def test_the_official_sdks_read_a_call_among_heartbeats(server):
    function = {"name": "a", "parameters": {"type": "object"}}
    call = {"model": "tiny", "messages": ASKED}
    with server.client.chat.completions.stream(**call, tools=[{"type": "function", "function": function}]) as events:
        empty = [event for event in events if event.type == "chunk" and not event.chunk.choices[0].delta.to_dict()]
        assert len(empty) > 1 and events.get_final_completion().choices[0].message.tool_calls[0].function.name == "a"
    with server.client.responses.stream(model="tiny", input=ASKED, tools=[{"type": "function", **function}]) as events:
        numbers = [event.sequence_number for event in events]
        assert numbers == list(range(len(numbers))) and events.get_final_response().output[0].name == "a"
    client = anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), api_key="none", max_retries=0)
    with client.messages.stream(**call, max_tokens=200, tools=[{"name": "a", "input_schema": {}}]) as events:
        assert events.get_final_message().content[0].input == {"b": "c"}


@pytest.fixture(scope="module")
def in_process(exported):
    with load(exported(), speculation="off", max_model_len=512) as engine:
        (service := Service(engine, ["tiny"], Defaults())).warm_up()
        yield TestClient(create_app(service, Access()), "http://localhost")


@pytest.fixture
def slow_jobs(monkeypatch):
    real = Service._choices
    monkeypatch.setattr(Service, "_choices", lambda *arguments: time.sleep(0.6) or real(*arguments))


def streamed(client, path, text):
    messages = [{"role": "user", "content": text}]
    bodies = {RESPONSES: {"input": text, "max_output_tokens": 2}, COMPLETIONS: {"prompt": text}}
    reply = client.post(path, json=bodies.get(path, HI | {"messages": messages}) | {"stream": True})
    return reply.status_code, list(map(json.loads, re.findall(r"data: ({.*})", reply.text)))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, COMPLETIONS])
def test_a_stream_begins_while_its_jobs_are_made_if_that_takes_long(in_process, slow_jobs, monkeypatch, path):
    status, events = streamed(in_process, path, "a" * 900)
    assert (status, len(events)) == ((200, 1) if path == RESPONSES else (400, 0))
    monkeypatch.setattr(answering, "HEARTBEAT_S", 0.1)
    status, (*heartbeats, last) = streamed(in_process, path, "a" * 900)
    assert status == 200 and len(heartbeats) > 2
    assert last.get("response", last)["error"]["code"] == "context_length_exceeded"
    status, events = streamed(in_process, path, "Hi")
    heads = [event.get("response", event) for event in events]
    assert status == 200 and not any(head.get("error") for head in heads)
    assert len({head["id"] for head in heads if "id" in head}) <= 1


def test_the_official_sdks_read_a_stream_that_began_before_its_jobs(in_process, slow_jobs, monkeypatch):
    monkeypatch.setattr(answering, "HEARTBEAT_S", 0.1)
    client = openai.OpenAI(base_url="http://localhost/v1", api_key="none", http_client=in_process)
    chunks = list(client.chat.completions.create(model="tiny", **HI, n=2, stream=True))
    assert {choice.index for chunk in chunks for choice in chunk.choices if choice.finish_reason} == {0, 1}
    with pytest.raises(openai.APIError, match="from 1 to 16"):
        list(client.chat.completions.create(model="tiny", **HI, n=10**12, stream=True))
    with client.responses.stream(model="tiny", input="Hi", max_output_tokens=2) as events:
        numbers = [event.sequence_number for event in events]
    assert numbers == list(range(len(numbers)))
    *_, last = client.responses.create(model="tiny", input="Hi", top_p=7, stream=True)
    assert last.response.error.code == "invalid_prompt"


def test_the_benchmark_does_not_take_a_heartbeat_for_the_first_token(server, gate):
    from dflash_trt import Options
    from dflash_trt.bench.arms import ServerArm

    arm = ServerArm(server.url)
    gate.touch()
    threading.Timer(0.5, gate.unlink).start()
    assert arm.answer([1, 2, 3], Options(max_new_tokens=4)).first_token_s > 0.3


def test_silent_connections_and_endless_uploads_lock_nobody_out_and_are_closed(server):
    size, memory = server.log.stat().st_size, psutil.Process(server.process.pid).memory_info().rss
    silent = [connected(server) for _ in range(300)]
    uploads = [endless_upload(server, 4) for _ in range(40)]
    assert server.fetch(CHAT, HI)[0] == server.fetch("/health")[0] == 200
    assert psutil.Process(server.process.pid).memory_info().rss < memory + (100 << 20)
    assert not any(map(until_closed, silent)) and any(b" 429 " in reply for reply in list(map(until_closed, uploads)))
    assert server.log.stat().st_size < size + 20_000


def visit_among(visits, megabytes, is_answered=False):
    visits.add(visit := Visit(None, visits))
    visit.is_read = visit.is_answered = is_answered
    visit.hold(megabytes << 20)
    return visit


def test_slow_uploads_give_way_to_a_larger_body():
    visits = set()
    slow = [visit_among(visits, 8) for _ in range(32)]
    time.sleep(1.1)
    visit_among(visits, 60)
    assert sum(visit.is_unwanted.is_set() for visit in slow) == 8


def test_no_answer_is_ended_for_an_upload_and_answers_leave_room_for_one():
    visits = set()
    stream = visit_among(visits, 100, is_answered=True)
    for _ in range(40):
        with suppress(BusyError):
            visit_among(visits, 8)
    assert not stream.is_unwanted.is_set()
    with pytest.raises(BusyError):
        visit_among(visits, 150, is_answered=True)
    assert not stream.is_unwanted.is_set() and len(visits) == 20


def test_choices_share_their_prompts_scores(server):
    alone, reply = (json.loads(server.fetch(COMPLETIONS, SCORED | {"n": n, "prompt_logprobs": 1})[1]) for n in (1, 5))
    assert [choice["prompt_logprobs"] for choice in reply["choices"]] == [alone["choices"][0]["prompt_logprobs"]] * 5
    echoed = {"prompt": "Hello", "echo": True, "logprobs": 1, "n": 3, "max_tokens": 1, "stream": True}
    chunks = re.findall(r"data: ({.*})", server.fetch(COMPLETIONS, echoed)[1])
    scores = [choice["logprobs"] for chunk in chunks for choice in json.loads(chunk)["choices"] if choice["logprobs"]]
    assert [len(score["token_logprobs"]) for score in scores] == [6] * 3


@pytest.mark.parametrize("prompt", ["Hi", "a" * 900], ids=["answered", "too long"])
def test_events_that_repeat_a_large_request_are_not_written_on_the_event_loop(exported, monkeypatch, prompt):
    def noting(real):
        return lambda *arguments: threads.add(threading.current_thread().name) or real(*arguments)

    threads, tools = set(), [{"type": "web_search", "filters": [[]] * 30_000}]
    for method in ("as_response", "reply"):
        monkeypatch.setattr(ResponsesCall, method, noting(getattr(ResponsesCall, method)))
    with load(exported(), speculation="off", max_model_len=512) as engine:
        client = TestClient(create_app(Service(engine, ["tiny"], Defaults()), Access()), "http://localhost")
        reply = client.post(RESPONSES, json={"input": prompt, "tools": tools, "max_output_tokens": 4, "stream": True})
    assert "web_search" in reply.text and threads == {"dflash-trt-lane_0"}


def test_work_waits_only_in_its_own_lane_and_is_dropped_when_it_is_cancelled():
    async def main():
        lanes, release, done = Lanes(), threading.Event(), []
        large = [asyncio.ensure_future(lanes.run(1 << 20, release.wait))]
        await asyncio.sleep(0.05)
        large += [asyncio.ensure_future(lanes.run(1 << 20, lambda n=n: done.append(n))) for n in range(3)]
        assert await lanes.run(100, lambda: "small") == "small"
        large.pop().cancel()
        await asyncio.sleep(0.05)
        release.set()
        await asyncio.gather(*large)
        return done

    assert asyncio.run(main()) == [1, 0]


def test_beside_32_of_the_dearest_clients_others_are_answered_and_a_signal_ends_it(server):
    """This is the last, since it ends the server."""
    dear = [
        (CHAT, HI | {"n": 16, "structured_outputs": {"grammar": slow_gbnf()}}),
        (COMPLETIONS, SCORED),
        (CHAT, HI | {"metadata": [[]] * 500_000}),
        ("/tokenize", {"prompt": "word " * 1_500_000}),
    ]
    stop, process = threading.Event(), psutil.Process(server.process.pid)
    memory = process.memory_info().rss

    def pester(number):
        path, body = dear[number % len(dear)]
        encoded = json.dumps(body | {"cache_salt": str(number)}).encode()
        while not stop.is_set():
            with suppress(OSError, http.client.HTTPException), ExitStack() as stack:
                stack.callback((connection := server.send(path, encoded)).close)
                if number % 3:  # the others leave
                    connection.getresponse().read()
            stop.wait(0.5)

    with ThreadPoolExecutor(32) as pool:
        clients = [pool.submit(pester, number) for number in range(32)]
        try:
            wait_until(process.children)  # a grammar is being tried
            for fields in ({}, {"structured_outputs": {"regex": "yes|no"}}, {}):
                assert server.fetch(CHAT, HI | fields)[0] == server.fetch("/health")[0] == 200
            assert process.memory_info().rss < memory + (700 << 20)
            children = process.children()
            server.process.terminate()
            assert server.process.wait(45) == 0 and not any(child.is_running() for child in children)
        finally:
            stop.set()
    assert not any(client.exception() for client in clients) and "Traceback" not in server.log.read_text()
