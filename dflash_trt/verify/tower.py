"""The rows that Transformers' own vision tower makes of a picture."""

import inspect
from typing import Any

import torch
from torch import Tensor

from dflash_trt.bundle.manifest import Manifest
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.joined import JoinedTensors
from dflash_trt.models.layers.weighted import owned_weights, stream_weights
from dflash_trt.verify.reference import multimodal_model


@torch.no_grad()
def transformers_features(checkpoint: Checkpoint, manifest: Manifest, processed: Any) -> Tensor:
    """Give the rows [N, H] for what the image processor has made, with each weight in its type in the bundle."""
    target, tower = manifest.target, manifest.target.tower
    assert tower is not None
    model, stored = multimodal_model(checkpoint.config), JoinedTensors(checkpoint, target)
    dtypes = {
        tower.stored_name(part): weight.dtype
        for name, weight, owner in owned_weights(manifest.module("tower"))
        for part in owner.source(name, tuple(weight.shape)).parts
    }
    for name in dtypes.keys() & dict(model.named_buffers()).keys():
        model.get_buffer(name).copy_(stored.tensor(name))
    others = tuple(
        name for name, _ in model.named_parameters(remove_duplicate=False) if not name.startswith(tower.prefixes)
    )
    # All at once, since some of its modules read another's weight.
    stream_weights(model, lambda name: stored.tensor(name).to(dtypes[name]), unused=others, all_at_once=True)
    given = tower.for_transformers(processed)
    takes = inspect.signature(model.model.get_image_features).parameters
    features = model.model.get_image_features(**{name: value for name, value in given.items() if name in takes})
    return torch.cat([rows.view(-1, target.hidden_size) for rows in getattr(features, "pooler_output", features)])
