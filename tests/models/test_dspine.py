"""DSpine. Its recorded rounds on every backend are in test_reference.py."""

import pytest
import torch
from safetensors.torch import load_file

from dflash_trt import DFlashError
from dflash_trt.export.pair import Pair
from tests.models.test_sequential_heads import first_block
from tests.support.pairs import DSPINE, REFERENCE, copy_pair, edit_json, edit_tensors, recorded, torch_models


def test_candidates_are_scored_as_the_authors_score_them():
    models, expected = torch_models(REFERENCE / DSPINE), load_file(REFERENCE / DSPINE / "first_round.safetensors")
    anchor, hidden, logits = first_block(models, recorded(DSPINE)[-1]["prompt_ids"])
    tokens = logits.topk(4).indices.sort().values
    assert tokens[0].tolist() == expected["candidates"].tolist()
    head = models.backend.manifest.drafter.candidate_head()
    scores = head.scores(models.tables, hidden, logits.gather(2, tokens), tokens, torch.tensor([anchor]))[0]
    torch.testing.assert_close(scores, expected["transition_logits"], atol=5e-4, rtol=1e-4)


def test_it_is_known_by_its_bridge_under_any_architecture(tmp_path):
    edit_json((pair := copy_pair(DSPINE, tmp_path)) / "drafter", architectures=["DFlashDraftModel"])
    assert Pair(pair / "target", pair / "drafter").drafter.dspine.candidates == 4


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("is_causal", False),
        ("selected_prefix_terminal", True),
        ("selected_prefix_terminal", ...),
        ("selected_prefix_feature_write_mode", "shared"),
        ("selected_prefix_feature_next_token_rows", True),
        ("selected_prefix_feature_reliability", True),
        ("selected_prefix_feature_layers", [1, 3]),
        ("selected_prefix_terminal_residual_rank", 8),
    ],
)
def test_settings_that_change_the_computation_are_refused_by_name(tmp_path, key, value):
    edit_json((pair := copy_pair(DSPINE, tmp_path)) / "drafter", dflash_config={key: value})
    with pytest.raises(DFlashError, match=key):
        Pair(pair / "target", pair / "drafter")


def test_a_tensor_that_should_be_zero_is_checked(tmp_path):
    pair = copy_pair(DSPINE, tmp_path)
    edit_tensors(pair / "drafter", lambda tensors: tensors["selected_prefix_bridge.out.weight"].fill_(0.5))
    with pytest.raises(DFlashError, match=r"out\.weight"):
        Pair(pair / "target", pair / "drafter")
