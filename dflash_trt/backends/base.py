"""What the round needs from a backend: run this graph on these tensors."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from dflash_trt.backends.abilities import Abilities
from dflash_trt.backends.phases import Phases
from dflash_trt.backends.ranks.followers import Followers
from dflash_trt.backends.ranks.peers import Peers
from dflash_trt.backends.runner import GraphRunner
from dflash_trt.backends.verifier import Verifier
from dflash_trt.base.errors import DFlashError
from dflash_trt.bundle.graph_io import signatures
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import Manifest
from dflash_trt.cache.host import Mover
from dflash_trt.cache.memories import Memories
from dflash_trt.cache.state import ModelState, SlotMemory, Stores, new_stores
from dflash_trt.models.state import Recurrent
from dflash_trt.ops.operation import TORCH, RoundSizes, Trial
from dflash_trt.ops.registry import OPERATIONS
from dflash_trt.ops.trials import Verdict, verdict_on


class Backend(ABC):
    name: str
    abilities = Abilities()
    followers: Followers | None = None  # which the first of several ranks has

    def __init__(
        self,
        manifest: Manifest,
        limits: Limits,
        device: torch.device,
        cuda_graphs: bool = True,
        with_plugins: bool = False,
        peers: Peers | None = None,
    ) -> None:
        self.peers = peers
        self.manifest, self.limits, self.device = manifest.as_stored(limits), limits, device
        self.dtype, self.signatures = manifest.torch_dtype, signatures(self.manifest, with_plugins)
        self.verdicts: dict[Trial, Verdict] = {}
        self._round_kernels: set[str] = set()
        self._shared_state: dict[tuple[str, int], Stores] | None = None
        self.phases = Phases(device)
        self.runner = GraphRunner(self.signatures, manifest.depth, limits, device, cuda_graphs)

    @abstractmethod
    def run(self, graph: str, inputs: Sequence[Tensor], state: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """Run a graph on inputs in its signature's order. It writes the step's rows into the `state` tensors.

        The results may be views of buffers that the graph's next run overwrites.
        """

    def run_round(self, inputs: Sequence[Tensor], state: Sequence[Tensor], updates: Tensor) -> Sequence[Tensor]:
        """The target's hidden states and taps. Those of its recurrent layers go into updates [B, S, U]."""
        hidden, taps, *given = self.run("target", inputs, state)
        if given:
            updates.copy_(given[0][:, : updates.shape[1]])
        return hidden, taps

    def logits(self, head: str, hidden: Tensor) -> Tensor:
        """hidden [B, S, H] -> logits [B, S, V]."""
        slots, rows, width = hidden.shape
        if slots * rows < (fewest := self.abilities.min_rows):
            return self.run(head, [hidden[0].expand(fewest, width)])[0][None, :1]
        return self.run(head, [hidden.reshape(-1, width)])[0].view(slots, rows, -1)

    def target_logits(self, hidden: Tensor) -> Tensor:
        return self.manifest.target.finished_logits(self.logits("head", hidden))

    def new_state(self, graph: str, slots: int) -> ModelState:
        made = {} if self._shared_state is None else self._shared_state
        states, limits = self.manifest.state[graph], self.limits.for_slots(slots)
        if (graph, slots) not in made:
            made[graph, slots] = new_stores(states, limits, self.dtype, self.device)
        return ModelState(states, made[graph, slots], limits, self.device)

    def share_state(self) -> None:
        """From now on, engines use the same caches. They must take turns, and reuse no prefix."""
        self._shared_state = {}

    @property
    def shares_state(self) -> bool:
        return self._shared_state is not None

    def memories(self, models: Sequence[SlotMemory]) -> Memories:
        return Memories(models, Mover(self.device, bool(self.runner.stream)), self.runner.upload)

    def close(self) -> None:
        """End the other ranks, if there are any."""
        if self.followers:
            self.followers.close()

    def candidate_for(self, trial: Trial) -> str:
        if trial not in self.verdicts:
            self.verdicts[trial] = verdict_on(trial, self.dtype, self.device, self.abilities.rounds_activations)
        return self.verdicts[trial].candidate

    def try_round_kernels(self) -> None:
        recurrent = next((state.spec for state in self.manifest.all_state if isinstance(state, Recurrent)), None)
        for operation in OPERATIONS:
            trial = operation.in_a_round and operation.in_a_round(
                RoundSizes(self.manifest.target.vocab_size, recurrent)
            )
            if trial and self.candidate_for(trial) != TORCH:
                self._round_kernels.add(operation.name)

    def uses(self, operation: str) -> bool:
        """Whether a round runs that operation's kernels."""
        return operation in self._round_kernels

    def save_compiled_kernels(self) -> None:  # noqa: B027
        """Keep what has been compiled while running for the next process, if this backend compiles anything."""

    @property
    def identity(self) -> object:
        """What its speed depends on, beyond the bundle and the device."""
        return sorted((str(trial), verdict.candidate) for trial, verdict in self.verdicts.items())

    def own_target(self, slots: int) -> Verifier | None:
        """Its target, if that is not the bundle's graph."""
        return None

    @property
    def description(self) -> str:
        where = torch.cuda.get_device_name(self.device) if self.device.type != "cpu" else "CPU"
        return f"{self.name} on {where}" + f" with {self.manifest.ranks} ranks" * (self.manifest.ranks > 1)

    @contextmanager
    def active(self) -> Iterator[None]:
        """The setting for all work with this backend, entered by the thread that does it."""
        if stream := self.runner.stream:
            stream.wait_stream(torch.cuda.default_stream(self.device))  # which filled the weights
        with torch.no_grad(), torch.cuda.stream(stream), explaining_memory_errors():
            yield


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
