"""The released drafters, by the name of the target that each was trained for."""

import re
from pathlib import Path

SHIPPED_DRAFTER = Path(__file__).parents[1] / "drafters" / "smollm2-135m-dflash2"
_NAMED_AFTER_THE_TARGET = (
    *("Qwen3.5-4B", "Qwen3.5-9B", "Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3.5-122B-A10B", "Qwen3.5-397B-A17B"),
    *("Qwen3.6-27B", "gpt-oss-20b", "gpt-oss-120b", "gemma-4-26B-A4B-it"),
)
# Each target's are in the order in which they are tried. A newer one comes first if its authors show that it is faster.
DRAFTERS: dict[str, tuple[str, ...]] = {
    **{target: (f"z-lab/{target}-DFlash",) for target in _NAMED_AFTER_THE_TARGET},
    "Qwen3-4B": ("z-lab/Qwen3-4B-DFlash-b16", "RedHatAI/Qwen3-4B-speculator.dflash2"),
    "Qwen3-8B": ("tencent/Qwen3-8B-DSpine-b16", "z-lab/Qwen3-8B-DFlash-b16", "RedHatAI/Qwen3-8B-speculator.dflash2"),
    "Qwen3-Coder-30B-A3B-Instruct": ("z-lab/Qwen3-Coder-30B-A3B-DFlash",),
    "Qwen3.6-35B-A3B": ("incoai/Qwen3.6-35B-A3B-DFlash2", "z-lab/Qwen3.6-35B-A3B-DFlash"),
    "Qwen3.8-27B": ("z-lab/Qwen3.8-27B-DFlash2", "tencent/Qwen3.8-27B-DSpine-b16"),
    "Qwen3.8-Flash-Next": ("incoai/Qwen3.8-Flash-Next-DFlash2",),
    "Qwen4-35B-A3B": ("RadixArk/Qwen4-35B-A3B-Dflash2",),
    "gemma-4-12B-it": ("z-lab/gemma4-12B-it-DFlash",),
    "gemma-4-31B-it": ("z-lab/gemma-4-31B-it-DFlash", "RedHatAI/gemma-4-31B-it-speculator.dflash2"),
    "Qwen3-Coder-Next": ("z-lab/Qwen3-Coder-Next-DFlash",),
    "Muse-Glimmer-30B": ("z-lab/Muse-Glimmer-30B-DFlash2",),
    "Llama-3.1-8B-Instruct": ("z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",),
    "SmolLM2-135M-Instruct": (str(SHIPPED_DRAFTER),),
}
# Their configs do not say so. The model cards do, but for DSpine's, whose authors compare it with one of these.
TRAINED_WITHOUT_THINKING = (DRAFTERS["Qwen3-4B"][0], *DRAFTERS["Qwen3-8B"])

# A quantised copy suits the same drafter. A name with any other addition may be a fine-tune, which may not.
_QUANTISED = r"awq|gptq|autoround|quantized|dynamic|block|mixed|bf16|(nv|mx)?fp\d+|int\d|\dbits?|w\da\d+|g\d+|e4m3"
_QUANTISED += r"|lm-?_?head|static|kv|group\d+|compressed|tensors|ct|modelopt|qat|unquantized"


def known_drafters(model: str) -> tuple[str, ...]:
    """Find the released drafters for a hub id, or for a folder that is named like one."""
    name = _last_name(model)
    for target, drafters in DRAFTERS.items():
        spellings = re.escape(target)
        if target.endswith("-it"):  # NVIDIA's copies of Gemma leave that out. With no addition, it is the base model
            spellings += rf"|{re.escape(target.removesuffix('-it'))}(?=-nvfp4)"
        if re.fullmatch(rf"(meta-)?({spellings})([-_.]({_QUANTISED}))*", name, re.IGNORECASE):
            return drafters
    return ()


def taps_the_streams_mean(draft: str) -> bool:
    """Whether a drafter for several streams is known to take their plain mean. No key of its config says so."""
    return _last_name(draft).lower().startswith("qwen3.8-flash-next-dflash2")


def _last_name(source: str) -> str:
    folder = Path(source).expanduser().resolve()
    return folder.parents[1].name.rpartition("--")[2] if folder.parent.name == "snapshots" else folder.name


def named_drafter(draft: str | Path | None) -> str | None:
    """Give the drafter that a flag names. `none` asks for no drafter, and the shipped one goes by its folder's name."""
    if draft == SHIPPED_DRAFTER.name and not Path(draft).exists():
        return str(SHIPPED_DRAFTER)
    return None if draft is None or draft == "none" else str(draft)
