"""`train`."""

import time
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.cli import common
from dflash_trt.cli.common import POSITIVE
from dflash_trt.text.prompt_files import refuse_large_files
from dflash_trt.train.options import TrainOptions

ABOVE_ZERO, SHARE = click.FloatRange(0, 1e12, min_open=True), click.FloatRange(0, 1)


def _option(flag: str, kind: Any, text: str) -> common.Decorator:
    default = getattr(TrainOptions, flag.removeprefix("--").replace("-", "_"))
    return click.option(flag, type=kind, default=default, show_default=True, help=text)


@click.command()
@click.option(
    "--model", required=True, metavar="ID|DIR", help="The model to draft for, as a Hugging Face id or a folder."
)
@click.option("--prompts", required=True, multiple=True, metavar="FILE...", help="What the target is to answer.")
@click.argument("more_prompts", nargs=-1, metavar="")
@click.option("--output", required=True, type=click.Path(path_type=Path), help="The drafter's folder.")
@_option("--minutes", ABOVE_ZERO, "End within this time. Sizes that you do not give are chosen to suit it.")
@_option("--answer-minutes", ABOVE_ZERO, "Stop answering after this time.  [default: 40% of --minutes]")
@_option("--init", str, "Continue from this drafter.")
@_option("--revision", str, "The target's branch, tag or commit on the hub.")
@_option(
    "--cache-dir", click.Path(path_type=Path), "For answers and the state to resume from.  [default: OUTPUT.cache]"
)
@_option("--max-new-tokens", click.IntRange(min=2), "The longest answer.")
@_option("--max-length", POSITIVE, "The longest sequence; longer prompts are skipped.")
@_option("--features", click.Choice(["disk", "online"]), "Keep the target's features, or recompute them at every step.")
@common.prompts_format_option
@common.raw_option
@click.option("--thinking", is_flag=True, help="Have the target answer in thinking mode.")
@click.option("--use-answers", is_flag=True, help="Learn from the answers in the files, which the target gave earlier.")
@_option(
    "--kind",
    click.Choice(["dflash", "dflash2", "dspark"]),
    "The kind of drafter.  [default: dflash, or that of --init]",
)
@_option("--block-size", int, "The tokens of one pass: the newest, and the guesses after it.  [default: 16]")
@_option("--layers", POSITIVE, "The drafter's layers.  [default: 5]")
@_option("--intermediate-size", POSITIVE, "The width of each layer's MLP.  [default: the target's]")
@_option("--kv-heads", POSITIVE, "Each layer's heads of keys and values.  [default: the target's]")
@_option("--head-rank", POSITIVE, "The width of DFlash2's or DSpark's token tables.  [default: by the target's width]")
@_option("--taps", common.Numbers(0), "The target layers to read.  [default: five, evenly spread]")
@_option("--mask-token-id", int, "The token that stands where a guess goes.  [default: an unused one]")
@_option("--anchors", POSITIVE, "Blocks drawn from each sequence.")
@_option(
    "--gamma", click.FloatRange(0, min_open=True), "Loss decay along the block; inf is none.  [default: by block size]"
)
@_option("--weighting", click.Choice(["decay", "dpace"]), "Weight drafts by --gamma, or by what each adds to a round.")
@_option("--miss-weight", SHARE, "Scale a row's loss by this for each wrong draft before it.")
@_option("--distill", SHARE, "The share of the loss against the target's probabilities.")
@_option("--loss-vocab", POSITIVE, "Take the loss over this many common tokens and the batch's own.  [default: all]")
@_option("--feature-dropout", click.FloatRange(0, 0.9), "The share of feature channels dropped.")
@_option("--optimizer", click.Choice(["adamw", "soap"]), "soap learns more from few steps.")
@_option("--learning-rate", ABOVE_ZERO, "The peak of a cosine schedule.")
@_option("--weight-decay", SHARE, "Weight decay, on matrices only.")
@_option("--batch-size", POSITIVE, "Sequences a step, in each process.")
@_option("--epochs", ABOVE_ZERO, "Passes over the answers.")
@_option("--seed", click.IntRange(0, 2**32), "For the first weights, the order and the anchors.")
@_option("--save-every", POSITIVE, "Steps between checkpoints.")
@_option(
    "--dtype",
    click.Choice(["float32", "bfloat16"]),
    "The arithmetic. bfloat16 also pays on a CPU with AMX.  [default: bfloat16 on a GPU that has it]",
)
@common.threads_option
@common.config_option
def train(prompts: tuple[str, ...], more_prompts: tuple[str, ...], threads: int | None, **flags: Any) -> None:
    """Train a drafter for a target. After an interruption, the same command resumes."""
    if not_numbers := [name for name, value in flags.items() if value != value]:
        raise DFlashError(f"--{not_numbers[0].replace('_', '-')} is not a number.")
    refuse_large_files(prompts + more_prompts)

    started, context = time.monotonic(), click.get_current_context()
    given = {name for name in flags if context.get_parameter_source(name) != ParameterSource.DEFAULT}
    log.info("Loading %s.", flags["model"])
    import torch

    from dflash_trt.base.files import read_json_object
    from dflash_trt.checkpoints.checkpoint import TRAINING_RECORD
    from dflash_trt.train.run import train as run

    if threads:
        torch.set_num_threads(threads)

    history = run(TrainOptions(prompts=prompts + more_prompts, **flags), given, started)
    if history.acceptance:  # under torchrun, only the first process measures it
        log.info(
            "Wrote %s. Its held-out acceptance length is %.2f, on %d answers.",
            *(
                flags["output"],
                history.acceptance[-1][1],
                read_json_object(flags["output"] / TRAINING_RECORD)["held_out"],
            ),
        )
