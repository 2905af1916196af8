"""Running at start-up what requests will need, so that none of them waits for it or runs out of memory."""

from itertools import product

from dflash_trt.base.progress import progress_bar
from dflash_trt.decode.decoder import Chunk, Decoder
from dflash_trt.decode.round import Plan
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.ops.sampling.sampling import COARSE_NEEDS, MASKED


def run_the_largest(decoder: Decoder, plans: list[Plan], max_length: int) -> None:
    """The largest round and chunks of a prompt. Slots are idle, so a round does its work and emits nothing."""
    decoder.launch(max(plans, key=lambda plan: plan.rows), MASKED, decoder.slot_count, max_length)
    decoder.collect()
    limits = decoder.backend.limits
    packed = min(limits.prefill_slots, decoder.slot_count)
    for slots, rows in ((1, limits.prefill_rows), (packed, limits.packed_rows), (1, DECODE_ROWS)):
        for needs in COARSE_NEEDS:
            decoder.prefill(0, [Chunk(0, [0] * min(rows, max_length), needs, limit=1)] * slots)
            for slot in range(slots):
                decoder.restart(slot)


def capture_every_round(decoder: Decoder, plans: list[Plan], max_length: int) -> None:
    runner = decoder.backend.runner
    batches = sorted({decoder.batch_for(count + 1) for count in range(decoder.slot_count)}, reverse=True)
    # One length for each span. The round adds its own rows, which must not take it into the next.
    reach = DECODE_ROWS + 1
    spans = {runner.span_for(rows) for rows in (*range(1, max_length, 64), max_length + reach)}
    lengths = [max(0, span - reach) for span in sorted(spans, reverse=True)]
    rounds = list(product(batches, lengths, plans, COARSE_NEEDS))
    with progress_bar("Capturing", len(rounds), unit="round", leave=False) as bar:
        for batch, length, plan, needs in rounds:
            decoder.launch(plan, needs, batch, length)
            decoder.collect()
            bar.update()
