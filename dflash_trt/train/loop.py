"""The optimisation loop. Every random choice follows from the seed and the step, so it resumes exactly."""

import math
import pickle
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import nn

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import read_json_object, sha256, write_json
from dflash_trt.base.progress import log, progress_bar
from dflash_trt.base.staging import staged_file
from dflash_trt.bundle.older import todays_weight_name
from dflash_trt.train.group import Group
from dflash_trt.train.objective import Objective
from dflash_trt.train.options import TrainOptions
from dflash_trt.train.soap import Soap
from dflash_trt.train.teacher import CHOICES, Example

WARM_UP = 0.04
MAX_GRADIENT_NORM = 1.0


@dataclass
class History:
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)  # one for each step
    acceptance: list[tuple[int, float]] = field(default_factory=list)  # (step, held-out length)

    def recent_loss(self, step: int | None = None) -> float:
        """Give the loss that the bar and plot show: the mean of the last tenth of the steps so far, at most 200."""
        step = step or len(self.losses)
        return fmean(self.losses[step - min(200, math.ceil(step / 10)) : step])


class Loop:
    def __init__(
        self, objective: Objective, examples: Sequence[Example], held_out: list[Example], group: Group, state_path: Path
    ) -> None:
        self.objective, self.examples, self.held_out = objective, examples, held_out
        self.options, self.group, self.state_path = objective.options, group, state_path
        self.optimizer = _optimizer(objective, self.options)
        self.history = History()
        if state_path.exists():
            state = _read_state(state_path, group.device)
            _adopt_todays_names(state, objective)
            objective.load_state_dict(state["weights"])
            self.optimizer.load_state_dict(state["optimizer"])
            self.history = History(**state["history"])
            log.info("Resuming after step %d.", len(self.history.losses))

    def run(self, seconds: float, publish: Callable[[History], None]) -> History:
        """Train for the epochs or the seconds, whichever end first. `publish` writes a good checkpoint."""
        history, options = self.history, self.options
        steps = math.ceil(options.epochs * len(self.examples) / (options.batch_size * self.group.size))
        started = time.monotonic() - history.seconds
        with progress_bar("Training", 100, bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}") as bar:
            while not history.losses or (done := max(len(history.losses) / steps, history.seconds / seconds)) < 1:
                step = len(history.losses)
                done = done if step else 0.0
                history.losses.append(self._step(step, _schedule(min(1.0, done + 0.5 / steps))))
                history.seconds = self.group.mean(time.monotonic() - started)
                if (step + 1) % options.save_every == 0:
                    self._save(publish)
                accepted = f"{history.acceptance[-1][1]:.2f}" if history.acceptance else "-"
                bar.set_postfix(step=step + 1, loss=f"{history.recent_loss():.3f}", acceptance=accepted, refresh=False)
                bar.update(100 * done - bar.n)
            self._save(publish)
            bar.update(100 - bar.n)
        return history

    def _step(self, step: int, rate: float) -> float:
        options, group = self.options, self.group
        first = (step * group.size + group.rank) * options.batch_size
        rng = torch.Generator().manual_seed(random.Random(f"{options.seed} {first}").getrandbits(63))
        self.optimizer.zero_grad()
        loss = self.objective.backward([self._example(first + i) for i in range(options.batch_size)], rng)
        group.average([weight.grad for weight in self.objective.parameters() if weight.grad is not None])
        norm = nn.utils.clip_grad_norm_(self.objective.parameters(), MAX_GRADIENT_NORM)
        mean_loss = group.mean(loss.item())
        if not math.isfinite(mean_loss + float(norm)):
            raise self._diverged(step + 1)
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = options.learning_rate * rate
        self.optimizer.step()
        return mean_loss

    def _example(self, number: int) -> Example:
        """Give an example by its number in the data as one endless sequence, shuffled anew for each epoch."""
        epoch, index = divmod(number, len(self.examples))
        return self.examples[_shuffled(len(self.examples), self.options.seed, epoch)[index]]

    def _save(self, publish: Callable[[History], None]) -> None:
        step = len(self.history.losses)
        with torch.no_grad():  # the last update has not been through a loss yet
            if not self.objective(self.held_out[:1], torch.Generator().manual_seed(0)).isfinite().all():
                raise self._diverged(step)
        if self.group.leads:
            if step not in dict(self.history.acceptance):
                self.history.acceptance.append((step, self.objective.acceptance_length(self.held_out)))
            state = {"weights": self.objective.state_dict(), "optimizer": self.optimizer.state_dict()}
            with staged_file(self.state_path) as temporary, temporary.open("wb") as file:
                torch.save(state | {"history": asdict(self.history)}, file)
            publish(self.history)
        self.group.wait()

    def _diverged(self, step: int) -> DFlashError:
        saved = self.history.acceptance
        kept = (
            f"The checkpoint of step {saved[-1][0]} is kept in {self.options.output}."
            if saved
            else "Nothing was saved."
        )
        return DFlashError(f"The loss stopped being finite at step {step}. {kept} Try a lower --learning-rate.")


def _read_state(path: Path, device: torch.device) -> dict[str, Any]:
    try:
        return torch.load(path, map_location=device, weights_only=True)
    except (RuntimeError, EOFError, OSError, ValueError, KeyError, pickle.UnpicklingError):
        raise DFlashError(
            f"{path} is cut off or damaged. Delete it, and training starts anew on the same answers."
        ) from None


def forget_state_of_other_weights(state_path: Path, first_weights: list[Path]) -> None:
    """Delete a saved state that grew from other weights than those now given as --init, so that it is not resumed."""
    note, today = state_path.with_suffix(".json"), {"first_weights": list(map(sha256, first_weights))}
    if state_path.exists():
        # Release 0.1.0 left no note, and then only the files' times can tell.
        is_newer = max(path.stat().st_mtime for path in first_weights) > state_path.stat().st_mtime
        if read_json_object(note) != today if note.exists() else is_newer:
            log.info("The weights given as --init have changed, so training starts anew.")
            state_path.unlink()
    write_json(note, today)


def try_the_largest_step(objective: Objective, prompt_length: int) -> None:
    """Train on the longest possible answers, so that memory runs out now and not after hours of answering."""
    options, answer = objective.options, objective.options.max_new_tokens
    tokens = torch.zeros(prompt_length + answer, dtype=torch.long)
    choices = torch.zeros(answer, CHOICES, dtype=torch.long)
    example, optimizer = Example(tokens, choices, choices.float(), None), _optimizer(objective, options)
    try:
        for _ in range(2):  # the optimiser's state is there only from the second
            optimizer.zero_grad()
            objective.backward([example] * options.batch_size, torch.Generator())
            optimizer.step()
    except torch.OutOfMemoryError:
        raise DFlashError(
            "A training step of the largest size does not fit the GPU. Lower --anchors or --max-new-tokens, "
            "or train a smaller drafter with --layers or --intermediate-size."
        ) from None


def _adopt_todays_names(state: dict[str, Any], objective: Objective) -> None:
    """Rename and reorder the weights of a state from release 0.1.0, which has format 1's names and another order."""
    state["weights"] = {todays_weight_name(name): weight for name, weight in state["weights"].items()}
    trained = [name for name, weight in objective.named_parameters() if weight.requires_grad]
    # The optimiser numbers the matrices first, and then the vectors.
    saved = sorted((name for name in state["weights"] if name in trained), key=lambda n: state["weights"][n].dim() == 1)
    wanted = sorted(trained, key=lambda name: state["weights"][name].dim() == 1)
    moments = state["optimizer"]["state"]
    state["optimizer"]["state"] = {wanted.index(saved[number]): value for number, value in moments.items()}


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed} epoch {epoch}").sample(range(count), count)


def _schedule(done: float) -> float:
    """Give the learning rate's factor: a linear warm-up, then a cosine down to zero."""
    return done / WARM_UP if done < WARM_UP else (1 + math.cos(math.pi * (done - WARM_UP) / (1 - WARM_UP))) / 2


def _optimizer(model: nn.Module, options: TrainOptions) -> torch.optim.Optimizer:
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in weights if w.dim() > 1], "weight_decay": options.weight_decay},
        {"params": [w for w in weights if w.dim() == 1], "weight_decay": 0.0},
    ]
    return (Soap if options.optimizer == "soap" else torch.optim.AdamW)(groups, lr=options.learning_rate)
