"""`chat`."""

import os
import select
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

HELP = "Type a message. Ctrl-C stops an answer, /clear starts over, /help shows this, and /exit or Ctrl-D ends."
PASTING_S = 0.02  # nobody types the next line so soon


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
        log.info(HELP)
        for line in _typed_lines():
            if line == "/clear":
                history = opening
                continue
            if line in ("/help", "/?"):
                click.echo(HELP)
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
        while (line := _typed_or_pasted().strip()) != "/exit":
            if line:
                yield line


def _typed_or_pasted() -> str:
    """Lines that reach a terminal together are one message. From a pipe, each is a message of its own."""
    if not sys.stdin.isatty():
        return input()
    lines = [input("> ")]
    while os.name == "posix" and select.select([sys.stdin], [], [], PASTING_S)[0]:
        lines.append(input())
    return "\n".join(lines)


def _answer(engine: "Engine", messages: list[Message], options: "Options") -> Message:
    """Print the answer, with its reasoning dimmed, and give as much as there was of it."""
    template = engine.template_defaults | dict(options.chat_template_kwargs or {})
    ids, started = engine.chat.encode(messages, (), template, keep_text=True), time.perf_counter()
    reasoning, content, result = "", "", None
    with suppress(KeyboardInterrupt), engine.stream(ids, options) as stream:
        for update in stream:
            reasoning, result = reasoning + update.reasoning, update.result
            click.secho(common.printable(update.reasoning), dim=True, nl=False)
            gap = "\n" * bool(reasoning and update.content and not content)
            click.echo(gap + common.printable(update.content), nl=False)
            content += update.content
    click.echo()
    if result:
        log.info("(%s)", statistics_line([result], time.perf_counter() - started))
    return {"role": "assistant", "content": content} | ({"reasoning_content": reasoning} if reasoning else {})
