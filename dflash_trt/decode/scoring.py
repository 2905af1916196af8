"""The target's logits along a text that is given, and not chosen."""

import torch
from torch import Tensor

from dflash_trt.bundle.limits import PREFILL_ROWS
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.prefill import Chunk
from dflash_trt.ops.tree.layout import Path
from dflash_trt.ops.tree.trees import chain_of


def prefill_anew(decoder: Decoder, slot: int, tokens: list[int], chunk_rows: int = PREFILL_ROWS) -> None:
    """Make the slot hold these tokens and no others."""
    decoder.restart(slot)
    for start in range(0, len(tokens), chunk_rows):
        decoder.prefill({slot: Chunk(start, tokens[start : start + chunk_rows])})


def answer_logits(decoder: Decoder, prompt: list[int], answer: list[int]) -> Tensor:
    """Give the target's logits [len(answer), V] for each of the answer's tokens. This overwrites slot 0."""
    backend, position = decoder.backend, decoder.slots.length[:1]
    fed, rows, parts = [prompt[-1], *answer[:-1]], backend.manifest.depth + 1, []
    with backend.active():
        prefill_anew(decoder, 0, prompt[:-1])
        for start in range(0, len(fed), rows):
            tokens = torch.tensor([(fed[start:] + [0] * rows)[:rows]], device=backend.device)
            hidden, _ = decoder.target.step(chain_of(tokens), position, decoder.span_for(len(prompt) + start + rows))
            decoder.target.commit(position, Path(torch.full_like(position, rows), rows))
            position += rows
            parts.append(decoder.target.logits(hidden)[0].to("cpu", copy=True))
    return torch.cat(parts)[: len(answer)]
