"""Which chunks of the waiting prompts are prefilled next, and which of them share a step."""

from collections.abc import Iterator

from dflash_trt.backends.base import Backend
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.prefill import LONG_CONTEXT, Chunk
from dflash_trt.runtime.pictures import PictureReader
from dflash_trt.runtime.sequence import Sequence


def prefill_steps(
    decoder: Decoder, pictures: PictureReader, starting: list[Sequence]
) -> Iterator[dict[Sequence, Chunk]]:
    """Yield steps for about one chunk's worth of rows, the first requests first. Each must be run before the next."""
    backend, budget, tower_runs = decoder.backend, decoder.backend.chunk_rows, pictures.tower_runs
    for sequence in starting:
        while budget > 0 and sequence.prompt_left and sequence.is_ready():  # a pause gives its grammar new work
            chunks = {}
            if sequence.is_among_pictures:
                with sequence.on_its_own():  # a round comes between any two runs of the tower
                    if chunk := pictures.next_chunk(sequence, budget, pictures.tower_runs == tower_runs):
                        chunks[sequence] = chunk
            else:
                group = _pack_with(decoder, sequence, starting)
                rows = budget if len(group) == 1 else backend.packed_rows
                chunks = {member: member.next_chunk(rows) for member in group}
            if not chunks:
                break
            budget -= len(chunks) * max(len(chunk.tokens) for chunk in chunks.values())
            yield chunks


def _pack_with(decoder: Decoder, sequence: Sequence, starting: list[Sequence]) -> list[Sequence]:
    """Group a request with others that can share its step. Few rows take as long as reading the weights."""
    if not _is_short(backend := decoder.backend, sequence):
        return [sequence]
    group, others = [sequence], [other for other in starting if other is not sequence and _is_short(backend, other)]
    while len(group) < backend.limits.prefill_slots:
        # Where slots cannot change places, only neighbours share a step.
        beside = {(member.slot or 0) + side for member in group for side in (-1, 1)}
        if not (suitable := [other for other in others if decoder.moves_slots or other.slot in beside]):
            break
        group.append(suitable[0])
        others.remove(suitable[0])
    return group


def _is_short(backend: Backend, sequence: Sequence) -> bool:
    """Whether the rest of a prompt may be padded to a shared step's length, and that would cost little."""
    padded_end = sequence.num_cached_tokens + backend.packed_rows
    fits = 0 < sequence.prompt_left <= backend.packed_rows and padded_end <= backend.limits.max_model_len
    is_usual = not (sequence.is_scored or sequence.is_among_pictures)
    return fits and is_usual and sequence.num_cached_tokens < LONG_CONTEXT and sequence.is_ready()
