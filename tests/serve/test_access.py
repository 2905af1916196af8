"""Who may use a server, whose prefixes they reuse, and what its log keeps of them."""

import json
import socket

import pytest

from dflash_trt import DFlashError
from dflash_trt.serve.access import Access
from dflash_trt.serve.server import listen
from tests.support.serving import serving, wait_until

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
TEMPLATE = (
    "{% for m in messages %}{{ raise_exception(m.content) if '!' in m.content else m.content }}"
    "{{ 1 / 0 if m.content == 'Divide' else '' }}{% endfor %}"
)


@pytest.fixture(scope="module")
def keyless(exported, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "quoting.jinja").write_text(TEMPLATE)
    allowed = ("--allowed-hosts", "model.test", "--allowed-origins", "http://page.test", "--chat-template", template)
    with serving(exported(), "--speculation", "off", *allowed) as server:
        yield server


@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"host": "other.test"}, "--allowed-hosts"),
        ({"host": "localhost.other.test:8000"}, "--allowed-hosts"),
        ({"origin": "http://other.test", "content-type": "text/plain"}, "--allowed-origins"),
        ({"origin": "null"}, "--allowed-origins"),
        *(({"host": host}, None) for host in ("localhost:1", "[::1]:1", "10.0.0.7", "MODEL.test:80")),
        ({"origin": "http://page.test", "content-type": "application/x-www-form-urlencoded"}, None),
    ],
)
def test_a_web_page_cannot_use_a_keyless_server(keyless, headers, flag):
    for path, body in ((CHAT, HI), ("/tokenize", HI), ("/metrics", None), ("/v1/models", None)):
        status, text = keyless.fetch(path, body, headers)
        assert (status == 403 and flag in text) if flag else status == 200
    assert keyless.fetch("/health", None, headers)[0] == 200


@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "private("}},
        {"structured_outputs": {"grammar": "root ::= private"}},
        {"structured_outputs": {"json": {"type": "private"}}},
        {"messages": [{"role": "user", "content": "private!"}]},
        {"messages": [{"role": "user", "content": [{"type": "private"}]}]},
        {"logit_bias": {"private": 1}},
        {"tool_choice": {"function": {"name": "private"}}},
        {"private": 1},
        {"model": "private"},
    ],
)
def test_a_refusal_may_quote_its_request_but_the_log_does_not(keyless, fields):
    response = keyless.send(CHAT, HI | fields).getresponse()
    assert response.status in (400, 404) and b"private" in response.read()
    wait_until(lambda: response.getheader("x-request-id") in keyless.log.read_text())
    assert "private" not in keyless.log.read_text()


@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages", "/v1/messages/count_tokens", "/tokenize"])
def test_a_template_that_divides_by_zero_gives_the_usual_error(keyless, path):
    messages = [{"role": "user", "content": "Divide"}]
    status, text = keyless.fetch(path, {"input" if path == "/v1/responses" else "messages": messages})
    assert status == 400 and "template refuses" in json.loads(text)["error"]["message"]


def test_a_keyless_start_beyond_loopback_is_refused_before_it_listens(run, exported, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listens"))
    assert "--api-key" in run("serve", exported(), "--host", "0.0.0.0", status=1).stderr
    with pytest.raises(DFlashError, match="--no-api-key"):
        listen("::", 0, may_be_public=False)


def test_beyond_loopback_metrics_need_a_key_too():
    from starlette.exceptions import HTTPException
    from starlette.requests import Request

    request = Request({"type": "http", "headers": []})
    assert Access(["a"]).admit(request, "/metrics") is Access(["a"], is_on_loopback=False).admit(request, "/health")
    with pytest.raises(HTTPException, match="401"):
        Access(["a"], is_on_loopback=False).admit(request, "/metrics")


@pytest.mark.parametrize("host", ["model.test", "*", "*localhost", "10.0.0.7", "[2001:db8::1]:80"])
def test_behind_a_proxy_metrics_need_a_key_too(host):
    from starlette.exceptions import HTTPException
    from starlette.requests import Request

    request, local = (
        Request({"type": "http", "headers": []}),
        ["LOCALHOST:80", "*.localhost", "127.0.0.1", "[::1]", "::1"],
    )
    assert Access(["a"], hosts=local).admit(request, "/metrics") is None
    with pytest.raises(HTTPException, match="401"):
        Access(["a"], hosts=[*local, host]).admit(request, "/metrics")


def test_each_key_and_each_end_user_has_prefixes_of_its_own(exported):
    with serving(exported(), "--speculation", "off", "--api-key", "first", "--api-key", "second key") as server:

        def cached(key, path=CHAT, **fields):
            body = {"messages": [{"role": "user", "content": "My PIN is 739104. " * 9}], "max_tokens": 1}
            usage = json.loads(server.fetch(path, body | fields, {"x-api-key": key})[1])["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"] if path == CHAT else usage["cache_read_input_tokens"]

        owners = [("first", {}), ("second key", {}), ("first", {"user": "a"}), ("second key", {"user": "a"})]
        owners += [("first", {"safety_identifier": "b"}), ("first", {"metadata": {"user_id": "c"}})]
        owners += [("first", {"user": "a", "cache_salt": "d"})]
        assert [cached(key, **fields) for key, fields in owners] == [0] * len(owners)
        assert [cached(key, **fields) for key, fields in owners] == [160] * len(owners)
        assert [cached("first", "/v1/messages", metadata={"user_id": user}) for user in "ce"] == [160, 0]
