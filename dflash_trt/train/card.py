"""What a trained drafter says about itself: the model card, the curves and their numbers."""

import dataclasses
import re
import shlex
import shutil
from pathlib import Path
from typing import Any

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import read_json_object, sha256, write_json
from dflash_trt.base.progress import log, visible
from dflash_trt.checkpoints.checkpoint import TRAINING_RECORD
from dflash_trt.checkpoints.known import SHIPPED_DRAFTER
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.train.loop import History
from dflash_trt.train.options import TrainOptions

CARD = "README.md"


@dataclasses.dataclass(frozen=True)
class DataSummary:
    target: str
    target_revision: str | None
    answers: int
    answer_tokens: int
    held_out: int
    answer_seconds: float


def command_line(options: TrainOptions, target: str) -> str:
    """Give the command that repeats the run, from the same working directory."""
    model = options.model if _is_shareable(options.model) else target
    words = ["dflash-trt", "train", "--model", model, "--prompts", *map(_shared, options.prompts)]
    for option in dataclasses.fields(options):
        value = getattr(options, option.name)
        if option.name in ("model", "prompts", "cache_dir") or value == option.default:
            continue
        words.append(f"--{option.name.replace('_', '-')}")
        if isinstance(value, tuple):
            words.append(",".join(map(str, value)))
        elif option.name in ("output", "init"):
            words.append(_shared(value))
        elif value is not True:
            words.append(f"{value:g}" if isinstance(value, float) else str(value))
    return shlex.join(words)


def _is_shareable(name: str | Path) -> bool:
    """Whether a path or a hub id tells nothing of the folders around the working directory."""
    path = Path(name).expanduser()
    return not path.is_absolute() and ".." not in path.parts


def _shared(name: str | Path) -> str:
    """Give a path as it was typed, or else its last part. That also finds the shipped drafter, in any installation."""
    path = Path(name).expanduser().resolve()
    return str(name) if _is_shareable(name) and path != SHIPPED_DRAFTER.resolve() else path.name


def write_card(
    folder: Path, settings: DrafterSettings, options: TrainOptions, data: DataSummary, history: History
) -> None:
    command = command_line(options, data.target)
    _plot(folder / "curves.png", history)
    target = re.sub(r"[^\w./-]", "_", data.target)  # a folder's name may hold Markdown or YAML
    (folder / CARD).write_text(
        f"""---
base_model: "{target}"
tags: [dflash, speculative-decoding]
---

# A {type(settings).__name__} drafter for `{target}`

It drafts {settings.depth} tokens a round for that target, and is of no use without it.

| | |
|---|---|
| Layers, block size | {settings.layers}, {settings.block_size} |
| Tapped target layers | {", ".join(map(str, settings.taps))} |
| Data | {data.answers:,} greedy answers of the target, {data.answer_tokens:,} tokens |
| Answering | {data.answer_seconds / 60:.0f} min |
| Training | {history.seconds / 60:.0f} min, {len(history.losses):,} steps |
| Chain acceptance length on {data.held_out} held-out answers | {history.acceptance[-1][1]:.2f} |

![Loss and held-out acceptance length by step](curves.png)

## Command

    {visible(" ".join(command.split()))}
""",
        encoding="utf-8",
    )
    figures = dataclasses.asdict(data) | dataclasses.asdict(history)
    write_json(folder / TRAINING_RECORD, {"command": command, **figures, "card_sha256": sha256(folder / CARD)})


def is_published(folder: Path, history: History) -> bool:
    """Whether the folder has the drafter of this very step already, as when a finished run is started again."""
    is_whole = all((folder / name).is_file() for name in ("model.safetensors", "config.json"))
    return is_whole and _record(folder).get("losses") == history.losses


def keep_edited_card(old: Path, new: Path) -> None:
    """Keep the old card if it may have been edited. Release 0.1.0 recorded no hash, so its cards are always kept."""
    if (old / CARD).is_file() and _record(old).get("card_sha256") != sha256(old / CARD):
        log.info(
            "Keeping %s as it is, since it may have been edited. The new figures are in %s.", CARD, TRAINING_RECORD
        )
        shutil.copy2(old / CARD, new / CARD)


def _record(folder: Path) -> dict[str, Any]:
    try:
        return read_json_object(folder / TRAINING_RECORD)
    except DFlashError:
        return {}


def _plot(path: Path, history: History) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    loss, acceptance = figure.subplots(1, 2, sharex=True)
    steps = range(len(history.losses), 0, -max(1, len(history.losses) // 500))
    loss.plot(steps, list(map(history.recent_loss, steps)))
    loss.set(xlabel="step", title="Training loss")
    acceptance.plot(*zip(*history.acceptance, strict=True), marker="o")
    acceptance.set(xlabel="step", title="Held-out acceptance length")
    figure.savefig(path, dpi=90)
