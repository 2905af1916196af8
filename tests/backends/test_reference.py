"""Every backend against what the authors' implementation recorded."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from dflash_trt import build_engines
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.runtime.loading import Models
from tests.support import device_checks
from tests.support.driving import Driver, record_drafts, target_results
from tests.support.pairs import HYBRID, PAIRS, REFERENCE, SEQUENTIAL, WITH_EXPERTS, WITH_WINDOWS, recorded
from tests.support.stand_ins import cuda, tensorrt

NAMES = [*PAIRS, HYBRID, *WITH_EXPERTS, *WITH_WINDOWS, *SEQUENTIAL]
# Every backend but torch runs the exported graphs, so a few families suffice to show that TensorRT is driven rightly.
IN_THE_SHORT_RUN = [f"{backend}-{name}" for backend in ("onnxruntime", "torch") for name in NAMES]
IN_THE_SHORT_RUN += [f"tensorrt-{name}" for name in ("qwen3", "dflash2", HYBRID, "gpt_oss")]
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
        stands_in = backend == "tensorrt" and not torch.cuda.is_available()
        if stands_in:
            tensorrt.install(monkeypatch)
        elif backend == "tensorrt" and not device_checks.can_build_for_this_gpu():
            pytest.skip("no TensorRT for this GPU is installed")
        if backend == "tensorrt":
            build_engines(folder, max_model_len=256, max_num_seqs=3, kv_inject="native" if stands_in else None)
        opened = Models.open(Bundle.open(folder), backend, 256, 3)
        if stands_in:
            cuda.enable_graphs(monkeypatch, opened.backend)
        yield opened
        assert not opened.backend.runner.failed


def test_tokens_and_rounds(models, name):
    device_checks.check_recorded_rounds(models, name)


def test_trees_give_the_same_tokens_in_fewer_rounds(models, name):
    device_checks.check_recorded_tokens_with_trees(models, name)


def test_drafts(models, name):
    driver, drafts = Driver(models), []
    step = driver.decoder.target.step

    def noting(tree, position, span):
        drafts.append(tree.tokens[0, 1:].tolist())
        return step(tree, position, span)

    driver.decoder.target.step = noting
    for row in recorded(name):
        drafts.clear()
        with models.backend.runner.without_graphs():
            driver.answer(row["prompt_ids"], limit=48)
        assert drafts[: len(row["drafts"])] == row["drafts"]


def test_features_and_logits(models, name):
    expected, prompt = load_file(REFERENCE / name / "first_round.safetensors"), recorded(name)[-1]["prompt_ids"]
    driver, (logits, taps) = Driver(models), target_results(models, prompt)
    found = {"features": taps, "target_logits": logits}
    seen = record_drafts(driver.decoder.drafter)
    with models.backend.runner.without_graphs():
        driver.answer(prompt, limit=2)
    for key, tensor in (found | {"draft_logits": seen[0][1]}).items():
        torch.testing.assert_close(tensor, expected[key], atol=5e-4, rtol=1e-4)
