"""What the round needs from a backend: run this graph on these tensors."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dflash_trt.backends.capabilities import Capabilities
from dflash_trt.backends.phases import Phases
from dflash_trt.backends.ranks.group import TensorParallelGroup
from dflash_trt.backends.ranks.workers import Workers
from dflash_trt.backends.runner import GraphRunner, Work
from dflash_trt.backends.verifier import Verifier
from dflash_trt.base.device import current_stream, device_name, on_stream
from dflash_trt.base.errors import DFlashError
from dflash_trt.bundle.graph_io import signatures
from dflash_trt.bundle.limits import MOST_PACKED, SPARE_ROWS, Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.cache.host import Offloader
from dflash_trt.cache.manager import CacheManager
from dflash_trt.cache.state import ModelState, SlotState, Stores, new_stores
from dflash_trt.models.state import Recurrent
from dflash_trt.ops.autotune import KernelChoice, choose_kernel
from dflash_trt.ops.operation import TORCH, Problem, RoundSizes
from dflash_trt.ops.registry import OPERATIONS


class Backend(ABC):
    name: str
    capabilities = Capabilities()
    workers: Workers | None = None  # which the first of several ranks has

    def __init__(
        self,
        manifest: Manifest,
        limits: Limits,
        device: torch.device,
        cuda_graphs: bool = True,
        with_plugins: bool = False,
        tp_group: TensorParallelGroup | None = None,
        graphs: Collection[str] = (),
    ) -> None:
        """`graphs` are those that it loads."""
        self.tp_group, self.tower = tp_group, manifest.target.tower if "tower" in graphs else None
        self.manifest, self.limits, self.device = manifest.as_stored(limits), limits, device
        self.dtype, self.signatures = manifest.torch_dtype, signatures(self.manifest, with_plugins)
        self.kernel_choices: dict[Problem, KernelChoice] = {}
        self._round_kernels: set[str] = set()
        self._shared_state: dict[tuple[str, int], Stores] | None = None
        self.phases = Phases(device)
        sizes = limits.largest(manifest.depth) | {"I": self.tower.most_rows if self.tower else 0}
        self.runner = GraphRunner(self.name, self.signatures, sizes, limits, device, cuda_graphs)

    @property
    def chunk_rows(self) -> int:
        """The most rows of a prefill step, over all its slots."""
        return min(self.limits.prefill_rows, max(self.capabilities.longest_chunk, self.limits.picture_rows))

    @property
    def packed_rows(self) -> int:
        """The most rows of each slot when several are prefilled together."""
        return min(self.chunk_rows // MOST_PACKED, self.limits.cache_rows - SPARE_ROWS)

    @abstractmethod
    def run(self, graph: str, inputs: Sequence[Tensor], state: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """Run a graph on inputs in its signature's order. It writes the step's rows into the `state` tensors.

        The results may be views of buffers that the graph's next run overwrites.
        """

    def run_round(self, inputs: Sequence[Tensor], state: Sequence[Tensor], updates: Tensor) -> Sequence[Tensor]:
        """Give the target's results, but for what its recurrent layers add, which goes into updates [B, S, U]."""
        results = self.run("target", inputs, state)
        if not updates.shape[2]:
            return results
        updates.copy_(results[-1][:, : updates.shape[1]])
        return results[:-1]

    def run_chunk(self, inputs: Sequence[Tensor], state: Sequence[Tensor], committed: int | None) -> Sequence[Tensor]:
        """Run the target on chunks of prompts. `committed` is the position, if there is one and it is not captured."""
        return self.run("target", inputs, state)

    def logits(self, head: str, hidden: Tensor) -> Tensor:
        """Run a head on hidden states [B, S, H], and give the logits [B, S, V]."""
        slots, rows, width = hidden.shape
        if slots * rows < (fewest := self.capabilities.min_rows):
            return self.run(head, [hidden[0].expand(fewest, width)])[0][None, :1]
        return self.run(head, [hidden.reshape(-1, width)])[0].view(slots, rows, -1)

    def target_logits(self, hidden: Tensor) -> Tensor:
        return self.manifest.target.finished_logits(self.logits("head", hidden))

    def placed(self, like: Tensor, placement: Tensor | None) -> list[Tensor]:
        """Give a step's `placement` [B, S, n] for rows `like` [B, S], if its graph takes one."""
        if not (width := self.manifest.target.placement_width):
            return []
        return [(like.new_zeros(1) if placement is None else placement).expand(*like.shape, width)]

    def features(self, patches: Tensor, places: Tensor) -> Tensor:
        """Run the tower on a tile's patches from the host. Gives its rows [N, H], which are yet to be copied there."""
        extra = max(0, self.capabilities.min_rows - len(patches))  # a tile of one row, twice over, gives the same
        inputs = [patches.to(self.device, self.dtype), places.to(self.device)]
        return self.run("tower", [torch.cat([x, x[:extra]]) if extra else x for x in inputs])[0][: len(patches)]

    def stage(self, owner: object, name: str, key: Hashable, work: Work) -> Sequence[Tensor]:
        """Do work as `GraphRunner.run` does, unless it is being timed. The stopwatch waits, which a graph cannot."""
        return work() if self.phases.is_timing else self.runner.run(owner, name, key, work)

    def new_state(self, graph: str, slots: int) -> ModelState:
        made = {} if self._shared_state is None else self._shared_state
        states, limits = self.manifest.state[graph], self.limits.for_slots(slots)
        if (graph, slots) not in made:
            made[graph, slots] = new_stores(states, limits, self.dtype, self.device)
        return ModelState(states, made[graph, slots], limits, self.device)

    def share_state(self) -> None:
        """Make all later engines use the same caches. They must take turns, and reuse no prefix."""
        self._shared_state = {}

    @property
    def shares_state(self) -> bool:
        return self._shared_state is not None

    def cache_manager(self, models: Sequence[SlotState]) -> CacheManager:
        chosen = torch.zeros(self.limits.prefill_slots, dtype=torch.long, device=self.device)
        return CacheManager(models, Offloader(self.device), chosen)

    def lead(self, workers: Workers) -> None:
        """Become the first of several ranks. The others end when this backend is closed or dropped."""
        self.workers, self._end_ranks = workers, weakref.finalize(self, _end_ranks, self.runner, workers)

    def close(self) -> None:
        if self.workers:
            self._end_ranks()

    def candidate_for(self, problem: Problem) -> str:
        if problem not in self.kernel_choices:
            may_round = self.capabilities.quantizes_activations
            self.kernel_choices[problem] = choose_kernel(problem, self.dtype, self.device, may_round)
        return self.kernel_choices[problem].candidate

    def try_round_kernels(self) -> None:
        recurrent = next((state.spec for state in self.manifest.all_state if isinstance(state, Recurrent)), None)
        sizes = RoundSizes(self.manifest.target.vocab_size, recurrent)
        for operation in OPERATIONS:
            problem = operation.in_a_round and operation.in_a_round(sizes)
            if problem and self.candidate_for(problem) != TORCH:
                self._round_kernels.add(operation.name)

    def uses(self, operation: str) -> bool:
        """Whether a round runs that operation's kernels."""
        return operation in self._round_kernels

    def save_compiled_kernels(self) -> None:  # noqa: B027
        """Keep what has been compiled while running for the next process, if this backend compiles anything."""

    @property
    def identity(self) -> object:
        """What the backend's speed depends on, beyond the bundle and the device."""
        return sorted((str(problem), choice.candidate) for problem, choice in self.kernel_choices.items())

    def verifier(self, slots: int) -> Verifier | None:
        """Give the backend's own target, or None if the target is the bundle's graph."""
        return None

    @property
    def description(self) -> str:
        ranks = self.manifest.ranks
        return f"{self.name} on {device_name(self.device)}" + f" with {ranks} ranks" * (ranks > 1)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Set up the calling thread for work with this backend. All such work must be done in the block."""
        if stream := self.runner.stream:
            stream.wait_stream(current_stream(self.device))  # which filled the weights
        with torch.no_grad(), on_stream(stream), explaining_memory_errors():
            yield


def _end_ranks(runner: GraphRunner, workers: Workers) -> None:
    runner.drop_graphs()  # since NCCL's abort waits for every graph that holds one of its calls
    workers.close()


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise DFlashError(
            "The GPU is out of memory. Lower --max-num-seqs or --max-model-len (with engines, by building again), "
            "or export with --quantize; `dflash-trt inspect` shows what each needs."
        ) from None
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise DFlashError(
            "This process is out of memory. Lower --max-num-seqs or --max-model-len, or raise its limit; "
            "`dflash-trt inspect` shows what they need."
        ) from None


def copy_all(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for destination, source in zip(destinations, sources, strict=True):
        destination.copy_(source)
