"""Pictures in the caches, in rounds and in each family's target."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForImageTextToText

from dflash_trt import DFlashError, Options, export_bundle, load
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.export.pair import Pair
from dflash_trt.ops.attention.operation import AttentionProblem
from dflash_trt.runtime import pictures
from dflash_trt.text.chat.model import ChatModel
from dflash_trt.text.pixels import probe_picture
from dflash_trt.verify.tower import transformers_features
from tests.support import device_checks
from tests.support.driving import Cycling, Driver, assert_is_the_targets, record_prefills
from tests.support.effort import examples
from tests.support.pairs import (
    REFERENCE,
    SPARSE,
    WITH_PICTURES,
    copy_pair,
    edit_json,
    edit_tensors,
    models_of,
    recorded,
    torch_models,
)
from tests.support.pictures import asking, gemma_inputs, noise, qwen_inputs, seeing
from tests.support.stand_ins import cuda, threaded_ranks

QWEN, GEMMA = WITH_PICTURES
PLANS = [PLAIN, Plan(4), Plan(8, branching=True), Plan(16, branching=True, lookup=True)]


def encode(models, *messages):
    return ChatModel(models.tokenizer, models.backend.tower).encode(list(messages))


def same_logprobs(a, b):
    expected = [entry.logprob for entry in b.logprobs]
    return a.token_ids == b.token_ids and [entry.logprob for entry in a.logprobs] == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module", params=WITH_PICTURES)
def crowded(request):
    """With a pool that runs out, and chunks that would end inside pictures."""
    return torch_models(REFERENCE / request.param, slots=3, length=384, max_total_tokens=384, prefill_rows=80)


@settings(max_examples=examples(12))
@given(st.randoms(use_true_random=True), st.sampled_from([0, 10**9]), st.sampled_from([0, 1 << 28]))
def test_any_mix_of_equal_pictures_repeats_and_evictions_gives_a_lone_requests_answer(crowded, rng, host_bytes, kept):
    driver, requests, histories = (
        Driver(crowded, policy=Cycling(rng.choices(PLANS, k=5)), host_bytes=host_bytes),
        [],
        [[]],
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(pictures, "KEPT_BYTES", kept)
        for _ in range(7):
            before, image = rng.choice(["", "Look. " * 7]), noise(rng.randrange(3), (256, 160))
            messages = [*rng.choice(histories), asking(before, image, rng.choice(["?", "What is it? " * 3]))]
            if len(messages) == 1:
                histories.append([*messages, {"role": "assistant", "content": "So."}])
            requests.append(driver.submit(encode(crowded, *messages), rng.randint(1, 30), logprobs=0))
            driver.step(rng.choice([0, 1, 3, 30]))
        results = list(map(driver.finish, requests))
    for request, result in zip(requests, results, strict=True):
        assert same_logprobs(
            result, Driver(crowded, PLAIN).answer(request.prompt, limit=request.answer.limit, logprobs=0)
        )


def test_a_turn_that_resends_its_pictures_runs_the_tower_for_none_and_another_user_for_all(crowded):
    driver, first = Driver(crowded, host_bytes=10**9), asking("Look. " * 12, noise(0, (256, 160)))
    shown = encode(crowded, first)
    later = encode(crowded, first, {"role": "assistant", "content": "So."}, asking("Why?"))
    driver.answer(shown, limit=4)
    assert driver.answer(later, limit=4).cached_tokens >= 64 and driver.scheduler.pictures.tower_runs == 1
    assert driver.answer(later, limit=4, cache_salt="other").cached_tokens == 0
    assert driver.scheduler.pictures.tower_runs == 2
    twin = encode(crowded, asking("Look. " * 12, noise(1, (256, 160))))
    assert twin == shown and driver.answer(twin, limit=4).cached_tokens <= twin.tiles[0].start


def test_another_request_gets_a_round_between_any_two_runs_of_the_tower():
    models = torch_models(REFERENCE / QWEN, slots=2)
    driver = Driver(models, PLAIN)
    other, runs = driver.submit([1, 2, 3], limit=400), []
    many, steps = driver.submit(encode(models, asking(*map(noise, range(5)))), limit=1), record_prefills(driver)
    while not many.is_done:
        generated = other.generated
        driver.step()
        runs.append(driver.scheduler.pictures.tower_runs)
        assert other.generated > generated
    assert sorted(set(runs) - {0}) == [1, 2, 3, 4, 5] and len(steps) >= 5


@pytest.mark.parametrize("name", WITH_PICTURES)
def test_two_ranks_give_the_recorded_rounds(exported, monkeypatch, name):
    threaded_ranks.install(monkeypatch)
    with load(exported(name), tensor_parallel_size=2, speculation="chain", max_num_seqs=2) as engine:
        rows = recorded(name)[2:5]
        results = engine.generate_many([row["messages"] for row in rows], device_checks.as_long_as(rows))
        for result, row in zip(results, rows, strict=True):
            assert (result.token_ids, result.rounds[: len(row["rounds"])]) == (row["token_ids"], row["rounds"])


def test_our_kernel_lets_a_pictures_rows_see_each_other(monkeypatch):
    cuda.enable_kernels(monkeypatch, only=(AttentionProblem,))
    models, row = torch_models(REFERENCE / GEMMA, length=128), recorded(GEMMA)[0]
    assert Driver(models).answer(encode(models, *row["messages"]), limit=3).token_ids == row["token_ids"][:3]
    assert [
        choice.candidate
        for problem, choice in models.backend.kernel_choices.items()
        if isinstance(problem, AttentionProblem) and problem.spec.looks_ahead
    ] == ["triton"]


def config_of(name):
    return json.loads((REFERENCE / name / "target" / "config.json").read_text())


def random_target(folder, like, values):
    """Save a random model among another's tokenizer and processor, and give it."""
    torch.manual_seed(0)
    values["text_config"]["initializer_range"] = 0.2
    model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(**values)).requires_grad_(False).eval()
    for name, weight in model.named_parameters():
        if weight.dim() == 1 or "conv1d" in name or "pos_embedding" in name:
            weight.uniform_(0.2, 1) if "gemma" in values["model_type"] else weight.uniform_(-0.5, 0.5)
    shutil.copytree(REFERENCE / like / "target", folder / "target")
    model.save_pretrained(folder / "target")
    return model


def assert_equals_transformers(folder, model, inputs_for):
    models, images = torch_models(folder, prefill_rows=83), [noise(0, (224, 96)), noise(1, (96, 160))]
    ids = encode(models, asking("Compare these two.", images[0], " and ", images[1]))
    answer = Driver(models, Plan.looked_up(4)).answer(ids, limit=8, logprobs=0)
    assert_is_the_targets(seeing(model, inputs_for(folder / "target", images)), answer)
    pair, tower = Pair(folder / "target", None), models.backend.tower
    processed = tower.probe(probe_picture())
    theirs = transformers_features(pair.model, pair.manifest("float32"), processed)
    torch.testing.assert_close(models.backend.features(*tower.patches(processed)[0]), theirs, atol=1e-4, rtol=1e-4)


def test_a_random_qwen4_equals_transformers(tmp_path):
    vision, text = config_of(QWEN), config_of(SPARSE)["text_config"]
    text["rope_parameters"] = vision["text_config"]["rope_parameters"]
    del vision["vision_config"]["model_type"], vision["architectures"]
    vision["vision_config"]["out_hidden_size"] = text["hidden_size"]
    model = random_target(tmp_path, QWEN, vision | {"model_type": "qwen4_moe", "text_config": text})
    assert_equals_transformers(tmp_path, model, qwen_inputs)


def with_an_early_full_layer():
    values = config_of(GEMMA)
    text = values["text_config"]
    text["layer_types"][1], text["per_layer_config"]["1"] = "full_attention", text["per_layer_config"]["3"]
    del values["architectures"]
    return values


def test_gemmas_full_layers_stay_causal(tmp_path):
    assert_equals_transformers(tmp_path, random_target(tmp_path, GEMMA, with_an_early_full_layer()), gemma_inputs)


def test_a_random_gemma_12b_equals_transformers(tmp_path):
    def as_whole_squares(folder, images):
        """Its own processor needs torchvision, and joins the patches of the usual one."""
        given, by_picture = gemma_inputs(folder, images), []
        for values, places in zip(*given.values(), strict=True):
            width, height = (places.amax(0) + 1).tolist()
            pixels = (
                values[: width * height].view(height // 3, 3, width // 3, 3, 16, 16, 3).permute(0, 2, 1, 4, 3, 5, 6)
            )
            squares = torch.cartesian_prod(torch.arange(height // 3), torch.arange(width // 3)).flip(1)
            padding = (0, 0, 0, 70 - len(squares))
            pad = torch.nn.functional.pad
            by_picture.append((pad(pixels.reshape(len(squares), -1), padding), pad(squares, padding, value=-1)))
        return dict(zip(given, map(torch.stack, zip(*by_picture, strict=True)), strict=True))

    values = with_an_early_full_layer() | {"model_type": "gemma4_unified"}
    values["text_config"]["model_type"] = "gemma4_unified_text"
    values["vision_config"] = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70}
    assert_equals_transformers(tmp_path, random_target(tmp_path, GEMMA, values), as_whole_squares)


def test_the_tower_can_be_left_out_of_a_bundle_or_of_a_start(exported, tmp_path):
    rows = recorded(QWEN)
    folder = export_bundle(REFERENCE / QWEN / "target", None, tmp_path / "text", language_model_only=True)
    assert "tower" not in Bundle.open(folder).manifest.graphs
    for bundle in (folder, exported(QWEN)):
        with load(bundle, language_model_only=True) as engine:
            assert engine.generate(rows[-1]["messages"], Options(max_new_tokens=32)).token_ids == rows[-1]["token_ids"]
            with pytest.raises(DFlashError, match="given only text"):
                engine.generate(rows[0]["messages"])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda target: (target / "preprocessor_config.json").unlink(), ""),
        (lambda target: edit_json(target / "preprocessor_config.json", patch_size=14), "different patches"),
        (lambda target: edit_json(target, vision_config={"deepstack_visual_indexes": [0]}), "deepstack"),
        (lambda target: edit_tensors(target, lambda tensors: tensors.pop("model.visual.pos_embed.weight")), "missing"),
    ],
)
def test_a_checkpoint_whose_tower_cannot_be_run_is_a_text_model(tmp_path, caplog, change, reason):
    change(target := copy_pair(QWEN, tmp_path) / "target")
    assert "tower" not in Pair(target, None).manifest("float32").graphs
    assert reason in caplog.text and ("without pictures" in caplog.text) == bool(reason)


def test_export_refuses_a_tower_that_differs_from_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_trt.models.targets.qwen3_5_tower.QwenTower.stored_name", swapping_the_norms())
    with pytest.raises(DFlashError, match="other features than Transformers"):
        export_bundle(REFERENCE / QWEN / "target", None, tmp_path / "bundle")


def swapping_the_norms():
    from dflash_trt.models.targets.qwen3_5_tower import QwenTower

    real = QwenTower.stored_name
    return lambda tower, name: real(
        tower, name.replace("norm1", "x").replace("norm2", "norm1").replace(".x.", ".norm2.")
    )


def test_verify_finds_a_fault_in_the_tower(exported, run, monkeypatch):
    assert "a picture's rows" in run("verify", exported(GEMMA), "--backend", "torch").stdout
    monkeypatch.setattr("dflash_trt.models.targets.gemma4_tower._turned_by_axis", lambda heads, _: heads)
    assert "first fault is in tower" in run("verify", exported(GEMMA), "--backend", "torch", status=1).stderr


def test_token_ids_keep_their_pictures_or_are_refused(exported):
    row, options = recorded(QWEN)[0], Options(max_new_tokens=8)
    with models_of(exported(QWEN), "torch").start() as engine:
        ids = engine.encode(row["messages"])
        assert engine.generate(ids + row["token_ids"][:2], options).token_ids == row["token_ids"][2:10]
        with pytest.raises(DFlashError, match="but not the picture"):
            engine.generate(list(ids))
        spelt = engine.encode([asking("<|vision_start|><|image_pad|><|vision_end|>", noise(0))])
        assert spelt.count(262) == spelt.tiles[0].end - spelt.tiles[0].start and spelt.count(260) == 1
