"""What a target's matrices take in, found by reading a short text that comes with the package. int4 is fitted to it."""

from functools import partial
from importlib.resources import files

import torch
from torch import Tensor, nn

from dflash_trt.backends.graph_verifier import GraphVerifier
from dflash_trt.backends.torch.streaming import StreamingBackend
from dflash_trt.base.device import CPU
from dflash_trt.base.errors import RequestError
from dflash_trt.base.progress import log
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.bundle.ngram_table import NgramTable
from dflash_trt.export.pair import Pair
from dflash_trt.models.layers.experts import Experts
from dflash_trt.models.layers.linear import FineLinear, matrices
from dflash_trt.quant.feedback import input_moments
from dflash_trt.quant.kinds import INT4
from dflash_trt.text.tokenizer import Tokenizer

MOST_TOKENS = 2048
Moments = dict[str, Tensor]  # by the name of a weight in the target's graph or in the head's


def calibration_tokens(tokenizer: Tokenizer) -> list[int]:
    """Give the text as a conversation, or as it is if the model has no chat template that takes one."""
    text = files("dflash_trt.export").joinpath("calibration.txt").read_text(encoding="utf-8")
    messages = [
        {"role": role, "content": content.strip()}
        for exchange in text.split("\n===\n")
        for role, content in zip(("user", "assistant"), exchange.split("\n---\n"), strict=True)
    ]
    try:
        return tokenizer.encode_chat(messages, {}, opens_an_answer=False)
    except RequestError:
        return tokenizer.tokenize(text, add_special_tokens=True)


def calibrated(pair: Pair, manifest: Manifest, ngrams: NgramTable | None) -> Moments:
    """Give the moments of the matrices that are to be rounded to int4, with one large weight in memory at a time."""
    layers = {
        name: matrix
        for name, matrix in matrices(manifest.module("target")).items()
        if not isinstance(matrix, FineLinear)
    }
    if manifest.quantization != INT4.name or all(layer.keeps_its_codes(INT4.name) for layer in layers.values()):
        return {}
    log.info("Reading a short text with the target, to fit the rounding to it.")
    tokens = calibration_tokens(pair.tokenizer)[: min(MOST_TOKENS, manifest.target.max_positions)]
    exact = manifest.model_copy(update={"dtype": "float32", "quantization": None, "came_quantised": {}})
    backend = StreamingBackend(exact, {"target": pair.target_weights}, Limits(len(tokens), 1).on_gpu(), CPU)
    moments: Moments = {}

    def note(name: str, _: nn.Module | None, given: tuple[Tensor, ...]) -> None:
        if (found := input_moments(given[0].flatten(0, -2))).isfinite().all():  # a later check explains one that is not
            moments[f"{name}.weight"] = found

    for name, module in backend.modules["target"].named_modules():
        if isinstance(module, Experts):  # they share their first input. Each sees too few rows to learn its second
            module.register_forward_pre_hook(partial(note, f"{name}.gate_up_proj"))
        elif name in layers:
            module.register_forward_pre_hook(partial(note, name))
    with backend.active():
        target = GraphVerifier(backend, pair.target_weights.embedding(), 1, ngrams)
        position, count = torch.tensor([[0], [len(tokens)]])
        target.prefill(slice(1), torch.tensor([tokens]), position, count, torch.arange(len(tokens)), False)
        note("lm_head", None, (target.prefilled,))
    return moments
