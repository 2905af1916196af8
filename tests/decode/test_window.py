"""The window that every drafter gets."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash_trt import DFlashError, Options, load
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.checkpoints.config import drafter_settings
from dflash_trt.export.pair import Pair
from tests.support.driving import Driver, record_drafts, same_answer
from tests.support.pairs import REFERENCE, ROOT, authors_run, copy_pair, edit_json, recorded, torch_models

TEXT = random.Random(0).choices(range(256), k=600)


def windows(pair, **export):
    return [mask.window for mask in Pair(pair / "target", pair / "drafter", **export).drafter.masks]


def test_it_suits_the_training_unless_the_drafter_states_one_or_the_user_does(tmp_path):
    pair = copy_pair("qwen3", tmp_path)
    assert windows(pair) == [None, None]  # the target's 512 positions fit
    edit_json(pair / "target", max_position_embeddings=8192)
    assert (windows(pair), windows(pair, draft_window=40), windows(pair, draft_window=0)) == (
        [2048] * 2,
        [40] * 2,
        [None] * 2,
    )
    for trained, window in ((30, 256), (3000, 3008)):
        edit_json(pair / "drafter", trained_length=trained)
        assert windows(pair) == [window] * 2
    own = json.loads((REFERENCE / "window" / "drafter" / "config.json").read_text())["sliding_window"]
    assert windows(REFERENCE / "window") == [own, None]
    with pytest.raises(DFlashError, match="more than the block of 8"):
        windows(pair, draft_window=8)


@pytest.mark.parametrize(("trained_length", "sharpness"), [(None, 1), (30, 1.25)])
def test_it_gives_the_authors_drafts_for_sliding_layers(tmp_path, trained_length, sharpness):
    pair = copy_pair("qwen3", tmp_path)
    edit_json(pair / "drafter", trained_length=trained_length)
    driver = Driver(torch_models(pair, export={"draft_window": 24}))
    seen, result = record_drafts(driver.decoder.drafter), driver.answer(TEXT[:150], limit=24)
    sliding = {"layer_types": ["sliding_attention"] * 2, "sliding_window": 24, "use_sliding_window": True}
    edit_json(pair / "drafter", **sliding, is_causal=False)
    weights = load_file(pair / "drafter" / "model.safetensors")
    sharpened = {name: weight * sharpness for name, weight in weights.items() if "q_norm" in name}
    save_file(weights | sharpened, pair / "drafter" / "model.safetensors", {"format": "pt"})
    _, rounds, logits = authors_run(pair, TEXT[:150], 32)
    torch.testing.assert_close(seen[0][1], logits, atol=3e-4, rtol=1e-4)
    assert result.rounds[:-1] == rounds[: len(result.rounds) - 1]


def test_a_prompt_that_fits_keeps_its_rounds(tmp_path):
    pair, row = copy_pair("qwen3", tmp_path), recorded("qwen3")[0]
    edit_json(pair / "drafter", trained_length=30)
    result = Driver(torch_models(pair, export={"draft_window": 128})).answer(row["prompt_ids"], limit=48)
    assert result.rounds[: len(row["rounds"])] == row["rounds"]


@pytest.mark.parametrize("window", [64, 0])
def test_a_request_past_the_drafters_positions_gets_drafts_and_so_does_its_batch(tmp_path, window):
    pair, short = copy_pair("qwen3", tmp_path), recorded("qwen3")[1]["prompt_ids"]
    edit_json(pair / "target", max_position_embeddings=2048)  # and the drafter has 512
    models = torch_models(pair, slots=2, length=1024, export={"draft_window": window})
    alone, driver = Driver(models).answer(short, limit=48), Driver(models)
    long, seen = driver.submit(TEXT, 300), record_drafts(driver.decoder.drafter)
    while not long.generated:
        driver.step()
    beside = driver.submit(short, 48)
    while not beside.is_done:
        driver.step()
    assert same_answer(beside.sent[-1].result, alone) and alone.acceptance_length > 1.5
    assert not long.is_done and min(position for position, _ in seen) == 600


def test_a_bundle_from_before_windows_says_how_to_gain_one(caplog):
    with load(ROOT / "tests/data/releases/0.3.0/dspark") as engine:
        engine.generate("Hi", Options(max_new_tokens=2))
    assert "has no window" in caplog.text and "export it again" in caplog.text


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_a_drafter_that_an_earlier_release_trained_on_short_texts_gets_a_short_window(release):
    assert drafter_settings(Checkpoint(ROOT / "tests/data/releases" / release / "drafter").config).usual_window == 256


def test_a_bundle_refuses_another_window(exported):
    with pytest.raises(DFlashError, match="export with it"):
        load(exported(), draft_window=64)
