"""Several bundles and several servers on the same prompts, in one interleaved run. `bench` takes one of each.

    python -m scripts.compare_servers --bundle exact=B --server llama.cpp=http://127.0.0.1:8080 --long 2000 SET...

The first bundle also runs without speculation. It prints a line of JSON for each set, with every answer's times.
"""

import argparse
import dataclasses
import json
import random
from functools import partial
from pathlib import Path

from dflash_trt import Engine, Options, load
from dflash_trt.bench import measure
from dflash_trt.bench.arms import OurArm, ServerArm
from dflash_trt.text.prompt_files import read_prompts
from scripts.measure_acceptance import after_text

ANSWER = Options(max_new_tokens=128)
EARLIER_TOKENS = 3000


def summary_request(engine: Engine, texts: list[str], length: int, seed: int) -> list[int]:
    """No text occurs twice in it, which would flatter lookup."""
    notes = engine.tokenizer.continuation("\n\n".join(random.Random(seed).sample(texts, len(texts))))[: length - 50]
    return engine.encode(f"{engine.tokenizer.decode(notes)}\n\nSummarise the text above in a few paragraphs.")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--long", type=int, help="adds summaries of this many tokens from the first and last sets")
    parser.add_argument("--after", type=Path, help=f"puts {EARLIER_TOKENS} tokens of this file before each prompt")
    parser.add_argument("--prompts", type=int, default=16, help="of each set")
    for flag in ("--bundle", "--server"):
        parser.add_argument(flag, action="append", default=[], type=lambda text: text.split("=", 1))
    given = parser.parse_args()

    length = max(2048, (given.long or 0) + 256, (EARLIER_TOKENS + 1024) * bool(given.after))
    settings = {"threads": 2, "prefix_caching": False, "max_model_len": length}
    plain = load(given.bundle[0][1], speculation="off", **settings)
    arms = [OurArm(measure.PLAIN_ARM, plain), *(OurArm(name, load(path, **settings)) for name, path in given.bundle)]
    for name, url in given.server:
        arms.append(ServerArm(url))
        arms[-1].name = name

    texts = {path.stem: [entry.prompt for entry in read_prompts(str(path))] for path in given.sets}
    encode = partial(after_text, plain, given.after, EARLIER_TOKENS) if given.after else plain.encode
    sets = {name: [encode(text) for text in own[: given.prompts]] for name, own in texts.items()}
    if given.long:
        prose = texts[given.sets[0].stem] + texts[given.sets[-1].stem]
        sets["long"] = [summary_request(plain, prose, given.long, seed) for seed in range(given.prompts)]
    measure.warm_up(arms, plain.encode("Say something."), ANSWER)
    for name, prompts in sets.items():
        samples = measure.interleaved(arms, prompts, ANSWER, name)
        answers = {arm: list(map(dataclasses.asdict, own)) for arm, own in samples.items()}
        print(json.dumps({"set": name, "prompts": prompts, "answers": answers}), flush=True)


if __name__ == "__main__":
    main()
