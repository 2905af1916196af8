"""Pictures through each API's official SDK, the command line and prompt files."""

import http.server
import json
import threading

import anthropic
import openai
import pytest
from PIL import Image

from dflash_trt.text.chat.sight import MAX_PICTURES
from tests.support.pairs import REFERENCE, WITH_PICTURES, recorded
from tests.support.pictures import ASK, asking, encoded, noise, part_for
from tests.support.serving import serving

QWEN = WITH_PICTURES[0]
WIDE = REFERENCE / QWEN / "pictures" / "wide.png"
ROW = recorded(QWEN)[0]
DATA = ROW["messages"][0]["content"][0]["image_url"]["url"].partition(",")[2]
LARGE = encoded(Image.effect_noise((192, 128), 50))  # enough for the parser to set it aside
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)
every_api = pytest.mark.parametrize("api", ASK)


@pytest.fixture(scope="module")
def server(exported):
    with serving(exported(QWEN), "--threads", 1, "--max-num-seqs", 2) as started:
        yield started


@pytest.fixture(scope="module")
def expected():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(REFERENCE / QWEN / "target").decode(
        ROW["token_ids"][:6], skip_special_tokens=True
    )


@every_api
def test_the_recorded_answer(server, expected, api):
    assert ASK[api](server, DATA, "What is this?", 6) == (expected, len(ROW["prompt_ids"]))


@every_api
def test_a_picture_in_a_tools_result_is_shown_and_a_damaged_one_leaves_a_note(server, api):
    (_, large), (_, small), (_, noted) = (
        ASK[api](server, data, "", 1, from_a_tool=True) for data in (LARGE, encoded(noise(0)), DATA[:900])
    )
    assert large - small == 24 - 6 and noted > large


@every_api
def test_a_damaged_picture_in_the_question_is_refused_by_its_number(server, api):
    with pytest.raises(REFUSED, match="Image 1 of the last message cannot be shown, because it is damaged"):
        ASK[api](server, DATA[:900], "What is this?", 1)


def test_a_damaged_picture_is_refused_before_a_begun_answer_too(server):
    messages = [{"role": "user", "content": [part_for(DATA[:900])]}, {"role": "assistant", "content": "It"}]
    status, text = server.fetch("/v1/chat/completions", {"messages": messages, "continue_final_message": True})
    assert status == 400 and "it is damaged" in text


def test_no_url_is_fetched_and_no_path_is_opened(server):
    class Listener(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)

    fetched = []
    with http.server.HTTPServer(("127.0.0.1", 0), Listener) as files:
        threading.Thread(target=files.serve_forever, daemon=True).start()
        for url in (f"http://127.0.0.1:{files.server_port}/wide.png", str(WIDE), WIDE.as_uri()):
            question = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
            status, text = server.fetch("/v1/chat/completions", {"messages": [question]})
            assert status == 400 and "not inline" in text
        files.shutdown()
    assert not fetched


@pytest.mark.parametrize(("count", "words"), [(MAX_PICTURES + 1, "over 1,500 pictures"), (100, "too long")])
def test_too_many_pictures_are_refused_by_their_headers(server, count, words):
    question = {"role": "user", "content": [part_for(DATA[:120])] * count}  # which would not decode
    status, text = server.fetch("/v1/chat/completions", {"messages": [question]})
    assert status == 400 and words in text


def test_counting_tokens_counts_a_pictures_rows_and_leaves_a_note_for_a_damaged_one(server):
    assert json.loads(server.fetch("/tokenize", {"messages": ROW["messages"]})[1])["tokens"] == ROW["prompt_ids"]
    history = [{"role": "user", "content": [part_for("AAAA")]}, {"role": "assistant", "content": "So?"}, asking("Hi")]
    ids = json.loads(server.fetch("/tokenize", {"messages": history})[1])["tokens"]
    assert "An image stood here" in server.fetch("/detokenize", {"tokens": ids})[1]


def test_the_command_line_a_prompt_file_and_the_chat(exported, run, expected, tmp_path):
    flags = (exported(QWEN), "--backend", "torch", "--max-new-tokens", 6)
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"messages": ROW["messages"]}))
    for given in (("What is this?", "--image", WIDE), ("--prompts", tmp_path / "prompts.jsonl")):
        assert json.loads(run("generate", *flags, *given, "--json").stdout)["token_ids"] == ROW["token_ids"][:6]
    typed = f"/image {tmp_path}/absent.png\n/image '{WIDE}'\nWhat is this?\n"
    chatted = run("chat", *flags, "--generation-config", "none", stdin=typed)
    assert chatted.stdout == expected + "\n" and "absent.png" in chatted.stderr
    assert "Image 1" in run("generate", *flags, "Hi", "--image", __file__, status=1).stderr
