"""Compiling requests' grammars, each only once, since an agent sends the same tools with every turn."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from packaging.version import Version

from dflash_trt.base.errors import RequestError
from dflash_trt.decode.masks import Constraint
from dflash_trt.text.chat.vetting import on_a_large_stack, vetted
from dflash_trt.text.tokenizer import Tokenizer

MOST_KEPT, MOST_BYTES = 32, 256 << 20
# llguidance does not say how much memory a grammar takes, and a short text may take much. So it is reckoned from the
# processor's time for compiling it, at over twice the highest rate that was measured.
BYTES_A_SECOND = 512 << 20


@dataclass(frozen=True)
class Grammar:
    source: str  # a list of llguidance's grammars, as JSON
    field: str  # of the request, for a refusal
    can_roll_back: bool
    salt: str | None  # a quick answer would tell one client that another has sent the same


@contextmanager
def refusing(field: str) -> Iterator[None]:
    """Turn the ways in which a grammar can be wrong into a refusal of that field."""
    try:
        yield
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        reason = " ".join(str(error).split())
        for_log = f"The schema or grammar in `{field}` cannot be enforced."
        raise RequestError(f"This schema or grammar cannot be enforced: {reason:.300}", field, for_log) from None


class GrammarCache:
    """The latest grammars, each at its start or else with the reason why it is refused. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: Sequence[int]) -> None:
        self._tokenizer, self._eos_ids = tokenizer, eos_ids
        self._vocabulary: Any = None
        self._kept: OrderedDict[Grammar, tuple[Constraint | str, int]] = OrderedDict()  # each with its size
        self._wrapping, self._keeping = threading.Lock(), threading.Lock()

    def __contains__(self, grammar: Grammar) -> bool:
        return grammar in self._kept

    def compiled(self, grammar: Grammar, is_unwanted: threading.Event) -> Constraint:
        """Give a grammar's start. Raise UnwantedError if it `is_unwanted` before that is done."""
        with refusing(grammar.field):
            found, size = self._kept.get(grammar) or self._compile(grammar, is_unwanted)
            if size <= MOST_BYTES:
                self._keep(grammar, found, size)
            if isinstance(found, str):
                raise ValueError(found)
        return found

    def vocabulary(self) -> Any:
        """Give the vocabulary as llguidance takes it. Wrapping takes seconds, so it waits until it is first needed."""
        from llguidance.hf import from_tokenizer

        if not self._eos_ids:
            raise ValueError("this model has no stop token to end it with")
        with self._wrapping:
            if self._vocabulary is None:
                # Before 1.7 it takes a single stop token, and TensorRT-LLM pins 0.7.29. The first ends a turn.
                takes_several = Version(version("llguidance")) >= Version("1.7")
                stops: Any = self._eos_ids if takes_several else self._eos_ids[0]
                self._vocabulary = from_tokenizer(self._tokenizer.backend, self._tokenizer.vocab_size, stops)
        return self._vocabulary

    def _keep(self, grammar: Grammar, found: Constraint | str, size: int) -> None:
        with self._keeping:
            self._kept[grammar] = found, size
            self._kept.move_to_end(grammar)
            while len(self._kept) > MOST_KEPT or sum(entry[1] for entry in self._kept.values()) > MOST_BYTES:
                self._kept.popitem(last=False)

    def _compile(self, grammar: Grammar, is_unwanted: threading.Event) -> tuple[Constraint | str, int]:
        """Give a grammar's start or the reason why it is refused, and about how many bytes keeping that takes."""
        from llguidance import LLMatcher

        try:
            source = vetted(grammar.source, is_unwanted)
        except ValueError as error:
            return str(error)[:1000], len(grammar.source)
        vocabulary = self.vocabulary()
        matcher, seconds = on_a_large_stack(  # whose thread is new, so all its time is for this
            lambda: (LLMatcher(vocabulary, source, log_level=0), time.thread_time())
        )
        if matcher.is_error():
            return str(matcher.get_error())[:1000], len(grammar.source)
        start = Constraint(matcher, self._tokenizer.vocab_size, grammar.can_roll_back)
        return start.error or start, len(grammar.source) + (0 if start.error else int(seconds * BYTES_A_SECOND))
