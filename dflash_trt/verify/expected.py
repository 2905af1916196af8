"""The results that export stores for any backend to be held against: the target's by Transformers."""

from importlib import metadata
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor, nn

from dflash_trt.backends.torch.backend import TorchBackend
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import EXPECTED, TABLES, Bundle
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.decode.decoder import Decoder
from dflash_trt.models.layers.weighted import ReadWeight
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.tree.layout import chain_layout
from dflash_trt.runtime.loading import Models
from dflash_trt.runtime.tables import read_tensors
from dflash_trt.text.tokenizer import Tokenizer
from dflash_trt.verify.reference import stream_weights, transformers_results

PROBE = "A train covers 120 km in 2 hours. To find its speed, we divide the distance by the time: 120 / 2 = 60. "
# Steps and drafts are checked after a short context, which fits any engine, and after a long one. That one
# takes several tiles and splits of an attention kernel, and the prefill profile of both models.
CONTEXT, LONG_CONTEXT = 24, 570
STEP_ROWS = DECODE_ROWS + 1
# The error allowed in a row, relative to its size.
TOLERANCES = {"float32": 2e-3, "float16": 0.03, "bfloat16": 0.12}


class StreamingBackend(TorchBackend):
    """Holds one large weight at a time, so that a model larger than memory can run."""

    largest = 0.0  # of the values that any layer has passed on

    def _load(self, module: nn.Module, read: ReadWeight) -> None:
        stream_weights(module, read)
        for layer in getattr(module, "layers", ()):
            layer.register_forward_hook(self._note_size)

    def _note_size(self, _layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        self.largest = max(self.largest, float(output.abs().max()))


def stored_columns(vocab_size: int) -> slice:
    """Tokens spread over the vocabulary, few enough for their logits to be stored."""
    return slice(None, None, max(1, vocab_size // 256))


def relative_error(found: Tensor, expected: Tensor, outliers: int = 0) -> float:
    """That of the worst row, once so many have been left out."""
    errors = (found.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    return float(errors.flatten().topk(outliers + 1).values[-1])


def draft_after(decoder: Decoder, taps: Tensor, anchor: int, batch: int, span: Tensor) -> tuple[Tensor, Tensor]:
    """The drafter's hidden states and logits after taps [S, n * H] and an anchor token, in each of `batch` slots."""
    drafter, slots = decoder.drafter, decoder.slots.view(slice(batch))
    assert drafter is not None
    # Taps have two ways in, and both are taken: most are injected, and the last two wait for the draft.
    injected, pending = taps.to(span.device, decoder.backend.dtype)[None].split([len(taps) - 2, 2], dim=1)
    for slot in range(batch):
        decoder.restart(slot)
        position = slots.length[slot : slot + 1]
        for chunk in injected.split(decoder.backend.limits.prefill_rows, dim=1):
            drafter.inject(slice(slot, slot + 1), chunk, position, torch.full_like(position, chunk.shape[1]))
            position += chunk.shape[1]
    drafter.queue_taps(pending.expand(batch, -1, -1), torch.full_like(slots.length, 2), drafted=True)
    slots.length[:], slots.anchor[:] = len(taps), anchor
    hidden = drafter.draft(slots, span)
    return hidden, drafter.logits(hidden)


def origin(bundle: Bundle) -> str | None:
    """The Transformers that computed the target's stored results. None if our own definition did."""
    with safe_open(bundle.path(EXPECTED), "pt") as file:
        return (file.metadata() or {}).get("origin")


def write_expected(bundle: Bundle, checkpoint: Checkpoint, tokenizer: Tokenizer, trust_own_definition: bool) -> None:
    """Also refuses a bundle if our definition, with the bundle's weights in float32, differs from Transformers."""
    manifest = bundle.manifest
    length = max(CONTEXT + STEP_ROWS, min(LONG_CONTEXT + STEP_ROWS, manifest.target.max_positions))
    tokens = torch.tensor((tokenizer.encode(PROBE, raw=True) * length)[:length])
    backend = _streaming_backend(bundle, length)
    models = Models(backend, read_tensors(bundle.path(TABLES)), tokenizer, backend.limits)
    with backend.active():
        theirs = _from_transformers(checkpoint, bundle, tokens, trust_own_definition)
        # A mistake in a definition shows within a few rows, and a large model takes minutes for the whole probe.
        ours = _target_results(models, tokens[: CONTEXT + STEP_ROWS] if theirs else tokens)
        expected, decoder = (theirs or ours) | {"tokens": tokens}, models.decoder()
        for prefix, context in (("", CONTEXT), ("long_", length - STEP_ROWS)) if decoder.drafter else ():
            span = decoder.span_for(length)
            hidden, logits = draft_after(decoder, expected["taps"][:context], int(tokens[context]), 1, span)
            expected |= {f"{prefix}draft_hidden": hidden[0], f"{prefix}draft_logits": logits[0]}
    if not all(tensor.isfinite().all() for tensor in expected.values()):
        raise DFlashError("These models give values that are not finite even in float32. Download them again.")
    for name in ("taps", "logits"):
        if not (error := relative_error(ours[name], expected[name][: len(ours[name])])) <= TOLERANCES["float32"]:
            raise DFlashError(
                f"dflash-trt computes other {name} than Transformers does for {checkpoint.source} (off by "
                f"{error:.2g}), so no bundle was written. Please report this, with the model's config.json."
            )
    if manifest.dtype == "float16" and backend.largest > torch.finfo(torch.float16).max:
        raise DFlashError(
            f"This pair's activations reach {backend.largest:,.0f}, beyond float16. Export with --dtype bfloat16."
        )
    expected["hidden"] = expected["hidden"][:2]  # enough to check the head with
    notes = {"origin": f"Transformers {metadata.version('transformers')}"} if theirs else None
    bundle.path(EXPECTED).write_bytes(save({name: t.contiguous().clone() for name, t in expected.items()}, notes))


def _streaming_backend(bundle: Bundle, length: int) -> StreamingBackend:
    """In float32, with heads that give only the stored columns."""
    manifest, readers = bundle.manifest, dict[str, ReadWeight]()
    sizes = {"head": manifest.target.vocab_size, "draft_head": manifest.draft_vocab_size}
    for graph in manifest.graphs:
        readers[graph] = StoredWeights(bundle, graph, stored_columns(sizes.get(graph) or 0))
    exact = manifest.model_copy(update={"dtype": "float32"})
    return StreamingBackend(exact, readers, Limits(length, 1).on_gpu(), torch.device("cpu"))


def _target_results(models: Models, tokens: Tensor) -> dict[str, Tensor]:
    backend, embeddings = models.backend, models.tables["embedding"][tokens].float()
    inputs = (embeddings[None], torch.tensor([0]), *chain_layout(1, len(tokens), "cpu"), torch.arange(len(tokens)))
    hidden, taps, *_ = backend.run("target", inputs, backend.new_state("target", 1).tensors(slice(1)))
    return {"taps": taps[0], "hidden": hidden[0], "logits": backend.target_logits(hidden)[0]}


def _from_transformers(
    checkpoint: Checkpoint, bundle: Bundle, tokens: Tensor, may_fail: bool
) -> dict[str, Tensor] | None:
    columns = stored_columns(bundle.manifest.target.vocab_size)
    try:
        return transformers_results(checkpoint, bundle.manifest, tokens, columns)
    except Exception as error:  # the library raises many types for a model that it does not know
        cause = f"Transformers cannot run {checkpoint.source} ({type(error).__name__}: {error!s:.200})."
        if not may_fail:
            raise DFlashError(
                f"{cause} Nothing would then notice a mistake in dflash-trt's own definition of it. "
                "Upgrade Transformers, or accept that with `dflash-trt export --trust-own-definition`."
            ) from None
        log.warning("%s So `verify` can only compare with dflash-trt's own definition.", cause)
        return None
