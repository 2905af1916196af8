"""A byte-level tokenizer with any family's template and control tokens, and ways to read and constrain its answers."""

from types import SimpleNamespace

from dflash_trt import Options
from dflash_trt.backends.abilities import Abilities
from dflash_trt.runtime.jobs import JobMaker
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.chat.parsing import AnswerParser, Text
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


def parsed(model, prompt_ids, text, use, options=None, cuts=(), ending="stop"):
    """(reasoning, content, calls), when the answer's tokens come in pieces that end at `cuts`."""
    parser = AnswerParser(model, prompt_ids, options or Options(), use, {END})
    tokens = model.tokenizer.continuation(text) + [END] * (ending == "stop")
    edges, parts = [0, *sorted(cuts), len(tokens)], []
    for number in range(1, len(edges)):
        parts += parser.push(
            tokens[edges[number - 1] : edges[number]], "", ending if number == len(edges) - 1 else None
        )
    texts = [
        "".join(p.text for p in parts if isinstance(p, Text) and p.kind == kind) for kind in ("reasoning", "content")
    ]
    return *texts, [(part.name, part.arguments) for part in parts if not isinstance(part, Text)]


def job_maker(model):
    return JobMaker(model, SimpleNamespace(manifest=SimpleNamespace(stop_token_ids=(END,)), abilities=Abilities()))


def is_allowed(maker, model, prompt_ids, text, use, options=None):
    """Whether the grammar lets the model write this, and then stop."""
    constraint = maker(prompt_ids, options or Options(), use).constraint
    for token in [*model.tokenizer.continuation(text), END]:
        if not constraint.next_mask[token >> 3] >> (token & 7) & 1:
            return False
        constraint.advance([token])
    return True
