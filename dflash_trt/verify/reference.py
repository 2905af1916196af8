"""What Transformers' own model class computes from a checkpoint. Ours says only how the weights are rounded."""

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from dflash_trt.base.errors import DFlashError
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.manifest import TARGET_GRAPHS, Bundle, Manifest
from dflash_trt.bundle.ngram_table import NgramTable
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import Config
from dflash_trt.checkpoints.joined import JoinedTensors
from dflash_trt.models.config import FULL
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.weighted import Source, owned_weights, stream_weights
from dflash_trt.models.targets.qwen4 import Qwen4

LARGEST_ROUNDING_ERROR = 0.5  # of a matrix, relative to its size. int4 gives about 0.15, and a wrong matrix over 1


@dataclass(frozen=True)
class _Place:
    """Where one of the checkpoint's tensors lies in a bundle."""

    graph: str
    weight: str
    source: Source
    part: str


class _RoundedWeights:
    """The checkpoint's matrices as the bundle has rounded them. That cannot be repeated from a matrix alone."""

    def __init__(self, bundle: Bundle) -> None:
        self._stored = cache(lambda graph: StoredWeights(bundle, graph))

    def like(self, exact: Tensor, place: _Place, rows: slice) -> Tensor:
        """Give those rows of a matrix, after checking that they are a rounding of the `exact` ones."""
        counts = [math.prod(shape[:-1]) for shape in place.source.parts.values()]
        numbers = dict(zip(place.source.parts, torch.arange(sum(counts)).split(counts), strict=True))
        shaped = (numbers[part].view(*shape[:-1], 1) for part, shape in place.source.parts.items())
        outputs = place.source.combine(*shaped).flatten().argsort()[numbers[place.part]]
        packed: Any = self._stored(place.graph).packed(place.weight)
        found = packed.rows(outputs[rows]).expanded().view(exact.shape)
        sample = slice(None, None, max(1, len(exact) // 64))
        if (found[sample] - exact[sample]).norm() > LARGEST_ROUNDING_ERROR * exact[sample].float().norm() + 1e-6:
            raise DFlashError(f"`{place.weight}` in the bundle is no rounding of the checkpoint's `{place.part}`.")
        return found


@torch.no_grad()
def transformers_results(
    checkpoint: Checkpoint, bundle: Bundle, ngrams: NgramTable | None, tokens: Tensor, columns: slice
) -> dict[str, Tensor]:
    """Give the taps [S, n * H], final hidden states [S, H] and some columns of the logits for tokens [S]."""
    manifest, rounded = bundle.manifest, _RoundedWeights(bundle)
    model = _model_without_weights(checkpoint.config, bool(manifest.target.windows))
    names = {module: f"{path}.weight" for path, module in model.named_modules()}
    embedding, head = names[model.get_input_embeddings()], names[model.get_output_embeddings()]
    stored, dtype = JoinedTensors(checkpoint, manifest.target), manifest.torch_dtype
    keepers = {checkpoint.text_name(name): keeper for name, keeper in _keepers(manifest).items()}

    def read(name: str) -> Tensor:
        """Read a weight, rounded as in the bundle, so that any difference is a fault and not the cost of quantising."""
        stored_name = checkpoint.text_name(name)
        # The two tables are cut down to the rows that are used.
        rows: Any = {embedding: tokens, head: columns}.get(name, slice(None))
        if name == embedding:
            return stored.tensor(stored_name)[rows].to(dtype)

        if stored_name not in keepers:  # the constants of the n-grams' hashes
            return stored.tensor(stored_name)
        ours, owner, place = keepers[stored_name]
        if not (isinstance(owner, Linear) and ours.dim() == 2):
            return stored.tensor(stored_name).to(ours.dtype)
        if owner.keeps_its_codes(manifest.quantization):
            return stored.packed(stored_name).rows(rows).with_scales_in(dtype).expanded()
        weight = stored.tensor(stored_name)[rows]
        return rounded.like(weight, place, rows) if owner.format(manifest.quantization) else weight.to(ours.dtype)

    def as_transformers_holds_it(name: str) -> Tensor:
        weight = read(name)
        return weight.mT if manifest.target.stores_experts_transposed and weight.dim() == 3 else weight

    given = {"ple_input_ids": tokens[None]} if ngrams else {}
    for path, module in list(model.named_modules()):
        if ngrams and path.endswith(".ple_embedding"):  # which hashes the tokens itself
            module.ngram_embedding = _Rows(ngrams)
    streams = _streams_taps(model, manifest.target) if isinstance(manifest.target, Qwen4) else None
    for name in model.state_dict().keys() & dict(model.named_buffers()).keys():  # such as Gemma's layer scalars
        model.get_buffer(name).copy_(read(name))
    stream_weights(model, as_transformers_holds_it, unused=manifest.target.unused_prefixes)
    model.get_input_embeddings().padding_idx = None
    embeddings = model.get_input_embeddings()(torch.arange(len(tokens))[None])
    with _without_gpu_kernels(model):
        output = model(inputs_embeds=embeddings, output_hidden_states=True, use_cache=False, **given)
    layers = output.hidden_states[1:]  # the first entry is the embedding
    tapped = layers if streams is None else streams
    taps = torch.cat([tapped[tap][0] for tap in manifest.taps], dim=-1)
    return {"taps": taps, "hidden": layers[-1][0], "logits": output.logits[0]}


class _Rows(nn.Module):
    """The bundle's table of n-grams in place of Transformers' own, which would not fit in memory."""

    weight = torch.empty(0)  # from which Transformers takes the device

    def __init__(self, table: NgramTable) -> None:
        super().__init__()
        self.forward = lambda numbers: table.rows(numbers).float()


def _streams_taps(model: Any, target: Qwen4) -> list[Tensor]:
    """Give a list that gets each layer's tap [1, S, H] as the model runs. Its own outputs hold whole streams."""
    taps: list[Tensor] = []
    text = model.model

    def note_streams(_layer: nn.Module, _inputs: Any, streams: Tensor) -> None:
        taps.append(streams.unflatten(2, (target.streams, -1)).mean(2) if target.tapped == "mean" else streams)

    def note_mix(_mixer: nn.Module, _inputs: Any, output: Any) -> None:
        taps.append(output if isinstance(output, Tensor) else output[0])

    mixers = [*(layer.attn_hyper_connection for layer in text.layers[1:]), text.hyper_connection_mixer]
    for module in mixers if target.tapped == "input" else text.layers:
        module.register_forward_hook(note_mix if target.tapped == "input" else note_streams)
    return taps


@contextmanager
def _without_gpu_kernels(model: nn.Module) -> Iterator[None]:
    """Have Transformers run its torch functions. Some releases call `fla-core` even on a CPU, if it is installed."""
    names = vars(sys.modules[type(model).__module__])
    wrapped: dict[str, Any] = {
        name: names[name] for name in ("torch_chunk_gated_delta_rule", "causal_conv1d_fn") if name in names
    }
    names.update({name: inspect.unwrap(function) for name, function in wrapped.items()})
    try:
        yield
    finally:
        names.update(wrapped)


def _keepers(manifest: Manifest) -> dict[str, tuple[Tensor, nn.Module, _Place]]:
    """Map each of the checkpoint's tensors to the weight that it becomes in the bundle, its module and its place."""
    keepers: dict[str, tuple[Tensor, nn.Module, _Place]] = {}
    for graph in TARGET_GRAPHS:
        for name, weight, owner in owned_weights(manifest.module(graph)):
            source = owner.source(name, tuple(weight.shape))
            for part in source.parts:
                keepers[manifest.target.stored_name(part)] = weight, owner, _Place(graph, name, source, part)
    return keepers


def transformers_class(model_type: str) -> Any:
    """Give the class that loads that model type. Some multimodal families have none for their text model alone."""
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return AutoModelForCausalLM if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForImageTextToText


def _model_without_weights(stated: Config, has_windows: bool) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    kind = transformers_class(stated.text_values["model_type"])
    values = _without_loading(stated.text_values if kind is AutoModelForCausalLM else stated.values)
    if (rope := values.get("rope_parameters")) and FULL not in rope:  # as opposed to one for each kind of layer
        # Transformers 4 knows only the older spelling, and 5 loses the base if a model card's scaling was added.
        values["rope_theta"] = values.get("rope_theta") or rope.get("rope_theta", 10000.0)
        values["rope_scaling"] = values.get("rope_scaling") or rope
    if has_windows:  # Transformers would drop Qwen's window without this switch, and then fail for want of it
        values["use_sliding_window"] = True
    return without_parameters(kind, AutoConfig.for_model(**values))


def multimodal_model(stated: Config) -> Any:
    from transformers import AutoConfig, AutoModelForImageTextToText

    return without_parameters(AutoModelForImageTextToText, AutoConfig.for_model(**_without_loading(stated.values)))


def _without_loading(values: dict[str, Any]) -> dict[str, Any]:
    about_loading = ("auto_map", "dtype", "torch_dtype", "quantization_config")
    return {name: value for name, value in deepcopy(values).items() if name not in about_loading}


def without_parameters(kind: Any, config: Any) -> Any:
    """Build one of Transformers' models with only its buffers, such as RoPE's frequencies."""
    if hasattr(text := config.get_text_config(), "ngram_vocab_size_base"):
        text.ngram_vocab_size_base = 2  # even an empty table of 82 GB is refused. Its heads' sizes are read as buffers

    def to_meta(_module: nn.Module, _name: str, weight: nn.Parameter) -> Any:
        return weight if weight.is_meta else nn.Parameter(weight.to("meta"))

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        return kind.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
