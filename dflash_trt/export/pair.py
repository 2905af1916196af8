"""A target and its drafter if it has one, checked against each other, with everything that a bundle is made of."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.bundle.manifest import Manifest, Source
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import drafter_for, target_settings, warn_of_guesses
from dflash_trt.checkpoints.weights import EMBEDDING, HEAD, DrafterWeights, HeadWeights, TargetWeights
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.layers.weighted import ReadWeight

SHORTLIST_SIZE = 12288


class Pair:
    """Everything that the configs can settle is settled before any weights are fetched."""

    def __init__(
        self,
        model: str | Path,
        draft: str | Path | None,
        revision: str | None = None,
        draft_revision: str | None = None,
        block_size: int | None = None,
        draft_vocab: int | None = None,
        quantize: str | None = None,
    ) -> None:
        self.model = Checkpoint(model, revision)
        self.draft = None if draft is None else Checkpoint(draft, draft_revision)
        self.target = target_settings(self.model.config)
        if not self.draft and (draft_revision, block_size, draft_vocab) != (None, None, None):
            raise DFlashError("--block-size, --draft-vocab and --draft-revision go with --draft. Leave them out.")
        self.drafter = _with_block_size(drafter_for(self.target, self.draft.config), block_size) if self.draft else None
        self._quantize: Any = quantize
        if draft_vocab is not None and draft_vocab != 0 and draft_vocab < 256:
            raise DFlashError(f"--draft-vocab is {draft_vocab}. Give at least 256, or 0 for the whole vocabulary.")
        self.tokenizer = self.model.tokenizer(self.target.vocab_size)
        self.stop_token_ids = self.model.stop_token_ids(self.tokenizer)
        self.drafter_weights = DrafterWeights(self.draft, self.drafter) if self.draft and self.drafter else None
        self.mask_embedding = None
        if self.draft and self.drafter:
            warn_of_guesses(self.target, self.draft.config)
            self.mask_embedding = self.draft.mask_embedding(self.drafter.mask_token_id, self.drafter.hidden_size)
        self.target_weights = TargetWeights(self.model, self.target)
        self._draft_vocab = draft_vocab

    @cached_property
    def draft_vocabulary(self) -> Tensor | None:
        """The token for each row of the drafter's head. None if it uses the target's head whole."""
        if not self.drafter_weights:
            return None
        if (reduced := self.drafter_weights.head_vocabulary()) is not None:
            return reduced
        everything = self.target.vocab_size
        common = self.drafter_weights.shortlist()
        size = self._draft_vocab if self._draft_vocab is not None else common and SHORTLIST_SIZE
        if size and size < everything:
            # Tokenizers number their merges by frequency, so low ids are the next best guess.
            special = [token for token in self.tokenizer.backend.added_tokens_decoder if token < everything]
            ranked = dict.fromkeys([*self.stop_token_ids, *(common or special), *range(size)])
            return torch.tensor(sorted(list(ranked)[:size]))
        own = self.drafter_weights.own(HEAD)
        return None if own is None or _same(own, self.target_weights.head()) else torch.arange(everything)

    def manifest(self, dtype: Any) -> Manifest:
        """The manifest of this pair's bundle, with no files yet."""
        manifest = Manifest(
            dtype=dtype,
            quantization=self._quantize,
            target=self.target,
            drafter=self.drafter,
            target_source=_source(self.model),
            drafter_source=_source(self.draft) if self.draft else None,
            stop_token_ids=self.stop_token_ids,
            draft_vocab_size=None if self.draft_vocabulary is None else len(self.draft_vocabulary),
        ).with_declared_state()
        manifest = manifest.with_formats(
            self.target_weights.format_of, self.drafter_weights.format_of if self.drafter_weights else None
        )
        if self.drafter_weights and HEAD in self.drafter_weights.checkpoint.shapes:
            manifest.came_quantised.pop("draft_head", None)
        return manifest

    def readers(self) -> dict[str, ReadWeight]:
        """For each graph, the source of its weights."""
        readers: dict[str, ReadWeight] = {"target": self.target_weights, "head": HeadWeights(self.target_weights)}
        if self.drafter_weights:
            readers |= {"drafter": self.drafter_weights, "context": self.drafter_weights}
            if self.draft_vocabulary is not None:
                readers["draft_head"] = self._draft_head(self.drafter_weights.own(HEAD), self.draft_vocabulary)
        return readers

    def tables(self) -> dict[str, Tensor]:
        """The tensors that the round itself looks things up in."""
        tables = {"embedding": self.target_weights.embedding()}
        if not self.drafter_weights:
            return tables
        tables |= self.drafter_weights.head_tables()
        if self.mask_embedding is not None:
            tables["mask_embedding"] = self.mask_embedding
        own = self.drafter_weights.own(EMBEDDING)
        if own is not None and not _same(own, tables["embedding"]):
            tables["draft_embedding"] = own
        return tables | ({} if self.draft_vocabulary is None else {"draft_vocabulary": self.draft_vocabulary})

    def _draft_head(self, own: Tensor | None, vocabulary: Tensor) -> ReadWeight:
        if own is None:
            return HeadWeights(self.target_weights, vocabulary)
        return lambda _: own[vocabulary] if len(own) == self.target.vocab_size else own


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
