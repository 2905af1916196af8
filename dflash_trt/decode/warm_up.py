"""Running at start-up what requests will need, so that none of them waits for it or runs out of memory.

Slots are idle, so a round does its work and emits nothing.
"""

from itertools import product

import torch

from dflash_trt.backends.base import Backend
from dflash_trt.base.progress import progress_bar
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.plan import Plan
from dflash_trt.decode.prefill import Chunk
from dflash_trt.models.tower import places_in
from dflash_trt.ops.operation import ROUND_ROWS
from dflash_trt.ops.rows import DECODE_ROWS, LONGEST_ROUND
from dflash_trt.ops.sampling.sampling import CAPTURED_FEATURES, MASKED
from dflash_trt.text.pictures import Grid


def warm_up(decoder: Decoder, plans: list[Plan], max_length: int, serving: bool) -> None:
    backend = decoder.backend
    if backend.runner.stream:
        run_the_largest_round(decoder, plans, max_length)
    if serving and backend.runner.stream:
        compile_every_variant(decoder, max_length)
    if serving and backend.runner.captures:
        capture_every_round(decoder, plans, max_length)
        capture_short_prefills(decoder, max_length)
    # Last, since each capture empties torch's cache and takes memory that a chunk may have needed.
    if backend.runner.stream:
        run_the_largest_chunks(decoder, max_length, at_every_span=serving)
        run_the_largest_tile(decoder.backend)
        backend.save_compiled_kernels()


def run_the_largest_round(decoder: Decoder, plans: list[Plan], max_length: int) -> None:
    decoder.launch(max(plans, key=lambda plan: plan.rows), MASKED, decoder.slot_count, max_length).outcomes()


def capture_every_round(decoder: Decoder, plans: list[Plan], max_length: int) -> None:
    """Capture the commonest rounds first, since a stage that fails once is not captured again."""
    runner = decoder.backend.runner
    batches = sorted({decoder.batch_for(count + 1) for count in range(decoder.slot_count)})
    widest = runner.span_for(max_length + LONGEST_ROUND)
    lengths = [max(0, span - LONGEST_ROUND) for span in runner.spans if span <= widest]
    rounds = list(product(batches, lengths, plans, reversed(CAPTURED_FEATURES)))
    with progress_bar("Capturing", len(rounds), unit="round", leave=False) as bar:
        for batch, length, plan, features in rounds:
            decoder.launch(plan, features, batch, length).outcomes()
            bar.update()


def capture_short_prefills(decoder: Decoder, max_length: int) -> None:
    if not decoder.moves_slots or decoder.target.is_sharded:  # whose ranks cannot be told to within a graph
        return
    decoder.prefiller.captures = True
    for slots, rows in decoder.limits.captured_prefills():
        for features in CAPTURED_FEATURES if rows == DECODE_ROWS else [None]:
            _prefill_and_forget(decoder, [Chunk(0, [0] * min(rows, max_length), features, limit=1)] * slots)


def compile_every_variant(decoder: Decoder, max_length: int) -> None:
    """Prefill each number of rows for which some kernel takes new constants, and run the few rows that follow one."""
    backend, compiled = decoder.backend, set[object]()
    for rows in sorted({backend.runner.prefill_rows_for(rows) for rows in range(16, backend.chunk_rows + 1, 16)}):
        variants = {
            (problem, problem.variant(rows, backend.dtype, backend.device)) for problem in backend.kernel_choices
        }
        if not variants <= compiled:
            _prefill_and_forget(decoder, [Chunk(0, [0] * min(rows, max_length))])
        compiled |= variants
    _prefill_and_forget(decoder, [Chunk(0, [0] * min(DECODE_ROWS, max_length))])
    for rows in (min(rows, max_length) for rows in (ROUND_ROWS, DECODE_ROWS)):
        if backend.capabilities.scores_prompts:
            decoder.prefiller.prompt_logprobs([0] * rows)
        if decoder.drafter:  # which catches up on taps
            decoder.drafter.commit_pending(slice(1), decoder.slots.view(slice(1)), rows, decoder.span_for(rows))


def run_the_largest_chunks(decoder: Decoder, max_length: int, at_every_span: bool) -> None:
    """Prefill the largest chunks. TensorRT-RTX starts to compile a span's kernels when it first meets that span."""
    limits, spans = decoder.backend.limits, decoder.backend.runner.spans
    whole = min(decoder.backend.chunk_rows, max_length)
    for end in {max_length, *(min(max(span, whole), max_length) for span in spans if at_every_span)}:
        _prefill_and_forget(decoder, [Chunk(end - whole, [0] * whole, MASKED, limit=1)])
    packed = Chunk(0, [0] * min(decoder.backend.packed_rows, max_length), MASKED, limit=1)
    _prefill_and_forget(decoder, [packed] * min(limits.prefill_slots, decoder.slot_count))
    for features in CAPTURED_FEATURES:
        _prefill_and_forget(decoder, [Chunk(0, [0] * min(DECODE_ROWS, max_length), features, limit=1)])


def run_the_largest_tile(backend: Backend) -> None:
    if tower := backend.tower:
        places = places_in(Grid(1, tower.most_rows), tower.merge).clamp(max=tower.merge)
        backend.features(torch.zeros(*places.shape[:2], tower.patch_values), places)


def _prefill_and_forget(decoder: Decoder, chunks: list[Chunk]) -> None:
    decoder.prefill(dict(enumerate(chunks)))
    for slot in range(len(chunks)):
        decoder.stop(slot)
        decoder.restart(slot)
