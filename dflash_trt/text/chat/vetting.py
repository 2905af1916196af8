"""Trying a client's grammar in a process of its own, which can be ended when it takes too long or its client leaves.

The process reads a grammar from standard input, and writes it back as llguidance takes it, or else why it is refused.
"""

import faulthandler
import json
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import psutil

from dflash_trt.base.errors import UnwantedError
from dflash_trt.text.chat.depth import require_shallow, require_shallow_gbnf

SHORT = 4096  # characters. For so few, llguidance's own limits keep the work short
MOST_SECONDS, MOST_BYTES = 3, 256 << 20  # of the processor's time, and of memory
# An overflow in native code would end the process. This is enough for any chain of references that fits the limit on
# length, even one of a kind that `require_shallow` does not follow. Only the pages that are touched take memory.
COMPILING_STACK_BYTES = 256 << 20
_LONGEST_LIFE_S = 120  # in case its parent is killed
_SIZING_STACK = threading.Lock()
Value = TypeVar("Value")


def vetted(source: str, is_unwanted: threading.Event) -> str:
    """Give a list of grammars as llguidance takes it. Raise ValueError if compiling it would be too dear."""
    if len(source) <= SHORT:
        return _converted(source)
    command, pipe, root = [sys.executable, "-m", __name__], subprocess.PIPE, Path(__file__).parents[3]
    child = psutil.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, cwd=root)
    with child, ThreadPoolExecutor(1) as thread:
        try:
            talk = thread.submit(child.communicate, source.encode())
            while not wait([talk], timeout=0.02).done and not _is_too_dear(child):
                if is_unwanted.is_set():
                    raise UnwantedError
        finally:
            with suppress(psutil.NoSuchProcess):
                child.kill()
    try:
        verdict = json.loads(talk.result()[0])
    except ValueError:
        raise ValueError(f"it takes over {MOST_SECONDS} s or {MOST_BYTES >> 20} MiB to compile. Simplify it.") from None
    if "refusal" in verdict:
        raise ValueError(verdict["refusal"])
    return str(verdict["source"])


def on_a_large_stack(work: Callable[[], Value]) -> Value:
    with ThreadPoolExecutor(1) as thread, _SIZING_STACK:
        usual = threading.stack_size(COMPILING_STACK_BYTES)
        try:
            done = thread.submit(work)
        finally:
            threading.stack_size(usual)
    return done.result()


def _is_too_dear(child: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(sum(child.cpu_times()[:2]) > MOST_SECONDS or child.memory_info().rss > MOST_BYTES)
    return False


def _converted(source: str) -> str:
    """Turn each `text` among the grammars, which is GBNF or Lark, into Lark. Refuse any that nests too deeply."""
    from llguidance import grammar_from

    grammars = json.loads(source)["grammars"]
    for grammar in grammars:
        if (text := grammar.pop("text", None)) is not None:
            require_shallow_gbnf(text)
            lark = grammar_from("grammar", text)
            grammar |= json.loads(lark)["grammars"][0] if lark.startswith("{") else {"lark_grammar": lark}
    require_shallow(converted := json.dumps({"grammars": grammars}))
    return converted


def _verdict(source: str) -> dict[str, str]:
    from llguidance import LLMatcher

    try:
        converted = _converted(source)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        return {"refusal": str(error)}
    # Only its cost counts. Whether it is valid depends on the vocabulary, which is not here.
    on_a_large_stack(partial(LLMatcher.validate_grammar, converted))
    return {"source": converted}


if __name__ == "__main__":
    faulthandler.dump_traceback_later(_LONGEST_LIFE_S, exit=True)
    print(json.dumps(_verdict(sys.stdin.read())))
