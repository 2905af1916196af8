"""Write tests/data/quantised with each format's own library. Its README says what must be installed."""

import json
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.support.pairs import QUANTISED, REFERENCE, recorded

GROUP = 32


def linear(weight):
    module = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    module.weight.data = weight.clone()
    return module


def compressed_tensors(preset, **changes):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    arguments = scheme.weights = scheme.weights.model_copy(update=changes)
    stated = {}

    def write(weight):
        model = torch.nn.Sequential(module := linear(weight))
        config = QuantizationConfig(config_groups={"group_0": scheme})
        apply_quantization_config(model, config)
        rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        if (overall := getattr(module, "weight_global_scale", None)) is not None:
            overall.data = generate_gparam(weight.min(), weight.max())
        module.weight_scale.data, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall)
        if hasattr(module, "weight_zero_point"):
            module.weight_zero_point.data = zero
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        stated.update(compressor.quantization_config.model_dump(mode="json"))
        tensors = {f".{name}": tensor.clone() for name, tensor in module.state_dict().items()}
        compressor.decompress_model(model)
        return tensors, module.weight.data.float()

    return stated, write


def ranges(weight, levels):
    """Scales and zeros [outputs, groups] that cover each group."""
    low, high = weight.unflatten(1, (-1, GROUP)).aminmax(dim=2)
    scale = ((high - low) / (levels - 1)).half().float()
    return scale, (-low / scale).round()


def on_the_grid(weight, scale, zero, levels):
    scale, zero = (part.repeat_interleave(GROUP, 1) for part in (scale, zero))
    return ((weight / scale).round().add(zero).clamp(0, levels - 1) - zero) * scale


def awq(weight):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    scale, zero = ranges(weight, 16)
    packed = WQLinear_GEMM.from_linear(linear(on_the_grid(weight, scale, zero, 16)), 4, GROUP, False, scale.T, zero.T)
    meant = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T
    return {f".{name}": tensor for name, tensor in packed.state_dict().items()}, meant


def gptq(bits, signed_scales=False):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    def write(weight):
        scale, zero = ranges(weight, 2**bits)
        if signed_scales:  # as AutoRound's symmetric mode gives the extra code to the larger side
            low, high = weight.unflatten(1, (-1, GROUP)).aminmax(dim=2)
            scale, zero = (torch.where(high > -low, high, low) / -8).half().float(), torch.full_like(zero, 8)
        meant = on_the_grid(weight, scale, zero, 2**bits)
        packed = QuantLinear(bits, GROUP, weight.shape[1], weight.shape[0], bias=False, g_idx=not signed_scales)
        packed.pack(linear(meant), scale, zero, device="cpu")
        return {f".{name}": tensor for name, tensor in packed.state_dict().items()}, meant

    return write


def block_fp8(weight):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(GROUP, GROUP)))
    tensors = Fp8Quantize(quantizer)._quantize_one(".weight", weight)
    return tensors, tensors[".weight"].float() * torch.kron(tensors[".weight_scale_inv"], torch.ones(GROUP, GROUP))


def modelopt(weight):
    """As in NVIDIA's releases, attention is FP8, and the experts and the head are NVFP4."""
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    if "self_attn" in weight.stored_name:
        packed, scale = FP8QTensor.quantize(weight)
        tensors = {".weight": packed._quantized_data, ".weight_scale": scale, ".input_scale": torch.ones(())}
        return tensors, packed.dequantize(torch.float32, scale=scale)
    packed, scale, overall = NVFP4QTensor.quantize(weight, 16)
    meant = packed.dequantize(torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16})
    return {".weight": packed._quantized_data, ".weight_scale": scale, ".weight_scale_2": overall}, meant


def modelopt_config():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    fp4 = {"quant_algo": "NVFP4", "group_size": 16}
    layers = {"model.layers.0.self_attn": {"quant_algo": "FP8"}, "model.layers.0.mlp.experts": fp4, "lm_head": fp4}
    return convert_hf_quant_config_format(
        {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    )


def mxfp4(stack):
    from modelopt.torch.quantization.qtensor import MXFP4QTensor
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, scales = MXFP4QTensor.quantize(stack.mT.contiguous(), GROUP)
    blocks = packed._quantized_data.reshape(len(stack), stack.shape[2], -1, GROUP // 2)
    scales = scales.reshape(blocks.shape[:3])
    return {"_blocks": blocks, "_scales": scales}, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)


def write_case(name, base, stated, write, head=False):
    """Only the first layer is quantised, to keep the files small."""
    plain, stored, folder = load_file(REFERENCE / base / "target" / "model.safetensors"), {}, QUANTISED / name
    for key, weight in list(plain.items()):
        is_matrix = weight.dim() == 3 if base == "gpt_oss" else key.endswith("_proj.weight")
        if (".layers.0." in key and is_matrix) or (head and key == "lm_head.weight"):
            weight = weight.float()
            weight.stored_name = key
            tensors, plain[key] = write(weight)
            stored |= {key.removesuffix(".weight") + suffix: part.contiguous() for suffix, part in tensors.items()}

    config = AutoModelForCausalLM.from_pretrained(REFERENCE / base / "target")
    model = type(config).from_pretrained(None, config=config.config, state_dict=plain, dtype=torch.float32)
    logits = model(torch.tensor([recorded(base)[-1]["prompt_ids"]])).logits[0, -1]
    folder.mkdir(parents=True, exist_ok=True)
    save_file(stored | {"logits": logits.contiguous()}, folder / "tensors.safetensors")
    (folder / "case.json").write_text(json.dumps({"base": base, "quantization_config": stated}, indent=1) + "\n")


@torch.no_grad()
def main():
    write_case("ct-int4-zeros", "qwen3", *compressed_tensors("W4A16_ASYM", group_size=GROUP), head=True)
    write_case("ct-int8", "qwen3", *compressed_tensors("W8A16", group_size=GROUP))
    write_case("ct-fp8", "qwen3", *compressed_tensors("FP8_DYNAMIC"))
    write_case("ct-fp8-blocks", "qwen3", *compressed_tensors("FP8_BLOCK", block_structure=[64, 64]))
    write_case("ct-nvfp4", "qwen3", *compressed_tensors("NVFP4A16"))
    write_case("ct-mxfp4", "qwen3", *compressed_tensors("MXFP4A16"))
    integers = {"bits": 4, "group_size": GROUP}
    write_case("awq", "qwen3_moe", {"quant_method": "awq", "zero_point": True, "version": "gemm", **integers}, awq)
    write_case("gptq", "qwen3", {"quant_method": "gptq", "sym": False, **integers}, gptq(4))
    write_case("gptq-int8", "qwen3_moe", {"quant_method": "gptq", "sym": False, **integers, "bits": 8}, gptq(8))
    auto_round = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "sym": True, **integers}
    write_case("auto-round", "qwen3", auto_round, gptq(4, signed_scales=True))
    write_case("fp8", "qwen3_moe", {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]}, block_fp8)
    write_case("modelopt", "qwen3_moe", modelopt_config(), modelopt, head=True)
    write_case("mxfp4", "gpt_oss", {"quant_method": "mxfp4"}, mxfp4)


if __name__ == "__main__":
    main()
