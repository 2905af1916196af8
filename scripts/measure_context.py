"""What length costs a bundle: prefill's growth, a large --max-model-len, and a chat's second turn after an eviction.

    python scripts/measure_context.py BUNDLE PROMPTS

Linux only. The bundle's target must take 8,192 tokens.
"""

import re
import sys
from itertools import cycle, islice
from pathlib import Path
from statistics import median

from dflash_trt import Options, load
from dflash_trt.text.prompt_files import read_prompts

ANSWER = Options(max_new_tokens=48, ignore_eos=True)


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def main(bundle: str, prompts: str) -> None:
    with load(bundle, speculation="chain", max_model_len=8192) as engine:
        encoded = [engine.encode(entry.prompt) for entry in read_prompts(prompts)]
        text = list(islice(cycle(token for prompt in encoded for token in prompt), 8000))
        engine.generate(encoded[0], ANSWER)
        for length in (800, 8000):  # another first token each time, so that nothing is reused
            result = engine.generate([length, *text[1:length]], Options(max_new_tokens=1))
            print(f"Prefill of {length}: {result.timings.prefill_s:.2f} s, peak {peak_megabytes():.0f} MB")

    for name, cache_ram in (("from the host's memory", None), ("without a host tier", 0)):
        with load(bundle, speculation="chain", max_model_len=4224, cache_ram=cache_ram) as engine:
            first = engine.generate(text[:4000], ANSWER)
            engine.generate(encoded[2], ANSWER)  # takes the one slot
            result = engine.generate([*first.prompt_ids, *first.token_ids, *encoded[1]], ANSWER)
            waited = result.timings.queue_s + result.timings.prefill_s
            print(f"Second turn, {name}: {waited:.3f} s, acceptance {result.acceptance_length:.3f}")

    settings = {"speculation": "chain", "prefix_caching": False}
    with load(bundle, max_model_len=8000, **settings) as large, load(bundle, max_model_len=512, **settings) as small:
        pairs = [[engine.generate(prompt, ANSWER).timings for engine in (large, small)] for prompt in encoded[:7]]
    ratio = median((a.prefill_s + a.decode_s) / (b.prefill_s + b.decode_s) for a, b in pairs)
    print(f"A short reply with --max-model-len 8000 takes {ratio:.2f}x its time with 512")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
