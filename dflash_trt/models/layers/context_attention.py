"""The drafter's attention: a block's rows attend to the target's features and to each other."""

from collections.abc import Callable

from torch import Tensor

from dflash_trt.base.validation import Record
from dflash_trt.models.layers.attention import Attention
from dflash_trt.models.layers.linear import FusedLinear, Linear
from dflash_trt.models.layers.rope import Rotation
from dflash_trt.models.settings import Positions, StackSettings
from dflash_trt.ops.attention.attention import Rows

# (the module, the block's queries, the block's inputs to K and V [B, R, H]) -> [B, R, heads * d].
# Decoding attends over a cache, and training over many blocks at once.
Attend = Callable[["ContextAttention", Rows, Tensor], Tensor]


class LayerMask(Record):
    """Which keys a drafter layer's query sees. A window of None is unlimited."""

    causal: bool
    window: Positions | None

    def narrow(self, visible: Tensor, distance: Tensor) -> Tensor:
        """Narrow `visible` to what the layer sees, given each query's position less each key's."""
        if self.causal:
            visible = visible & (distance >= 0)
        if self.window is not None:
            visible = visible & (distance < self.window) & (distance > -self.window)
        return visible


class ContextAttention(Attention):
    def __init__(self, settings: StackSettings, mask: LayerMask) -> None:
        super().__init__(settings, mask.window)
        self.mask, bias = mask, settings.qkv_bias
        self.q_proj = Linear(settings.hidden_size, self.query_size, bias)
        self.kv_proj = FusedLinear(settings.hidden_size, {"k_proj": self.key_size, "v_proj": self.key_size}, bias)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        return self.o_proj(attend(self, self.queries(self.q_proj(x), rotation), x))
