"""What Transformers' own model class computes from a checkpoint. Ours says only how the weights are rounded."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from dflash_trt.bundle.manifest import Manifest
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import Config
from dflash_trt.checkpoints.joined import JoinedTensors
from dflash_trt.models.config import FULL
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.weighted import owned_weights
from dflash_trt.quant import rounding

LARGE_WEIGHT = 1 << 20  # elements


def stream_weights(model: nn.Module, read: Callable[[str], Tensor], unused: tuple[str, ...] = ()) -> None:
    """Give a model on the meta device its weights in float32, but each large one only while its module runs."""
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if not name.startswith(unused):
            _stream_weight(model, name, weight, read)


def _stream_weight(model: nn.Module, name: str, placeholder: nn.Parameter, read: Callable[[str], Tensor]) -> None:
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    # Our experts use their matrices without calling them.
    user = model.get_submodule(path.rpartition(".")[0]) if ".experts." in path else module

    def load(*_: object) -> None:
        setattr(module, leaf, nn.Parameter(read(name).float(), requires_grad=False))

    if placeholder.numel() < LARGE_WEIGHT:
        load()
    else:
        user.register_forward_pre_hook(load)
        user.register_forward_hook(lambda *_: setattr(module, leaf, placeholder))


@torch.no_grad()
def transformers_results(
    checkpoint: Checkpoint, manifest: Manifest, tokens: Tensor, columns: slice
) -> dict[str, Tensor]:
    """The taps [S, n * H], final hidden states [S, H] and some columns of the logits for tokens [S]."""
    model = _model_without_weights(checkpoint.config, bool(manifest.target.windows))
    names = {module: f"{path}.weight" for path, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    stored, dtype = JoinedTensors(checkpoint, manifest.target), manifest.torch_dtype
    keepers = {checkpoint.text_name(name): keeper for name, keeper in _keepers(manifest).items()}

    def read(name: str) -> Tensor:
        """Rounded as the bundle rounds it, so that any difference is a fault and not the cost of quantising."""
        is_tied = name == head and name not in stored.shapes
        stored_name = checkpoint.text_name(embedding if is_tied else name)
        # The two tables are cut down to the rows that are used.
        rows: Any = {embedding: tokens, head: columns}.get(name, slice(None))
        if name == embedding:
            return stored.tensor(stored_name)[rows].to(dtype)

        ours, owner = keepers[checkpoint.text_name(name)]
        if not (isinstance(owner, Linear) and ours.dim() == 2):
            return stored.tensor(stored_name).to(ours.dtype)
        if owner.keeps_its_codes(manifest.quantization):
            return stored.packed(stored_name).rows(rows).with_scales_in(dtype).expanded()
        weight = stored.tensor(stored_name)[rows]
        if format := owner.format(manifest.quantization):
            return rounding.quantize(weight.flatten(0, -2), format.kind, dtype).expanded().view(weight.shape)
        return weight.to(ours.dtype)

    def as_transformers_holds_it(name: str) -> Tensor:
        weight = read(name)
        return weight.mT if manifest.target.stores_experts_transposed and weight.dim() == 3 else weight

    for name in model.state_dict().keys() & dict(model.named_buffers()).keys():  # such as Gemma's layer scalars
        model.get_buffer(name).copy_(read(name))
    stream_weights(model, as_transformers_holds_it, manifest.target.unused_prefixes)
    model.get_input_embeddings().padding_idx = None
    embeddings = model.get_input_embeddings()(torch.arange(len(tokens))[None])
    output = model(inputs_embeds=embeddings, output_hidden_states=True, use_cache=False)
    layers = output.hidden_states[1:]  # the first entry is the embedding
    taps = torch.cat([layers[tap][0] for tap in manifest.taps], dim=-1)
    return {"taps": taps, "hidden": layers[-1][0], "logits": output.logits[0]}


def _keepers(manifest: Manifest) -> dict[str, tuple[Tensor, nn.Module]]:
    """For each of the checkpoint's tensors, the weight that it becomes in the bundle, and that weight's module."""
    return {
        manifest.target.stored_name(part): (weight, owner)
        for graph in ("target", "head")
        for name, weight, owner in owned_weights(manifest.module(graph))
        for part in owner.source(name, tuple(weight.shape)).parts
    }


def transformers_class(model_type: str) -> Any:
    """Some multimodal families have no class for their text model alone."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return AutoModelForCausalLM if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForImageTextToText


def _model_without_weights(stated: Config, has_windows: bool) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    kind = transformers_class(stated.text_values["model_type"])
    about_loading = ("auto_map", "dtype", "torch_dtype", "quantization_config")
    values = stated.text_values if kind is AutoModelForCausalLM else stated.values
    values = {name: value for name, value in deepcopy(values).items() if name not in about_loading}
    if (rope := values.get("rope_parameters")) and FULL not in rope:  # as opposed to one for each kind of layer
        # Transformers 4 knows only the older spelling, and 5 loses the base if a model card's scaling was added.
        values["rope_theta"] = values.get("rope_theta") or rope.get("rope_theta", 10000.0)
        values["rope_scaling"] = values.get("rope_scaling") or rope
    if has_windows:  # Transformers would drop Qwen's window without this switch, and then fail for want of it
        values["use_sliding_window"] = True
    config = AutoConfig.for_model(**values)

    def to_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"))

    # Only parameters go to the meta device. Buffers, such as RoPE's frequencies, are computed as usual.
    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return kind.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
