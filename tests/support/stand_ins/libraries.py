"""The optional libraries of kernels on a CPU, with the arguments of fla-core 0.6.2 and humming-kernels 0.1.21."""

import sys
from importlib.machinery import ModuleSpec
from itertools import pairwise
from types import ModuleType

import torch
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

FP4_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def chunk_gated_delta_rule(
    q, k, v, g, beta, *, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False
):
    """Transformers' own substitute for it, which wants a key head for each value head."""
    q, k = (heads.repeat_interleave(v.shape[2] // k.shape[2], dim=2) for heads in (q, k))
    options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
    return torch_chunk_gated_delta_rule(q, k, v, g, beta, initial_state=initial_state, **options)


def _in_fp8(values):
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


class HummingLayer:
    def __init__(
        self,
        shape_n,
        shape_k,
        weight_config,
        input_config,
        pad_n_to_multiple,
        pad_k_to_multiple,
        num_experts,
        torch_dtype,
    ):
        self._shape, self._config, self._inputs = (num_experts or 1, shape_n, shape_k), weight_config, input_config

    def load_from_tensors(self, tensors):
        assert tensors["weight"].dtype == torch.int32 and ("zero_point" in tensors) == self._config["has_zero_point"]
        # It loads what its configs imply, and passes over anything else.
        mode, has_second = (self._inputs or {}).get("quant_mode"), "scale_2_type" in self._config
        static = {"static_tensor": {"input_scale"}, "static_tensor_dynamic_group": {"input_scale_2"}}.get(mode, set())
        assert {name for name in tensors if "input" in name} == static and ("weight_scale_2" in tensors) == has_second
        assert (tensors["weight_scale"].dtype == torch.float8_e4m3fn) == ("scale_dtype" in self._config)
        self._tensors = tensors

    def transform(self):
        """The first code of a word is in its lowest bits."""
        kind, tensors = self._config["dtype"], self._tensors
        bits = 4 if kind in ("uint4", "float4e2m1") else 8
        codes = (tensors["weight"][..., None] >> torch.arange(0, 32, bits) & (1 << bits) - 1).view(self._shape)
        if kind == "float4e2m1":
            values = FP4_SIZES[codes & 7] * (1 - 2 * (codes >> 3))
        elif kind == "float8e4m3":
            values = codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
        else:
            values = codes.float() - (0 if "zero_point" in tensors else 1 << bits - 1)
        grouped = values.unflatten(2, (-1, self._config["group_size"] or self._shape[2]))
        zero = tensors["zero_point"][..., None] if "zero_point" in tensors else 0
        self._weights = ((grouped - zero) * tensors["weight_scale"][..., None].float()).flatten(2)
        if "weight_scale_2" in tensors:
            self._weights *= tensors["weight_scale_2"][..., None]

    def _rounded(self, inputs):
        config, tensors = self._inputs, self._tensors
        largest = {"int8": 127, "float8e4m3": 448, "float4e2m1": 6}[config["dtype"]]
        groups = inputs.unflatten(1, (-1, config.get("group_size") or inputs.shape[1]))
        scale = tensors.get("input_scale", groups.abs().amax(2, keepdim=True) / largest)
        if config["dtype"] == "float4e2m1":
            overall = tensors.get("input_scale_2", scale.amax(1, keepdim=True) / 448)
            scale = _in_fp8(scale / overall) * overall
            codes = FP4_SIZES[((groups / scale).abs()[..., None] - FP4_SIZES).abs().argmin(-1)] * groups.sign()
        else:
            codes = (groups / scale).round() if config["dtype"] == "int8" else _in_fp8(groups / scale)
        return (codes * scale).flatten(1)

    def __call__(self, inputs, expert_layout=None, compute_config=None):
        assert inputs.dim() == 2 and inputs.is_contiguous()
        inputs = self._rounded(inputs) if self._inputs else inputs
        if expert_layout is None:
            return inputs @ self._weights[0].T
        assert compute_config == {"gemm_type": "grouped_contiguous"}
        rows = zip(pairwise(expert_layout.tolist()), self._weights, strict=True)
        return torch.cat([inputs[start:end] @ weights.T for (start, end), weights in rows])


def install(monkeypatch):
    contents = {"fla.ops.gated_delta_rule": chunk_gated_delta_rule, "humming.layer": HummingLayer}
    for name in ("fla", "fla.ops", "humming", *contents):
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        module.__spec__ = ModuleSpec(name, None)
        if part := contents.get(name):
            setattr(module, part.__name__, part)
