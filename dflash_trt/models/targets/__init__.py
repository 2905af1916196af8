"""The target families by `model_type`. A new one is a file here and an entry in `_ALL`."""

from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.models.targets.gemma4 import Gemma4, Gemma4Unified
from dflash_trt.models.targets.gpt_oss import GptOss
from dflash_trt.models.targets.granitemoe import GraniteMoe
from dflash_trt.models.targets.llama import Llama
from dflash_trt.models.targets.muse_glimmer import MuseGlimmer
from dflash_trt.models.targets.qwen2 import Qwen2
from dflash_trt.models.targets.qwen3 import Qwen3
from dflash_trt.models.targets.qwen3_5 import Qwen35
from dflash_trt.models.targets.qwen3_5_moe import Qwen35Moe
from dflash_trt.models.targets.qwen3_moe import Qwen3Moe
from dflash_trt.models.targets.qwen3_next import Qwen3Next
from dflash_trt.models.targets.qwen4 import Qwen4, Qwen4Moe
from dflash_trt.models.targets.smolvlm import SmolVlm

_ALL: tuple[type[TargetSettings], ...] = (
    Llama, Qwen2, Qwen3, Qwen3Moe, Qwen35, Qwen35Moe, Qwen3Next, Qwen4, Qwen4Moe,
    GraniteMoe, Gemma4, Gemma4Unified, MuseGlimmer, GptOss, SmolVlm,
)  # fmt: skip
FAMILIES = {model_type: family for family in _ALL for model_type in family.architectures}
