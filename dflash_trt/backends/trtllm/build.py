"""A TensorRT-LLM engine of the target, built from its checkpoint, with the taps as a further output."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from dflash_trt.backends.trtllm.library import TAPS_OUTPUT, TRTLLM_FOLDER, import_trtllm
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import write_json
from dflash_trt.base.validation import without_nulls
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.checkpoints.checkpoint import INDEX, Checkpoint
from dflash_trt.checkpoints.config import target_settings
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.models.targets.qwen3_5 import Qwen35

_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)  # of its attention plugin
_LOADER_WORDS = ("vila", "llava", "exaone")  # in a path, these make its Llama loader expect other tensor names
_YARN_FIELDS_IGNORED = ("attention_factor", "mscale", "mscale_all_dim")


def refuse_unsupported(manifest: Manifest) -> None:
    """Refuse a target that TensorRT-LLM would build without complaint and then compute wrongly."""
    target, rope = manifest.target, manifest.target.rope
    if manifest.dtype == "float32" or manifest.is_quantised:
        raise DFlashError(
            "A TensorRT-LLM target needs an unquantised float16 or bfloat16 bundle: in float32 its attention "
            "ignores the cache. Export with --dtype bfloat16."
        )
    if obstacle := _miscomputed(target):
        raise DFlashError(f"TensorRT-LLM does not compute {obstacle} correctly. Use --target-backend tensorrt.")
    if target.head_size not in _HEAD_SIZES:
        raise DFlashError(
            f"TensorRT-LLM has no attention for heads of {target.head_size}. Use --target-backend tensorrt."
        )
    if rope.get("truncate") is False or rope.keys() & _YARN_FIELDS_IGNORED:
        raise DFlashError("TensorRT-LLM does not follow this target's YaRN settings. Use --target-backend tensorrt.")


def _miscomputed(target: TargetSettings) -> str | None:
    """Name what TensorRT-LLM would compute wrongly in this target without a word, if anything."""
    is_qwen3 = target.family == "qwen3"
    faults = {
        "sliding windows": target.windows,
        "a target with recurrent layers": isinstance(target, Qwen35),
        "a mixture of experts": target.experts,
        "this family of targets": target.family not in ("llama", "qwen2", "qwen3"),
        "the biases in this Llama's MLP": target.mlp_bias,
        "a Qwen3 with attention biases": is_qwen3 and target.qkv_bias,
        "a Qwen3 with as many KV heads as heads": is_qwen3 and target.heads == target.kv_heads,
    }
    return next((fault for fault, is_there in faults.items() if is_there), None)


def build_target(manifest: Manifest, model: str | Path | None, limits: Limits, engines_folder: Path) -> None:
    trtllm, source, target = import_trtllm(), manifest.target_source, manifest.target
    try:
        checkpoint = Checkpoint(model) if model else Checkpoint(source.name, source.revision)
    except DFlashError as error:
        raise DFlashError(f"TensorRT-LLM builds from the target's checkpoint; name it with --model. {error}") from None
    if target_settings(checkpoint.config) != target:
        raise DFlashError(f"{checkpoint.source} is not the bundle's target. Give --model the one it was exported from.")

    with tempfile.TemporaryDirectory() as temporary:
        if words := [word for word in _LOADER_WORDS if word in temporary.lower()]:
            raise DFlashError(f"TensorRT-LLM misreads a path that holds `{words[0]}`. Set TMPDIR to another folder.")
        _write_readable_checkpoint(Path(temporary), checkpoint, target, limits)
        network = trtllm.AutoModelForCausalLM.from_hugging_face(
            temporary, dtype=manifest.dtype, mapping=trtllm.Mapping(), quant_config=None, trust_remote_code=False
        )
        if network.config.rotary_base != target.rope["rope_theta"]:
            raise DFlashError(
                f"TensorRT-LLM read a RoPE base of {network.config.rotary_base}. Use --target-backend tensorrt."
            )
        network.config.logits_dtype = "float32"
        for layer in network.transformer.layers if target.qk_norm else ():
            # These two keep the library's default of 1e-5 instead of the config's value.
            layer.attention.q_layernorm.eps = layer.attention.k_layernorm.eps = target.norm_epsilon
        _tap(network, manifest.taps, target.layers)
        config = _build_config(manifest.depth, limits, Path(temporary) / "timing.cache")
        trtllm.build(network, config).save(str(engines_folder / TRTLLM_FOLDER))


def _write_readable_checkpoint(folder: Path, checkpoint: Checkpoint, target: TargetSettings, limits: Limits) -> None:
    """Write links to the weights, and the config in the spelling of Transformers 4.

    That release takes a base of 10,000 for `rope_parameters`, and the tables are made on loading.
    """
    index = checkpoint.folder / INDEX
    for path in [*checkpoint.weight_files, *([index] if index.is_file() else [])]:
        (folder / path.name).symlink_to(path.resolve())
    scaling = {key: value for key, value in target.rope.items() if key not in ("rope_theta", "truncate")}
    given = without_nulls(checkpoint.config.values)
    config = {key: value for key, value in given.items() if key not in ("rope_parameters", "auto_map")}
    config |= {
        "architectures": [target.architecture],
        "hidden_act": "silu",  # it does not know the name "swish"
        "rope_theta": target.rope["rope_theta"],
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
        # The RoPE table must reach the spare rows that a last round writes.
        "max_position_embeddings": max(target.max_positions, limits.cache_rows + limits.prefill_rows),
    }
    write_json(folder / "config.json", config)


def _tap(network: Any, taps: tuple[int, ...], layers: int) -> None:
    """Wrap the tapped layers. They run once, on symbolic tensors, while the engine is built."""
    seen: dict[int, Any] = {}
    concat = import_trtllm("functional").concat

    def tapped(index: int, forward: Any, *arguments: Any, **keywords: Any) -> Any:
        result = forward(*arguments, **keywords)
        hidden = result[0] if isinstance(result, tuple) else result
        seen[index] = network.transformer.ln_f(hidden) if index == layers - 1 else hidden
        if index == max(taps):
            concat([seen[tap] for tap in taps], dim=1).mark_output(TAPS_OUTPUT, network.config.dtype)
        return result

    for index in set(taps):
        layer = network.transformer.layers[index]
        layer.forward = partial(tapped, index, layer.forward)


def _build_config(depth: int, limits: Limits, timing_cache: Path) -> Any:
    verified = limits.max_num_seqs * (depth + 1)
    plugins = import_trtllm("plugin").PluginConfig(
        context_fmha=True, use_paged_context_fmha=True, remove_input_padding=True
    )
    return import_trtllm().BuildConfig(
        max_batch_size=limits.max_num_seqs,
        max_seq_len=limits.cache_rows,
        max_input_len=min(limits.prefill_rows, limits.cache_rows),
        max_num_tokens=max(limits.prefill_rows, verified),
        opt_num_tokens=depth + 1,
        # This mode widens `last_token_ids` to every verified row, and adds no input.
        speculative_decoding_mode=import_trtllm("models").SpeculativeDecodingMode.DRAFT_TOKENS_EXTERNAL,
        max_draft_len=depth,
        kv_cache_type=import_trtllm("llmapi.kv_cache_type").KVCacheType.PAGED,
        max_beam_width=1,
        gather_context_logits=False,
        output_timing_cache=str(timing_cache),
        plugin_config=plugins,
    )
