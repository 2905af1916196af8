"""The grammar of a whole answer: its reasoning, and then calls, constrained text, or either."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from dflash_trt.text.chat.formats import SPACED_AS_TEMPLATES, Format, Llama
from dflash_trt.text.chat.lark import SPACE, TEXT, Lark, any_of, literal
from dflash_trt.text.chat.schemas import respelt
from dflash_trt.text.chat.tools import Json, ToolUse

# Without a limit, a model that is unsure can write spaces until it runs out of tokens.
_JSON_OPTIONS = {"whitespace_pattern": r"[\x20\x0A]{1,24}"}


@dataclass(frozen=True)
class Opening:
    """How the prompt leaves the answer's beginning."""

    is_reasoning: bool = False
    may_reason: bool = False


def constraint(
    schema: Json | None, regex: str | None, choice: Sequence[str] | None, grammar: str | None
) -> Json | None:
    """Turn whichever constraint is given into one of llguidance's grammars."""
    from llguidance import grammar_from

    if schema is not None:
        return {"json_schema": respelt(schema) | {"x-guidance": _JSON_OPTIONS}}
    if choice is not None:
        # As one terminal, since the parser takes only 2,000 alternatives at a place.
        return {"lark_grammar": f"start: CHOICE\nCHOICE: {any_of(map(literal, choice))}"}
    if regex is not None:
        return dict(json.loads(grammar_from("regex", regex))["grammars"][0])
    return None if grammar is None else {"text": grammar}  # converting that can be dear, and is left to `vetted`


def whole_answer(g: Lark, format: Format, opening: Opening, answer: Json | None, use: ToolUse) -> str:
    """Give an answer's grammar. It covers the reasoning, so nothing is switched on when that ends within a round."""
    start, closing = format.reasoning
    reasoning = ""
    if opening.is_reasoning:
        reasoning = f"{g.until(closing)} {SPACE}? "
    elif opening.may_reason:
        reasoning = f"({g.markup(start)} {g.until(closing)} {'' if format.answer_opening else SPACE + '?'})? "
    return g.finished(reasoning + _body(g, format, answer, use))


def _body(g: Lark, format: Format, answer: Json | None, use: ToolUse) -> str:
    answer_opening = g.markup(format.answer_opening or "")
    if not use.callable:
        assert answer is not None
        return f"{answer_opening} {g.inner(answer)}"

    rest = g.named(format.after_opening(g, use.callable, use.parallel))
    opening, may_repeat = g.markup(format.call_opening), use.parallel and format.between_calls
    more = f" ({format.between_calls} {opening} {rest})*" if may_repeat else ""
    calls = f"{opening} {rest}{more}"
    if use.required:
        return calls
    if answer is not None:
        if isinstance(format, Llama) and "json_schema" in answer:  # it must be lexed as a call is, until they part
            answer = {"json_schema": answer["json_schema"] | {"x-guidance": SPACED_AS_TEMPLATES}}
        return any_of([calls, f"{answer_opening} {g.inner(answer)}"])
    if isinstance(format, Llama):
        return any_of([calls, r"/[^{](?s:.*)/"])
    if format.answer_opening:
        return any_of([calls, f"{answer_opening} {TEXT}"])
    text_and_opening = any_of(map(g.until, (format.call_opening, *format.misspelt_call_openings)))
    return any_of([f"{text_and_opening} {rest}{more}", TEXT])
