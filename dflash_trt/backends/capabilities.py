"""What a backend can do. The round, the policy and `verify` ask this, and never which backend it is."""

from dataclasses import dataclass

from dflash_trt.bundle.limits import GPU_PREFILL_ROWS
from dflash_trt.ops.rows import DECODE_ROWS


@dataclass(frozen=True)
class Capabilities:
    min_rows: int = 1  # the fewest that a graph takes
    longest_chain: int = DECODE_ROWS
    longest_chunk: int = GPU_PREFILL_ROWS  # of a prompt, where the limits allow as much
    verifies_trees: bool = True
    tree_barrier: int = 0  # if set, a tree's cache rows must not cross a multiple of it
    prefill_writes_ssm_state: bool = False  # a step that is longer than any round writes the SSM state itself
    scores_prompts: bool = True
    quantizes_activations: bool = False  # to 8 bits, as integer kernels do
    specialises_shapes: bool = False  # it may run other code at each size, so each has to be checked
