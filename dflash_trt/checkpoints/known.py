"""The released drafters, by the name of the target that each was trained for."""

import re
from pathlib import Path

SHIPPED_DRAFTER = Path(__file__).parents[1] / "drafters" / "smollm2-135m-dflash2"
_NAMED_AFTER_THE_TARGET = (
    *("Qwen3.5-4B", "Qwen3.5-9B", "Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3.5-122B-A10B", "Qwen3.5-397B-A17B"),
    *("Qwen3.6-27B", "Qwen3.6-35B-A3B", "gpt-oss-20b", "gpt-oss-120b", "gemma-4-26B-A4B-it", "gemma-4-31B-it"),
)
DRAFTERS = {
    **{target: f"z-lab/{target}-DFlash" for target in _NAMED_AFTER_THE_TARGET},
    "Qwen3-4B": "z-lab/Qwen3-4B-DFlash-b16",
    "Qwen3-8B": "z-lab/Qwen3-8B-DFlash-b16",
    "Qwen3-Coder-30B-A3B-Instruct": "z-lab/Qwen3-Coder-30B-A3B-DFlash",
    "Qwen3.8-27B": "z-lab/Qwen3.8-27B-DFlash2",
    "gemma-4-12B-it": "z-lab/gemma4-12B-it-DFlash",
    "Qwen3-Coder-Next": "z-lab/Qwen3-Coder-Next-DFlash",
    "Muse-Glimmer-30B": "z-lab/Muse-Glimmer-30B-DFlash2",
    "Llama-3.1-8B-Instruct": "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    "SmolLM2-135M-Instruct": str(SHIPPED_DRAFTER),
}
# Their model cards say so, and their configs do not.
TRAINED_WITHOUT_THINKING = (DRAFTERS["Qwen3-4B"], DRAFTERS["Qwen3-8B"])

# A quantised copy suits the same drafter. A name with any other addition may be a fine-tune, which may not.
_QUANTISED = r"awq|gptq|autoround|quantized|dynamic|block|mixed|bf16|(nv|mx)?fp\d+|int\d|\dbits?|w\da\d+|g\d+|e4m3"
_QUANTISED += r"|lm-?_?head|static|kv|group\d+|compressed|tensors|ct|modelopt|qat|unquantized"


def known_drafter(model: str) -> str | None:
    """For a hub id, or a folder that is named like one."""
    folder = Path(model).expanduser().resolve()
    name = folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name
    for target, drafter in DRAFTERS.items():
        spellings = re.escape(target)
        if target.endswith("-it"):  # NVIDIA's copies of Gemma leave that out. With no addition, it is the base model
            spellings += rf"|{re.escape(target.removesuffix('-it'))}(?=-nvfp4)"
        if re.fullmatch(rf"(meta-)?({spellings})([-_.]({_QUANTISED}))*", name, re.IGNORECASE):
            return drafter
    return None


def named_drafter(draft: str | Path | None) -> str | None:
    """What `--draft` was given, where `none` asks for no drafter."""
    return None if draft is None or draft == "none" else str(draft)
