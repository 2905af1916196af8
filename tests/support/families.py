"""How each family writes reasoning, a call and an answer, and a model with its markup."""

import json
from dataclasses import dataclass
from functools import cache

import pytest

from dflash_trt.text.chat.tools import Tool, ToolUse
from tests.support.chat_models import chat_model, job_maker

PROPERTIES = {"path": {"type": "string"}, "text": {"type": "string"}, "line": {"type": "integer"}}
EDIT = Tool("edit-file", "Edits.", {"properties": PROPERTIES, "required": ["path", "text", "line"]})
USE = ToolUse((EDIT,), (EDIT,))
# A path that looks like a number, and code whose indentation and last newline matter.
ARGUMENTS = {"path": "12", "text": '    x = "é"\n', "line": 3}
AS_JSON, CALL = json.dumps(ARGUMENTS, ensure_ascii=False), ("edit-file", ARGUMENTS)
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
HI = [{"role": "user", "content": "Hi"}]


@dataclass(frozen=True)
class Family:
    signs: str  # that its template holds
    thought: str  # how it writes the reasoning "Hm."
    call: str
    answer: str = "{}"
    control: tuple = ()
    added: tuple = ()
    opening: str = ""  # that the prompt ends with
    enforced_call: str | None = None  # if the grammar spells it in another way


HERMES_CALL = f'<tool_call>\n{{"name": "edit-file", "arguments": {AS_JSON}}}\n</tool_call>'
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
FAMILIES = {
    "qwen3": Family("<tool_call> <think>", "<think>\nHm.</think>\n\n", HERMES_CALL, added=TAGS),
    "qwen3 with special tags": Family("<tool_call> <think>", "<think>\nHm.</think>\n\n", HERMES_CALL, control=TAGS),
    "qwen3.5": Family(
        "<function= <think>",
        "Hm.</think>\n\n",
        "<tool_call>\n<function=edit-file>\n"
        + "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in ARGUMENTS.items())
        + "</function>\n</tool_call>",
        added=TAGS,
        opening="<think>\n",
    ),
    "granite": Family(
        "<|tool_call|>",
        "",
        f'<|tool_call|>[{{"name": "edit-file", "arguments": {AS_JSON}}}]',
        control=("<|tool_call|>",),
    ),
    "llama": Family(
        "<|start_header_id|>",
        "",
        f'<|python_tag|>{{"name": "edit-file", "parameters": {AS_JSON}}}',
        control=("<|python_tag|>",),
        enforced_call=f'{{"name": "edit-file", "parameters": {AS_JSON}}}',
    ),
    "gemma4": Family(
        "<|tool_call> <|channel>",
        "<|channel>thought\nHm.<channel|>",
        '<|tool_call>call:edit-file{path:<|"|>12<|"|>,text:<|"|>    x = "é"\n<|"|>,line:3}<tool_call|>',
        control=("<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>", '<|"|>'),
        enforced_call=f"<|tool_call>call:edit-file{AS_JSON}<tool_call|>",
    ),
    "gpt-oss": Family(
        "<|channel|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        f" to=functions.edit-file<|channel|>commentary json<|message|>{AS_JSON}",
        "<|channel|>final<|message|>{}",
        ("<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"),
        enforced_call=f"<|channel|>commentary to=functions.edit-file <|constrain|>json<|message|>{AS_JSON}",
    ),
    "muse": Family(
        "<atem:function_calls>",
        " to=self<|message|>Hm.<|eom|><|start|>assistant",
        ' to=edit-file<|message|><atem:function_calls>\n<atem:invoke name="edit-file">\n'
        + "".join(f'<atem:parameter name="{name}">{value}</atem:parameter>\n' for name, value in ARGUMENTS.items())
        + "</atem:invoke>\n</atem:function_calls>",
        " to=user<|message|>{}",
        ("<|message|>", "<|eom|>", "<|start|>"),
    ),
}
every_family = pytest.mark.parametrize("name", FAMILIES)


@cache
def opened(name):
    """The family, its model, a maker of its grammars, and a prompt."""
    family = FAMILIES[name]
    model = chat_model(f"{{# tools {family.signs} #}}{TURNS}{family.opening}", family.control, family.added)
    return family, model, job_maker(model), model.encode(HI, [EDIT], {}, keep_text=True)
