"""An MTP head's logits by Transformers' own classes, with no cache."""

import torch
from transformers import AutoModelForCausalLM

from dflash_trt.decode.plan import Plan
from tests.support.driving import Driver

DEPTH = 3


def noted_outputs(module):
    outputs = []
    module.register_forward_hook(lambda *given: outputs.append(given[2]))
    return outputs


def transformers_draft_logits(model, ids, inputs=None):
    """Give the logits [DEPTH, V] of a greedy chain after ids [1, S], the last of which is the anchor."""
    from transformers.modeling_layers import MtpModel

    text, given = model.get_decoder(), {}
    text.config.num_mtp_layers, text.config.mtp_layer_types = 1, text.config.layer_types[-1:]
    head, has_streams = MtpModel.from_pretrained(model), hasattr(text, "hyper_connection_mixer")
    targets = noted_outputs(text.layers[-1] if has_streams else text.norm)
    own = noted_outputs(head.layers[0].mtp_block if has_streams else head.layers[0])
    text.register_forward_pre_hook(lambda _, __, keywords: given.update(keywords), with_kwargs=True)
    model(ids, use_cache=False, **inputs or {})

    embeddings = given["inputs_embeds"] if inputs else text.embed_tokens(ids)
    positions = given["position_ids"] if inputs else torch.arange(ids.shape[1])[None]
    embeddings, taps, positions, logits = embeddings[:, 1:], targets[0][:, :-1], positions[..., :-1], []
    for _ in range(DEPTH):
        logits.append(model.lm_head(head.forward_layer(0, taps, positions, None, inputs_embeds=embeddings)[0, -1]))
        embeddings = torch.cat([embeddings, text.embed_tokens(logits[-1].argmax()[None, None])], dim=1)
        taps = torch.cat([taps, own[-1][:, -1:]], dim=1)
        positions = torch.cat([positions, positions[..., -1:] + 1], dim=-1)
    return torch.stack(logits)


def assert_drafts_as_transformers(models, target, prompt, loader=AutoModelForCausalLM, inputs=lambda ids: None):
    driver, seen = Driver(models, Plan(DEPTH + 1)), []
    real = driver.decoder.drafter.logits
    driver.decoder.drafter.logits = lambda hidden: seen.append(real(hidden).clone()) or seen[-1]
    with models.backend.runner.without_graphs():
        ids = torch.tensor([[*prompt, driver.answer(prompt, limit=2).token_ids[0]]])
    with torch.no_grad():
        expected = transformers_draft_logits(loader.from_pretrained(target, dtype=torch.float32), ids, inputs(ids))
    torch.testing.assert_close(torch.cat(seen[:DEPTH]).flatten(1).cpu(), expected, atol=5e-4, rtol=1e-4)
