"""The acceptance length of a chain without lookup, on the same questions after more and more earlier text.

    python -m scripts.measure_acceptance BUNDLE TEXT SET...

TEXT is a file of prose with at least 7,000 tokens. The bundle's target must take 8,192.
"""

import sys
from pathlib import Path
from statistics import fmean

from dflash_trt import Engine, Options, load
from dflash_trt.text.prompt_files import read_prompts

LENGTHS, PROMPTS = (0, 3000, 7000), 16
ANSWER = Options(max_new_tokens=128)


def after_text(engine: Engine, text: Path, length: int, question: object) -> list[int]:
    """Encode a question whose system message is the first `length` tokens of a file."""
    tokens = engine.tokenizer.continuation(text.read_text())[:length]
    if len(tokens) < length:
        raise SystemExit(f"{text} has fewer than {length:,} tokens.")
    earlier = [{"role": "system", "content": engine.tokenizer.decode(tokens)}] if length else []
    return engine.encode([*earlier, {"role": "user", "content": question}])


def main(bundle: str, text: str, *sets: str) -> None:
    with load(bundle, speculation="chain", lookup=False, max_model_len=8192) as engine:
        for length in LENGTHS:
            for path in sets:
                questions = [entry.prompt for entry in read_prompts(path)[:PROMPTS]]
                prompts = [after_text(engine, Path(text), length, question) for question in questions]
                results = [engine.generate(prompt, ANSWER) for prompt in prompts]
                accepted = fmean(result.acceptance_length for result in results if result.rounds)
                print(f"{Path(path).stem} after {length:,} tokens: {accepted:.3f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
