"""The target families. A new one is a file here and a line in this table, under its `model_type`."""

from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.models.targets.gemma4 import Gemma4, Gemma4Text, Gemma4Unified, Gemma4UnifiedText
from dflash_trt.models.targets.gpt_oss import GptOss
from dflash_trt.models.targets.granitemoe import GraniteMoe
from dflash_trt.models.targets.llama import Llama
from dflash_trt.models.targets.muse_glimmer import MuseGlimmer
from dflash_trt.models.targets.qwen2 import Qwen2
from dflash_trt.models.targets.qwen3 import Qwen3
from dflash_trt.models.targets.qwen3_5 import Qwen35, Qwen35Text
from dflash_trt.models.targets.qwen3_5_moe import Qwen35Moe, Qwen35MoeText
from dflash_trt.models.targets.qwen3_moe import Qwen3Moe
from dflash_trt.models.targets.qwen3_next import Qwen3Next

FAMILIES: dict[str, type[TargetSettings]] = {
    "llama": Llama,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "qwen3_5": Qwen35,
    "qwen3_5_text": Qwen35Text,
    "qwen3_5_moe": Qwen35Moe,
    "qwen3_5_moe_text": Qwen35MoeText,
    "qwen3_next": Qwen3Next,
    "granitemoe": GraniteMoe,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4Text,
    "gemma4_unified": Gemma4Unified,
    "gemma4_unified_text": Gemma4UnifiedText,
    "muse_glimmer": MuseGlimmer,
    "gpt_oss": GptOss,
}
