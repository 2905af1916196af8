"""Putting a backend, its tables, the policy and the scheduler together."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from dflash_trt.backends.base import Backend, explaining_memory_errors
from dflash_trt.backends.choice import route_for
from dflash_trt.backends.graph_verifier import GraphVerifier
from dflash_trt.backends.shared_target import SharedTarget
from dflash_trt.backends.verifier import Verifier
from dflash_trt.base.errors import SettingError
from dflash_trt.base.machine import host_memory
from dflash_trt.bundle.limits import DEFAULT_POOL, Limits, PoolWishes
from dflash_trt.bundle.manifest import TABLES, TOKENIZER, Bundle
from dflash_trt.cache.holdings import Listener
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.drafting import Proposer
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.decode.warm_up import warm_up
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.policy.choice import FEW, FEWEST, MANY, Adaptive, Fixed, Policy, candidate_plans
from dflash_trt.policy.costs import cached_costs
from dflash_trt.runtime.engine import DEFAULT_QUEUE, Engine, Worker
from dflash_trt.runtime.placement import Reuse
from dflash_trt.runtime.scheduler import Scheduler
from dflash_trt.runtime.sizing.plan import require_memory_to_run
from dflash_trt.runtime.tables import read_tensors, within_reach
from dflash_trt.text.tokenizer import Tokenizer

BACKENDS = ("auto", "tensorrt", "trtllm", "onnxruntime", "torch")
SPECULATIONS = ("auto", "chain", "tree", "off")
DEFAULT_TREE_ROWS = 16
HOST_TIER_SHARE, LARGEST_HOST_TIER = 0.25, 32 * 10**9  # by default


@dataclass
class Models:
    """A bundle's weights on a backend. Several engines may share them, if they take turns."""

    backend: Backend
    tables: Mapping[str, Tensor]
    tokenizer: Tokenizer
    limits: Limits

    @classmethod
    def open(
        cls,
        bundle: Bundle,
        backend: str = "auto",
        max_model_len: int | None = None,
        max_num_seqs: int | None = None,
        threads: int | None = None,
        cuda_graphs: bool = True,
        default_slots: int | None = 1,
        pool: PoolWishes = DEFAULT_POOL,
        quantize_activations: bool = False,
    ) -> "Models":
        if backend not in BACKENDS:
            raise SettingError(f"There is no backend {backend!r}. Choose from {', '.join(BACKENDS)}.")
        if threads is not None and not 1 <= threads <= 1024:
            raise SettingError(f"--threads is {threads}. Give a number from 1 to 1024.")
        bundle.require_intact()
        route = route_for(bundle, backend, max_model_len, max_num_seqs, default_slots, pool)
        require_memory_to_run(bundle, route.allocated_limits, route.device)
        with explaining_memory_errors():
            return cls.on(route.open(bundle, threads, cuda_graphs, quantize_activations), bundle, route.limits)

    @classmethod
    def on(cls, backend: Backend, bundle: Bundle, limits: Limits) -> "Models":
        tokenizer = Tokenizer(bundle.path(TOKENIZER), bundle.manifest.target.vocab_size)
        tables = {name: within_reach(own, backend.device) for name, own in read_tensors(bundle.path(TABLES)).items()}
        return cls(backend, tables, tokenizer, limits)

    def decoder(self, *, drafting: bool = True, slots: int | None = None, lookup: bool = False) -> Decoder:
        slots = slots or self.limits.max_num_seqs
        backend, embedding = self.backend, self.tables["embedding"]
        if backend.followers:
            target: Verifier = SharedTarget(backend, backend.followers, embedding, slots)
        else:
            target = backend.own_target(slots) or GraphVerifier(backend, embedding, slots)
        drafter = Proposer(self.backend, self.tables, slots) if drafting and self.backend.manifest.drafter else None
        return Decoder(self.backend, target, drafter, slots, lookup)

    def start(
        self,
        speculation: str = "auto",
        verify_rows: int | None = None,
        *,
        lookup: bool | None = None,
        slots: int | None = None,
        prefix_caching: bool = True,
        cache_ram: float | None = None,
        listener: Listener | None = None,
        max_queued: int = DEFAULT_QUEUE,
        serving: bool = False,
        is_last: bool = False,
    ) -> Engine:
        """For `serving`, every round is captured now. Otherwise each is captured when it is first needed.

        An engine that `is_last` on these models closes their backend as it ends.
        """
        if speculation not in SPECULATIONS:
            raise SettingError(f"There is no speculation {speculation!r}. Choose from {', '.join(SPECULATIONS)}.")

        if lookup and speculation == "off":
            raise SettingError("--lookup is a kind of speculation. Leave out --speculation off.")
        if lookup is None:
            lookup = speculation == "auto" or (speculation != "off" and not self.backend.manifest.drafter)
        reuse = Reuse(prefix_caching, _host_tier_bytes(cache_ram), listener)

        def build() -> Scheduler:
            decoder = self.decoder(drafting=speculation != "off", slots=slots, lookup=lookup)
            policy = self._policy(decoder, speculation, verify_rows)
            warm_up(decoder, policy.plans, self.limits.max_model_len, serving)
            return Scheduler(decoder, policy, reuse, max_queued)

        worker = Worker(self.backend, build, closes_backend=is_last)
        return Engine(worker, self.tokenizer, self.limits.max_model_len, self.backend.description)

    def _policy(self, decoder: Decoder, speculation: str, rows: int | None) -> Policy:
        if rows is not None and speculation in ("auto", "off"):
            raise SettingError("--verify-rows goes with --speculation chain or tree.")
        lookup, depth = decoder.slots.keeps_history, decoder.drafter.settings.depth if decoder.drafter else 0
        if not depth and not lookup:
            return Fixed(PLAIN)

        longest_chain = self.backend.abilities.longest_chain
        largest = largest_tree(decoder)
        if speculation == "auto":
            if decoder.drafter:
                decoder.drafter.exact_chains = False
            runner = self.backend.runner
            sizes = MANY if not runner.captures else FEWEST if len(runner.spans) > 1 else FEW
            plans = candidate_plans(depth, largest, sizes, longest_chain if lookup else 0)
            return Adaptive(plans, cached_costs(decoder, plans, self.limits.max_model_len), depth)
        if speculation == "tree" and not self.backend.abilities.verifies_trees:
            raise SettingError("This backend's target cannot verify trees. Use --speculation chain or auto.")

        if not depth:  # lookup alone has a single branch
            most, usual = longest_chain, DEFAULT_TREE_ROWS
        elif speculation == "tree":
            most, usual = largest, min(largest, DEFAULT_TREE_ROWS)
        else:
            most, usual = max(depth + 1, longest_chain * lookup), depth + 1
        if rows is not None and not 2 <= rows <= most:
            raise SettingError(f"--verify-rows is {rows}. A {speculation} of this drafter has 2 to {most} rows.")
        if not depth:
            return Fixed(Plan.looked_up(rows or usual))
        plan = Plan(rows or usual, speculation == "tree", lookup)
        if not (plan.branching and self.backend.abilities.tree_barrier):
            return Fixed(plan)
        return Fixed(plan, Plan(plan.rows, lookup=True) if lookup else Plan(depth + 1))


def _host_tier_bytes(gigabytes: float | None) -> int:
    """It is taken only as it fills."""
    memory = host_memory()
    if gigabytes is None:
        return min(int(HOST_TIER_SHARE * memory), LARGEST_HOST_TIER)
    if not 0 <= gigabytes * 1e9 <= memory:
        raise SettingError(f"--cache-ram is {gigabytes:g}. Give from 0 to this machine's {memory / 1e9:.0f} GB.")
    return int(gigabytes * 1e9)


def largest_tree(decoder: Decoder) -> int:
    """The most rows that a tree can fill with different drafts, or 0 if the target verifies none."""
    if decoder.drafter is None or not decoder.backend.abilities.verifies_trees:
        return 0
    width = decoder.drafter.width(DECODE_ROWS, sampled=False)
    return min(DECODE_ROWS, sum(int(width**level) for level in range(decoder.drafter.settings.depth + 1)))
