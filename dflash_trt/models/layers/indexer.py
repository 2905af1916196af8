"""The part of a sparse attention layer that chooses the rows which each query reads."""

from collections.abc import Iterator

from torch import Tensor

from dflash_trt.models.layers.attention import Step
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.norm import RMSNorm
from dflash_trt.models.settings import StackSettings
from dflash_trt.models.state import GroupKeys, History, Stateful
from dflash_trt.ops.attention.attention import Rows
from dflash_trt.ops.indexer import indexer
from dflash_trt.ops.indexer.indexer import IndexerSpec, Paths
from dflash_trt.ops.indexer.operation import IndexerProblem
from dflash_trt.ops.operation import TORCH, TunedLayer


class RawKeys(Stateful):
    """The keys of the positions whose group may not be whole yet."""

    state: History

    def __init__(self, groups: GroupKeys) -> None:
        super().__init__()
        self.state = History(length=groups.ratio - 1, width=groups.width)


class Indexer(Stateful, TunedLayer):
    state: GroupKeys

    def __init__(self, settings: StackSettings, heads: int, groups: GroupKeys) -> None:
        super().__init__()
        self.state, self.raw_keys = groups, RawKeys(groups)
        self.spec = IndexerSpec(groups.ratio, groups.chosen, settings.norm_epsilon)
        self._problem = IndexerProblem(self.spec, heads, groups.width, settings.rotary_size)
        self.index_qk_proj = Linear(settings.hidden_size, (heads + 1) * groups.width)
        self.index_qk_proj.may_be_quantised = False  # it is small, and an error in it loses rows for good
        self.q_layernorm, self.k_layernorm = (
            RMSNorm(groups.width, settings.norm_epsilon, settings.norm_offset) for _ in range(2)
        )

    @property
    def problem(self) -> IndexerProblem:
        return self._problem

    def forward(self, x: Tensor, step: Step, tensors: Iterator[Tensor]) -> Tensor:
        """Give the cache's rows that each row of x [B, S, H] attends to, as `Layout.chosen` has them."""
        assert step.group_rotation is not None
        stored, history, fused, heads = next(tensors), next(tensors), self.candidate != TORCH, self._problem.heads
        paths = step.shared(Paths, lambda: Paths(self.spec, step.position, step.lineage))
        query, raw = self.index_qk_proj(x).unflatten(2, (heads + 1, self.state.width)).split([heads, 1], dim=2)
        new = indexer.group_keys(paths, history, Rows(raw, *step.group_rotation, self.k_layernorm.weight), fused)
        step.note(self.state, new)
        step.note(self.raw_keys.state, raw[:, :, 0])

        scores = indexer.scores(paths, Rows(query, *step.rotation, self.q_layernorm.weight), stored, new, fused)
        return indexer.chosen_rows(paths, *scores.topk(self.spec.groups, sorted=False), stored.shape[1], fused)
