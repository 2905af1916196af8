"""What an operator needs: a log that says why, metrics of refusals, a version, and settings from a file."""

import json
import re
from datetime import datetime

import pytest

from dflash_trt import __version__
from tests.support.serving import serving, wait_until

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
KEY = {"x-api-key": "secret"}
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}\n{% endfor %}[assistant]"


@pytest.fixture(scope="module")
def server(exported, tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    (folder / "own.jinja").write_text(TEMPLATE, encoding="utf-8-sig", newline="\r\n")
    settings = {"model": exported(), "chat-template": folder / "own.jinja", "log-format": "json", "api-key": "secret"}
    (folder / "serve.toml").write_text("".join(f'{name} = "{value}"\n' for name, value in settings.items()))
    with serving(f"--config={folder / 'serve.toml'}", "--speculation", "off") as started:
        yield started


def line_for(server, path, body, headers):
    response = server.send(path, body, headers).getresponse()
    request_id = response.getheader("x-request-id")
    response.read()
    wait_until(lambda: request_id in server.log.read_text())
    (line,) = [
        own for own in map(json.loads, server.log.read_text().splitlines()) if own.get("request_id") == request_id
    ]
    assert datetime.fromisoformat(line["time"]).tzinfo and line["status"] == response.status
    return line


def test_a_line_has_the_id_that_the_reply_echoes(server):
    line = line_for(server, CHAT, HI, KEY | {"x-request-id": "mine-1"})
    assert (line["level"], line["request_id"], line["path"], line["new_tokens"]) == ("INFO", "mine-1", CHAT, 2)
    assert line_for(server, CHAT, HI, KEY | {"x-request-id": 'not "mine"'})["request_id"].startswith("req_")


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "reason"),
    [
        (CHAT, {"messages": "private words"}, KEY, 400, "`messages` is not valid"),
        (CHAT, HI, {}, 401, "key"),
        (CHAT, HI | {"model": "other"}, KEY, 404, "not served here"),
        ("/v2/chat", HI, KEY, 404, "Not Found"),
    ],
)
def test_a_refusal_is_logged_with_its_reason_and_counted(server, path, body, headers, status, reason):
    before = server.metric("request_refused_total")
    line = line_for(server, f"{path}?key=private", body, headers)
    assert (line["level"], line["status"], line["path"]) == ("WARNING", status, path) and reason in line["reason"]
    assert server.metric("request_refused_total") == before + 1 and "private" not in server.log.read_text()


def test_the_version_and_a_chat_template_from_a_file(server):
    assert json.loads(server.fetch("/version", None, KEY)[1]) == {"version": __version__}
    tokens = json.loads(server.fetch("/tokenize", HI, KEY)[1])["tokens"]
    assert json.loads(server.fetch("/detokenize", {"tokens": tokens}, KEY)[1])["prompt"] == "[user]Hi\n[assistant]"


def test_the_log_as_text(exported):
    with serving(exported(), "--speculation", "off") as server:
        server.fetch("/a%0Ab")
        pattern = r"^\d{4}-\d\d-\d\dT\S+ WARNING \[req_\w+\] GET /a%0Ab 404 in .* s: Not Found$"
        wait_until(lambda: re.search(pattern, server.log.read_text(), re.MULTILINE), 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{% for %}", "does not work"), ("Hello", "leaves the user's message out"), (None, "own.jinja")],
)
def test_a_template_that_cannot_work_is_refused_at_the_start(run, exported, tmp_path, text, message):
    if text:
        (tmp_path / "own.jinja").write_text(text)
    flags = ("--chat-template", tmp_path / "own.jinja", "--speculation", "off")
    assert message in run("generate", exported(), "Hi", *flags, status=1).stderr
