"""Results of the torch definition in float32, stored at export for any backend to be held against."""

from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor, nn

from dflash_trt.backends.pytorch import TorchBackend
from dflash_trt.bundle.graphs import StoredWeights
from dflash_trt.bundle.limits import DECODE_ROWS, Limits
from dflash_trt.bundle.manifest import EXPECTED, TABLES, Bundle
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.round import Plan
from dflash_trt.decode.sampling import Needs
from dflash_trt.decode.state import State
from dflash_trt.decode.trees import Candidates, chain_of
from dflash_trt.errors import DFlashError
from dflash_trt.models.layers.weighted import ReadWeight
from dflash_trt.runtime.loading import Models, read_tensors
from dflash_trt.tokenizer import Tokenizer

PROBE = "A train covers 120 km in 2 hours. To find its speed, we divide the distance by the time: 120 / 2 = 60. "
CONTEXT = 24  # the probe's first tokens, after which steps, drafts and rounds start
LENGTH = CONTEXT + DECODE_ROWS + 1
ROUNDS = 3
COLUMNS = 256
FLOAT16_MAX = torch.finfo(torch.float16).max


class StreamingBackend(TorchBackend):
    """Holds one layer's weights at a time, so that a model larger than memory can run."""

    largest = 0.0  # of the values that any layer has passed on

    def _load(self, module: nn.Module, read: ReadWeight) -> nn.Module:
        for name, child in module.named_children():
            layers = child.named_children() if isinstance(child, nn.ModuleList) else None
            for prefix, part in [(f"{name}.{i}", layer) for i, layer in layers] if layers else [(name, child)]:
                self._stream(part, prefix, read)
        return module

    def _stream(self, part: nn.Module, prefix: str, read: ReadWeight) -> None:
        empty = part.state_dict()

        def before(*_: object) -> None:
            part.load_state_dict({name: read(f"{prefix}.{name}").float() for name in empty}, assign=True)

        def after(_part: object, _inputs: object, output: Any) -> None:
            part.load_state_dict(empty, assign=True)
            if prefix.startswith("layers."):
                self.largest = max(self.largest, float(output.abs().max()))

        part.register_forward_pre_hook(before)
        part.register_forward_hook(after)


def some_columns(logits: Tensor) -> Tensor:
    """Logits of tokens spread over the vocabulary, few enough to store."""
    return logits[..., :: max(1, logits.shape[-1] // COLUMNS)].float()


def draft_at(
    decoder: Decoder, taps: Tensor, tokens: Tensor, anchor: int, batch: int, span: Tensor
) -> tuple[Tensor, Tensor]:
    """The drafter's hidden states and logits after the given taps [S, n * H], in each of `batch` slots."""
    assert decoder.drafter is not None
    state, device = decoder.state.view(slice(batch)), decoder.backend.device
    taps, waiting = taps.to(device, decoder.backend.dtype), 2  # both ways in: injected, and pending
    for slot in range(batch):
        decoder.drafter.cache.wipe(slot, 0, len(span))
        start, count = torch.tensor([0], device=device), torch.tensor([anchor - waiting], device=device)
        decoder.drafter.inject(slice(slot, slot + 1), taps[None, : anchor - waiting], start, count)
    state.pending[:, :waiting] = taps[anchor - waiting : anchor]
    state.pending_count[:], state.length[:], state.anchor[:] = waiting, anchor, int(tokens[anchor])
    return decoder.drafter.logits(state, span, decoder.drafter.settings.depth)


def run_rounds(
    decoder: Decoder, prompt: list[int], plan: Plan, batch: int = 1, rounds: int = ROUNDS
) -> list[list[Any]]:
    """Greedy rounds after the prompt in each of `batch` slots. Gives each slot's outcomes, prefill's first."""
    needs, outcomes = Needs(logprobs=True), []
    for slot in range(batch):
        decoder.claim(slot, slot, 0)
        outcomes.append([decoder.prefill(slot, prompt, needs)])
    for _ in range(rounds):
        decoder.launch(plan, needs, *decoder.live_extent())
        for history, outcome in zip(outcomes, decoder.collect(), strict=False):
            history.append(outcome)
    for slot in range(batch):
        decoder.release(slot)
    return outcomes


def write_expected(bundle: Bundle, tokenizer: Tokenizer) -> None:
    manifest = bundle.manifest.model_copy(update={"dtype": "float32"})
    limits, readers = Limits(128, 1), {graph: StoredWeights(bundle, graph) for graph in manifest.graphs}
    backend = StreamingBackend(manifest, readers, limits, torch.device("cpu"))
    decoder = Models(backend, read_tensors(bundle.path(TABLES)), tokenizer, limits).decoder()
    tokens = torch.tensor((tokenizer.encode(PROBE, raw=True) * LENGTH)[:LENGTH])
    with backend.active():
        expected = _probe(decoder, tokens) | _rounds(decoder, tokens)
    if not all(tensor.isfinite().all() for tensor in expected.values()):
        raise DFlashError("These models give values that are not finite even in float32. Download them again.")
    if bundle.manifest.dtype == "float16" and backend.largest > FLOAT16_MAX:
        raise DFlashError(
            f"This pair's activations reach {backend.largest:,.0f}, beyond float16. Export with --dtype bfloat16."
        )
    bundle.path(EXPECTED).write_bytes(save({name: tensor.contiguous().clone() for name, tensor in expected.items()}))


def _probe(decoder: Decoder, tokens: Tensor) -> dict[str, Tensor]:
    span = torch.arange(128)
    hidden: list[Tensor] = []
    head = decoder.backend.modules["head"]  # type: ignore[attr-defined]
    with head.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])):
        logits, taps = decoder.target.step(chain_of(tokens[None]), torch.tensor([0]), span)
    draft_hidden, draft_logits = draft_at(decoder, taps[0], tokens, CONTEXT, 1, span)
    return {
        "tokens": tokens,
        "taps": taps[0],
        "hidden": hidden[0][:2],
        "logits": some_columns(logits[0]),
        "draft_hidden": draft_hidden[0],
        "draft_logits": some_columns(draft_logits[0]),
    }


def _rounds(decoder: Decoder, tokens: Tensor) -> dict[str, Tensor]:
    """The tokens and rounds of a greedy chain, and by how much each choice of either model won."""
    assert decoder.drafter is not None
    propose, draft_margins = decoder.drafter.propose, []

    def noting_margins(
        state: State, span: Tensor, depth: int, tree_rows: int | None, sampled: bool
    ) -> tuple[Candidates, Tensor]:
        candidates, total = propose(state, span, depth, 3, sampled)
        best = candidates.scores.topk(min(2, candidates.scores.shape[-1])).values[0]
        draft_margins.append((best[..., 0] - best[..., -1]).amin(-1))
        return candidates, total

    decoder.drafter.propose = noting_margins  # type: ignore[method-assign]
    (outcomes,) = run_rounds(decoder, tokens[:CONTEXT].tolist(), Plan(decoder.drafter.settings.depth + 1))
    entries = [entry for outcome in outcomes for entry in outcome.logprobs]
    return {
        "answer": torch.tensor([token for outcome in outcomes for token in outcome.tokens]),
        "rounds": torch.tensor([len(outcome.tokens) for outcome in outcomes[1:]]),
        "margins": torch.tensor([entry.top[0][1] - entry.top[1][1] for entry in entries]),
        "draft_margins": torch.stack(draft_margins),
    }
