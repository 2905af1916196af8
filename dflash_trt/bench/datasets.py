"""The paper's data sets, worded and sampled as the authors' package does it."""

import random
from dataclasses import dataclass
from importlib import import_module

from dflash_trt.base.errors import DFlashError
from dflash_trt.text.prompts import Entry

_REASON = "\nPlease reason step by step, and put your final answer within \\boxed{}."
_SOLVE = "Write a solution to the following problem and make sure that it passes the tests:\n```python\n"


@dataclass(frozen=True)
class Dataset:
    path: str
    subset: str | None
    split: str
    column: str
    before: str = ""
    after: str = ""


DATASETS = {
    "gsm8k": Dataset("openai/gsm8k", "main", "test", "question", after=_REASON),
    "math500": Dataset("HuggingFaceH4/MATH-500", None, "test", "problem", after=_REASON),
    "humaneval": Dataset("openai/openai_humaneval", None, "test", "prompt", _SOLVE, "\n```"),
    "mbpp": Dataset("google-research-datasets/mbpp", "sanitized", "test", "prompt"),
    "mt-bench": Dataset("HuggingFaceH4/mt_bench_prompts", None, "train", "prompt"),
}


def load_dataset(name: str, count: int) -> list[Entry]:
    source = DATASETS[name]
    try:
        library = import_module("datasets")
    except ImportError:
        raise DFlashError(
            '--dataset needs the bench extra: in the checkout, run `pip install ".[bench]"`. Or use --prompts.'
        ) from None
    try:
        rows = library.load_dataset(source.path, source.subset, split=source.split)
    except Exception as error:  # the library and its HTTP client raise many types
        raise DFlashError(
            f"Cannot fetch {source.path} ({str(error)[:160]}). Check the network, or use --prompts."
        ) from None
    order = list(range(len(rows)))
    random.Random(42).shuffle(order)
    entries = []
    for index in order[:count]:
        value = rows[index][source.column]
        first, *later = [value] if isinstance(value, str) else value
        entries.append(Entry(source.before + first + source.after, f"{name}, row {index}", tuple(later)))
    return entries
