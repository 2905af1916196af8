"""A terse way to write a grammar in llguidance's Lark. Each method gives an expression, in which text stays text."""

import json
import re
from collections.abc import Iterable, Mapping

from dflash_trt.text.chat.tools import Json

TEXT, SPACE = "TEXT", "SPACE"
_TERMINALS = ["TEXT: /(?s:.*)/", r"SPACE: /[ \n]{1,4}/"]


class Lark:
    def __init__(self, control_tokens: Mapping[str, int]) -> None:
        self._control_tokens = control_tokens
        self._splitter = re.compile(f"({'|'.join(map(re.escape, control_tokens)) or '(?!)'})")
        self._rules: list[str] = []
        self._inner: list[Json] = []

    def markup(self, text: str) -> str:
        """Match a format's own text, in which a control token is that token."""
        # The lexer never backs up, so ` to=user` as one piece would shut out ` to=` and a tool that begins with u.
        pieces = filter(None, (part for piece in self._splitter.split(text) for part in re.split("(?<= to=)", piece)))
        return " ".join(f"<[{self._control_tokens[p]}]>" if p in self._control_tokens else literal(p) for p in pieces)

    def until(self, markup: str) -> str:
        """Match any text, and then that markup."""
        first = next(piece for piece in self._splitter.split(markup) if piece)
        if first in self._control_tokens:  # which no text can hold
            return f"{TEXT} {self.markup(markup)}"
        self._rules.append(f"rule{len(self._rules)}[lazy]: {TEXT} {literal(first)}")
        return f"rule{len(self._rules) - 1} {self.markup(markup[len(first) :])}"

    def matching(self, patterns: Iterable[str], closing: str) -> str:
        """Match text that fits all those regular expressions and does not hold `closing`, and then `closing`."""
        wanted = " & ".join(map(_regex, patterns))
        self._rules.append(f"VALUE{len(self._rules)}: {wanted} & ~({TEXT} {literal(closing.strip())} {TEXT})")
        self._rules.append(f"rule{len(self._rules)}[lazy]: VALUE{len(self._rules) - 1} {literal(closing)}")
        return f"rule{len(self._rules) - 1}"

    def named(self, expression: str) -> str:
        self._rules.append(f"rule{len(self._rules)}: {expression}")
        return f"rule{len(self._rules) - 1}"

    def inner(self, grammar: Json) -> str:
        """Embed one of llguidance's grammars, such as a JSON schema."""
        self._inner.append(grammar | {"name": f"inner{len(self._inner)}"})
        return f"@{self._inner[-1]['name']}"

    def finished(self, start: str) -> str:
        source = "\n".join([f"start: {start}", *self._rules, *_TERMINALS])
        if self._splitter.search(source + json.dumps(self._inner, ensure_ascii=False)):
            # The client's text spells a control token. llguidance would force that token, and then refuse it.
            source = '%llguidance {"no_forcing": true}\n' + source
        return json.dumps({"grammars": [{"name": "main", "lark_grammar": source}, *self._inner]})


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    """Quote a regular expression, so that none of its characters can end it early and be read as Lark."""
    escapes = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]", lambda found: escapes.get(found[0], found[0]), pattern) + "/"


def any_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"
