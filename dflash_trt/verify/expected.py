"""The results that export stores for any backend to be held against: the target's by Transformers."""

from collections.abc import Callable
from functools import partial
from importlib import metadata
from itertools import pairwise
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from dflash_trt.backends.graph_verifier import GraphVerifier
from dflash_trt.backends.torch.streaming import StreamingBackend
from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import EXPECTED, TABLES, Bundle
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.drafting import PrefilledRows
from dflash_trt.models.layers.weighted import ReadWeight
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.tree.layout import Path
from dflash_trt.runtime.loading import Models
from dflash_trt.runtime.tables import ngram_table, read_tensors
from dflash_trt.text.pixels import probe_picture
from dflash_trt.text.tokenizer import Tokenizer
from dflash_trt.verify.reference import transformers_results
from dflash_trt.verify.tower import transformers_features

PROBE = "A train covers 120 km in 2 hours. To find its speed, we divide the distance by the time: 120 / 2 = 60. "
# Steps and drafts are checked after a short context, which fits any engine, and after a long one. That one
# takes several tiles and splits of an attention kernel, and the prefill profile of both models.
CONTEXT, LONG_CONTEXT = 24, 570
STEP_ROWS = DECODE_ROWS + 1
# The error allowed in a row, relative to its size.
TOLERANCES = {"float32": 2e-3, "float16": 0.03, "bfloat16": 0.12}


def stored_columns(vocab_size: int) -> slice:
    """Choose tokens that are spread over the vocabulary, few enough for their logits to be stored."""
    return slice(None, None, max(1, vocab_size // 256))


def relative_error(found: Tensor, expected: Tensor, outliers: int = 0) -> float:
    """Give the relative error of the worst row, once so many outliers have been left out."""
    errors = (found.float().cpu() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-6)
    return float(errors.flatten().topk(outliers + 1).values[-1])


def draft_after(decoder: Decoder, taps: Tensor, tokens: Tensor, batch: int, span: Tensor) -> tuple[Tensor, Tensor]:
    """Give the drafter's hidden states and logits after taps [S, n * H] of the first tokens, in `batch` slots."""
    drafter, slots = decoder.drafter, decoder.slots.view(slice(batch))
    assert drafter is not None
    taps, tokens = taps.to(span.device, decoder.backend.dtype)[None], tokens.to(span.device)[None]
    # Taps have two ways in, and both are taken: most come as chunks, and the last two wait for the draft.
    read, most = taps.shape[1] - 2, decoder.backend.limits.prefill_rows
    for slot in range(batch):
        decoder.restart(slot)
        for start, end in pairwise([*range(0, read - 1, most - 1), read]):
            index, position, count = tokens.new_tensor([[slot], [start], [end - start]])
            chunk = tokens[:, start:end], taps[:, start:end], position.clone(), count.clone(), tokens[:, end]
            drafter.read_chunk(PrefilledRows(index, slice(slot, slot + 1), *chunk, span))
    pending = taps[:, read:].expand(batch, -1, -1), tokens[:, read : read + 2].expand(batch, -1)
    drafter.queue_taps(*pending, Path(torch.full_like(slots.length, 2), 2), drafted=True)
    slots.length[:], slots.anchor[:] = read + 2, tokens[0, read + 2]
    hidden = drafter.draft(slots, span)
    return hidden.clone(), drafter.logits(hidden)


def origin(bundle: Bundle) -> str | None:
    """Name the Transformers that computed the target's stored results, or give None if our own definition did."""
    with safe_open(bundle.path(EXPECTED), "pt") as file:
        return (file.metadata() or {}).get("origin")


def write_expected(bundle: Bundle, checkpoint: Checkpoint, tokenizer: Tokenizer, trust_own_definition: bool) -> None:
    """Store the expected results. Refuse the bundle if our definition, in float32, differs from Transformers."""
    manifest = bundle.manifest
    length = max(CONTEXT + STEP_ROWS, min(LONG_CONTEXT + STEP_ROWS, manifest.target.max_positions))
    tokens = torch.tensor((tokenizer.tokenize(PROBE, add_special_tokens=True) * length)[:length])
    backend = _streaming_backend(bundle, length)
    tables = read_tensors(bundle.path(TABLES))
    models = Models(backend, tables, tokenizer, backend.limits, ngrams=ngram_table(bundle, tables, backend.device))
    with backend.active():
        columns = stored_columns(manifest.target.vocab_size)
        ask = partial(_from_transformers, checkpoint, trust_own_definition)
        theirs = ask(partial(transformers_results, checkpoint, bundle, models.ngrams, tokens, columns))
        # A mistake in a definition shows within a few rows, and a large model takes minutes for the whole probe.
        ours = _target_results(models, tokens[: CONTEXT + STEP_ROWS] if theirs else tokens)
        expected, decoder = (theirs or ours) | {"tokens": tokens}, models.decoder()
        if tower := backend.tower:
            processed = tower.probe(probe_picture())
            ((patches, places),) = tower.patches(processed)
            ours["features"] = backend.features(patches, places)
            features = ask(partial(transformers_features, checkpoint, manifest, processed))
            expected |= {
                "patches": patches,
                "places": places,
                "features": ours["features"] if features is None else features,
            }
        for prefix, context in (("", CONTEXT), ("long_", length - STEP_ROWS)) if decoder.drafter else ():
            span = decoder.span_for(length)
            hidden, logits = draft_after(decoder, expected["taps"][:context], tokens, 1, span)
            expected |= {f"{prefix}draft_hidden": hidden[0], f"{prefix}draft_logits": logits[0]}
    if not all(tensor.isfinite().all() for tensor in expected.values()):
        raise DFlashError("These models give values that are not finite even in float32. Download them again.")
    for name in sorted(ours.keys() - {"hidden"}, reverse=True):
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
    """Load the bundle in float32, with heads that give only the stored columns."""
    manifest, readers = bundle.manifest, dict[str, ReadWeight]()
    sizes = {"head": manifest.target.vocab_size, "draft_head": manifest.draft_vocab_size}
    for graph in manifest.graphs:
        readers[graph] = StoredWeights(bundle, graph, stored_columns(sizes.get(graph) or 0))
    exact = manifest.model_copy(update={"dtype": "float32"})
    return StreamingBackend(exact, readers, Limits(length, 1).on_gpu(), torch.device("cpu"))


def _target_results(models: Models, tokens: Tensor) -> dict[str, Tensor]:
    target = GraphVerifier(models.backend, models.tables["embedding"], 1, models.ngrams)
    position, count = torch.tensor([[0], [len(tokens)]])
    _, taps = target.prefill(slice(1), tokens[None], position, count, torch.arange(len(tokens)), wants_logits=False)
    return {"taps": taps[0], "hidden": target.prefilled[0], "logits": target.prefill_logits(slice(None))[0]}


def _from_transformers(checkpoint: Checkpoint, may_fail: bool, compute: Callable[[], Any]) -> Any:
    try:
        return compute()
    except DFlashError:
        raise
    except Exception as error:  # the library raises many types for a model that it does not know
        checkpoint.require_unchanged()  # which would not be the fault of Transformers
        cause = f"Transformers cannot run {checkpoint.source} ({type(error).__name__}: {error!s:.200})."
        if not may_fail:
            raise DFlashError(
                f"{cause} Nothing would then notice a mistake in dflash-trt's own definition of it. "
                "Upgrade Transformers, or accept that with `dflash-trt export --trust-own-definition`."
            ) from None
        log.warning("%s So `verify` can only compare with dflash-trt's own definition.", cause)
        return None
