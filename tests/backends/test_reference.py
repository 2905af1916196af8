"""Every backend against what the authors' implementation recorded."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from dflash_trt import build_engines
from dflash_trt.decode.plan import Plan
from dflash_trt.text.chat.model import ChatModel
from tests.support import device_checks
from tests.support.driving import Driver, record_drafts, target_results
from tests.support.mtp import assert_drafts_as_transformers
from tests.support.pairs import (
    DSPINE,
    HYBRID,
    MTP,
    PAIRS,
    REFERENCE,
    SEQUENTIAL,
    SPARSE,
    WITH_EXPERTS,
    WITH_PICTURES,
    WITH_WINDOWS,
    models_of,
    recorded,
)
from tests.support.stand_ins import cuda, tensorrt

NAMES = [*PAIRS, HYBRID, *WITH_EXPERTS, SPARSE, *WITH_WINDOWS, *SEQUENTIAL, DSPINE, MTP, *WITH_PICTURES]
# Every backend but torch runs the exported graphs, so a few families suffice to show that TensorRT is driven rightly.
IN_THE_SHORT_RUN = [f"{backend}-{name}" for backend in ("onnxruntime", "torch") for name in NAMES]
IN_THE_SHORT_RUN += [
    f"tensorrt-{name}" for name in ("qwen3", "dflash2", HYBRID, SPARSE, "gpt_oss", DSPINE, MTP, *WITH_PICTURES)
]
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.parametrize("backend", ["onnxruntime", "torch", "tensorrt"], scope="module"),
    pytest.mark.parametrize("name", NAMES, scope="module"),
    pytest.mark.exhaustive(but=IN_THE_SHORT_RUN),
]


@pytest.fixture(scope="module")
def models(backend, name, exported, tmp_path_factory):
    """On the real device when there is one, and otherwise TensorRT and CUDA graphs are stand-ins."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        folder = shutil.copytree(exported(name), tmp_path_factory.mktemp(name) / "bundle")
        device_checks.prefer_our_kernels(monkeypatch)
        length = 512 if name in WITH_PICTURES else 256
        stands_in = backend == "tensorrt" and not torch.cuda.is_available()
        if stands_in:
            tensorrt.install(monkeypatch)
        elif backend == "tensorrt" and not device_checks.can_build_for_this_gpu():
            pytest.skip("no TensorRT for this GPU is installed")
        if backend == "tensorrt":
            build_engines(folder, max_model_len=length, max_num_seqs=3, kv_inject="native" if stands_in else None)
        opened = models_of(folder, backend, length, 3)
        if stands_in:
            cuda.enable_graphs(monkeypatch, opened.backend)
        yield opened
        assert not opened.backend.runner.failed_stages
        device_checks.assert_runs_our_kernels(opened.backend)


def test_tokens_and_rounds(models, name):
    device_checks.check_recorded_rounds(models, name)


def test_trees_give_the_same_tokens_in_fewer_rounds(models, name):
    device_checks.check_recorded_tokens_with_trees(models, name)


def test_drafts(models, name):
    driver, drafts = Driver(models, Plan(len(recorded(name)[0]["drafts"][0]) + 1)), []
    step, chat = driver.decoder.target.step, ChatModel(models.tokenizer, models.backend.tower)

    def noting(tree, *others):
        drafts.append(tree.tokens[0, 1:].tolist())
        return step(tree, *others)

    driver.decoder.target.step = noting
    for row in recorded(name):
        drafts.clear()
        with models.backend.runner.without_graphs():
            driver.answer(chat.encode(row["messages"]) if "messages" in row else row["prompt_ids"], limit=48)
        assert drafts[: len(row["drafts"])] == row["drafts"]


def check_two_pictures(models, name):
    expected = load_file(REFERENCE / name / "two_pictures.safetensors")
    (row,) = (row for row in recorded(name) if row["name"] == "two pictures")
    driver, ids = Driver(models), ChatModel(models.tokenizer, models.backend.tower).encode(row["messages"])
    first = driver.answer(ids, limit=1, logprobs=5).logprobs[0]
    features = torch.cat(list(driver.scheduler.pictures._features.values()))
    torch.testing.assert_close(features, expected["image_features"], atol=5e-4, rtol=1e-4)
    best = expected["target_logits"].log_softmax(-1).topk(5)
    assert first.top == [
        (token, pytest.approx(value, abs=5e-4))
        for token, value in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def test_features_and_logits(models, name):
    if name == MTP:  # of which only tokens were recorded
        assert_drafts_as_transformers(models, REFERENCE / name / "target", recorded(name)[-1]["prompt_ids"])
    else:
        (check_two_pictures if name in WITH_PICTURES else check_the_first_round)(models, name)


def check_the_first_round(models, name):
    expected, prompt = load_file(REFERENCE / name / "first_round.safetensors"), recorded(name)[-1]["prompt_ids"]
    driver, (logits, taps) = Driver(models), target_results(models, prompt)
    found = {"features": taps, "target_logits": logits}
    seen = record_drafts(driver.decoder.drafter)
    with models.backend.runner.without_graphs():
        driver.answer(prompt, limit=2)
    for key, tensor in (found | {"draft_logits": seen[0][1]}).items():
        torch.testing.assert_close(tensor, expected[key], atol=5e-4, rtol=1e-4)
