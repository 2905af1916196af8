"""`chat`."""

import os
import select
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from dflash_trt.base.errors import DFlashError, RequestError
from dflash_trt.base.progress import log
from dflash_trt.cli import common
from dflash_trt.cli.generate import statistics_line
from dflash_trt.text.pictures import picture_part, question_about
from dflash_trt.text.prompts import Message

if TYPE_CHECKING:
    from dflash_trt.base.options import Options
    from dflash_trt.runtime.engine import Engine

HELP = (
    "Type a message. /image FILE shows a picture with the next one, Ctrl-C stops an answer, /clear starts over, "
    "/help shows this, and /exit or Ctrl-D ends."
)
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
    options = common.request_options(flags, common.sampling_defaults(opened, flags["generation_config"]))
    opening: list[Message] = [{"role": "system", "content": system}] if system else []
    history, pictures = opening, list[dict[str, Any]]()
    with engine:
        log.info(HELP)
        for line in _typed_lines():
            if line == "/clear":
                history, pictures = opening, []
                continue
            if line in ("/help", "/?", "/image"):
                click.echo(HELP)
                continue
            if line.startswith("/image "):
                pictures += _picture_named(line.removeprefix("/image "))
                continue
            asked, pictures = [*history, question_about(pictures, line)], []
            try:
                history = [*asked, _answer(engine, asked, options)]
            except RequestError as error:
                log.warning("%s /clear starts over.", error)


def _picture_named(typed: str) -> list[dict[str, Any]]:
    """Read a file's part, or say why not. A terminal quotes the name of a file that is dropped on it."""
    try:
        return [picture_part(Path(typed.strip().strip("'\"").replace("\\ ", " ")))]
    except DFlashError as error:
        log.warning("%s", error)
        return []


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401, which gives `input` editing and history
    with suppress(EOFError):
        while (line := _typed_or_pasted().strip()) != "/exit":
            if line:
                yield line


def _typed_or_pasted() -> str:
    """Read one message. Lines that reach a terminal together are one, and from a pipe each line is its own."""
    if not sys.stdin.isatty():
        return input()
    lines = [input("> ")]
    while os.name == "posix" and select.select([sys.stdin], [], [], PASTING_S)[0]:
        lines.append(input())
    return "\n".join(lines)


def _answer(engine: "Engine", messages: list[Message], options: "Options") -> Message:
    """Print the answer, with its reasoning dimmed, and give as much as there was of it."""
    reasoning, content, result, started = "", "", None, time.perf_counter()
    with suppress(KeyboardInterrupt), engine.stream(messages, options) as stream:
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
