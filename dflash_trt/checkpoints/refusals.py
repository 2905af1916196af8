"""Configs that would load and then compute the wrong thing, recognised and refused by name."""

import re
from collections.abc import Collection

from dflash_trt.errors import DFlashError
from dflash_trt.fields import Fields

# These share DFlash's layers, and exporters rename their architectures, so fields count too.
LOOK_ALIKES = {
    "DSpark": ("markov_rank", "enable_confidence_head"),
    "Domino": ("gru_hidden_dim", "emb_dim", "pure_draft_prefix_len", "shift_label"),
    "MiMo": ("attention_sink_bias", "attention_value_scale", "use_swa"),
    "Laguna": (),
    "EAGLE": ("eagle_config", "eagle_aux_hidden_state_layer_ids"),
    "Medusa": ("medusa_num_heads",),
}
DRAFTER_ARCHITECTURES = ("DFlashDraftModel", "DFlash2DraftModel", "DFlashSpeculator")
TARGET_ARCHITECTURES = {"qwen3": "Qwen3ForCausalLM", "qwen2": "Qwen2ForCausalLM", "llama": "LlamaForCausalLM"}

# Configs collect notes from every tool that saved them. Only names like these can be maths.
_SOUNDS_LIKE_MATHS = re.compile(
    "rope|rotary|attention|attn|norm|scal(e|ing)|multiplier|window|softcap|bias|expert|_head|head_|clip_|conv_"
)
_STACK_FIELDS = {
    "attention_bias", "attention_dropout", "attn_implementation", "_attn_implementation",
    "_attn_implementation_autoset", "head_dim", "max_window_layers", "num_attention_heads",
    "num_key_value_heads", "output_attentions", "partial_rotary_factor", "rms_norm_eps",
    "rope_parameters", "rope_scaling", "rope_theta", "sliding_window", "use_sliding_window",
}  # fmt: skip


def architectures(config: Fields) -> list[str]:
    names = config.values.get("architectures", [])
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise config.error("architectures", "a list of names")
    return names


def look_alike(config: Fields) -> str | None:
    values = config.values | config.child("dflash_config").values
    labels = [*architectures(config), *(str(values.get(k)) for k in ("projector_type", "speculators_model_type"))]
    for name, signs in LOOK_ALIKES.items():
        if name.lower() in " ".join(labels).lower() or any(values.get(sign) for sign in signs):
            return name
    is_plain_llama = architectures(config) == ["LlamaForCausalLM"] and not is_dflash(config)
    return "EAGLE" if is_plain_llama and "draft_vocab_size" in values else None


def is_dflash(config: Fields) -> bool:
    return bool(
        {"dflash_config", "num_target_layers", "speculators_model_type"} & config.values.keys()
        or set(architectures(config)) & set(DRAFTER_ARCHITECTURES)
    )


def is_drafter(config: Fields) -> bool:
    return is_dflash(config) or look_alike(config) is not None


def refuse_as_drafter(config: Fields) -> None:
    if name := look_alike(config):
        raise DFlashError(
            f"{config.source} is a drafter of the {name} kind, whose extra computations are not "
            "implemented. Use a DFlash or DFlash2 drafter, or train one with `dflash-trt train`."
        )
    if not is_dflash(config):
        raise DFlashError(
            f"{config.source} is not a DFlash drafter. If it is the target, --model and --draft are "
            "swapped; if it is an EAGLE or other drafter, use a DFlash one."
        )
    if set(architectures(config)) - set(DRAFTER_ARCHITECTURES):
        raise config.error("architectures", " or ".join(DRAFTER_ARCHITECTURES))
    _refuse_quantised(config)


def refuse_as_target(config: Fields) -> None:
    if is_drafter(config):
        raise DFlashError(f"{config.source} is a drafter, not a target. Are --model and --draft swapped?")
    family = config.values.get("model_type")
    expected = TARGET_ARCHITECTURES.get(str(family))
    if expected is None or architectures(config) not in ([], [expected]):
        raise DFlashError(
            f"{config.source}: targets of type {family!r:.40} ({', '.join(architectures(config)):.80}) are "
            "not supported. Use a dense, full-attention Qwen3, Qwen2 or Llama model."
        )
    _refuse_quantised(config)


def _refuse_quantised(config: Fields) -> None:
    if config.values.get("quantization_config") or config.values.get("quantization"):
        raise DFlashError(
            f"{config.source} is already quantised (`quantization_config`). "
            "Use the unquantised checkpoint, with `export --quantize`."
        )


def refuse_unknown_maths(config: Fields, understood: Collection[str] = ()) -> None:
    for name, value in config.values.items():
        if value and _SOUNDS_LIKE_MATHS.search(name) and name not in _STACK_FIELDS and name not in understood:
            raise unknown_field_error(config, name)


def unknown_field_error(config: Fields, name: str) -> DFlashError:
    return DFlashError(
        f"{config.source}: `{name:.60}` may change the computation and is not supported. "
        "Use a checkpoint without it, or remove it if it is only a note."
    )
