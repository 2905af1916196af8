"""`demo`."""

import shlex
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import cache_folder
from dflash_trt.base.progress import log
from dflash_trt.checkpoints.known import SHIPPED_DRAFTER
from dflash_trt.cli import common
from dflash_trt.cli.generate import statistics_line
from dflash_trt.text.prompts import Entry

if TYPE_CHECKING:
    from dflash_trt.runtime.loading import Models

TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"
DRAFTER = SHIPPED_DRAFTER
QUESTIONS = (
    "A baker makes 24 rolls in the morning and 18 rolls in the afternoon. She sells 30 rolls. How many rolls are left?",
    "Tom buys 3 notebooks for $4 each and a pen for $2. He pays with a $20 bill. How much change does he get?",
)
NEXT_STEPS = """\
On a GPU with 24 GB, this serves a 27B model to your coding agent:

  dflash-trt serve RedHatAI/Qwen3.8-27B-INT4"""


@click.command()
@click.option(
    "--output", type=click.Path(path_type=Path), help="Where to keep the bundle.  [default: the user's cache]"
)
@click.option("--prompt", default=QUESTIONS[0], help="What to ask.")
def demo(output: Path | None, prompt: str) -> None:
    """Watch speculation on a small model, and compare it with Transformers. Needs no GPU."""
    from dflash_trt.base.options import Options
    from dflash_trt.bench import report, run

    folder = output or cache_folder() / "demo"
    models = _prepare(folder)
    with models.start() as engine:
        click.secho(f"\n{common.printable(prompt)}\n", bold=True)
        started = time.perf_counter()
        stream = engine.stream(prompt, Options(max_new_tokens=160))
        for update in stream:
            # A round's last token is the target's own. Those before it are accepted drafts.
            drafts = update.text.removesuffix(models.tokenizer.decode(update.token_ids[-1:]))
            click.secho(common.printable(drafts), fg="green", nl=False)
            click.echo(common.printable(update.text[len(drafts) :]), nl=False)
        click.echo(f"\n\n{click.style('Green', fg='green')} tokens are drafts that the target accepted.")
        click.echo(statistics_line([stream.result()], time.perf_counter() - started) + "\n")

    questions = {"Two questions": [Entry(question, "") for question in QUESTIONS]}
    settings = run.Settings(Options(max_new_tokens=64), baselines=["transformers"], profile=False)
    results = run.benchmark(models, questions, settings)
    common.print_table(*report.tables(results)[0])
    click.echo(f'Ask your own: dflash-trt generate {shlex.quote(str(folder))} "Hello"\n\n{NEXT_STEPS}')


def _prepare(folder: Path) -> "Models":
    """Export and build what is not there yet."""
    from dflash_trt.api import export_bundle
    from dflash_trt.bundle.manifest import Bundle, is_bundle
    from dflash_trt.startup.args import EngineArgs
    from dflash_trt.startup.launch import open_models

    if not is_bundle(folder):
        log.info("Fetching %s (270 MB) and exporting it with the drafter that comes with dflash-trt.", TARGET)
        export_bundle(TARGET, DRAFTER, folder)
    elif Bundle.open(folder).manifest.target_source.name == TARGET:
        log.info("Reusing the bundle in %s.", folder)
    else:
        raise DFlashError(f"{folder} is a bundle of another model. Give --output a new folder.")
    return open_models(replace(Bundle.open(folder), is_managed=True), EngineArgs(max_num_seqs=1))
