"""Running at start-up what requests will need, so that none of them waits for it or runs out of memory.

Slots are idle, so a round does its work and emits nothing.
"""

from itertools import product

from dflash_trt.base.progress import progress_bar
from dflash_trt.decode.decoder import Chunk, Decoder
from dflash_trt.decode.plan import Plan
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.sampling.sampling import COARSE_NEEDS, MASKED

_REACH = DECODE_ROWS + 1  # of a round's own rows, past the length that it starts from


def warm_up(decoder: Decoder, plans: list[Plan], max_length: int, serving: bool) -> None:
    backend = decoder.backend
    if backend.runner.stream:
        run_the_largest_round(decoder, plans, max_length)
    if serving and backend.runner.captures:
        capture_every_round(decoder, plans, max_length)
    # Last, since each capture empties torch's cache and takes memory that a chunk may have needed.
    if backend.runner.stream:
        run_the_largest_chunks(decoder, max_length, at_every_span=serving)
        backend.save_compiled_kernels()


def run_the_largest_round(decoder: Decoder, plans: list[Plan], max_length: int) -> None:
    decoder.launch(max(plans, key=lambda plan: plan.rows), MASKED, decoder.slot_count, max_length)
    decoder.collect()


def capture_every_round(decoder: Decoder, plans: list[Plan], max_length: int) -> None:
    """The commonest first, since one that fails leaves the rest to be launched kernel by kernel."""
    runner = decoder.backend.runner
    batches = sorted({decoder.batch_for(count + 1) for count in range(decoder.slot_count)})
    lengths = [max(0, span - _REACH) for span in runner.spans if span <= runner.span_for(max_length + _REACH)]
    rounds = list(product(batches, lengths, plans, reversed(COARSE_NEEDS)))
    with progress_bar("Capturing", len(rounds), unit="round", leave=False) as bar:
        for batch, length, plan, needs in rounds:
            decoder.launch(plan, needs, batch, length)
            decoder.collect()
            bar.update()


def run_the_largest_chunks(decoder: Decoder, max_length: int, at_every_span: bool) -> None:
    """TensorRT-RTX starts to compile a span's kernels when it first meets that span."""
    limits, spans = decoder.backend.limits, decoder.backend.runner.spans
    whole = min(limits.prefill_rows, max_length)
    for end in {min(max(span, whole), max_length) for span in (spans if at_every_span else spans[-1:])}:
        _prefill_and_forget(decoder, [Chunk(end - whole, [0] * whole, MASKED, limit=1)])
    packed = Chunk(0, [0] * min(limits.packed_rows, max_length), MASKED, limit=1)
    _prefill_and_forget(decoder, [packed] * min(limits.prefill_slots, decoder.slot_count))
    for needs in COARSE_NEEDS:
        _prefill_and_forget(decoder, [Chunk(0, [0] * min(DECODE_ROWS, max_length), needs, limit=1)])


def _prefill_and_forget(decoder: Decoder, chunks: list[Chunk]) -> None:
    decoder.prefill(0, chunks)
    for slot in range(len(chunks)):
        decoder.restart(slot)
