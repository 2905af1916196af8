"""Putting a backend, its tables, the policy and the scheduler together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from dflash_trt.backends.base import Backend
from dflash_trt.backends.graph_verifier import GraphVerifier
from dflash_trt.backends.sharded_target import ShardedTarget
from dflash_trt.backends.verifier import Verifier
from dflash_trt.base.device import within_reach
from dflash_trt.base.errors import SettingError
from dflash_trt.base.machine import host_memory
from dflash_trt.base.progress import log
from dflash_trt.bundle.limits import Limits
from dflash_trt.bundle.manifest import TABLES, TOKENIZER, Bundle
from dflash_trt.bundle.ngram_table import NgramTable
from dflash_trt.cache.holdings import Listener
from dflash_trt.decode.block_drafting import BlockProposer
from dflash_trt.decode.decoder import Decoder
from dflash_trt.decode.mtp_drafting import MtpProposer
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.decode.warm_up import warm_up
from dflash_trt.models.drafters.mtp import Mtp
from dflash_trt.ops.rows import DECODE_ROWS
from dflash_trt.policy.choice import FEW, FEWEST, MANY, Adaptive, Fixed, Policy, candidate_plans
from dflash_trt.policy.costs import cached_costs
from dflash_trt.runtime.engine import DEFAULT_QUEUE, Engine, EngineThread
from dflash_trt.runtime.generation_config import GenerationConfig
from dflash_trt.runtime.placement import Reuse
from dflash_trt.runtime.scheduler import Scheduler
from dflash_trt.runtime.tables import ngram_table, read_tensors
from dflash_trt.text.tokenizer import Tokenizer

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
    suppressed: Sequence[int] = ()  # the tokens that the checkpoint says are never to be written
    ngrams: NgramTable | None = None

    @classmethod
    def on(cls, backend: Backend, bundle: Bundle, limits: Limits) -> "Models":
        tokenizer = Tokenizer(bundle.path(TOKENIZER), bundle.manifest.target.vocab_size)
        stored = read_tensors(bundle.path(TABLES))
        tables = {name: within_reach(table, backend.device) for name, table in stored.items()}
        config = GenerationConfig.of(bundle) or GenerationConfig()
        if unused := config.unused():
            log.warning("These settings of generation_config.json are not used: %s.", ", ".join(unused))
        ngrams = ngram_table(bundle, tables, backend.device)
        return cls(backend, tables, tokenizer, limits, config.suppressed(bundle), ngrams)

    def decoder(self, *, drafting: bool = True, slots: int | None = None, lookup: bool = False) -> Decoder:
        slots = slots or self.limits.max_num_seqs
        backend, embedding = self.backend, self.tables["embedding"]
        if backend.workers:
            target: Verifier = ShardedTarget(backend, backend.workers, embedding, slots, self.ngrams)
        else:
            target = backend.verifier(slots) or GraphVerifier(backend, embedding, slots, self.ngrams)
        kind = MtpProposer if isinstance(backend.manifest.drafter, Mtp) else BlockProposer
        drafter = kind(backend, self.tables, slots) if drafting and backend.manifest.drafter else None
        return Decoder(self.backend, target, drafter, slots, lookup, self.suppressed)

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
        """Start an engine. For `serving` every round is captured now, and otherwise when it is first needed.

        An engine that `is_last` on these models closes their backend as it ends.
        """
        if lookup and speculation == "off":
            raise SettingError("--lookup is a kind of speculation. Leave out --speculation off.")
        if lookup is None:
            lookup = speculation == "auto" or (speculation != "off" and not self.backend.manifest.drafter)
        tier_bytes = _host_tier_bytes(cache_ram, self.ngrams.words.nbytes if self.ngrams else 0)
        reuse = Reuse(prefix_caching, tier_bytes, listener)

        def build() -> Scheduler:
            decoder = self.decoder(drafting=speculation != "off", slots=slots, lookup=lookup)
            policy = self._policy(decoder, speculation, verify_rows)
            warm_up(decoder, policy.plans, self.limits.max_model_len, serving)
            return Scheduler(decoder, policy, reuse, max_queued)

        thread = EngineThread(self.backend, build, closes_backend=is_last)
        return Engine(thread, self.tokenizer, self.limits.max_model_len, self.backend.description)

    def _policy(self, decoder: Decoder, speculation: str, rows: int | None) -> Policy:
        if rows is not None and speculation in ("auto", "off"):
            raise SettingError("--verify-rows goes with --speculation chain or tree.")
        lookup, depth = decoder.slots.keeps_history, decoder.drafter.settings.depth if decoder.drafter else 0
        if not depth and not lookup:
            return Fixed(PLAIN)

        longest_chain = self.backend.capabilities.longest_chain
        largest = largest_tree(decoder)
        if speculation == "auto":
            if decoder.drafter:
                decoder.drafter.exact_chains = False
            runner = self.backend.runner
            sizes = MANY if not runner.captures else FEWEST if len(runner.spans) > 1 else FEW
            plans = candidate_plans(depth, largest, sizes, longest_chain if lookup else 0)
            return Adaptive(plans, cached_costs(decoder, plans, self.limits.max_model_len), depth)
        if speculation == "tree" and not self.backend.capabilities.verifies_trees:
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
        if not (plan.branching and self.backend.capabilities.tree_barrier):
            return Fixed(plan)
        return Fixed(plan, Plan(plan.rows, lookup=True) if lookup else Plan(depth + 1))


def _host_tier_bytes(gigabytes: float | None, table_bytes: int) -> int:
    """Give the host tier's budget from --cache-ram. Memory is taken only as the tier fills."""
    memory = host_memory()
    if gigabytes is None:
        return min(int(HOST_TIER_SHARE * max(memory - table_bytes, 0)), LARGEST_HOST_TIER)
    if not 0 <= gigabytes * 1e9 <= memory:
        raise SettingError(f"--cache-ram is {gigabytes:g}. Give from 0 to this machine's {memory / 1e9:.0f} GB.")
    return int(gigabytes * 1e9)


def largest_tree(decoder: Decoder) -> int:
    """Give the most rows that a tree can fill with different drafts, or 0 if the target verifies none."""
    if decoder.drafter is None or not decoder.backend.capabilities.verifies_trees:
        return 0
    return min(DECODE_ROWS, decoder.drafter.largest_tree)
