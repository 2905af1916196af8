"""Rewriting a conversation's history for templates that need it in one form."""

from hypothesis import given
from hypothesis import strategies as st

from dflash_trt.text.chat.history import past_call, with_paired_results, with_parsed_calls
from dflash_trt.text.chat.offers import offered
from dflash_trt.text.tokenizer import as_messages


def paired(call_ids, result_ids):
    turn = {"role": "assistant", "content": "", "tool_calls": [past_call(id, "f", {}) for id in call_ids]}
    results = [{"role": "tool", "tool_call_id": id, "content": f"<{at}>"} for at, id in enumerate(result_ids)]
    return list(with_paired_results([turn, *results]))[1:]


@given(st.lists(st.sampled_from("abc")), st.lists(st.sampled_from("abcd")))
def test_each_call_gets_a_result_and_no_result_is_lost(call_ids, result_ids):
    messages = paired(call_ids, result_ids)
    assert [message["tool_call_id"] for message in messages if message["role"] == "tool"] == call_ids
    for at, id in enumerate(result_ids):
        (found,) = [message for message in messages if f"<{at}>" in message["content"]]
        if result_ids[: at + 1].count(id) <= call_ids.count(id):
            assert found["tool_call_id"] == id


def test_pairing_compares_each_id_only_a_few_times():
    class Id(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            compared.append(self)
            return super().__eq__(other)

    compared = []
    messages = paired([Id(number) for number in range(60)], [Id(number) for number in range(150, 30, -1)])
    assert len(messages) == 120 and len(compared) < 4 * 120


def test_python_takes_the_roles_calls_and_tools_that_the_server_does():
    call = {"name": "count", "arguments": '{"a": 1}'}
    given = [{"role": "developer", "content": "Be brief."}, {"role": "assistant", "function_call": call}]
    system, turn, result = map(with_parsed_calls, as_messages([*given, {"role": "function", "content": "1"}]))
    assert (system["role"], result["role"], turn["tool_calls"]) == (
        "system",
        "tool",
        [past_call("", "count", {"a": 1})],
    )
    assert offered([{"name": "count", "input_schema": {"required": ["a"]}}]).tools[0].parameters == {"required": ["a"]}
