"""What a backend can do. The round, the policy and `verify` ask this, and never which backend it is."""

from dataclasses import dataclass

from dflash_trt.ops.rows import DECODE_ROWS


@dataclass(frozen=True)
class Abilities:
    min_rows: int = 1  # the fewest that a graph takes
    longest_chain: int = DECODE_ROWS
    verifies_trees: bool = True
    tree_barrier: int = 0  # if set, a tree's cache rows must not cross a multiple of it
    carries_memory: bool = False  # a step that is longer than any round writes the memory of recurrent layers itself
    scores_prompts: bool = True
    rounds_activations: bool = False  # to 8 bits, as integer kernels do
    specialises_shapes: bool = False  # it may run other code at each size, so each has to be checked
