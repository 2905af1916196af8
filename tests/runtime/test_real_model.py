"""SmolLM2-135M-Instruct with the shipped drafter."""

from statistics import fmean

import pytest
import torch

from dflash_trt import DFlashError, Options, export_bundle, load
from dflash_trt.base.files import sha256
from dflash_trt.bundle.manifest import Bundle
from dflash_trt.checkpoints.checkpoint import Checkpoint
from dflash_trt.cli.demo import DRAFTER, TARGET
from dflash_trt.decode.plan import PLAIN, Plan
from dflash_trt.runtime.loading import Models
from tests.support.driving import Driver
from tests.support.pairs import ROOT
from tests.support.stand_ins import threaded_ranks

pytestmark = pytest.mark.real_model
PROMPTS = (ROOT / "docs" / "prompts.txt").read_text().splitlines()
FIRST_DRAFTER = ROOT / "dflash_trt" / "drafters" / "smollm2-135m"


@pytest.fixture(scope="module")
def checkpoint():
    try:
        return Checkpoint(TARGET).weight_files[0].parent
    except DFlashError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("drafter", [DRAFTER, FIRST_DRAFTER], ids=lambda path: path.name)
def test_a_shipped_drafter_is_small(drafter):
    assert 0 < sum(path.stat().st_size for path in drafter.iterdir()) <= 20e6


def test_the_drafter_of_the_first_release_stays_at_its_path():
    assert sha256(FIRST_DRAFTER / "model.safetensors").startswith("31845e72971b6772")


def test_the_demo_then_transformers_tokens_and_the_drafters_acceptance(checkpoint, run, tmp_path, monkeypatch):
    from transformers import AutoModelForCausalLM

    output = run("demo", "--output", tmp_path / "demo").stdout
    assert "Transformers" in output and "acceptance length" in output and "dflash-trt serve" in output
    models, lengths = Models.open(Bundle.open(tmp_path / "demo")), []
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    for prompt in map(models.tokenizer.encode, PROMPTS[:3]):
        result = Driver(models).answer(prompt, limit=40)
        logits = model(torch.tensor([prompt + result.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        assert logits.argmax(-1).tolist() == result.token_ids or models.backend.dtype != torch.float32
        lengths.append(result.acceptance_length)
    assert fmean(lengths) > 1.7
    threaded_ranks.install(monkeypatch)
    with load(tmp_path / "demo", tensor_parallel_size=3, speculation="chain") as engine:
        assert engine.generate(prompt, Options(max_new_tokens=40, ignore_eos=True)).token_ids == result.token_ids


@pytest.mark.exhaustive
def test_int8_gives_the_same_bits_across_the_barrier_for_trees(checkpoint, tmp_path):
    folder = export_bundle(checkpoint, DRAFTER, tmp_path / "int8", dtype="float32", quantize="int8")
    models = Models.open(Bundle.open(folder), "onnxruntime")
    prompt = models.tokenizer.encode(" ".join(PROMPTS[:2] * 6))[-244:]
    plain, tree = (Driver(models, plan).answer(prompt, logprobs=1) for plan in (PLAIN, Plan(16, branching=True)))
    assert len(prompt) == 244 and tree.logprobs == plain.logprobs and tree.acceptance_length > 1.2
