"""TensorRT-LLM 1.2.1 on a CPU: a builder with the real one's traps, and an engine that attends from the paged pool.

The real engine reports few mistakes in its inputs; it crashes or computes nonsense. This one raises on each.
"""

import enum
import json
import pickle
import sys
import weakref
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from dflash_trt.backends.trtllm import backend
from dflash_trt.backends.trtllm import library as release
from dflash_trt.checkpoints.config import Config, target_settings
from dflash_trt.models.layers.rope import rope_weights
from tests.support.stand_ins import cuda
from tests.support.stand_ins.plugins import TYPE_NAMES

I32, I64 = torch.int32, torch.int64
INPUTS = {
    **dict.fromkeys(("input_ids", "position_ids", "last_token_ids", "context_lengths", "sequence_length"), (I32, 1)),
    **dict.fromkeys(("host_context_lengths", "host_past_key_value_lengths", "host_request_types"), (I32, 1)),
    **dict.fromkeys(("host_max_attention_window_sizes", "host_sink_token_length"), (I32, 1)),
    **dict.fromkeys(("kv_cache_block_offsets", "host_kv_cache_block_offsets"), (I32, 4)),
    **dict.fromkeys(("host_runtime_perf_knobs", "host_context_progress"), (I64, 1)),
    "host_kv_cache_pool_pointers": (I64, 2),
    "host_kv_cache_pool_mapping": (I32, 2),
    "cache_indirection": (I32, 3),
}
BUILD_FIELDS = {
    *("max_batch_size", "max_seq_len", "max_input_len", "max_num_tokens", "opt_num_tokens", "max_draft_len"),
    *("speculative_decoding_mode", "kv_cache_type", "max_beam_width", "gather_context_logits", "output_timing_cache"),
    "plugin_config",
}
PLUGIN_DEFAULTS = {
    "context_fmha": True,
    "use_paged_context_fmha": True,
    "remove_input_padding": True,
    "tokens_per_block": 32,
}
SpeculativeDecodingMode = enum.IntFlag("SpeculativeDecodingMode", "NONE DRAFT_TOKENS_EXTERNAL")
KVCacheType = enum.Enum("KVCacheType", {"PAGED": "paged", "CONTINUOUS": "continuous"})
caches = weakref.WeakSet()
uploaded = weakref.WeakValueDictionary()


class Symbol:
    """A symbolic tensor: the outputs of some layers, side by side."""

    def __init__(self, parts, outputs):
        self.parts, self.outputs = parts, outputs

    def mark_output(self, name=None, dtype=None):
        self.outputs[name] = (self.parts, dtype)


def concat(inputs, dim=0):
    assert dim == 1, "hidden states are [tokens, hidden size]"
    return Symbol([part for symbol in inputs for part in symbol.parts], inputs[0].outputs)


def _is_dropped(name, settings):
    """The real library has no place for these biases, and its loader ignores tensors that are left over."""
    return name.endswith(".bias") and (".mlp." in name or settings.family == "qwen3")


def from_hugging_face(hf_model_or_dir, dtype="auto", mapping=None, quant_config=None, trust_remote_code=True):
    assert isinstance(hf_model_or_dir, str) and not trust_remote_code
    folder = Path(hf_model_or_dir)
    given = json.loads((folder / "config.json").read_text())
    assert given["architectures"] and given["hidden_act"] == "silu"
    given.pop("rope_parameters", None)  # which Transformers 4 does not know
    assert (given.get("rope_scaling") or {}).get("rope_type") != "default"
    settings, outputs = target_settings(Config(given, "config")), {}

    stored = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}

    def layer(index):
        def forward(hidden_states, use_cache=False, **_):
            return Symbol([(index, False)], outputs), None

        norms = {name: SimpleNamespace(eps=1e-5) for name in ("q_layernorm", "k_layernorm") if settings.qk_norm}
        return SimpleNamespace(forward=forward, attention=SimpleNamespace(**norms))

    def final_norm(symbol):
        return Symbol([(index, True) for index, _ in symbol.parts], outputs)

    return SimpleNamespace(
        config=SimpleNamespace(dtype=dtype, logits_dtype="float32", rotary_base=settings.rope["rope_theta"]),
        transformer=SimpleNamespace(layers=[layer(index) for index in range(settings.layers)], ln_f=final_norm),
        _settings=settings,
        _outputs=outputs,
        _weights={name: tensor.clone() for name, tensor in stored.items() if not _is_dropped(name, settings)},
    )


def plugin_config(**fields):
    assert fields.keys() <= PLUGIN_DEFAULTS.keys(), "the real class drops a misspelt field"
    return PLUGIN_DEFAULTS | fields


def build_config(**fields):
    assert fields.keys() == BUILD_FIELDS, "the real class drops a misspelt field"
    return fields


def build(model, config):
    assert config["speculative_decoding_mode"] is SpeculativeDecodingMode.DRAFT_TOKENS_EXTERNAL
    assert config["kv_cache_type"] is KVCacheType.PAGED and config["max_beam_width"] == 1
    assert not config["gather_context_logits"]
    hidden = None
    for layer in model.transformer.layers:
        hidden, _ = layer.forward(hidden, use_cache=True, attention_mask=None)
    limits = {name: value for name, value in config.items() if name.startswith("max_") or name == "plugin_config"}
    limits["max_seq_len"] += limits["max_draft_len"]
    norms = [{name[0]: norm.eps for name, norm in vars(layer.attention).items()} for layer in model.transformer.layers]

    def save(engine_dir):
        Path(engine_dir).mkdir()
        (Path(engine_dir) / "config.json").write_text(json.dumps({"version": "1.2.1", "build_config": limits}))
        parts = (model._settings, model._weights, model.config.dtype, limits, norms, model._outputs)
        (Path(engine_dir) / "rank0.engine").write_bytes(pickle.dumps(parts))

    return SimpleNamespace(save=save)


class Session:
    allows_blank_rows = False
    last = None

    @staticmethod
    def from_serialized_engine(engine):
        Session.last = Session(*pickle.loads(engine))
        return Session.last

    def __init__(self, settings, weights, dtype, limits, norms, outputs):
        assert dtype != "float32" and limits["plugin_config"]["use_paged_context_fmha"], (
            "attention would ignore the cache"
        )
        self.settings, self.limits, self.norms, self.taps = settings, limits, norms, outputs
        self.dtype, self.shapes = getattr(torch, dtype), None
        self.weights = {name.removeprefix("model."): tensor.to(self.dtype).float() for name, tensor in weights.items()}
        widths = {name: len(parts) * settings.hidden_size for name, (parts, _) in outputs.items()}
        self.tensors = {name: (kind, (-1,) * rank) for name, (kind, rank) in INPUTS.items()}
        self.tensors |= {name: (self.dtype, (-1, width)) for name, width in widths.items()}
        self.tensors["logits"] = (torch.float32, (-1, settings.vocab_size))
        self.engine = SimpleNamespace(
            num_io_tensors=len(self.tensors),
            get_tensor_name=lambda index: list(self.tensors)[index],
            get_tensor_dtype=lambda name: SimpleNamespace(name=TYPE_NAMES[self.tensors[name][0]]),
            get_tensor_shape=lambda name: self.tensors[name][1],
        )

    def set_shapes(self, tensor_dict, context=None):
        self.shapes = {name: tensor_dict[name].shape for name in INPUTS}

    def run(self, inputs, outputs, stream, context=None):
        assert cuda.recording is None, "a graph would freeze the lengths"
        self._check_bindings(inputs, outputs)
        starts, counts = self._check_lengths(inputs)
        pool, pages = self._check_pool(inputs, starts, counts)
        layers = self._forward(inputs["input_ids"].long(), pool, pages, starts, counts)
        normed = self._norm(layers[-1], "norm", self.settings.norm_epsilon)
        head = self.weights.get("lm_head.weight", self.weights["embed_tokens.weight"])
        outputs["logits"].copy_(normed[inputs["last_token_ids"].long() - 1] @ head.T)
        for name, (parts, _) in self.taps.items():
            outputs[name].copy_(
                torch.cat([normed if is_normed else layers[index] for index, is_normed in parts], dim=1)
            )
        return True

    def _check_bindings(self, inputs, outputs):
        assert inputs.keys() == INPUTS.keys() and outputs.keys() == {"logits", *self.taps}, "bound tensors"
        assert self.shapes == {name: tensor.shape for name, tensor in inputs.items()}, "shapes set before the call"
        for name, tensor in (inputs | outputs).items():
            kind, shape = self.tensors[name]
            assert (tensor.dtype, tensor.dim(), tensor.is_contiguous()) == (kind, len(shape), True), f"type of {name}"
        for name, tensor in inputs.items():
            assert (uploaded.get(id(tensor)) is tensor) != name.startswith("host_"), f"memory of {name}"
        for name, tensor in outputs.items():
            rows = len(inputs["last_token_ids" if name == "logits" else "input_ids"])
            assert tensor.shape == (rows, self.tensors[name][1][1]), f"size of {name}"

    def _check_lengths(self, inputs):
        limits, counts, totals = self.limits, inputs["context_lengths"], inputs["sequence_length"]
        tokens, last, batch = inputs["input_ids"], inputs["last_token_ids"], len(counts)
        assert 1 <= batch <= limits["max_batch_size"] and 1 <= len(tokens) <= limits["max_num_tokens"], "profile"
        assert 1 <= len(last) <= limits["max_batch_size"] * (limits["max_draft_len"] + 1), "profile"
        assert inputs["host_request_types"].tolist() == [0] * batch, "context requests"
        assert counts.min() >= 1 and counts.sum() == len(tokens), "token counts"
        assert torch.equal(counts, inputs["host_context_lengths"]), "host copy of the lengths"
        assert torch.equal(totals, inputs["host_past_key_value_lengths"]) and len(totals) == batch, "past lengths"
        windows = inputs["host_max_attention_window_sizes"]
        assert (totals >= counts).all() and totals.max() <= min(limits["max_seq_len"], windows.min()), "sequence length"
        assert len(windows) == self.settings.layers, "windows"
        starts, counts = (totals - counts).tolist(), counts.tolist()
        positions = [start + row for start, count in zip(starts, counts, strict=True) for row in range(count)]
        assert inputs["position_ids"].tolist() == positions, "positions"
        assert tokens.min() >= 0 and tokens.max() < self.settings.vocab_size, "token ids"
        assert last.min() >= 1 and last.max() <= len(tokens), "last token ids count from 1"
        return starts, counts

    def _check_pool(self, inputs, starts, counts):
        s, size, offsets = (
            self.settings,
            self.limits["plugin_config"]["tokens_per_block"],
            inputs["kv_cache_block_offsets"],
        )
        ((address, second),) = inputs["host_kv_cache_pool_pointers"].tolist()
        pool = next((cache.pool for cache in caches if cache.pool.data_ptr() == address), None)
        assert pool is not None and second == 0, "pool address"
        assert (pool.dtype, pool.shape[1:]) == (self.dtype, (s.layers, 2, s.kv_heads, size, s.head_size)), "pool layout"
        assert inputs["host_kv_cache_pool_mapping"].tolist() == [[0, layer] for layer in range(s.layers)], (
            "pool mapping"
        )
        assert inputs["host_sink_token_length"].tolist() == inputs["host_context_progress"].tolist() == [0], (
            "sink, progress"
        )
        assert inputs["host_runtime_perf_knobs"].shape == (16,), "knobs"
        assert inputs["cache_indirection"].shape[1:] == (1, self.limits["max_seq_len"]), "beam width and capacity"
        assert torch.equal(offsets, inputs["host_kv_cache_block_offsets"]), "host copy of the offsets"
        assert offsets.shape[:3] == (1, len(starts), 2) and offsets.shape[3] <= -(
            -self.limits["max_seq_len"] // size
        ), "profile"
        pages = []
        for (keys, values), start, count in zip(offsets[0], starts, counts, strict=True):
            used = -(-(start + count) // size)
            assert used <= len(keys) and torch.equal(values[:used], keys[:used] + 1), "V offsets"
            assert keys[:used].min() >= 0 and not (keys[:used] % (2 * s.layers)).any(), "K offsets"
            pages.append((keys[:used] // (2 * s.layers)).long())
            assert pages[-1].max() < len(pool), "K offsets"
            assert pool[pages[-1]].isfinite().all(), "a page in use is not finite"
            rows = torch.arange(start)
            is_written = pool[pages[-1][rows // size], 0, 0, 0, rows % size].any(-1).all()
            assert is_written or self.allows_blank_rows, "a cached row was never written"
        assert len(torch.cat(pages).unique()) == sum(map(len, pages)), "a page is used twice"
        return pool, pages

    def _norm(self, x, name, epsilon):
        return F.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], epsilon)

    def _linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _forward(self, tokens, pool, pages, starts, counts):
        s, size, rope = self.settings, pool.shape[4], rope_weights(self.settings)
        positions = [torch.arange(start, start + count) for start, count in zip(starts, counts, strict=True)]
        angles = torch.cat(positions)[:, None, None] * rope["frequencies"].repeat(2)
        hidden, layers = self.weights["embed_tokens.weight"][tokens], []
        for index in range(s.layers):
            at = f"layers.{index}"
            x, heads = self._norm(hidden, f"{at}.input_layernorm", s.norm_epsilon), {}
            for kind in "qkv":
                y = self._linear(x, f"{at}.self_attn.{kind}_proj").unflatten(1, (-1, s.head_size))
                if kind in self.norms[index]:
                    y = self._norm(y, f"{at}.self_attn.{kind}_norm", self.norms[index][kind])
                if kind != "v":
                    turned = torch.cat([-y[..., s.head_size // 2 :], y[..., : s.head_size // 2]], dim=-1)
                    y = (y * angles.cos() + turned * angles.sin()) * rope["scale"]
                heads[kind] = y.split(counts)
            mixed = []
            for own, new, q, k, v in zip(pages, positions, *heads.values(), strict=True):
                pool[own[new // size], index, :, :, new % size] = torch.stack([k, v], dim=1).to(pool.dtype)
                rows = torch.arange(int(new[-1]) + 1)
                keys, values = pool[own[rows // size], index, :, :, rows % size].float().permute(1, 2, 0, 3)
                out = F.scaled_dot_product_attention(
                    q.transpose(0, 1), keys, values, rows <= new[:, None], enable_gqa=True
                )
                mixed.append(out.transpose(0, 1).flatten(1))
            hidden = hidden + self._linear(torch.cat(mixed), f"{at}.self_attn.o_proj")
            x = self._norm(hidden, f"{at}.post_attention_layernorm", s.norm_epsilon)
            gated = F.silu(self._linear(x, f"{at}.mlp.gate_proj")) * self._linear(x, f"{at}.mlp.up_proj")
            hidden = hidden + self._linear(gated, f"{at}.mlp.down_proj")
            layers.append(hidden)
        return layers


def _upload(tensor, device):
    copy = tensor.clone()
    uploaded[id(copy)] = copy
    return copy


class ShuffledCache(backend.PagedCache):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.pages = torch.randperm(self.pages.numel(), generator=torch.Generator().manual_seed(0)).view_as(self.pages)
        caches.add(self)


def install(monkeypatch, version="1.2.1"):
    top = {"AutoModelForCausalLM": SimpleNamespace(from_hugging_face=from_hugging_face), "Mapping": object}
    for name, members in {
        "": top | {"BuildConfig": build_config, "build": build},
        ".functional": {"concat": concat},
        ".plugin": {"PluginConfig": plugin_config},
        ".models": {"SpeculativeDecodingMode": SpeculativeDecodingMode},
        ".llmapi.kv_cache_type": {"KVCacheType": KVCacheType},
        ".runtime": {"Session": Session},
    }.items():
        module = ModuleType(f"tensorrt_llm{name}")
        vars(module).update(members)
        monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.setattr(release, "metadata", SimpleNamespace(version=lambda name: version))
    monkeypatch.setattr(backend, "upload", _upload)
    monkeypatch.setattr(backend, "PagedCache", ShuffledCache)
