"""An agent's recorded answer is learnt whole: its reasoning, its text and its calls."""

import pytest

from dflash_trt import DFlashError
from dflash_trt.text.prompts import to_entry
from dflash_trt.train.recorded import recorded_answer
from tests.text.test_templates import model_of

CALL = {"function": {"name": "read", "arguments": '{"path": "a.txt"}'}}
WRITTEN = "<tool_call>\n<function=read>\n<parameter=path>\na.txt\n</parameter>\n</function>\n</tool_call>"


def learnt(name, thinking, **turn):
    chat, options = model_of(name), {"enable_thinking": thinking}
    entry = to_entry({"messages": [{"role": "user", "content": "Go."}, {"role": "assistant", **turn}]}, "line 1")
    prompt = chat.encode_entry(entry, False, options)
    return chat.tokenizer.decode(recorded_answer(entry, prompt, chat, (258,), options), skip_special=False)


@pytest.mark.parametrize(
    ("name", "turn", "expected"),
    [
        ("qwen3_6", {"tool_calls": [CALL]}, f"\n</think>\n\n{WRITTEN}<|im_end|>"),
        ("qwen3_6", {"content": "So."}, "\n</think>\n\nSo.<|im_end|>"),
        (
            "qwen3_6",
            {"reasoning_content": "Hm.", "content": "So.", "tool_calls": [CALL]},
            f"Hm.\n</think>\n\nSo.\n\n{WRITTEN}<|im_end|>",
        ),
        (
            "gptoss",
            {"reasoning": "Hm.", "content": "So."},
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>So.<|return|>",
        ),
    ],
)
def test_the_answer_is_the_whole_turn_as_the_template_writes_it(name, turn, expected):
    assert learnt(name, True, **turn) == expected


def test_a_part_that_would_be_lost_is_told():
    with pytest.raises(DFlashError, match="Give --thinking"):
        learnt("qwen3_6", False, reasoning_content="Hm.", content="So.")
    with pytest.raises(DFlashError, match="leaves out"):
        learnt("smollm2", False, reasoning_content="Hm.", content="So.")


def test_a_call_is_learnt_as_the_server_shows_it_to_a_model_whose_template_has_no_tools():
    assert '<tool_call>{"name": "read"' in learnt("smollm2", False, content="So.", tool_calls=[CALL])
