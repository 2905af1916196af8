"""A target and its drafter if it has one, checked against each other, with everything that a bundle is made of."""

from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.progress import log
from dflash_trt.base.validation import without_nulls
from dflash_trt.bundle.manifest import Manifest, Source
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import Config, paired, target_settings, warn_of_guesses
from dflash_trt.checkpoints.weights import (
    EMBEDDING,
    HEAD,
    DrafterWeights,
    HeadWeights,
    MtpWeights,
    TargetWeights,
    TowerWeights,
)
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.drafters.mtp import MTP, Mtp
from dflash_trt.models.layers.weighted import ReadWeight
from dflash_trt.models.targets.base import TargetSettings

SHORTLIST_SIZE = 12288


class Pair:
    """A target and its optional drafter. All that the configs can settle is settled before any weights are fetched."""

    def __init__(
        self,
        model: str | Path,
        draft: str | Path | None,
        revision: str | None = None,
        draft_revision: str | None = None,
        block_size: int | None = None,
        draft_vocab: int | None = None,
        quantize: str | None = None,
        language_model_only: bool = False,
        draft_window: int | None = None,
    ) -> None:
        self.model = Checkpoint(model, revision)
        self.draft = None if draft in (None, MTP) else Checkpoint(draft or "", draft_revision)
        self.target = target_settings(self.model.config_of_a_target(language_model_only))
        if not draft and ((draft_revision, block_size, draft_vocab) != (None, None, None) or draft_window):
            raise DFlashError(
                "--block-size, --draft-vocab, --draft-window and --draft-revision go with --draft. Leave them out."
            )
        pair_up = partial(
            _paired, self.draft.config if self.draft else MTP if draft else None, block_size, draft_window
        )
        _, drafter = pair_up(self.target)
        if draft_vocab is not None and draft_vocab != 0 and draft_vocab < 256:
            raise DFlashError(f"--draft-vocab is {draft_vocab}. Give at least 256, or 0 for the whole vocabulary.")
        self._quantize, self._draft_vocab = quantize, draft_vocab
        self.tokenizer = self.model.tokenizer(self.target.vocab_size)
        self.stop_token_ids = self.model.stop_token_ids(self.tokenizer)
        self.drafter_weights, self.mask_embedding = None, None
        if self.draft and drafter:
            self.drafter_weights = DrafterWeights(self.draft, drafter)
            warn_of_guesses(self.target, self.draft.config)
            self.mask_embedding = self.draft.mask_embedding(drafter.mask_token_id, drafter.hidden_size)
        self.tower_weights = self._tower_weights()
        if not self.tower_weights:
            self.target = self.target.model_copy(update={"tower": None})
        self.target, self.drafter = pair_up(self.target)
        self.target_weights = TargetWeights(self.model, self.target)
        self._mtp_weights = MtpWeights(self.model, self.target, self.drafter) if isinstance(self.drafter, Mtp) else None

    def _tower_weights(self) -> TowerWeights | None:
        """Give them if they are whole. Many fine-tunes and quantised copies keep only the tower's config."""
        if (tower := self.target.tower) is None:
            return None
        self.model.shapes  # noqa: B018, whose faults are no reason to go on
        try:
            tower.require_its_processor(self.model.source)
            return TowerWeights(self.model, self.target, tower)
        except DFlashError as error:
            log.warning("Going on without pictures. %s", error)
            return None

    @cached_property
    def _own_vocabulary(self) -> Tensor | None:
        """The token for each row of the drafter's head. None if it uses the target's head whole."""
        weights, everything = self.drafter_weights, self.target.vocab_size
        if weights and (reduced := weights.head_vocabulary()) is not None:
            return reduced
        common = weights.shortlist() if weights else None
        size = self._draft_vocab if self._draft_vocab is not None else common and SHORTLIST_SIZE
        if size and size < everything:
            # Tokenizers number their merges by frequency, so low ids are the next best guess.
            special = [token for token in self.tokenizer.backend.added_tokens_decoder if token < everything]
            ranked = dict.fromkeys([*self.stop_token_ids, *(common or special), *range(size)])
            return torch.tensor(sorted(list(ranked)[:size]))
        head = weights.own(HEAD) if weights else None
        return None if head is None or _same(head, self.target_weights.head()) else torch.arange(everything)

    @property
    def draft_vocabulary(self) -> Tensor | None:
        """The same, but with the whole vocabulary if the drafter gets a rounded copy of the target's head."""
        rows = self._manifest.draft_vocab_size
        return torch.arange(rows) if rows and self._own_vocabulary is None else self._own_vocabulary

    def manifest(self, dtype: Any) -> Manifest:
        """Make the manifest of this pair's bundle, with no files yet."""
        return self._manifest.model_copy(update={"dtype": dtype})

    @cached_property
    def _manifest(self) -> Manifest:
        own_head = Source(name=MTP, revision=None) if self.drafter else None
        manifest = Manifest(
            dtype="float32",
            quantization=None,
            target=self.target,
            drafter=self.drafter,
            target_source=_source(self.model),
            drafter_source=_source(self.draft) if self.draft else own_head,
            stop_token_ids=self.stop_token_ids,
            draft_vocab_size=None if self._own_vocabulary is None else len(self._own_vocabulary),
        ).with_declared_state()
        drafters = self.drafter_weights or self._mtp_weights
        manifest = manifest.with_formats(self.target_weights.format_of, drafters.format_of if drafters else None)
        if self.drafter_weights and self.drafter_weights.has(HEAD):
            manifest.came_quantised.pop("draft_head", None)
        quantised = manifest.came_quantised.get("target", {})
        scales = {name: self.target_weights.input_scale(f"{name}.weight") for name in quantised}
        shards = self.target_weights.ngram_shards
        stored = {"input_scales": without_nulls(scales), "ngrams_came_as": shards and shards.format}
        return manifest.model_copy(update=stored).with_rounding(self._quantize)

    def readers(self) -> dict[str, ReadWeight]:
        """Give the source of each graph's weights."""
        readers: dict[str, ReadWeight] = {"target": self.target_weights, "head": HeadWeights(self.target_weights)}
        if self.tower_weights:
            readers["tower"] = self.tower_weights
        if self._mtp_weights:
            readers["drafter"] = self._mtp_weights
        if self.drafter_weights:
            readers |= {"drafter": self.drafter_weights, "context": self.drafter_weights}
        if self.draft_vocabulary is not None:
            own = self.drafter_weights.own(HEAD) if self.drafter_weights else None
            readers["draft_head"] = self._draft_head(own, self.draft_vocabulary)
        return readers

    def tables(self) -> dict[str, Tensor]:
        """Give the tensors that the round itself looks things up in."""
        tables = {"embedding": self.target_weights.embedding()}
        if shards := self.target_weights.ngram_shards:
            tables |= shards.hash_tables()
        if self.draft_vocabulary is not None:
            tables["draft_vocabulary"] = self.draft_vocabulary
        if not self.drafter_weights:
            return tables
        head = self.drafter_weights.settings.candidate_head()
        tables |= head.tables_from(self.drafter_weights.head_tables(), self.target_weights.head)
        if self.mask_embedding is not None:
            tables["mask_embedding"] = self.mask_embedding
        embedding = self.drafter_weights.own(EMBEDDING)
        if embedding is not None and not _same(embedding, tables["embedding"]):
            tables["draft_embedding"] = embedding
        return tables

    def _draft_head(self, head: Tensor | None, vocabulary: Tensor) -> ReadWeight:
        if head is None:
            is_whole = len(vocabulary) == self.target.vocab_size  # so that a head of gigabytes is not copied
            return HeadWeights(self.target_weights, slice(None) if is_whole else vocabulary)
        return lambda _: head[vocabulary] if len(head) == self.target.vocab_size else head


def _paired(
    draft: Config | str | None, block_size: int | None, window: int | None, target: TargetSettings
) -> tuple[TargetSettings, DrafterSettings | None]:
    target, drafter = paired(target, draft, window)
    return target, drafter and _with_block_size(drafter, block_size)


def _with_block_size(trained: DrafterSettings, block_size: int | None) -> DrafterSettings:
    if block_size is not None and not 2 <= block_size <= trained.block_size:
        raise DFlashError(
            f"--block-size is {block_size}. Give 2 to {trained.block_size}, the size this drafter was trained with."
        )
    return trained.model_copy(update={"block_size": block_size or trained.block_size})


def _source(checkpoint: Checkpoint) -> Source:
    name = checkpoint.source if checkpoint.on_hub else str(checkpoint.folder.resolve())
    return Source(name=name, revision=checkpoint.revision)


def _same(a: Tensor, b: Tensor) -> bool:
    return all(torch.equal(x.float(), y.float()) for x, y in zip(a.split(4096), b.split(4096), strict=True))
