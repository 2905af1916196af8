"""The `dflash-trt` command."""

import errno
import gc
import logging
import os
import signal
import sys
from typing import Any

import click

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log, visible
from dflash_trt.base.versions import VERSION
from dflash_trt.cli import bench, bundles, cache, chat, demo, doctor, generate, inspect, serve, train


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # in the order of use

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. A user's mistake gets a message, and a bug keeps its traceback."""
        try:
            return super().invoke(ctx)
        except DFlashError as error:
            raise click.ClickException(visible(str(error))) from None
        except OSError as error:
            if error.errno == errno.EPIPE or not error.filename:
                raise
            raise click.ClickException(
                f"{visible(str(error.filename))}: {error.strerror}. Check the path and its permissions."
            ) from None


class Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(("Warning: " if record.levelno == logging.WARNING else "") + visible(self.format(record)), err=True)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(VERSION, prog_name="dflash-trt")
@click.option("-q", "--quiet", is_flag=True, help="Show no progress or notes, only results and warnings.")
@click.option("-v", "--verbose", is_flag=True, help="Also show TensorRT's own warnings.")
def cli(quiet: bool, verbose: bool) -> None:
    """Run language models sooner, with DFlash speculative decoding on TensorRT.

    To begin, try `dflash-trt serve HuggingFaceTB/SmolLM2-135M-Instruct`, which needs no GPU.
    """
    log.handlers = [Notes()]
    log.setLevel(logging.WARNING if quiet else logging.DEBUG if verbose else logging.INFO)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if quiet or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


for command in (
    *(serve.serve, chat.chat, generate.generate, bench.bench, demo.demo, inspect.inspect, doctor.doctor),
    *(cache.cache, bundles.export, bundles.build, bundles.verify, train.train),
):
    cli.add_command(command)


def main() -> None:
    gc.set_threshold(50_000, 20, 100)  # with torch and Transformers loaded, each full collection takes half a second
    # Ending by an exception lets half-written output be cleared away.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")  # a model can write what the terminal's encoding cannot
    cli(prog_name="dflash-trt")
