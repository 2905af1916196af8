"""`chat`."""

import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from dflash_trt.base.errors import RequestError
from dflash_trt.base.progress import log
from dflash_trt.cli import common
from dflash_trt.cli.generate import statistics_line
from dflash_trt.text.prompts import Message

if TYPE_CHECKING:
    from dflash_trt.base.options import Options
    from dflash_trt.runtime.engine import Engine


@click.command()
@common.model_argument
@click.option("--system", metavar="TEXT", help="A system message to begin with.")
@click.option(
    "--max-new-tokens", type=common.POSITIVE, help="The longest answer.  [default: until the context is full]"
)
@common.sampling_options
@common.generation_config_option
@common.runtime_options
def chat(bundle: str, system: str | None, **flags: Any) -> None:
    """Talk to a model in the terminal.

    MODEL is a Hugging Face id or a checkpoint's folder. BUNDLE is a folder that `export` wrote.
    """
    opened, engine = common.start(bundle, flags)
    options = common.request_options(flags, common.sampling_defaults(bundle, opened, flags["generation_config"]))
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    history = opening
    with engine:
        log.info("Type a message. Ctrl-C stops an answer, /clear starts over, and /exit or Ctrl-D ends.")
        for line in _typed_lines():
            if line == "/clear":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, _answer(engine, asked, options)]
            except RequestError as error:
                log.warning("%s /clear starts over.", error)


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401, which gives `input` editing and history
    with suppress(EOFError):
        while (line := input("> " if sys.stdin.isatty() else "").strip()) != "/exit":
            if line:
                yield line


def _answer(engine: "Engine", messages: list[Message], options: "Options") -> Message:
    """Print the answer, with its reasoning dimmed, and give as much as there was of it."""
    from dflash_trt.text.chat.parsing import AnswerParser, Text
    from dflash_trt.text.chat.tools import NO_TOOLS

    template = engine.template_defaults | dict(options.chat_template_kwargs or {})
    ids, started = engine.chat.encode(messages, (), template, keep_text=True), time.perf_counter()
    texts, results = {"reasoning": "", "content": ""}, []
    with suppress(KeyboardInterrupt), engine.stream(ids, options) as stream:
        parser = AnswerParser(engine.chat, ids, options, NO_TOOLS, engine.job(ids, options).stop_ids)
        for update in stream:
            results += [update.result] if update.result else []
            for part in parser.push(
                update.token_ids, update.text, update.result.finish_reason if update.result else None
            ):
                assert isinstance(part, Text)
                gap = "\n" * (part.kind == "content" and bool(texts["reasoning"]) and not texts["content"])
                click.secho(gap + common.printable(part.text), dim=part.kind == "reasoning", nl=False)
                texts[part.kind] += part.text
    click.echo()
    if results:
        log.info("(%s)", statistics_line(results, time.perf_counter() - started))
    thought = {"reasoning_content": texts["reasoning"]} if texts["reasoning"] else {}
    return {"role": "assistant", "content": texts["content"], **thought}
