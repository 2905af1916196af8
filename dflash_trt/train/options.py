"""What a training run can be told. The defaults are the paper's recipe."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class TrainOptions:
    model: str
    prompts: tuple[str, ...]
    output: Path
    revision: str | None = None
    init: str | None = None
    cache_dir: Path | None = None
    minutes: float | None = None
    answer_minutes: float | None = None
    # Data
    max_new_tokens: int = 1024
    max_length: int = 3072
    features: str = "disk"
    raw: bool = False
    thinking: bool = False
    # The drafter. None follows the target, or the drafter given as `init`.
    block_size: int | None = None
    layers: int | None = None
    intermediate_size: int | None = None
    kv_heads: int | None = None
    taps: tuple[int, ...] | None = None
    mask_token_id: int | None = None
    # The loss
    anchors: int = 512
    gamma: float | None = None
    miss_weight: float = 1.0
    distill: float = 0.0
    loss_vocab: int | None = None
    feature_dropout: float = 0.0
    # The optimiser
    optimizer: str = "adamw"
    learning_rate: float = 6e-4
    weight_decay: float = 0.0
    batch_size: int = 4
    epochs: float = 6
    seed: int = 0
    save_every: int = 200
    # These came after release 0.1.0, whose saved states are named after the others.
    kind: str | None = field(default=None, repr=False)  # None is DFlash, or the kind of `init`
    weighting: str = field(default="decay", repr=False)
    use_answers: bool = field(default=False, repr=False)
    prompts_format: str | None = field(default=None, repr=False)
    # And these after format 2.
    dtype: str | None = field(default=None, repr=False)  # None is bfloat16 on a GPU that has it, and else float32
    head_rank: int | None = field(default=None, repr=False)

    def identity(self) -> object:
        """Give the options that identify the run that a saved state belongs to."""
        later = (self.kind, self.weighting, self.use_answers)
        if self.dtype or self.head_rank:
            return self, later, self.dtype, self.head_rank
        return self if later == (None, "decay", False) else (self, later)

    def loss_decay(self, block_size: int) -> float:
        """Give the loss's gamma. The default passes through the paper's 4, 5 and 7 for blocks of 8, 10 and 16."""
        return self.gamma if self.gamma is not None else min(block_size / 2, 5 + (block_size - 10) / 3)
