"""`generate`."""

import json
import time
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import click

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import parse_json, read_text
from dflash_trt.base.progress import log
from dflash_trt.cli import common
from dflash_trt.text.pictures import picture_part, question_about
from dflash_trt.text.prompt_files import read_prompts
from dflash_trt.text.prompts import Entry, Prompt

if TYPE_CHECKING:
    from dflash_trt.runtime.answer import Result

MAX_SCHEMA_BYTES = 1 << 20


def read_schema(path: Path) -> dict[str, Any]:
    schema = parse_json(read_text(path, MAX_SCHEMA_BYTES), path)
    if not isinstance(schema, dict):
        raise DFlashError(f'{path} is not a JSON schema. It should be an object, such as {{"type": "integer"}}.')
    # A request's `response_format`, or a part of it. As a schema it would allow anything.
    wrapped = schema.get("json_schema", schema)
    return wrapped["schema"] if isinstance(wrapped, dict) and isinstance(wrapped.get("schema"), dict) else schema


@click.command()
@common.model_argument
@click.argument("prompt", required=False)
@click.option(
    "--image",
    multiple=True,
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Show a picture before the PROMPT. May be repeated.",
)
@click.option("--prompts", metavar="FILE", help="Answer every prompt in a file, or in standard input for -.")
@common.prompts_format_option
@click.option("--max-new-tokens", type=common.POSITIVE, default=512, show_default=True, help="The longest answer.")
@click.option("--stop", multiple=True, help="End at this text. May be repeated.")
@click.option(
    "--json-schema",
    metavar="FILE",
    type=click.Path(path_type=Path),
    callback=lambda _context, _flag, path: path and read_schema(path),
    help="Answer with JSON that is valid under the schema in this file.",
)
@click.option("--regex", metavar="PATTERN", help="Answer with text that matches this regular expression.")
@common.sampling_options
@common.raw_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object for each prompt.")
@common.runtime_options
def generate(bundle: str, prompt: str | None, prompts: str | None, as_json: bool, **flags: Any) -> None:
    """Answer a prompt, streaming the text.

    MODEL is a Hugging Face id or a checkpoint's folder. BUNDLE is a folder that `export` wrote.
    """
    configured = (click.get_current_context().default_map or {}).get("bundle", bundle)
    if prompt is None and prompts is None and configured != bundle:  # the only argument is then the prompt
        bundle, prompt = configured, bundle
    if (prompt is None) == (prompts is None):
        raise click.UsageError("Give either a PROMPT or --prompts FILE.")
    if flags["image"] and (prompt is None or flags["raw"]):
        raise click.UsageError("--image goes with a PROMPT, and not with --prompts or --raw.")
    typed: Prompt = (
        [question_about(list(map(picture_part, flags["image"])), prompt or "")] if flags["image"] else prompt or ""
    )
    entries = read_prompts(prompts, flags["prompts_format"]) if prompts is not None else [Entry(typed, "")]
    if longer := [entry.origin for entry in entries if entry.later_turns]:
        log.warning("%s has several turns. Only the first of each record is answered.", longer[0])
    options = common.request_options(flags)
    _, engine = common.start(bundle, flags)
    with engine:
        encoded = common.encode_all(engine, entries, options)
        started, results = time.perf_counter(), []
        for stream in engine.streams(encoded, options):
            if not as_json:
                for update in stream:
                    click.echo(common.printable(update.text), nl=False, color=True)
            results.append(stream.result())
            click.echo(json.dumps(_as_json(results[-1])) if as_json else "")
        log.info("%s", statistics_line(results, time.perf_counter() - started))


def _as_json(result: "Result") -> dict[str, Any]:
    fields = {name: getattr(result, name) for name in ("prompt_ids", "token_ids", "text", "finish_reason", "rounds")}
    return fields | {"timings": {"prefill_s": result.timings.prefill_s, "decode_s": result.timings.decode_s}}


def statistics_line(results: list["Result"], seconds: float) -> str:
    tokens = sum(len(result.token_ids) for result in results)
    first = fmean(result.timings.prefill_s for result in results)
    cut = sum(result.finish_reason == "length" for result in results)
    answers = f"{cut} of {len(results)} answers " if len(results) > 1 else ""
    return (
        f"{tokens} tokens in {seconds:.2f} s ({tokens / seconds:.1f} a second), the first after {first * 1e3:.0f} ms; "
        f"acceptance length {fmean(result.acceptance_length for result in results):.2f}"
        + (f"; {answers}cut off at the token limit" if cut else "")
    )
