"""From config.json, in any of its spellings, to settings."""

from typing import Any

from dflash_trt.checkpoints import refusals
from dflash_trt.errors import DFlashError
from dflash_trt.fields import Fields
from dflash_trt.models.settings import (
    MAX_BLOCK_SIZE,
    MAX_LAYERS,
    MAX_POSITIONS,
    MAX_SIZES,
    DFlash2Settings,
    DrafterSettings,
    LayerMask,
    TargetSettings,
)

FULL, SLIDING = "full_attention", "sliding_attention"

# For each RoPE type, the numbers it needs and those it may have.
_ROPE_FIELDS = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"), ()),
    "yarn": (
        ("factor",),
        ("original_max_position_embeddings", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    ),
}
_DFLASH_FIELDS = {
    "block_size", "target_layer_ids", "mask_token_id", "input_embedding_scale", "output_multiplier",
    "final_logit_softcapping", "causal", "is_neox_style", "conv_kernel_size", "conv_group_size",
    "selector_rank", "selector_top_k", "sample_from_anchor",
}  # fmt: skip
_TRAINING_NOTES = {"num_anchors", "max_anchors", "loss_decay_gamma"}


def target_settings(config: Fields) -> TargetSettings:
    refusals.refuse_as_target(config)
    refusals.refuse_unknown_maths(config, ["mlp_bias"])
    family = config.values["model_type"]
    stack = _stack(config, family)
    if family != "llama" and SLIDING in _layer_types(config, stack["layers"]):
        raise DFlashError(f"{config.source} has sliding-window layers. Use a full-attention target.")
    bias = family != "qwen2" and config.flag("attention_bias")
    return TargetSettings(
        **stack,
        qk_norm=family == "qwen3",
        qkv_bias=bias or family == "qwen2",
        output_bias=bias,
        mlp_bias=family == "llama" and config.flag("mlp_bias"),
        family=family,
        tied=config.flag("tie_word_embeddings"),
    )


def drafter_settings(config: Fields) -> DrafterSettings:
    refusals.refuse_as_drafter(config)
    speculators = "speculators_model_type" in config.values
    body, own = _speculators_layout(config) if speculators else _zlab_layout(config)
    stack = _stack(body, "qwen3")
    if body.flag("mlp_bias"):
        raise refusals.unknown_field_error(body, "mlp_bias")
    target_layers = own.integer("num_target_layers", 1, MAX_LAYERS) if "num_target_layers" in own.values else None
    bias = body.flag("attention_bias")
    is_dflash2 = "DFlash2DraftModel" in refusals.architectures(config)
    if not is_dflash2 and (stray := [name for name in own.values if name.startswith(("conv_", "selector_"))]):
        raise DFlashError(f"{config.source} has `{stray[0]}`, so `architectures` must be DFlash2DraftModel.")
    vocab_size = stack["vocab_size"]
    return DrafterSettings(
        **stack,
        qk_norm=True,
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=False,
        block_size=own.integer("block_size", 2, MAX_BLOCK_SIZE, 8 if speculators else 16),
        mask_token_id=own.integer("mask_token_id", 0, vocab_size - 1),
        taps=_shifted_taps(own) if speculators else _taps(own, stack["layers"]),
        masks=_masks(body, own, stack["layers"], speculators),
        target_layers=target_layers,
        embedding_scale=own.number("input_embedding_scale", 1e-6, 1e6, 1.0),
        logit_multiplier=own.number("output_multiplier", 1e-6, 1e6, 1.0),
        logit_cap=own.number("final_logit_softcapping", 0, 1e6, 0) or None,
        interleaved_rope=not (own.flag("is_neox_style", True) and body.flag("is_neox_style", True)),
        drafts_from_anchor=own.flag("sample_from_anchor"),
        head_vocab_size=own.integer("draft_vocab_size", 1, vocab_size, 32000) if speculators else None,
        dflash2=_dflash2(own, stack["hidden_size"], vocab_size) if is_dflash2 else None,
    )


def default_taps(count: int, target_layers: int) -> tuple[int, ...]:
    """The authors' choice: evenly spread from layer 1 to the third from last."""
    if count == 1:
        return (target_layers // 2,)
    return tuple(max(0, round(1 + k * (target_layers - 4) / (count - 1))) for k in range(count))


def _zlab_layout(config: Fields) -> tuple[Fields, Fields]:
    """The fields that describe the layers, and those that describe drafting."""
    nested = config.child("dflash_config")
    if unknown := nested.values.keys() - _DFLASH_FIELDS - _TRAINING_NOTES:
        raise refusals.unknown_field_error(nested, min(unknown))
    refusals.refuse_unknown_maths(config, _DFLASH_FIELDS)
    return config, Fields(config.values | nested.values, config.source)


def _speculators_layout(config: Fields) -> tuple[Fields, Fields]:
    config.choice("speculators_model_type", ("dflash",))
    body = config.child("transformer_layer_config")
    refusals.refuse_unknown_maths(config, {"sliding_window_non_causal", *_DFLASH_FIELDS})
    refusals.refuse_unknown_maths(body)
    if config.values.get("target_hidden_size") not in (None, body.values.get("hidden_size")):
        raise config.error("target_hidden_size", "null or the drafter's hidden size")
    return body, config


def _stack(config: Fields, family: str) -> dict[str, Any]:
    config.choice("hidden_act", ("silu", "swish"), "silu")
    config.number("partial_rotary_factor", 1, 1, 1)
    hidden_size = config.integer("hidden_size", 2, MAX_SIZES["hidden_size"])
    heads = config.integer("num_attention_heads", 1, MAX_SIZES["heads"])
    kv_heads = config.integer("num_key_value_heads", 1, heads, heads if family == "llama" else 32)
    head_size = config.integer(
        "head_dim", 2, MAX_SIZES["head_size"], 128 if family == "qwen3" else hidden_size // heads
    )
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"a divisor of the {heads} attention heads")
    if head_size % 2:
        raise config.error("head_dim", "even")
    positions = config.integer("max_position_embeddings", 2, MAX_POSITIONS, 2048 if family == "llama" else 32768)
    rope = _rope(config, positions)
    if rope["rope_type"] == "yarn":  # model cards add YaRN without raising the position count
        stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
        positions = min(max(positions, stretched), MAX_POSITIONS)
    return {
        "vocab_size": config.integer("vocab_size", 2, MAX_SIZES["vocab_size"]),
        "hidden_size": hidden_size,
        "intermediate_size": config.integer("intermediate_size", 1, MAX_SIZES["intermediate_size"]),
        "layers": config.integer("num_hidden_layers", 1, MAX_LAYERS),
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": head_size,
        "norm_epsilon": config.number("rms_norm_eps", 1e-20, 1, 1e-6),
        "max_positions": positions,
        "rope": rope,
    }


def _rope(config: Fields, positions: int) -> dict[str, Any]:
    given = config.child("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")
    kind = given.choice("rope_type" if "rope_type" in given.values else "type", tuple(_ROPE_FIELDS), "default")
    needed, optional = _ROPE_FIELDS[kind]
    general = {"rope_type", "type", "rope_theta", "partial_rotary_factor", "truncate"}
    if unknown := given.values.keys() - general - {*needed, *optional}:
        raise refusals.unknown_field_error(given, min(unknown))
    given.number("partial_rotary_factor", 1, 1, 1)
    # A model card's `rope_scaling` may have been added to a config that keeps the base in `rope_parameters`.
    places = (given, config, config.child("rope_parameters"))
    theta = next((p for p in places if "rope_theta" in p.values), config).number("rope_theta", 2, 1e12, 10000)
    rope: dict[str, Any] = {"rope_type": kind, "rope_theta": theta}
    if kind == "yarn":
        rope |= {"original_max_position_embeddings": positions, "truncate": given.flag("truncate", True)}
    for name in (*needed, *(given.values.keys() & optional)):
        is_count = name == "original_max_position_embeddings"
        rope[name] = given.integer(name, 1, MAX_POSITIONS) if is_count else given.number(name, 1e-3, 1e6)
    if kind == "llama3" and rope["high_freq_factor"] <= rope["low_freq_factor"]:
        raise given.error("high_freq_factor", "above `low_freq_factor`")
    return dict(sorted(rope.items()))


def _layer_types(config: Fields, layers: int) -> list[str]:
    if "layer_types" not in config.values:
        first = config.integer("max_window_layers", 0, 1 << 16, 28) if config.flag("use_sliding_window") else layers
        return [SLIDING if index >= first else FULL for index in range(layers)]
    kinds = config.values["layer_types"]
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in (FULL, SLIDING) for kind in kinds):
        raise config.error("layer_types", f"a list of {layers} entries, each {FULL} or {SLIDING}")
    return kinds


def _masks(body: Fields, own: Fields, layers: int, speculators: bool) -> tuple[LayerMask, ...]:
    kinds = _layer_types(body, layers)
    window = None
    if SLIDING in kinds and (speculators or body.flag("use_sliding_window")):
        window = body.integer("sliding_window", 1, MAX_POSITIONS, 4096)
    if speculators:
        causal = {FULL: False, SLIDING: not own.flag("sliding_window_non_causal")}
    elif stated := {own.flag(name) for name in ("is_causal", "causal") if name in own.values}:
        if len(stated) > 1:
            raise own.error("causal", "the same as `is_causal`")
        causal = dict.fromkeys((FULL, SLIDING), stated.pop())
    else:
        causal = {FULL: False, SLIDING: True}
    return tuple(LayerMask(causal[kind], window if kind == SLIDING else None) for kind in kinds)


def _taps(own: Fields, layers: int) -> tuple[int, ...]:
    if "target_layer_ids" in own.values:
        return own.integers("target_layer_ids", 0, MAX_LAYERS - 1)
    return default_taps(layers, own.integer("num_target_layers", 1, MAX_LAYERS))


def _shifted_taps(own: Fields) -> tuple[int, ...]:
    """This layout counts the embedding as entry 0."""
    return tuple(entry - 1 for entry in own.integers("aux_hidden_state_layer_ids", 1, MAX_LAYERS))


def _dflash2(own: Fields, hidden_size: int, vocab_size: int) -> DFlash2Settings:
    group_size = own.integer("conv_group_size", 1, hidden_size)
    if hidden_size % group_size:
        raise own.error("conv_group_size", f"a divisor of the hidden size, {hidden_size}")
    return DFlash2Settings(
        kernel_size=own.integer("conv_kernel_size", 1, MAX_BLOCK_SIZE),
        group_size=group_size,
        selector_rank=own.integer("selector_rank", 1, 1 << 14),
        selector_top_k=own.integer("selector_top_k", 1, min(256, vocab_size)),
    )
