"""A byte-level tokenizer with any family's template and control tokens, and ways to read and constrain its answers."""

from itertools import pairwise
from types import SimpleNamespace

from dflash_trt import Options
from dflash_trt.backends.capabilities import Capabilities
from dflash_trt.decode.outcome import Outcome
from dflash_trt.runtime.answer import Answer
from dflash_trt.runtime.jobs import JobMaker
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.chat.parsing import AnswerParser
from dflash_trt.text.tokenizer import Tokenizer
from tests.support.pairs import REFERENCE

VOCAB_SIZE, END = 320, 258


def chat_model(template, control=(), added=()):
    """`added` tokens are not marked as special, as Qwen's tags are not."""
    tokenizer = Tokenizer(REFERENCE / "qwen3" / "target", VOCAB_SIZE)
    tokenizer.backend.add_tokens(list(control), special_tokens=True)
    tokenizer.backend.add_tokens(list(added))
    tokenizer.backend.chat_template = template
    return ChatModel(tokenizer)


def answered(model, prompt_ids, text, use, options=None, cuts=(), ending="stop"):
    """The result, when the answer's tokens come in rounds that end at `cuts`. The text may be given as tokens."""
    tokens = (model.tokenizer.continuation(text) if isinstance(text, str) else text) + [END] * (ending == "stop")
    options, sent = options or Options(), []
    parser = AnswerParser(model, prompt_ids, options, use)
    answer = Answer(prompt_ids, options, len(tokens), frozenset({END}), model.tokenizer.decode, sent.append, parser)
    answer.note_admission(0)
    for start, end in pairwise([0, *sorted(cuts), len(tokens)]):
        if tokens[start:end]:
            answer.take(Outcome(tokens[start:end], True, True, [], (0, 0)), 0, 0)
    answer.deliver()
    assert "".join(update.content for update in sent) == sent[-1].result.content
    return sent[-1].result


def parsed(*arguments, **keywords):
    """(reasoning, content, calls)."""
    result = answered(*arguments, **keywords)
    return result.reasoning, result.content, [(call.name, call.arguments) for call in result.tool_calls]


def job_maker(model):
    return JobMaker(
        model, SimpleNamespace(manifest=SimpleNamespace(stop_token_ids=(END,)), capabilities=Capabilities())
    )


def is_allowed(maker, model, prompt_ids, text, use, options=None):
    """Whether the grammar lets the model write this, and then stop."""
    constraint = maker(prompt_ids, options or Options(), use).constraint
    for token in [*model.tokenizer.continuation(text), END]:
        if not constraint.next_mask[token >> 3] >> (token & 7) & 1:
            return False
        constraint.advance([token])
    return True
