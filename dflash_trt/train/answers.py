"""The target's answers on disk, a file for each batch, so that an interrupted run keeps what it had."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median_high
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import fingerprint
from dflash_trt.base.progress import log, progress_bar
from dflash_trt.base.staging import explaining_write_errors, require_space, staged_file
from dflash_trt.train.teacher import CHOICES, Example, Teacher

MAX_BATCH = 256
CACHE_BYTES = 4 << 30
BATCHES_SORTED_TOGETHER = 6

Answers = dict[tuple[int, ...], list[int]]  # for each prompt


@dataclass
class AnswerStore:
    folder: Path
    teacher: Teacher
    stop_ids: tuple[int, ...]
    limit: int
    keep_features: bool
    given: Answers | None = None  # if so, the target only reads them

    def batches(self, prompts: list[list[int]], seconds: float, tokens_a_second: float) -> list[list[list[int]]]:
        """Group prompts of similar length into batches, in an order whose every beginning is a fair sample."""
        # Time is checked between batches, so a short budget needs small ones.
        largest = MAX_BATCH if seconds >= 600 else MAX_BATCH // 8
        mean_length = fmean(map(len, prompts)) + self.limit
        largest = int(max(2, min(largest, seconds * tokens_a_second / mean_length / 2)))
        shuffled = random.Random(0).sample(prompts, len(prompts))
        window = largest * BATCHES_SORTED_TOGETHER
        batches: list[list[list[int]]] = []
        for start in range(0, len(shuffled), window):
            rest, made = sorted(shuffled[start : start + window], key=len, reverse=True), []
            while rest:
                size = max(1, min(largest, CACHE_BYTES // self.teacher.state_bytes(len(rest[0]) + self.limit)))
                made.append(rest[:size])
                rest = rest[size:]
            batches += random.Random(start).sample(made, len(made))
        return batches

    def path(self, batch: list[list[int]]) -> Path:
        taps = self.teacher.taps if self.keep_features else None
        answers = [[self.given[tuple(prompt)] for prompt in batch]] if self.given else []
        return self.folder / f"{fingerprint(batch, self.limit, self.stop_ids, taps, *answers)}.safetensors"

    def check_space(self, batches: list[list[list[int]]]) -> None:
        width = len(self.teacher.taps) * self.teacher.settings.hidden_size if self.keep_features else 0
        tokens = sum(len(p) + self.limit for batch in batches if not self.path(batch).exists() for p in batch)
        needed = tokens * (2 * width + 12 * CHOICES + 8)
        require_space(self.folder, needed, "the feature cache", "use --features online, or fewer prompts")

    def fill(self, batches: list[list[list[int]]], seconds: float) -> None:
        """Answer the batches that are not on disk, until those on disk have taken `seconds`."""
        spent = last = 0.0
        with progress_bar("Answering", sum(map(len, batches)), unit="prompt") as bar:
            for batch in batches:
                if spent + last / 2 < seconds or self.path(batch).exists():  # one that would be cut short is not begun
                    spent += (last := self.answer(batch, seconds - spent))
                    bar.update(len(batch))

    def answer(self, batch: list[list[int]], seconds: float) -> float:
        """Put the batch's answers on disk unless they are there, and give the seconds that they took.

        Answers that are still going after `seconds` are cut short.
        """
        if not (path := self.path(batch)).exists():
            started = time.monotonic()
            with progress_bar(f"A batch of {len(batch)}", self.limit, unit="token", leave=False) as bar:

                def goes_on() -> bool:
                    bar.update()
                    return time.monotonic() - started < seconds

                if self.given:
                    examples = [self.teacher.read(p, self.given[tuple(p)], self.keep_features) for p in batch]
                else:
                    examples = self.teacher.answer(batch, self.limit, self.stop_ids, self.keep_features, goes_on)
            _write(path, examples, time.monotonic() - started)
        return seconds_taken(path)


def make_private(folder: Path) -> None:
    """Make or keep a folder that only its owner can enter."""
    with explaining_write_errors(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        folder.chmod(0o700)
    except OSError as error:  # it is somebody else's, or its disk has no modes
        log.warning("Others may read the prompts in %s (%s). Give another --cache-dir.", folder, error.strerror)


def _write(path: Path, examples: list[Example], seconds: float) -> None:
    tensors = {
        "sizes": torch.tensor([[len(e.tokens), len(e.choices)] for e in examples]),
        "tokens": torch.cat([e.tokens for e in examples]),
        "choices": torch.cat([e.choices for e in examples]),
        "probabilities": torch.cat([e.probabilities for e in examples]),
    }
    if features := [e.features for e in examples if e.features is not None]:
        tensors["features"] = torch.cat(features)
    with staged_file(path) as temporary:
        temporary.write_bytes(save(tensors, {"seconds": str(seconds)}))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError:
        raise DFlashError(f"{path} is cut off or damaged. Delete it, and its prompts are answered again.") from None


def seconds_taken(path: Path) -> float:
    with _opened(path) as file:
        return float(file.metadata()["seconds"])


class _Place(NamedTuple):
    path: Path
    tokens: slice
    answer: slice
    features: slice


class StoredExamples(Sequence[Example]):
    """Examples on disk. A file is mapped only while one from it is in use, as a process may map only some 65,000."""

    def __init__(self, places: list[_Place]) -> None:
        self._places = places

    @classmethod
    def shuffled(cls, paths: list[Path]) -> "StoredExamples":
        """Gather and shuffle the files' examples whose answer has a token to draft."""
        places = []
        for path in paths:
            with _opened(path) as file:
                sizes = file.get_tensor("sizes").tolist()
            start = answer_start = 0
            for number, (length, answer) in enumerate(sizes):
                features = slice(start - number, start - number + length - 1)  # each example has one row fewer
                if answer > 1:
                    places.append(
                        _Place(path, slice(start, start + length), slice(answer_start, answer_start + answer), features)
                    )
                start, answer_start = start + length, answer_start + answer
        return cls(random.Random(0).sample(places, len(places)))

    @property
    def answer_tokens(self) -> int:
        return sum(place.answer.stop - place.answer.start for place in self._places)

    @property
    def median_length(self) -> int:
        return median_high(place.tokens.stop - place.tokens.start for place in self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return StoredExamples(self._places[index])
        place = self._places[index]
        with _opened(place.path) as file:
            choices, probabilities = (file.get_tensor(name)[place.answer] for name in ("choices", "probabilities"))
            features = file.get_tensor("features")[place.features] if "features" in file.keys() else None
            return Example(file.get_tensor("tokens")[place.tokens], choices, probabilities, features)
