"""What Transformers' own model class computes from a checkpoint. Nothing here uses our definition of the model."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from dflash_trt.bundle import quantization
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import Config
from dflash_trt.checkpoints.joined import JoinedTensors
from dflash_trt.kernels.packed import expand
from dflash_trt.models.config import FULL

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
    model = _model_without_weights(checkpoint.config)
    names = {module: f"{path}.weight" for path, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    stored, dtype = JoinedTensors(checkpoint, manifest.target), manifest.torch_dtype

    def read(name: str) -> Tensor:
        """Rounded as the bundle rounds it, so that any difference is a fault and not the cost of quantising."""
        is_tied = name == head and name not in stored.shapes
        stored_name = checkpoint.text_name(embedding if is_tied else name)
        is_exact = name.endswith(manifest.target.exact_matrices)
        if stored.is_packed(stored_name) and not is_exact and name not in (embedding, head):
            codes, scale = stored.quantised(stored_name)
            return expand(codes.flatten(0, -2), scale.to(dtype).float().flatten(0, -2)).view(codes.shape)
        weight = stored.tensor(stored_name)
        if name in (embedding, head):  # the two tables are cut down to the rows that are used
            weight = weight[tokens if name == embedding else columns]
        is_matrix = weight.dim() == 3 if ".experts." in name else weight.dim() == 2
        if is_exact or not (is_matrix or name.endswith((".bias", "_proj_bias", "layer_scalar"))):
            return weight
        if manifest.quantization and not manifest.plain_matrices and is_matrix and name != embedding:
            return quantization.rounded(weight.flatten(0, -2), manifest.quantization, dtype).reshape(weight.shape)
        return weight.to(dtype)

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


def transformers_class(model_type: str) -> Any:
    """Some multimodal families have no class for their text model alone."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return AutoModelForCausalLM if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForImageTextToText


def _model_without_weights(stated: Config) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    kind = transformers_class(stated.text_values["model_type"])
    about_loading = ("auto_map", "dtype", "torch_dtype", "quantization_config")
    values = stated.text_values if kind is AutoModelForCausalLM else stated.values
    values = {name: value for name, value in deepcopy(values).items() if name not in about_loading}
    if (rope := values.get("rope_parameters")) and FULL not in rope:  # as opposed to one for each kind of layer
        # Transformers 4 knows only the older spelling, and 5 loses the base if a model card's scaling was added.
        values["rope_theta"] = values.get("rope_theta") or rope.get("rope_theta", 10000.0)
        values["rope_scaling"] = values.get("rope_scaling") or rope
    config = AutoConfig.for_model(**values)

    def to_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"))

    # Only parameters go to the meta device. Buffers, such as RoPE's frequencies, are computed as usual.
    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return kind.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
