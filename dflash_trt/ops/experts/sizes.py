"""The constants of one layer's experts."""

from typing import Literal

from pydantic import Field

from dflash_trt.base.validation import Record


class ExpertSizes(Record):
    count: int = Field(ge=1, le=4096)  # in each layer
    chosen: int = Field(ge=1, le=4096)  # by each token
    width: int = Field(ge=1, le=1 << 19)  # of one expert's inner layer
    # As in `GateSpec`.
    activation: Literal["silu", "gelu", "clamped"] = "silu"
    alpha: float = 1.0
    limit: float = 0.0
