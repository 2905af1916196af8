"""Flags and output that several commands share."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from dflash_trt.base.errors import DFlashError, RequestError
from dflash_trt.base.files import read_text
from dflash_trt.base.progress import log, visible
from dflash_trt.quant.kinds import QUANTIZE_CHOICES
from dflash_trt.text.prompts import Entry

if TYPE_CHECKING:
    from dflash_trt.base.options import Options
    from dflash_trt.bundle.manifest import Bundle
    from dflash_trt.runtime.engine import Engine
    from dflash_trt.runtime.loading import Models

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Decorator = Callable[[Any], Any]
POSITIVE = click.IntRange(min=1)
MAX_CONFIG_BYTES = 1 << 20
MOST_RESTARTS, _RESTARTS = 4, "_DFLASH_TRT_RESTARTS"
# Nothing that a model says may move the cursor or retitle the terminal.
_CONTROL_CHARACTERS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {0x09, 0x0A}, "\ufffd")


class Numbers(click.ParamType):  # type: ignore[type-arg]
    name = "N,N,..."

    def __init__(self, low: int) -> None:
        self._item = click.IntRange(min=low)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, ...]:
        items: Sequence[Any] = value if isinstance(value, list | tuple) else str(value).split(",")
        return tuple(self._item.convert(item, param, ctx) for item in items)


def _read_config(ctx: click.Context, _param: click.Parameter, path: Path | None) -> None:
    """Take defaults from a TOML file: its top-level keys, then its table named after the command."""
    if path is None:
        return
    try:
        document = tomllib.loads(read_text(path, MAX_CONFIG_BYTES))
    except (ValueError, RecursionError) as error:
        raise DFlashError(f"{path}: not valid TOML ({str(error)[:120]}).") from None
    tables = {key: value for key, value in document.items() if isinstance(value, dict)}
    commands = getattr(ctx.find_root().command, "commands", {})
    if unknown := tables.keys() - commands.keys():
        raise DFlashError(f"{path}: the table [{min(unknown)}] names no command. Use one of {', '.join(commands)}.")
    values = {key: value for key, value in document.items() if key not in tables}
    values |= tables.get(str(ctx.command.name), {})
    if not values:
        raise DFlashError(f"{path} has no settings for `{ctx.command.name}`. Is it meant for another command?")
    flags = {p.opts[0].lstrip("-"): p for p in ctx.command.params if p.name != "config"}
    flags = ({"model": flags["bundle"]} if "bundle" in flags else {}) | flags
    opposites = {opposite.lstrip("-"): name for name, p in flags.items() for opposite in p.secondary_opts}
    ctx.default_map = {}
    for key, value in values.items():
        name = key.replace("_", "-")
        if name in opposites and isinstance(value, bool):
            name, value = opposites[name], not value
        if (flag := flags.get(name)) is None:
            raise DFlashError(f"{path}: `{key}` is not a flag of `{ctx.command.name}`. See its --help.")
        # As text, so that a file's value is checked exactly as a typed one is.
        items = [str(item) for item in value] if isinstance(value, list) else [str(value)]
        if isinstance(value, list) and not (flag.multiple or isinstance(flag.type, Numbers)):
            raise DFlashError(f"{path}: `{key}` takes one value, not a list.")
        ctx.default_map[str(flag.name)] = items if flag.multiple else ",".join(items)


def stacked(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def choice_option(flag: str, choices: list[str], text: str) -> Decorator:
    """Make a flag that takes one of the choices, and by default the first."""
    return click.option(flag, type=click.Choice(choices), default=choices[0], show_default=True, help=text)


bundle_argument = click.argument("bundle", type=click.Path(path_type=Path))
revision_options = stacked(
    click.option("--revision", help="The model's branch, tag or commit on the hub."),
    click.option("--draft-revision", help="The drafter's branch, tag or commit on the hub."),
)
variant_options = stacked(
    click.option(
        "--draft-window",
        type=click.IntRange(min=0),
        metavar="N",
        help="The drafter sees at most the last N tokens; 0 adds no window.  [default: as many as suit its training]",
    ),
    click.option("--language-model-only", is_flag=True, help="Leave the vision tower out, and take no pictures."),
)
threads_option = click.option("--threads", type=POSITIVE, help="CPU threads.  [default: all cores]")
model_argument = stacked(
    click.argument("bundle", metavar="MODEL|BUNDLE", type=click.Path()),
    click.option(
        "--draft",
        metavar="ID|DIR|mtp",
        help="The drafter for a MODEL, mtp for its own head, or none for lookup alone.  [default: a known one, or mtp]",
    ),
    click.option(
        "--quantize",
        type=click.Choice(QUANTIZE_CHOICES),
        help="Quantise a MODEL's weights. `none` leaves even the drafter of a quantised one as it is.",
    ),
    revision_options,
    variant_options,
)
config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    callback=_read_config,
    is_eager=True,
    expose_value=False,
    help="A TOML file of defaults for these flags.",
)
limit_options = stacked(
    click.option(
        "--max-model-len",
        type=POSITIVE,
        help="The most tokens of prompt and answer together.  "
        "[default: what fits, for a MODEL; what the engines were built for; else 4096]",
    ),
    click.option(
        "--max-num-seqs",
        type=POSITIVE,
        help="How many requests are answered at once.  "
        "[default: 1; to serve or build, what fits for a MODEL, what the engines were built for, or else 8]",
    ),
    click.option(
        "--max-total-tokens",
        type=POSITIVE,
        help="The tokens that the cache holds for all requests together.  "
        "[default: what fits, for a MODEL; else the whole length for each]",
    ),
    choice_option(
        "--kv-cache-dtype",
        ["auto", "int8"],
        "int8 halves the cache. auto is the model's own type, unless a MODEL would then get under 65,536 tokens.",
    ),
    click.option(
        "--tensor-parallel-size", type=POSITIVE, default=1, show_default=True, help="How many GPUs share the model."
    ),
)
backend_option = choice_option(
    "--backend",
    ["auto", "tensorrt", "trtllm", "onnxruntime", "torch"],
    "What runs the model. auto takes engines that fit the GPU, else torch on it, and ONNX Runtime on a CPU.",
)
runtime_options = stacked(
    backend_option,
    choice_option(
        "--speculation",
        ["auto", "chain", "tree", "off"],
        "A chain checks one guess at the next tokens, and a tree several. auto picks the fastest for each round.",
    ),
    click.option(
        "--verify-rows",
        type=POSITIVE,
        help="The tokens in a fixed chain or tree.  [default: the drafter's block, or 16]",
    ),
    click.option(
        "--lookup/--no-lookup",
        default=None,
        help="Also draft by repeating the request's own text.  [default: with auto, or if there is no drafter]",
    ),
    limit_options,
    click.option(
        "--chat-template",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="A Jinja template to use in place of the model's own.",
    ),
    threads_option,
    click.option("--cuda-graphs/--no-cuda-graphs", default=True, help="Replay rounds as CUDA graphs on a GPU."),
    click.option(
        "--quantize-activations",
        is_flag=True,
        help="Let a quantised model's products round their inputs to 8 bits where that is faster. It changes the text.",
    ),
    config_option,
)
prompts_format_option = click.option(
    "--prompts-format",
    type=click.Choice(["text", "csv", "json"]),
    help="How to read --prompts; text is one prompt a line.  [default: by the file's name, or else its content]",
)
raw_option = click.option("--raw", is_flag=True, help="Use text as it is, without the chat template.")
thinking_option = click.option(
    "--thinking/--no-thinking",
    default=None,
    help="Whether a reasoning model thinks first.  [default: as its drafter was trained, or as its template has it]",
)
generation_config_option = choice_option(
    "--generation-config", ["auto", "none"], "auto samples as the checkpoint says, and none is greedy."
)
sampling_options = stacked(
    click.option(
        "--temperature",
        type=float,
        default=0.0,
        help="0 is greedy.  [default: 0, or 1 with --top-p, --top-k or --min-p]",
    ),
    click.option("--top-p", type=float, default=1.0, help="Sample from the likeliest tokens that add up to this."),
    click.option("--top-k", type=int, default=0, help="Sample from this many of the likeliest tokens."),
    click.option(
        "--min-p", type=float, default=0.0, help="Leave out tokens under this share of the best one's chance."
    ),
    click.option("--seed", type=int, help="The same seed gives the same text."),
    thinking_option,
)


def open_models(source: str | Path, flags: dict[str, Any], default_num_seqs: int) -> "Models":
    from dflash_trt.startup import launch, preparing
    from dflash_trt.startup.args import EngineArgs

    args = EngineArgs.from_flags(flags, default_num_seqs=default_num_seqs)
    with _restarting_if_spoiled():
        return launch.open_models(preparing.bundle_for(source, args), args)


def start(source: str | Path, flags: dict[str, Any], **others: Any) -> tuple["Bundle", "Engine"]:
    from dflash_trt.startup import launch, preparing
    from dflash_trt.startup.args import EngineArgs

    args = EngineArgs.from_flags(flags, **others)
    bundle = preparing.bundle_for(source, args)
    with _restarting_if_spoiled():
        return bundle, launch.start_engine(bundle, args)


@contextmanager
def _restarting_if_spoiled() -> Iterator[None]:
    """Run the command again in a new process after a GPU fault or a failed capture, to leave the culprit out."""
    from dflash_trt.base.device import CaptureError, has_faulted

    restarts, prompts = int(os.environ.get(_RESTARTS, 0)), click.get_current_context().params.get("prompts") or ()
    is_from_files = all(Path(path).is_file() for path in ([prompts] if isinstance(prompts, str) else prompts))
    can_restart = restarts < MOST_RESTARTS and is_from_files  # since a pipe has been read already
    try:
        yield
    finally:
        if can_restart and (CaptureError.has_occurred or has_faulted()):
            log.warning("Starting again in a new process, since CUDA's state is spoiled.")
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_RESTARTS: str(restarts + 1)})


def sampling_defaults(bundle: "Bundle", generation_config: str) -> dict[str, Any]:
    from dflash_trt.runtime.generation_config import checkpoints_sampling

    return checkpoints_sampling(bundle) if generation_config == "auto" else {}


def template_options(flags: dict[str, Any]) -> dict[str, Any]:
    return {} if flags["thinking"] is None else {"enable_thinking": flags["thinking"]}


def request_options(flags: dict[str, Any], defaults: dict[str, Any] | None = None) -> "Options":
    from dflash_trt.base.options import Options
    from dflash_trt.runtime.generation_config import with_sampling_defaults

    source_of = click.get_current_context().get_parameter_source
    sampling = ("temperature", "top_p", "top_k", "min_p")
    given = {name: flags[name] for name in sampling if source_of(name) != ParameterSource.DEFAULT}
    given |= {name: flags.get(name) for name in ("max_new_tokens", "seed", "stop", "raw", "regex", "json_schema")}
    given["chat_template_kwargs"] = template_options(flags) or None
    return Options(**with_sampling_defaults(given, defaults or {}))


def encode_all(engine: "Engine", entries: Iterable[Entry], options: "Options") -> list[list[int]]:
    """Encode all prompts, so that each is checked before any is answered."""
    encoded = []
    for entry in entries:
        try:
            template_kwargs = entry.template_options(options.chat_template_kwargs)
            encoded.append(engine.encode(entry.prompt, replace(options, chat_template_kwargs=template_kwargs)))
        except RequestError as error:
            raise DFlashError(f"{entry.origin}: {error}" if entry.origin else str(error)) from None
    return encoded


def printable(text: str) -> str:
    return text.replace("\r", "").translate(_CONTROL_CHARACTERS) if sys.stdout.isatty() else text


def print_table(title: str, header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    listed = [[Text(visible(str(cell))) for cell in row] for row in rows]  # Text is never read as markup
    columns = [Column(name, overflow="fold") for name in header or [""] * len(listed[0])]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_header=bool(header), show_edge=False, pad_edge=False)
    for row in listed:
        table.add_row(*row)
    console = Console(width=None if sys.stdout.isatty() else 200)
    console.print(Text(visible(title), style="bold"))
    console.print(table)
    console.print()
