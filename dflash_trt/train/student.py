"""The drafter being trained: its config, its first weights and its checkpoint in the authors' layout."""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from dflash_trt.base.errors import DFlashError
from dflash_trt.base.files import write_json
from dflash_trt.base.validation import without_nulls
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import drafter_for, drafter_settings, warn_of_guesses
from dflash_trt.checkpoints.weights import DrafterWeights
from dflash_trt.models.config import FULL
from dflash_trt.models.drafters import KINDS
from dflash_trt.models.drafters.base import DrafterSettings
from dflash_trt.models.drafters.body import Drafter
from dflash_trt.models.drafters.config import default_taps
from dflash_trt.models.layers.context_attention import ContextAttention
from dflash_trt.models.layers.linear import Linear
from dflash_trt.models.layers.rope import rope_weights
from dflash_trt.models.layers.weighted import sources
from dflash_trt.models.targets.base import TargetSettings
from dflash_trt.text.tokenizer import Tokenizer
from dflash_trt.train.options import TrainOptions


def new_config(target: TargetSettings, options: TrainOptions, tokenizer: Tokenizer) -> dict[str, Any]:
    layers = options.layers or min(5, target.layers)
    config = {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "dflash_config": {
            "block_size": options.block_size or 16,
            "mask_token_id": _spare_token(tokenizer) if options.mask_token_id is None else options.mask_token_id,
            "target_layer_ids": list(options.taps or dict.fromkeys(default_taps(5, max(target.layers, 4)))),
            **target.drafter_defaults(),
        },
        "num_target_layers": target.layers,
        "vocab_size": target.vocab_size,
        "hidden_size": target.hidden_size,
        "intermediate_size": options.intermediate_size or target.intermediate_size,
        "num_hidden_layers": layers,
        "layer_types": [FULL] * layers,
        "num_attention_heads": target.heads,
        "num_key_value_heads": options.kv_heads or target.kv_heads,
        "head_dim": target.head_size,
        "attention_bias": True,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": target.max_positions,
        "rope_theta": target.rope["rope_theta"],
        "tie_word_embeddings": False,
    }
    return _grown_into(KINDS[options.kind or "dflash"], config, options.head_rank)


def continued_config(start: Checkpoint, target: TargetSettings, options: TrainOptions) -> dict[str, Any]:
    settings = drafter_for(target, start.config)
    warn_of_guesses(target, start.config)
    head = settings.candidate_head()
    has_its_weights = head.stored_tables().keys() == head.first_tables(torch.ones(2, 2), torch.Generator()).keys()
    has_own_mask = start.mask_embedding(settings.mask_token_id, settings.hidden_size) is not None
    if not has_its_weights or has_own_mask or settings.head_vocab_size or settings.interleaved_rope:
        raise DFlashError(
            f"{start.source} can be exported but not trained. Give --init a plain DFlash, DFlash2 or DSpark drafter."
        )
    new_kind = options.kind if options.kind != settings.kind else None
    if new_kind and settings.kind != "dflash":  # each other kind only adds to that one
        raise DFlashError(f"--kind differs from the drafter given as --init, which is {settings.kind}. Leave it out.")
    for name in ("layers", "intermediate_size", "kv_heads", "taps", "mask_token_id"):
        if getattr(options, name) not in (None, getattr(settings, name)):
            raise DFlashError(f"--{name.replace('_', '-')} differs from the drafter given as --init. Leave it out.")
    config = {
        key: value for key, value in without_nulls(start.config.values).items() if key not in ("auto_map", "block_size")
    }
    config |= {
        "dflash_config": config.get("dflash_config", {}) | {"block_size": options.block_size or settings.block_size},
        "vocab_size": target.vocab_size,
        "max_position_embeddings": max(settings.max_positions, options.max_length),
    }
    if new_kind == "dspark":  # its body has learnt which rows draft
        config["dflash_config"]["sample_from_anchor"] = settings.drafts_from_anchor
    return _grown_into(KINDS[new_kind or "dflash"], config, options.head_rank)


def _grown_into(kind: type[DrafterSettings], config: dict[str, Any], head_rank: int | None) -> dict[str, Any]:
    config = kind.new_config(config)
    if head_rank is None:
        return config
    if kind.rank_key is None:
        raise DFlashError(
            "--head-rank sizes a new DFlash2 or DSpark head, and this run adds none. Leave it out, or give --kind."
        )
    return config | {"dflash_config": config["dflash_config"] | {kind.rank_key: head_rank}}


def _spare_token(tokenizer: Tokenizer) -> int:
    """Choose a token that text does not use: an unnamed row of the table, or else the last special one."""
    named = len(tokenizer.backend)
    return named if named < tokenizer.vocab_size else max(tokenizer.backend.added_tokens_decoder, default=named - 1)


@torch.no_grad()
def new_drafter(settings: DrafterSettings, embedding: Tensor, seed: int) -> Drafter:
    """Make a drafter that starts out passing nearby features on to the head.

    Mask rows are all alike, so from random weights they are slow to find the anchor and the newest features.
    """
    drafter, size = Drafter(settings), settings.hidden_size
    drafter.rope.load_state_dict(rope_weights(settings))
    rng = torch.Generator().manual_seed(seed)
    for module in drafter.modules():
        if isinstance(module, Linear):
            module.weight.normal_(0, 0.6 / math.sqrt(module.weight.shape[1]), generator=rng)
    _pass_through(drafter)

    # The first tap tells the token, and the last one what comes next.
    shares = [0.5 if index in (0, len(settings.taps) - 1) else 0.15 for index in range(len(settings.taps))]
    drafter.fc.weight.mul_(0.3).add_(torch.cat([share * torch.eye(size) for share in shares], dim=1))
    drafter.norm.weight.fill_(min(1.0, 2 / float(embedding[:4096].float().norm(dim=1).mean())))
    attentions = [module for module in drafter.modules() if isinstance(module, ContextAttention)]
    for index, attention in enumerate(attentions):
        _wire_attention(attention, settings, drafter.rope.frequencies, matches_content=index > 0)
    return drafter


def _pass_through(drafter: Drafter) -> None:
    """Set what a kind adds to DFlash's layers so that it starts out changing nothing."""
    for module in drafter.modules():
        if hasattr(module, "pass_through"):
            module.pass_through()  # type: ignore[operator]


def _wire_attention(layer: ContextAttention, s: DrafterSettings, frequencies: Tensor, matches_content: bool) -> None:
    sharing = s.heads // s.kv_heads
    queries = layer.q_proj.weight.view(s.kv_heads, sharing, s.head_size, -1)
    keys, values = layer.kv_proj.weight.view(2, s.kv_heads, s.head_size, -1)
    # The output projection undoes the value projection, so a head copies what it looks at.
    values.copy_(torch.eye(layer.key_size, s.hidden_size).view_as(values))
    layer.o_proj.weight.copy_(values.repeat_interleave(sharing, 0).flatten(0, 1).T / sharing)
    if matches_content:  # on the slow RoPE channels, a query starts out drawn to rows like its own
        slow = (frequencies < 0.01).repeat(2)[:, None]
        keys.mul_(torch.where(slow, 1.7, 0.3))
        queries.copy_(torch.where(slow, keys[:, None], 0.3 * queries))
    if layer.q_proj.bias is not None and layer.kv_proj.bias is not None:
        # Equal biases on the fast channels make a head look at nearby rows.
        nearby = torch.cat([2.0 * (frequencies > 0.08), torch.zeros_like(frequencies)])
        local = max(1, s.kv_heads // 3 if matches_content else s.kv_heads * 2 // 3)
        layer.q_proj.bias.view(s.kv_heads, sharing, -1)[:local] = nearby
        layer.kv_proj.bias.view(2, s.kv_heads, -1)[0, :local] = nearby


@torch.no_grad()
def continued_drafter(start: Checkpoint, settings: DrafterSettings, feature_scale: Tensor) -> Drafter:
    drafter, weights = Drafter(settings), DrafterWeights(start, drafter_settings(start.config))
    _pass_through(drafter)
    drafter.load_state_dict(drafter.state_dict() | {name: weights(name) for name in weights.sources})
    drafter.fc.weight.div_(feature_scale)
    return drafter


def continued_tables(start: Checkpoint, vocab_size: int, device: torch.device) -> dict[str, Tensor]:
    tables = DrafterWeights(start, drafter_settings(start.config).resized(vocab_size)).head_tables()
    return {name: table.to(device, torch.float32, copy=True) for name, table in tables.items()}


def continued_shortlist(start: Checkpoint, vocab_size: int) -> list[int]:
    return DrafterWeights(start, drafter_settings(start.config).resized(vocab_size)).shortlist() or []


def write_checkpoint(
    folder: Path, drafter: Drafter, tables: dict[str, Tensor], feature_scale: Tensor, config: dict[str, Any]
) -> None:
    stored = drafter.settings.candidate_head().stored_tables()
    tensors = {stored[name][0]: table.detach().to("cpu", torch.bfloat16) for name, table in tables.items()}
    for name, source in sources(drafter).items():
        weight = drafter.get_parameter(name).detach()
        weight = (weight * feature_scale if name == "fc.weight" else weight).to("cpu", torch.bfloat16)
        if parts := source.parts:
            pieces = weight.split([shape[0] for shape in parts.values()])
            tensors |= {part: piece.clone() for part, piece in zip(parts, pieces, strict=True)}
    (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    write_json(folder / "config.json", config)
