"""Nothing that a client sends vanishes: it reaches the model, is refused by name, or is listed in the manual."""

import json
import re
import typing

import pytest
from anthropic.types.beta import message_create_params as anthropic_params
from openai.types import completion_create_params as completion_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params as responses_params

from dflash_trt import DFlashError
from dflash_trt.base.validation import checked_request
from dflash_trt.serve.app import DIALECTS
from dflash_trt.text.pictures import pictures_in
from tests.support.pairs import ROOT

CHAT, RESPONSES, MESSAGES, COMPLETIONS = "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/completions"
HI = {"role": "user", "content": "Hi"}
LEFT_OUT = re.search(r"### What is left out\n(.*?)\n#", (ROOT / "docs" / "serving.md").read_text(), re.DOTALL)[1]
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
PDF = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
WORDS = [{"type": "text", "text": "at nine"}]
TEXT_DOCUMENTS = [
    {"type": "document", "title": "Ferry", "source": {"type": "text", "media_type": "text/plain", "data": "at nine"}},
    {"type": "document", "context": "Ferry", "source": {"type": "content", "content": WORDS}},
    {"type": "search_result", "source": "notes", "title": "Ferry", "content": WORDS},
]


def read(path, messages=(HI,), **fields):
    """All that the server takes from a request."""
    given = {RESPONSES: {"input": list(messages)}, COMPLETIONS: {"prompt": "Hi"}}.get(
        path, {"messages": list(messages)}
    )
    call = checked_request(DIALECTS[path], given | fields)
    return call.query(), call.end_users()


def shown(path, *messages, **fields):
    return str(read(path, messages, **fields)[0].messages)


@pytest.mark.parametrize(
    ("path", "params"),
    [
        (CHAT, chat_params.CompletionCreateParamsBase),
        (COMPLETIONS, completion_params.CompletionCreateParamsBase),
        (RESPONSES, responses_params.ResponseCreateParamsBase),
        (MESSAGES, anthropic_params.MessageCreateParamsBase),
    ],
)
def test_every_field_of_the_official_sdks_counts_or_is_refused_or_is_in_the_manual(path, params):
    ignored = []
    for name in typing.get_type_hints(params).keys() - DIALECTS[path].model_fields.keys():
        try:
            ignored += [name] * (read(path, **{name: {"user_id": "a"}}) == read(path))
        except DFlashError as error:
            assert f"`{name}`" in str(error)
    assert [name for name in ignored if f"`{name}`" not in LEFT_OUT] == []


@pytest.mark.parametrize("block", TEXT_DOCUMENTS)
def test_a_text_document_is_in_the_prompt_wherever_it_stands(block):
    for content in ([block], [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]):
        assert re.search("Ferry.*at nine", shown(MESSAGES, {"role": "user", "content": content}))


@pytest.mark.parametrize(
    ("path", "role", "part"),
    [
        (MESSAGES, "user", {"type": "document", "title": "Map", "source": {"type": "content", "content": [IMAGE]}}),
        (RESPONSES, "assistant", {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}),
    ],
)
def test_a_picture_stays_one_in_a_document_and_in_an_earlier_answer(path, role, part):
    messages = read(path, [HI, {"role": role, "content": [part]}, HI])[0].messages
    (picture,) = pictures_in(messages)
    assert picture.encoded == "AAAA" and picture.mark in messages[1]["content"]
    assert part.get("title", "") in messages[1]["content"]


@pytest.mark.parametrize(("path", "fields"), [(CHAT, {"continue_final_message": True}), (MESSAGES, {})])
def test_a_file_is_refused_in_the_question_of_a_begun_answer(path, fields):
    with pytest.raises(DFlashError, match="only text"):
        read(path, [{"role": "user", "content": [PDF]}, {"role": "assistant", "content": "It"}], **fields)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_file_is_refused_in_the_question_and_leaves_a_note_in_the_history(path):
    sent, reminder = {"role": "user", "content": [PDF]}, {"role": "system", "content": "Late."}
    for after in ([], [reminder], [reminder, reminder]):
        with pytest.raises(DFlashError, match="only text"):
            read(path, [sent, *after])
        assert "cannot be shown" in shown(path, sent, {"role": "assistant", "content": "So?"}, HI, *after)


@pytest.mark.parametrize(
    ("path", "item", "words"),
    [
        (CHAT, {"role": "assistant", "refusal": "I will not."}, "I will not."),
        (CHAT, {"role": "assistant", "audio": {"id": "a"}}, "type audio"),
        (MESSAGES, {"type": "tool_result", "is_error": True, "content": "No file."}, "Error: No file."),
        (MESSAGES, {"type": "server_tool_use", "name": "web_search", "input": {"query": "ferries"}}, "ferries"),
        (
            MESSAGES,
            {"type": "web_search_tool_result", "content": [{"title": "Ferry", "encrypted_content": "X"}]},
            "Ferry",
        ),
        (MESSAGES, {"type": "compaction", "content": "So far.", "signature": "X"}, "So far."),
        (RESPONSES, {"type": "web_search_call", "action": {"query": "ferries"}}, "ferries"),
        (RESPONSES, {"type": "mcp_call", "name": "times", "output": "at nine"}, "at nine"),
        (RESPONSES, {"type": "program_output", "call_id": "a", "result": "at nine"}, "at nine"),
        (RESPONSES, {"type": "current_time_reminder", "current_time": "09:00"}, "09:00"),
        (RESPONSES, {"type": "apply_patch_call_output", "status": "failed", "output": "No."}, "Error: No."),
    ],
)
def test_what_a_history_holds_reaches_the_model(path, item, words):
    text = shown(path, HI, {"role": "assistant", "content": [item]} if path == MESSAGES else item, HI)
    assert words in text and '"X"' not in text


def test_a_tools_examples_and_chats_sampling_fields_count_in_the_other_apis():
    query, _ = read(MESSAGES, tools=[{"name": "a", "input_examples": [{"city": "Oslo"}]}], presence_penalty=1)
    assert "Oslo" in query.use.tools[0].description and query.settings["presence_penalty"] == 1
    assert read(RESPONSES, stop=["a"])[0].settings["stop"] == ["a"]


def test_what_responses_says_about_its_tools_reaches_the_model():
    members = [{"type": "function", "name": name, "output_schema": {"title": name * 3}} for name in "ab"]
    found = {"type": "tool_search_output", "call_id": "a", "tools": [{"type": "function", "name": "c"}]}
    namespace = {"type": "namespace", "name": "crm", "description": "Customers.", "tools": members}
    first, second, third = read(RESPONSES, [HI, found], tools=[namespace])[0].use.callable
    assert re.search("aaa.*Customers", first.description, re.DOTALL) and "bbb" in second.description
    assert third.name == "c"


def test_a_reference_to_an_item_is_refused_without_its_type_too():
    with pytest.raises(DFlashError, match="Nothing is stored"):
        read(RESPONSES, [{"id": "msg_1"}, HI])


def test_a_history_adds_and_withdraws_tools():
    changes = [
        *({"type": "tool_removal", "tool": {"type": "tool_reference", "name": name}} for name in "ab"),
        {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "b"}},
        {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "c"}}},
    ]
    messages, offered = [HI, {"role": "system", "content": changes}], [{"name": "a"}, {"name": "b"}]
    with pytest.raises(DFlashError, match="withdraws"):
        read(MESSAGES, messages, tools=offered, tool_choice={"type": "tool", "name": "a"})
    use = read(MESSAGES, messages, tools=offered)[0].use
    assert [[tool.name for tool in tools] for tools in (use.tools, use.callable)] == [["a", "b", "c"], ["b", "c"]]


def test_claude_codes_conversations_have_one_end_user():
    def users(**user):
        return read(MESSAGES, metadata={"user_id": json.dumps(user, separators=(",", ":"))})[1]

    sent = {"device_id": "a", "account_uuid": "", "session_id": "a", "cc_entrypoint": "cli"}
    assert [name for name in sent if users(**sent | {name: "b"}) == users(**sent)] == ["session_id"]
    for unnamed in ({}, {"device_id": "", "account_uuid": ""}):
        assert users(**unnamed, session_id="a") != users(**unnamed, session_id="b")
