"""The sizes of some released models and their drafters, as configs."""

from typing import Any

from dflash_trt.bundle.manifest import Manifest
from dflash_trt.checkpoints.config import Config
from dflash_trt.quant.kinds import INT4
from dflash_trt.runtime.sizing.summary import planned_manifest

Configs = tuple[dict[str, Any], dict[str, Any]]


def with_drafter(target: dict[str, Any], **changes: Any) -> Configs:
    """Pair a target's config with that of a drafter of five layers. `changes` replace the drafter's fields."""
    shared = {name: target[name] for name in ("vocab_size", "hidden_size", "max_position_embeddings")}
    drafter = {"model_type": "qwen3", "num_hidden_layers": 5, "num_target_layers": target["num_hidden_layers"]}
    drafter |= {"num_attention_heads": 32, "num_key_value_heads": 8, "mask_token_id": 1, "block_size": 16}
    return target, shared | drafter | {"intermediate_size": 3 * target["hidden_size"], "rope_theta": 1e6} | changes


def qwen3(size: str, **changes: Any) -> Configs:
    """Give the configs of Qwen3 at the size 4B or 8B. `changes` replace fields of both."""
    hidden, intermediate = {"4B": (2560, 9728), "8B": (4096, 12288)}[size]
    shared = {"vocab_size": 151936, "hidden_size": hidden, "intermediate_size": intermediate, **changes}
    target = {"model_type": "qwen3", "num_hidden_layers": 36, "max_position_embeddings": 40960}
    return with_drafter(target | {"num_attention_heads": 32, "num_key_value_heads": 8} | shared, **shared)


_HYBRID = {"model_type": "qwen3_5_text", "vocab_size": 248320, "max_position_embeddings": 262144}
_WINDOWS = {"layer_types": ["sliding_attention"] * 5, "sliding_window": 2048}
_DFLASH2 = {"architectures": ["DFlash2DraftModel"], "block_size": 8, "selector_rank": 256, "selector_top_k": 16}
_DFLASH2 |= {"conv_group_size": 16, "conv_kernel_size": 2, "is_causal": False}

QWEN_27B = with_drafter(
    _HYBRID
    | {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
    | {"num_attention_heads": 24, "linear_num_value_heads": 48},
    intermediate_size=17408,
    **_WINDOWS,
    **_DFLASH2,
)
QWEN_35B = with_drafter(
    _HYBRID
    | {"model_type": "qwen3_5_moe_text", "hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16}
    | {"num_experts": 256, "moe_intermediate_size": 512},
    **_WINDOWS,
)
QWEN4_35B = with_drafter(
    QWEN_35B[0]
    | {"model_type": "qwen4_moe_text", "num_experts_per_tok": 8, "output_gate_type": "sigmoid", "hc_lowrank": 256}
    | {"indexer_head_dim": 128, "ple_layer_ids": [2], "ngram_vocab_size_base": 10_000_000, "eos_token_id": 248044},
    num_attention_heads=16,
    num_key_value_heads=2,
    **_WINDOWS,
    **_DFLASH2,
)


def manifest_of(configs: Configs, dtype: str = "bfloat16", quantize: str | None = None) -> Manifest:
    return planned_manifest(Config(configs[0], "The target"), Config(configs[1], "The drafter"), dtype, quantize)


def usual_models(dtype: str) -> dict[str, Manifest]:
    return {
        "Qwen3-8B": manifest_of(qwen3("8B"), dtype),
        "Qwen3.5-27B in int4": manifest_of(QWEN_27B, dtype, INT4.name),
        "Qwen3.5-35B-A3B in int4": manifest_of(QWEN_35B, dtype, INT4.name),
        "Qwen4-35B-A3B in int4": manifest_of(QWEN4_35B, dtype, INT4.name),
    }
